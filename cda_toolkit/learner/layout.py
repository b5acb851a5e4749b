"""Where the rows lie along the attribute: cells, periods, the source, late labels and recency.

Shapes: N and M count rows, and D columns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .base import Rows, State, shuffle_indices
from .predictor import find_cells
from .pseudo_labels import order_domains, sample_rows

MAX_CELL_COUNT = 256
MIN_PERIOD_ROWS = 30
MAX_LATE_ROWS = 400  # the residual model's cost is cubic in them

MAX_WEIGHT_RATIO = 64  # between the labelled rows nearest to the target and the furthest
GRID_SIZE = 129  # quantiles are rounded to this many levels
MAX_VALIDATION_ROWS = 4000

# (fitted rows, their weights, held-out rows) -> a linear model's loss in each held-out row
LossFunction = Callable[[Rows, Tensor, Rows], Tensor]


class Layout:
    """Divides `rows` by their position along the attribute."""

    def __init__(self, rows: Rows, strata: Tensor, has_aligned_cells: bool, seed: int) -> None:
        """`strata` (N,) is -1 in the unlabelled rows. `build_grid` gets `has_aligned_cells`."""
        self.rows = rows
        self.is_labelled = strata >= 0
        self.seed = seed
        x, domains = rows.x, rows.domains
        if rows.attribute is None:  # the estimated order guides self-training, and no model
            sample = sample_rows(strata, domains, seed)
            order = order_domains(x[sample], domains[sample], None)
        else:
            order = order_domains(x, domains, domains.bincount(rows.attribute) / domains.bincount())
        self.domain_ranks = torch.full((int(domains.max()) + 1,), len(order), dtype=torch.float64)
        self.domain_ranks[order] = torch.arange(len(order), dtype=torch.float64)
        ordering = self.domain_ranks[domains] if rows.attribute is None else rows.attribute
        self.attribute = torch.zeros_like(ordering) if rows.attribute is None else ordering
        grid_values = self.attribute * rows.is_attribute_an_input
        self.grid = build_grid(grid_values, domains, has_aligned_cells)
        self.cells = find_cells(self.grid["edges"], grid_values)
        self.periods = self.grid["periods"][self.cells]
        self.late_rows, self.is_source = select_late_rows(ordering, domains, strata, seed)
        self.is_fitted = self.is_labelled.index_fill(0, self.late_rows, False)  # by candidates

    def discard_labels(self, indices: Tensor) -> None:
        """Treat the rows at `indices` as unlabelled from now on."""
        for mask in self.is_labelled, self.is_source, self.is_fitted:
            mask[indices] = False
        self.late_rows = self.late_rows[self.is_labelled[self.late_rows]]


def build_grid(attribute: Tensor, domains: Tensor, has_aligned_cells: bool = False) -> State:
    """Cut `attribute` (N,), in float64, into equal-frequency cells, and group them into periods.

    A period is one of the `domains` (N,), or a few small ones. With `has_aligned_cells`, a cell
    also ends wherever a domain does. The result is the buffers of `Predictor` that describe cells.
    """
    values = attribute.unique()
    if len(values) > MAX_CELL_COUNT:
        ranks = torch.linspace(0, len(attribute) - 1, MAX_CELL_COUNT + 1, dtype=torch.float64)
        tops = attribute.sort().values[ranks[1:-1].long()].unique()
        if has_aligned_cells:
            ends = attribute.new_full((int(domains.max()) + 1,), values[0])
            tops = torch.cat([tops, ends.scatter_reduce(0, domains, attribute, "amax")]).unique()
        top_indices = torch.searchsorted(values, tops[tops < values[-1]])
    else:
        top_indices = torch.arange(len(values) - 1)
    edges = (values[top_indices] + values[top_indices + 1]) / 2
    cells = find_cells(edges, attribute)
    counts = cells.bincount(minlength=len(edges) + 1)
    ranks = counts.cumsum(0) - counts / 2
    positions = 1 - (ranks[-1] - ranks) / (ranks[-1] - ranks[0]).clamp(min=1)

    cell_domains = torch.zeros_like(counts).scatter_reduce(0, cells, domains, "amax").tolist()
    periods = torch.zeros_like(counts)
    start = 0  # the first cell of the current period
    for cell in range(1, len(counts)):
        has_rows = min(counts[start:cell].sum(), counts[cell:].sum()) >= MIN_PERIOD_ROWS
        if cell_domains[cell] != cell_domains[cell - 1] and has_rows:
            periods[cell:] += 1
            start = cell
    return {"edges": edges, "positions": positions.float(), "periods": periods}


def find_source_range(attribute: Tensor, is_labelled: Tensor) -> Tensor:
    """Return a mask (N,) of the rows in the interval where labels are most in excess.

    That interval is the maximum subarray of the labelled fraction minus its mean.
    """
    indices = attribute.unique(return_inverse=True)[1]
    excess = indices.bincount(is_labelled.double() - is_labelled.double().mean() + 1e-9)
    sums = torch.cat([excess.new_zeros(1), excess.cumsum(0)])
    lowest = sums.cummin(0)
    end = (sums - lowest.values).argmax()
    return (indices >= lowest.indices[end]) & (indices < end)


def select_late_rows(
    attribute: Tensor, domains: Tensor, y: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the indices of the late rows, and a mask (N,) of the source's rows.

    Late rows are labelled rows outside the source. No candidate is fitted on them, so they show how
    each does on the unlabelled rows. If there are too many, the others join the source, and only
    rows among unlabelled ones can still show that. If labels are as dense outside the source as in
    it, no row is late.
    """
    is_labelled = y >= 0
    is_in_source = find_source_range(attribute, is_labelled)
    is_late = is_labelled & ~is_in_source
    source_count = int((is_labelled & is_in_source).sum())
    density_ratio = (
        is_late.sum() / (~is_in_source).sum().clamp(min=1) * is_in_source.sum() / source_count
    )
    unlabelled_count = int((~is_labelled).sum())
    max_count = min(MAX_LATE_ROWS, int(source_count * (1 - density_ratio)), unlabelled_count // 2)
    if is_late.sum() > max_count:
        labelled_fractions = domains.bincount(is_labelled.float()) / domains.bincount()
        is_late &= labelled_fractions[domains] < 2 / 3
    if len(y[is_labelled & ~is_late].unique()) < 2:
        is_late[:] = False
    rows = is_late.nonzero()[:, 0]
    return rows[shuffle_indices(len(rows), seed)[:max_count]], is_labelled & ~is_late


def fit_recency_weights(
    rows: Rows, attribute: Tensor, target_attribute: Tensor, compute_losses: LossFunction, seed: int
) -> Tensor:
    """Return weights (N,) in float64, of any scale, that favour the `rows` near the target.

    The target is the unlabelled rows, at `target_attribute` (M,), and the end of the range.
    Distance is the fraction of `rows` in between, so the unit of `attribute` (N,) is irrelevant.
    """
    proximity = compute_proximity(attribute, target_attribute)
    sample = shuffle_indices(len(attribute), seed)[:MAX_VALIDATION_ROWS]
    return proximity ** validate_weights(rows.select(sample), proximity[sample], compute_losses)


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
