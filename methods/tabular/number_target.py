"""How numbers are learned: the labels' scale, outliers, and the candidates' prior weights.

A linear model follows a drift of the inputs that trees cannot, or extrapolates wrongly. Forward
validation tells which: the candidates are first fitted without the last third of the source.

Shapes: N counts rows and J candidates.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .layout import Layout
from .number_predictor import NumberPredictor
from .predictor import Predictor
from .recency import fit_recency_weights
from .regression import fit_boosted_ridge, fit_regressors
from .ridge import fit_ridge
from .rows import Rows
from .stacking import drop_small_weights
from .state import FittedModule, State
from .trees import MAX_BIN_COUNT

PRIOR_WEIGHTS = 0.3, 0.1, 0.3, 0.3  # in the order of `NumberPredictor.candidate_types`
ERROR_EXPONENT = 8  # a candidate's weight is divided by this power of its forward RMSE
MAX_VALIDATION_ROWS = 2000
MAX_LOCAL_ITERATION_COUNT = 70  # sparse labels need fewer
TREE_COUNT = 13  # in each of two forests
VALIDATION_TREE_COUNT = 5
OUTLIER_FACTOR = 5


@dataclass(frozen=True)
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
        predictor = NumberPredictor({**vars(layout.grid), **scaling})

        indices = layout.sort_rows(layout.is_fitted)
        source = replace(layout.rows.select(indices), y=predictor.encode_labels(y[indices])[:, 0])
        attribute, target_attribute = layout.attribute[indices], layout.attribute[~layout.is_fitted]
        weights = fit_recency_weights(source, attribute, target_attribute, compute_losses, seed)
        weights = source.normalize_weights(weights)
        candidates, importances = fit_regressors(source.x, source.y, weights, TREE_COUNT, seed)
        predictor.candidates.update(candidates)
        predictor.register_buffer("importances", importances)

        errors = compute_forward_errors(source, seed)
        shares = torch.tensor(PRIOR_WEIGHTS) * (errors.min() / errors) ** ERROR_EXPONENT
        predictor.register_buffer("candidate_weights", drop_small_weights(shares))
        discard_late_outliers(predictor, layout, errors.min())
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
        return fit_boosted_ridge(
            inputs, (y - offsets[cells])[order], weights[order], iteration_count, seed
        )


def find_outliers(values: Tensor) -> Tensor:
    """Return a mask of the values (N,) that are far further from the median than all but a few.

    The reference is the tail itself, not the bulk, so that a heavy tail has almost no outliers.
    """
    deviations = (values - np.median(values.numpy())).abs()
    tail = deviations[deviations > 0].sort(descending=True).values
    rank = 1 + len(tail) // 100
    limit = OUTLIER_FACTOR * tail[rank] if rank < len(tail) else torch.inf
    return deviations > limit


def discard_late_outliers(
    predictor: NumberPredictor, layout: Layout, typical_error: Tensor
) -> None:
    """Discard the late labels whose errors are outliers. A shift of all of them is not one."""
    late = layout.rows.select(layout.late_rows)
    if len(late.y):
        p = predictor.predict_stack(late.x, layout.cells[layout.late_rows])
        errors = (predictor.encode_labels(late.y) - p)[:, 0]
        references = torch.stack([-typical_error, typical_error])  # in case there is only one label
        layout.discard_labels(layout.late_rows[find_outliers(torch.cat([references, errors]))[2:]])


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
    sample = torch.randperm(row_count, generator=torch.Generator().manual_seed(seed))
    sample = sample[:MAX_VALIDATION_ROWS].sort().values
    early, late = map(source.select, sample.tensor_split([2 * len(sample) // 3]))
    candidates, _ = fit_regressors(
        early.x, early.y, early.normalize_weights(), VALIDATION_TREE_COUNT, seed
    )
    errors = torch.cat([model(late.x) for model in candidates.values()], 1) - late.y[:, None]
    return (late.normalize_weights() @ errors.square() / len(errors)).sqrt() + 1e-6
