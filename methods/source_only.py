"""The lower bound: `cda.SourceOnly`, which trains the same model on the two sources alone."""

from cda import SourceOnly

Method = SourceOnly
