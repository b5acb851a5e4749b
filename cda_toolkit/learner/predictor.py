"""The fitted model of the learner for vectors. It holds tensors, and no row of the training data.

The attribute's range is cut into C cells, and all that depends on it is a table with an entry for
each cell. *Predictions* are probabilities or standardised numbers, in which models are averaged.
Shapes: N counts rows, D columns and K outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import FittedModule, State, select_state
from .residual import ResidualModel

MIN_CANDIDATE_WEIGHT = 0.02  # a candidate with less is not worth its time in prediction


class Predictor(FittedModule, ABC):
    """Inputs (N, D), and optionally attribute values (N,) -> outputs (N, K).

    A row with no attribute value, or NaN, is predicted at the latest value of training.
    `restore_predictor(predictor.state_dict())` restores it.
    """

    candidate_types: ClassVar[Mapping[str, type[FittedModule]]]  # the names are checkpoint keys
    local_type: ClassVar[type[FittedModule]]
    half_strength_count: ClassVar[int]  # this many late labels have half of their full effect
    feature_length_scale: ClassVar[float]  # of the residual model
    metric_name: ClassVar[str]  # of `format_score`

    edges: Tensor  # (C - 1,), in float64: the attribute values between the cells
    periods: Tensor  # (C,): each cell's index into `period_means`
    period_means: Tensor  # (periods, D): the mean input, which the centred candidate subtracts
    candidate_weights: Tensor  # one for each of `candidates`; they sum to 1
    importances: Tensor  # (D,): of each input, for selecting rows to label
    positions: Tensor  # (C,): the attribute's rank, from 0 to 1, with 1 in the last cell
    is_corrected: Tensor  # (C,): whether `residual` applies, which it does not in the source
    local_shares: Tensor  # (C,): the weight of `local`
    local_offsets: Tensor  # (C,), for numbers: added to the predictions of `local`
    fallback_mask: Tensor  # (D,): 0 for each input that `fallback` never saw

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.candidates = nn.ModuleDict()
        for name, candidate_type in self.candidate_types.items():
            if candidate_state := select_state(state, f"candidates.{name}"):
                self.candidates[name] = candidate_type(candidate_state)
        residual, local, fallback = (
            select_state(state, name) for name in ("residual", "local", "fallback")
        )
        self.residual = ResidualModel(residual) if residual else None
        self.local = self.local_type(local) if local else None
        self.fallback: Predictor | None = type(self)(fallback) if fallback else None

    def forward(self, x: Tensor, attribute: Tensor | None = None) -> Tensor:
        if attribute is None:
            attribute = x.new_full(x.shape[:1], torch.nan)
        cells = find_cells(self.edges, attribute)
        p = self.predict_stack(x, cells)
        if self.residual is not None:
            correction = self.residual(x, p, cells) * self.is_corrected[cells, None]
            p = self.apply_correction(p, correction)
        p = self.apply_calibration(p)
        if self.local is not None and is_needed(shares := self.local_shares[cells, None]):
            local_p = self.apply_activation(self.local(self.append_positions(x, cells)))
            if hasattr(self, "local_offsets"):
                local_p = local_p + self.local_offsets[cells, None]
            p = p.lerp(local_p, shares)
        outputs = self.convert_to_outputs(p)
        if self.fallback is not None and is_needed(is_in_outage := x[:, -1:] > 0):
            outputs = self.fallback(x * self.fallback_mask, attribute).where(is_in_outage, outputs)
        return outputs

    def predict_stack(self, x: Tensor, cells: Tensor) -> Tensor:
        """Return the weighted mean of the candidates' predictions.   -> (N, K)"""
        return self.predict_candidates(x, cells) @ self.candidate_weights

    def predict_candidates(self, x: Tensor, cells: Tensor) -> Tensor:
        """Return each candidate's predictions.   -> (N, K, candidates)"""
        predictions = []
        for name, candidate in self.candidates.items():
            inputs = x
            if name == "centred_linear":
                inputs = x - self.period_means[self.periods[cells]]
            elif name == "self_training":
                inputs = self.append_positions(x, cells)
            predictions.append(self.apply_activation(candidate(inputs)))
        return torch.stack(predictions, 2)

    def append_positions(self, x: Tensor, cells: Tensor) -> Tensor:
        return torch.cat([x, self.positions[cells, None]], 1)

    def set_candidate_weights(self, weights: Tensor) -> None:
        """Store `weights`, normalised, with 0 in place of a share below `MIN_CANDIDATE_WEIGHT`."""
        weights = weights.where(weights >= MIN_CANDIDATE_WEIGHT * weights.sum(), 0)
        self.register_buffer("candidate_weights", F.normalize(weights, p=1, dim=0))

    def drop_unused_candidates(self) -> None:
        for name, weight in zip(list(self.candidates), self.candidate_weights, strict=True):
            if not weight:
                del self.candidates[name]
        self.candidate_weights = self.candidate_weights[self.candidate_weights > 0]

    def describe_candidates(self, scores: Sequence[str]) -> str:
        """Return the candidates in use, by descending weight, each with its entry of `scores`."""
        candidates = zip(self.candidate_weights, self.candidates, scores, strict=True)
        return ", ".join(
            f"{name.replace('_', ' ')} (weight {weight:.2f}, {self.metric_name} {score})"
            for weight, name, score in sorted(candidates, reverse=True)
            if weight
        )

    def apply_activation(self, outputs: Tensor) -> Tensor:
        """Return the probabilities or the numbers (N, K) that a model's `outputs` stand for."""
        return outputs

    def apply_correction(self, p: Tensor, correction: Tensor) -> Tensor:
        """Return the predictions p (N, K) with the residual model's `correction`."""
        return p + correction

    def apply_calibration(self, p: Tensor) -> Tensor:
        return p

    def fit_calibration(self, p: Tensor, y: Tensor, weights: Tensor, strength: float) -> None:
        """Move the calibration by `strength` towards the best for out-of-sample predictions p."""

    def model_errors(self, errors: Tensor, weights: Tensor) -> tuple[Tensor, float, Tensor]:
        """Describe the stack's `errors` (N, K) in rows with sample `weights` (N,).

        Return the offset (K,) that is corrected first in all rows alike, the unit of the squared
        errors, and weights (N,) that are inversely proportional to the noise variance.
        """
        return errors.new_zeros(errors.shape[1]), 1.0, weights

    @abstractmethod
    def convert_to_outputs(self, p: Tensor) -> Tensor:
        """Return the result of `forward` for the final predictions p (N, K)."""

    @abstractmethod
    def encode_labels(self, y: Tensor, output_count: int) -> Tensor:
        """Return the predictions (N, K) that would be exact for the labels y (N,)."""

    @abstractmethod
    def format_score(self, p: Tensor, y: Tensor) -> str:
        """Return the metric `metric_name` of the predictions p (N, K) for the labels y (N,)."""

    @abstractmethod
    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predictions (N, K) and the uncertainty (N,) of activated outputs."""


def find_cells(edges: Tensor, attribute: Tensor) -> Tensor:
    """Return the cell of each attribute value, and the last cell for NaN.   (N,) -> (N,)"""
    return torch.searchsorted(edges, attribute.double().nan_to_num(torch.inf).contiguous())


def is_needed(row_weights: Tensor) -> bool:
    """Whether any row needs a branch. An exported program cannot skip one."""
    return torch.compiler.is_exporting() or bool(row_weights.any())
