"""The learner for vectors: arrays in, a predictor out. `learner` describes its stages."""

from .base import Rows, select_state
from .classification import ClassTarget, compute_uncertainty, fit_temperature
from .learner import fit_predictor, restore_predictor
from .predictor import Predictor
from .regression import NumberTarget
from .selection import select_rows

__all__ = [
    "ClassTarget",
    "NumberTarget",
    "Predictor",
    "Rows",
    "compute_uncertainty",
    "fit_predictor",
    "fit_temperature",
    "restore_predictor",
    "select_rows",
    "select_state",
]
