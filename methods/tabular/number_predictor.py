"""The predictor of numbers. Shapes: N counts rows."""

from types import MappingProxyType

import torch
from torch import Tensor, nn

from .predictor import ErrorModel, Predictor
from .regression import BoostedRidge, RidgeForest
from .ridge import RidgeModel
from .trees import BoostedTrees

# Standardised labels are multiples of this, so that rounding errors, which depend on the target's
# unit, do not decide between the splits of a tree.
LABEL_RESOLUTION = 2**-12
ERROR_UNIT_FACTOR = 5  # times the variance, so the prior weights count as about ten late labels
TAIL_FACTOR = 3.75  # mean absolute deviations, which is three standard deviations of a Gaussian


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
    feature_length_scale = 1.1
    metric_name = "RMSE"

    target_offset: Tensor  # (), in float64: the value of the standardised number 0
    target_scale: Tensor  # (), in float64; it may be negative
    local_offsets: Tensor  # (C,): added to the predictions of `local`

    def predict_local(self, local: nn.Module, x: Tensor, cells: Tensor) -> Tensor:
        return super().predict_local(local, x, cells) + self.local_offsets[cells, None]

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs

    def apply_correction(self, p: Tensor, correction: Tensor) -> Tensor:
        return p + correction

    def model_errors(self, errors: Tensor, weights: Tensor) -> ErrorModel:
        """A mean error that is large beside the spread is an offset. The tails weigh less."""
        mean = weights @ errors / len(errors)
        deviations = (errors - mean)[:, 0].abs() + LABEL_RESOLUTION
        variance = float(weights @ deviations.square()) / len(errors)
        offset = mean * mean.square() / (mean.square() + 4 * variance)
        tail_factors = (TAIL_FACTOR * deviations.mean() / deviations).clamp(max=1).square()
        return ErrorModel(offset, ERROR_UNIT_FACTOR * variance, weights * tail_factors)

    def convert_to_outputs(self, p: Tensor) -> Tensor:
        return p.double() * self.target_scale + self.target_offset

    def encode_labels(self, y: Tensor, output_count: int = 1) -> Tensor:
        standardised = (y[:, None] - self.target_offset.cpu()) / self.target_scale.cpu()
        return ((standardised / LABEL_RESOLUTION).round() * LABEL_RESOLUTION).float()

    def format_score(self, p: Tensor, y: Tensor) -> str:
        return f"{(self.convert_to_outputs(p)[:, 0] - y).square().mean().sqrt():.3g}"

    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_labels(activated[:, 0]), torch.ones(len(activated))
