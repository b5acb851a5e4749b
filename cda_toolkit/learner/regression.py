"""How numbers are learned: the labels' scale, outliers, the candidates and their prior weights.

A linear model follows a drift of the inputs that trees cannot, or extrapolates wrongly. Forward
validation tells which: the candidates are first fitted without the last third of the source.

Shapes: N counts rows, D columns and J candidates.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from .base import FittedModule, Rows, State, select_state, shuffle_indices
from .layout import Layout, fit_recency_weights
from .linear import RidgeModel, fit_ridge
from .predictor import Predictor
from .trees import MAX_BIN_COUNT, BoostedTrees, ExtraTrees, fit_boosted_regressor, fit_extra_trees

ITERATIONS_PER_TREE = 3  # of boosting, for each tree in one of the two forests

# Standardised labels are multiples of this, so that rounding errors, which depend on the target's
# unit, do not decide between the splits of a tree.
LABEL_RESOLUTION = 2**-12
ERROR_UNIT_FACTOR = 5  # times the variance, so the prior weights count as about ten late labels
TAIL_FACTOR = 3.75  # mean absolute deviations, which is three standard deviations of a Gaussian

PRIOR_WEIGHTS = 0.3, 0.1, 0.3, 0.3  # in the order of `NumberPredictor.candidate_types`
ERROR_EXPONENT = 8  # a candidate's weight is divided by this power of its forward RMSE
MAX_VALIDATION_ROWS = 2000
MAX_LOCAL_ITERATION_COUNT = 70  # sparse labels need fewer
TREE_COUNT = 13  # in each of two forests
VALIDATION_TREE_COUNT = 5
OUTLIER_FACTOR = 5


class RidgeWithTrees(RidgeModel):
    """Extra trees or boosted trees that get the ridge model's prediction as their last column."""

    linear_share: Tensor  # (): 1 if the trees predict that model's residuals, and 0 if the labels

    def __init__(self, state: State) -> None:
        super().__init__(state)
        tree_type = BoostedTrees if "trees.left_masks" in state else ExtraTrees
        self.trees = tree_type(select_state(state, "trees"))

    def forward(self, x: Tensor) -> Tensor:
        scores = super().forward(x)
        return self.linear_share * scores + self.trees(torch.cat([x, scores], 1))


class NumberPredictor(Predictor):
    """Its outputs are values (N, 1) in float64, in the target's unit."""

    candidate_types: ClassVar = {
        "boosted_trees": BoostedTrees,
        "linear": RidgeModel,
        "linear_with_trees": RidgeWithTrees,
        "extra_trees": RidgeWithTrees,
    }
    local_type = RidgeWithTrees
    half_strength_count = 2
    feature_length_scale = 1.1
    metric_name = "RMSE"

    target_offset: Tensor  # (), in float64: the value of the standardised number 0
    target_scale: Tensor  # (), in float64; it may be negative

    def model_errors(self, errors: Tensor, weights: Tensor) -> tuple[Tensor, float, Tensor]:
        """A mean error that is large beside the spread is an offset. The tails weigh less."""
        mean = weights @ errors / len(errors)
        deviations = (errors - mean)[:, 0].abs() + LABEL_RESOLUTION
        variance = float(weights @ deviations.square()) / len(errors)
        offset = mean * mean.square() / (mean.square() + 4 * variance)
        tail_factors = (TAIL_FACTOR * deviations.mean() / deviations).clamp(max=1).square()
        return offset, ERROR_UNIT_FACTOR * variance, weights * tail_factors

    def convert_to_outputs(self, p: Tensor) -> Tensor:
        return p.double() * self.target_scale + self.target_offset

    def encode_labels(self, y: Tensor, output_count: int = 1) -> Tensor:
        standardised = (y[:, None] - self.target_offset.cpu()) / self.target_scale.cpu()
        return ((standardised / LABEL_RESOLUTION).round() * LABEL_RESOLUTION).float()

    def format_score(self, p: Tensor, y: Tensor) -> str:
        return f"{(self.convert_to_outputs(p)[:, 0] - y).square().mean().sqrt():.3g}"

    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_labels(activated[:, 0]), torch.ones(len(activated))


class NumberTarget:
    """Labels are float64 in the target's own unit, and NaN marks an unlabelled row."""

    has_aligned_cells = True  # a cell with rows from both sides of a shift has unbounded errors

    def list_strata(self, y: Tensor) -> Tensor:
        """Return the groups (N,) that a sample of the labels must cover, or -1 if unlabelled.

        Labelled rows alternate between two groups, so a source needs any two rows.
        """
        is_labelled = ~y.isnan()
        return (is_labelled.cumsum(0) % 2).where(is_labelled, -1)

    def fit_candidates(self, layout: Layout, held_out: Rows | None) -> tuple[Predictor, str]:
        """Return a predictor with the source's candidates, and the decision on their weights.

        The labels that are outliers are discarded from `layout`.
        """
        y, seed = layout.rows.y, layout.seed
        indices = layout.is_fitted.nonzero()[:, 0]
        layout.discard_labels(indices[find_outliers(y[indices])])
        scaling = fit_label_scaling(y[layout.is_fitted], y[layout.is_labelled])
        predictor = NumberPredictor({**layout.grid, **scaling})

        order = shuffle_indices(len(y), seed)  # breaks ties in the attribute
        order = order[layout.is_fitted[order]]
        indices = order[layout.attribute[order].argsort(stable=True)]
        source = replace(layout.rows.select(indices), y=predictor.encode_labels(y[indices])[:, 0])
        attribute, target_attribute = layout.attribute[indices], layout.attribute[~layout.is_fitted]
        weights = fit_recency_weights(source, attribute, target_attribute, compute_losses, seed)
        weights = source.normalize_weights(weights)
        candidates, importances = fit_regressors(source.x, source.y, weights, TREE_COUNT, seed)
        predictor.candidates.update(candidates)
        predictor.register_buffer("importances", importances)

        errors = compute_forward_errors(source, seed)
        shares = torch.tensor(PRIOR_WEIGHTS) * (errors.min() / errors) ** ERROR_EXPONENT
        predictor.set_candidate_weights(shares)

        if len(late := layout.late_rows):  # a shift of all late labels is not an outlier
            p = predictor.predict_stack(layout.rows.x[late], layout.cells[late])
            late_errors = (predictor.encode_labels(y[late]) - p)[:, 0]
            references = torch.stack([-errors.min(), errors.min()])  # in case there is one label
            layout.discard_labels(late[find_outliers(torch.cat([references, late_errors]))[2:]])
        scores = [f"{error * predictor.target_scale.abs():.3g}" for error in errors]
        choice = predictor.describe_candidates(scores)
        return predictor, f"Chose {choice} on the last third of the source."

    def fit_local_teacher(
        self, predictor: Predictor, rows: Rows, cells: Tensor, weights: Tensor, seed: int
    ) -> FittedModule:
        """Return boosted trees on a ridge model, and set the `local_offsets` of `predictor`.

        Those are each period's mean error, since a shift in a few rows cannot fill a tree's leaf.
        """
        y, periods = predictor.encode_labels(rows.y, 1)[:, 0], predictor.periods[cells]
        errors = y - predictor.predict_stack(rows.x, cells)[:, 0]
        period_count = int(predictor.periods[-1]) + 1
        sums, totals = (periods.bincount(w, period_count) for w in (weights * errors, weights))
        offsets = (sums / totals).nan_to_num()[predictor.periods]
        predictor.register_buffer("local_offsets", offsets)
        typical_count = int(periods.unique(return_counts=True)[1].median())
        iteration_count = min(15 + typical_count // 5, MAX_LOCAL_ITERATION_COUNT)
        order = cells.argsort(stable=True)
        inputs = predictor.append_positions(rows.x[order], cells[order])
        step = 1 / (MAX_BIN_COUNT - 1)  # a column with more levels would get far fewer bins
        inputs[:, -1] = (inputs[:, -1] / step).round() * step
        y, weights = (y - offsets[cells])[order], weights[order]
        linear, inputs, residuals = fit_ridge_stage(inputs, y, weights)
        trees = fit_boosted_regressor(inputs, residuals, weights, iteration_count, seed)
        return stack_trees(linear, 1.0, trees)


def find_outliers(values: Tensor) -> Tensor:
    """Return a mask of the values (N,) that are far further from the median than all but a few.

    The reference is the tail itself, not the bulk, so that a heavy tail has almost no outliers.
    """
    deviations = (values - np.median(values.numpy())).abs()
    tail = deviations[deviations > 0].sort(descending=True).values
    rank = 1 + len(tail) // 100
    limit = OUTLIER_FACTOR * tail[rank] if rank < len(tail) else torch.inf
    return deviations > limit


def fit_label_scaling(source_y: Tensor, all_y: Tensor) -> State:
    """Return the offset and the scale that standardise `source_y`, or `all_y` if it is constant.

    The scale has the sign of the first large deviation, so that y and -y give the same model.
    """
    y = source_y if source_y.min() < source_y.max() else all_y
    offset = y[0] + (y - y[0]).mean()
    deviations = y - offset
    largest = deviations.abs().max()
    if not largest:
        return {"target_offset": offset, "target_scale": torch.ones_like(offset)}
    scale = largest * (deviations / largest).square().mean().sqrt()  # without overflow
    sign = deviations[deviations.abs() > 0.9 * scale][0].sign()
    return {"target_offset": offset, "target_scale": sign * scale}


def compute_losses(fitted: Rows, weights: Tensor, held_out: Rows) -> Tensor:
    """Return the squared error in each row of `held_out` of a ridge regression on `fitted`."""
    return (fit_ridge(fitted.x, fitted.y, weights)(held_out.x)[:, 0] - held_out.y).square()


def compute_forward_errors(source: Rows, seed: int) -> Tensor:
    """Return each candidate's RMSE (J,) on the last third of `source`, if fitted on the rest."""
    row_count = len(source.y)
    if row_count < 2:
        return torch.ones(len(PRIOR_WEIGHTS))
    sample = shuffle_indices(row_count, seed)[:MAX_VALIDATION_ROWS].sort().values
    early, late = map(source.select, sample.tensor_split([2 * len(sample) // 3]))
    candidates, _ = fit_regressors(
        early.x, early.y, early.normalize_weights(), VALIDATION_TREE_COUNT, seed
    )
    errors = torch.cat([model(late.x) for model in candidates.values()], 1) - late.y[:, None]
    return (late.normalize_weights() @ errors.square() / len(errors)).sqrt() + 1e-6


def fit_regressors(
    x: Tensor, y: Tensor, weights: Tensor, tree_count: int, seed: int
) -> tuple[dict[str, FittedModule], Tensor]:
    """Return the candidates and each column's importance (D,), for rows in attribute order."""
    linear, inputs, residuals = fit_ridge_stage(x, y, weights)
    residual_trees, _ = fit_extra_trees(inputs, residuals, 1, weights, tree_count, seed)
    label_trees, importances = fit_extra_trees(inputs, y, 1, weights, tree_count, seed + 1)
    iteration_count = ITERATIONS_PER_TREE * tree_count
    candidates = {
        "boosted_trees": fit_boosted_regressor(x, y, weights, iteration_count, seed),
        "linear": linear,
        "linear_with_trees": stack_trees(linear, 1.0, residual_trees),
        "extra_trees": stack_trees(linear, 0.0, label_trees),
    }
    return candidates, importances[:-1]


def fit_ridge_stage(x: Tensor, y: Tensor, weights: Tensor) -> tuple[RidgeModel, Tensor, Tensor]:
    """Return a ridge model, x with its prediction as the last column, and its residuals (N,)."""
    linear = fit_ridge(x, y, weights)
    scores = linear(x)
    return linear, torch.cat([x, scores], 1), y - scores[:, 0]


def stack_trees(linear: RidgeModel, linear_share: float, trees: FittedModule) -> RidgeWithTrees:
    state = linear.state_dict() | trees.state_dict(prefix="trees.")
    return RidgeWithTrees(state | {"linear_share": torch.tensor(linear_share)})
