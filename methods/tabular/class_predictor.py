"""The predictor of classes, and its calibration. Shapes: N counts rows and K classes."""

import math
from types import MappingProxyType

import torch.nn.functional as F
from torch import Tensor

from .ensemble import Ensemble
from .forest import ExtraTrees
from .linear import MIN_PROBABILITY, LinearModel
from .predictor import ErrorModel, Predictor
from .student import Student

MIN_RETAINED_FRACTION = 0.05  # of a probability, after the residual model's correction
LOG_TEMPERATURE_STD = 0.5  # of a Gaussian prior, which decides if there are few samples


class ClassPredictor(Predictor):
    """Its outputs are log-probabilities (N, K)."""

    candidate_types = MappingProxyType(
        {
            "teacher": Ensemble,
            "linear": LinearModel,
            "centred_linear": LinearModel,
            "extra_trees": ExtraTrees,
            "self_training": Student,
        }
    )
    local_type = Ensemble
    half_strength_count = 8
    feature_length_scale = 0.7
    metric_name = "accuracy"

    temperature: Tensor  # ()

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def apply_correction(self, p: Tensor, correction: Tensor) -> Tensor:
        corrected = (p + correction).maximum(MIN_RETAINED_FRACTION * p)
        return corrected / corrected.sum(1, keepdim=True)

    def apply_calibration(self, p: Tensor) -> Tensor:
        return (self.convert_to_outputs(p) / self.temperature).softmax(1)

    def fit_calibration(self, p: Tensor, y: Tensor, weights: Tensor, strength: float) -> None:
        best = fit_temperature(p, y, float(self.temperature), weights)
        self.temperature.lerp_(self.temperature.new_tensor(best), strength)

    def model_errors(self, errors: Tensor, weights: Tensor) -> ErrorModel:
        return ErrorModel(errors.new_zeros(errors.shape[1]), 1.0, weights)

    def convert_to_outputs(self, p: Tensor) -> Tensor:
        return p.clamp(min=MIN_PROBABILITY).log()

    def encode_labels(self, y: Tensor, output_count: int) -> Tensor:
        return F.one_hot(y, output_count).float()

    def format_score(self, p: Tensor, y: Tensor) -> str:
        return f"{(p.argmax(1) == y).float().mean():.0%}"

    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        return activated, compute_uncertainty(activated)


def compute_uncertainty(probabilities: Tensor) -> Tensor:
    """Return the probability that the most probable class is wrong.   (N, K) -> (N,)"""
    return 1 - probabilities.amax(1)


def fit_temperature(
    probabilities: Tensor, y: Tensor, prior: float = 1.0, weights: Tensor | float = 1.0
) -> float:
    """Return the T (Guo et al., 2017) for which softmax(log p / T) has the highest posterior.

    probabilities: (N, K); y and weights: (N,). With no rows the result is `prior`.
    """
    from scipy.optimize import minimize_scalar

    logits = probabilities.double().clamp(min=1e-15).log()

    def compute_loss(log_temperature: float) -> float:
        penalty = ((log_temperature - math.log(prior)) / LOG_TEMPERATURE_STD) ** 2 / 2
        losses = F.cross_entropy(logits / math.exp(log_temperature), y, reduction="none")
        return float((weights * losses).sum()) + penalty

    return math.exp(minimize_scalar(compute_loss, bounds=(-2, 2), method="bounded").x)
