"""The hooks that the harness reads from a method, with their defaults. See docs/code.md.

`cda.fit` itself reads only `probe_fields` and `mixes_probes`, which `cda.Trainer` has.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import cda


class BaseMethod(cda.Trainer):
    """The registry adds this base class to a method that subclasses only a class of cda.py."""

    descents = 2  # optimizer steps on the encoder in each `update`
    replayable = False  # whether `update` can be captured as a CUDA graph
    title = ""  # the method's name in reports
    defaults: Mapping[str, Any] = {}  # of settings
    tuned: Mapping[str, Mapping[str, Any]] = {}  # defaults for each data set
    replay_from: Any = 0  # the first step that can be captured
    augments: Any = False  # while true, batches are not augmented, and `update` calls `augment`
    augment: Callable[[Tensor], Tensor] = staticmethod(torch.clone)

    @staticmethod
    def fixed(config: cda.Config) -> dict[str, Any]:
        """Return the settings that the method overrides, whatever `config` has."""
        return {}

    def fit_table(self, x: Tensor, y: Tensor, domains: Tensor, values: Tensor | None) -> None:
        """Learn from all rows of a table before the first step. `y` is -1 in the probes."""

    @staticmethod
    def restore_model(state: Mapping[str, Tensor]) -> nn.Module | None:
        """Return the model that a state dict describes, if `fit_table` replaced `self.model`."""
        return None

    def findings(self, names: Sequence[str]) -> dict[str, Any]:
        """Return extra entries of the result. `names` are those of S1, S2 and the probes."""
        return {}

    def draw(self, x: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """Return matplotlib figures by file name. `x` holds images of S1."""
        return {}


class PaperMethod(cda.CDA, BaseMethod):
    replayable = True


class BaselineMethod(cda.SourceOnly, BaseMethod):
    descents = 1
    replayable = True

    @staticmethod
    def fixed(config: cda.Config) -> dict[str, Any]:
        return {"shrink": 0.0, "pull": 0.0}
