"""From rows with any pattern of labels to a predictor, of classes or of numbers.

1. The target type fits its *candidates* on the source, and gives them prior weights.
2. *Late* labels, those among the unlabelled rows, weight the candidates (stacking).
3. A Gaussian process over the attribute and the inputs corrects what is left (`residual`).
4. Where labels are dense, a *local* teacher that gets the attribute as an input takes over.

Shapes: N counts rows, D columns, K outputs and J candidates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Rows, State, shuffle_indices
from .classification import ClassPredictor, ClassTarget
from .layout import Layout
from .predictor import Predictor
from .regression import NumberPredictor, NumberTarget
from .residual import draw_frequencies, fit_residual_model

STACKING_RIDGE = 2.0  # towards the prior weights, in units of squared error
HALF_SHARE_LOCAL_ROWS = 90  # a period with this many labels gives the local teacher half its share
MAX_LOCAL_SHARE = 0.75
MIN_COVERED_FRACTION = 2 / 3
SCALE_SAMPLE_SIZE = 1000  # rows that set the length scales of the residual model

Target = ClassTarget | NumberTarget


class Fit(NamedTuple):
    predictor: Predictor
    decision: str  # one sentence: the candidates that it relies on, and the evidence
    domain_order: list[int]  # the domain indices along the attribute, estimated if it is unknown


@torch.no_grad()
def fit_predictor(
    rows: Rows,
    target: Target,
    held_out: Rows | None = None,
    outage_inputs: Tensor | None = None,
    seed: int = 0,
) -> Fit:
    """Fit on the CPU, without using or changing any global random state.

    Args:
        rows: the training rows, with at least two labelled classes or one labelled number.
        held_out: other labelled rows, to calibrate probabilities on.
        outage_inputs: indices of the inputs that some rows lack. The last input then marks those
            rows with 1, and they get a second model, which never sees these inputs.
    """
    if outage_inputs is None or not len(outage_inputs):
        return run_stages(rows, target, held_out, seed)
    complete_rows = rows.select((target.list_strata(rows.y) >= 0) | (rows.x[:, -1] == 0))
    fit = run_stages(complete_rows, target, held_out, seed)
    mask = torch.ones(rows.x.shape[1]).index_fill(0, outage_inputs, 0)
    masked_held_out = held_out and replace(held_out, x=held_out.x * mask)
    fallback = run_stages(replace(rows, x=rows.x * mask), target, masked_held_out, seed)
    fit.predictor.fallback = fallback.predictor
    fit.predictor.register_buffer("fallback_mask", mask)
    return fit._replace(decision=f"{fit.decision} For rows in an outage: {fallback.decision}")


def restore_predictor(state: State) -> Predictor:
    """Return the predictor whose `state_dict` is `state`."""
    return NumberPredictor(state) if "target_scale" in state else ClassPredictor(state)


def run_stages(rows: Rows, target: Target, held_out: Rows | None, seed: int) -> Fit:
    strata = target.list_strata(rows.y)
    layout = Layout(rows, strata, target.has_aligned_cells, seed)
    predictor, decision = target.fit_candidates(layout, held_out)
    if len(layout.late_rows):
        decision = adapt_to_late_rows(predictor, layout)
    if outlier_count := int(((strata >= 0) & ~layout.is_labelled).sum()):
        decision += f" Labels ignored as outliers: {outlier_count}."
    predictor.drop_unused_candidates()
    add_local_teacher(predictor, layout, target)
    return Fit(predictor, decision, layout.domain_ranks.argsort().tolist())


def adapt_to_late_rows(predictor: Predictor, layout: Layout) -> str:
    """Fit the stack, the residual model and the calibration. Return the decision."""
    late, cells = layout.rows.select(layout.late_rows), layout.cells[layout.late_rows]
    row_weights = late.normalize_weights()
    effective_count = float(row_weights.sum() ** 2 / row_weights.square().sum())
    strength = effective_count**2 / (effective_count**2 + predictor.half_strength_count**2)
    predictions = predictor.predict_candidates(late.x, cells)
    targets = predictor.encode_labels(late.y, predictions.shape[1])
    prior = predictor.candidate_weights
    offset, error_unit, row_weights = predictor.model_errors(
        targets - predictions @ prior, row_weights
    )
    targets = targets - offset
    weights = fit_stacking_weights(predictions, targets, prior, row_weights / error_unit)
    predictor.set_candidate_weights(prior.lerp(weights, strength))
    p = predictions @ predictor.candidate_weights

    sample = shuffle_indices(len(layout.cells), layout.seed)[:SCALE_SAMPLE_SIZE]
    sample_x = layout.rows.x[sample]
    sample_p = predictor.predict_stack(sample_x, layout.cells[sample])
    frequencies = draw_frequencies(
        sample_x, sample_p, predictor.importances, predictor.feature_length_scale, layout.seed
    )
    positions = predictor.positions
    predictor.residual, leave_one_out = fit_residual_model(
        late.x, p, targets, row_weights, cells, positions, frequencies, strength, error_unit
    )
    predictor.residual.offsets += offset
    source_fractions = layout.cells.bincount(layout.is_source.float()) / layout.cells.bincount()
    predictor.register_buffer("is_corrected", (source_fractions < 2 / 3).index_fill(0, cells, True))
    corrected = predictor.apply_correction(p, leave_one_out + offset)
    predictor.fit_calibration(corrected, late.y, row_weights, strength)

    scores = [predictor.format_score(candidate_p, late.y) for candidate_p in predictions.unbind(2)]
    return (
        f"Chose {predictor.describe_candidates(scores)} on {len(late.y)} late labels; with the "
        f"residual model, their leave-one-out {predictor.metric_name} is "
        f"{predictor.format_score(corrected, late.y)}."
    )


def fit_stacking_weights(
    predictions: Tensor, targets: Tensor, prior: Tensor, row_weights: Tensor
) -> Tensor:
    """Non-negative least squares with a ridge towards `prior`.

    predictions: (N, K, J), targets: (N, K), prior: (J,), row_weights: (N,).   -> (J,)
    """
    from scipy.optimize import nnls

    factors = row_weights.sqrt()[:, None]
    predictions, targets = predictions * factors[..., None], targets * factors
    penalty = STACKING_RIDGE**0.5
    matrix = np.vstack([predictions.flatten(0, 1), penalty * np.eye(len(prior))])
    weights = nnls(matrix, np.concatenate([targets.flatten(), penalty * prior]))[0]
    return F.normalize(torch.from_numpy(weights).float(), p=1, dim=0)


def add_local_teacher(predictor: Predictor, layout: Layout, target: Target) -> None:
    """Fit it if labels span several periods, other than a source that only serves later rows.

    Each labelled row is weighted by the rows of its period that it represents. The last cell also
    stands for the future, which the order of dense labels would mislead, so only late rows count
    there.
    """
    periods, is_labelled = layout.periods, layout.is_labelled
    labelled_periods = periods[is_labelled].unique()
    is_covered = torch.isin(periods, labelled_periods).float().mean() > MIN_COVERED_FRACTION
    if len(labelled_periods) < 2 or not (is_covered or len(layout.late_rows)):
        return
    labelled = layout.rows.select(is_labelled)
    labelled_counts = periods.bincount(is_labelled.float())
    weights = (periods.bincount() / labelled_counts)[periods[is_labelled]]
    weights, cells = labelled.normalize_weights(weights), layout.cells[is_labelled]
    predictor.local = target.fit_local_teacher(predictor, labelled, cells, weights, layout.seed)
    counts = labelled_counts[predictor.periods]
    counts[-1] = (periods[layout.late_rows] == predictor.periods[-1]).sum()
    shares = counts / (counts + HALF_SHARE_LOCAL_ROWS)
    predictor.register_buffer("local_shares", shares.clamp(max=MAX_LOCAL_SHARE))
