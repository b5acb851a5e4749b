"""The learner for vectors: arrays in, a predictor out. `learner` describes its stages."""

from .class_predictor import compute_uncertainty, fit_temperature
from .class_target import ClassTarget
from .learner import Target, fit_predictor, restore_predictor
from .number_target import NumberTarget
from .predictor import Predictor
from .rows import Rows
from .selection import select_rows
from .state import select_state

__all__ = [
    "ClassTarget",
    "NumberTarget",
    "Predictor",
    "Rows",
    "Target",
    "compute_uncertainty",
    "fit_predictor",
    "fit_temperature",
    "restore_predictor",
    "select_rows",
    "select_state",
]
