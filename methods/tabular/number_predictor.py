"""The predictor of numbers. Shapes: N counts rows."""

from types import MappingProxyType

import torch
from torch import Tensor

from .predictor import Predictor
from .regression import BoostedRidge, RidgeForest
from .ridge import RidgeModel
from .trees import BoostedTrees

# Standardised labels are multiples of this, so that rounding errors, which depend on the target's
# unit, do not decide between the splits of a tree.
LABEL_RESOLUTION = 2**-12
NOISE_FACTOR = 5


class NumberPredictor(Predictor):
    """Its outputs are values (N, 1) in float64, in the target's unit."""

    candidate_types = MappingProxyType(
        {
            "boosted_trees": BoostedTrees,
            "linear": RidgeModel,
            "linear_with_trees": RidgeForest,
            "extra_trees": RidgeForest,
        }
    )
    local_type = BoostedRidge
    half_strength_count = 2
    kernel_metrics = (1.0, 0, 0), (0, 0.6, 0.6), (0, 0, 0.7)
    metric_name = "RMSE"

    target_offset: Tensor  # (), in float64: the value of the standardised number 0
    target_scale: Tensor  # (), in float64; it may be negative

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs

    def apply_correction(self, p: Tensor, correction: Tensor) -> Tensor:
        return p + correction

    def measure_errors(self, errors: Tensor, weights: Tensor) -> tuple[Tensor, float]:
        """The offset is the mean error, if that is large beside their spread, as after a shift."""
        mean = weights @ errors / len(errors)
        variance = float(weights @ (errors - mean).square()) / len(errors) + LABEL_RESOLUTION**2
        offset = mean * mean.square() / (mean.square() + 4 * variance)
        return offset, NOISE_FACTOR * variance

    def convert_to_outputs(self, p: Tensor) -> Tensor:
        return p.double() * self.target_scale + self.target_offset

    def encode_labels(self, y: Tensor, output_count: int = 1) -> Tensor:
        standardised = (y[:, None] - self.target_offset.cpu()) / self.target_scale.cpu()
        return ((standardised / LABEL_RESOLUTION).round() * LABEL_RESOLUTION).float()

    def format_score(self, p: Tensor, y: Tensor) -> str:
        return f"{(self.convert_to_outputs(p)[:, 0] - y).square().mean().sqrt():.3g}"

    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_labels(activated[:, 0]), torch.ones(len(activated))
