"""Pickles of format 5 name their class in this module, which the changelog also shows."""

from cda_toolkit.estimator import DriftClassifier, DriftRegressor

__all__ = ["DriftClassifier", "DriftRegressor"]
