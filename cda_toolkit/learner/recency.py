"""Weights that favour the labelled rows near the target, as far as the labels support them.

The target is the unlabelled rows and the end of the attribute's range. Distance is the fraction of
the labelled rows in between, so the attribute's unit is irrelevant.

Shapes: N counts labelled rows, M unlabelled rows and D columns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .base import Rows, shuffle_indices

MAX_WEIGHT_RATIO = 64  # between the labelled rows nearest to the target and the furthest
GRID_SIZE = 129  # quantiles are rounded to this many levels
MAX_VALIDATION_ROWS = 4000

# (fitted rows, their weights, held-out rows) -> a linear model's loss in each held-out row
LossFunction = Callable[[Rows, Tensor, Rows], Tensor]


def fit_recency_weights(
    rows: Rows, attribute: Tensor, target_attribute: Tensor, compute_losses: LossFunction, seed: int
) -> Tensor:
    """Return row weights (N,) in float64, of any scale.

    Args:
        rows: the labelled rows.
        attribute: their attribute values (N,).
        target_attribute: the attribute values (M,) of the unlabelled rows.
        compute_losses: validates the weights.
        seed: seeds the sample for validation.
    """
    proximity = compute_proximity(attribute, target_attribute)
    sample = shuffle_indices(len(attribute), seed)[:MAX_VALIDATION_ROWS]
    return proximity ** validate_weights(rows.select(sample), proximity[sample], compute_losses)


def preserve_class_proportions(weights: Tensor, y: Tensor, attribute: Tensor, seed: int) -> Tensor:
    """Where rows are grouped by class, their order says nothing about future class proportions."""
    order = shuffle_indices(len(y), seed)
    sorted_y = y[order[attribute[order].argsort(stable=True)]]
    chance = (y.bincount() / len(y)).square().sum()
    agreement = (sorted_y[1:] == sorted_y[:-1]).float().mean()
    kappa = ((agreement - chance) / (1 - chance)).clamp(0, 1)  # Cohen's, between adjacent labels
    class_means = y.bincount(weights) / y.bincount().clamp(min=1)
    return weights / class_means[y] ** float(kappa**6)  # the exponent is small unless runs are long


def compute_proximity(attribute: Tensor, target_attribute: Tensor) -> Tensor:
    """Return each row's mean of `MAX_WEIGHT_RATIO` ** -distance over the target.   -> (N,)

    The end of the range counts as many rows, so that a few blank labels change little.
    """
    sorted_values = attribute.sort().values

    def compute_levels(values: Tensor) -> Tensor:
        low, high = (torch.searchsorted(sorted_values, values, side=s) for s in ("left", "right"))
        return ((low + high) * (GRID_SIZE - 1)) // (2 * len(sorted_values))

    target_counts = compute_levels(target_attribute).bincount(minlength=GRID_SIZE).double()
    target_counts[-1] += 20 + len(attribute) / 10
    grid = torch.linspace(0, 1, GRID_SIZE, dtype=torch.float64)
    proximity = MAX_WEIGHT_RATIO ** -(grid[:, None] - grid).abs() @ target_counts
    return proximity[compute_levels(attribute)]


def validate_weights(rows: Rows, weights: Tensor, compute_losses: LossFunction) -> float:
    """Return the support for `weights`, from 0 to 1, of the fifth of the rows that weigh most.

    A linear model is fitted on the other rows, with and without the weights. The support is the
    normal CDF of the paired t statistic of their losses, with a prior for the weights.
    """
    is_held_out = weights >= weights.quantile(0.8)
    if is_held_out.all() or is_held_out.sum() < 2:
        return 1.0
    fitted, held_out = rows.select(~is_held_out), rows.select(is_held_out)
    gains = compute_losses(fitted, fitted.normalize_weights(), held_out)
    gains -= compute_losses(fitted, fitted.normalize_weights(weights[~is_held_out]), held_out)
    if gains.isnan().any():  # the model cannot be fitted on these rows
        return 1.0
    gains *= held_out.normalize_weights()
    t_statistic = gains.mean() * len(gains) ** 0.5 / gains.std().clamp(min=1e-6)
    return float(torch.special.ndtr(t_statistic / 2 + 1))
