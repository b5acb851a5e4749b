"""Scale raw rows of numbers and category codes into a network's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .dataset import Columns

MAX_COLUMNS = 20_000
KNOT_COUNT = 129  # quantiles stored for each numeric column
STANDARD_KNOT_COUNT = 10  # for a column that is scaled linearly
SAMPLE_CELL_COUNT = 2**22  # approximate size of the sample that a scaler is fitted on
MIN_SAMPLE_ROW_COUNT = 2048
CHUNK_CELL_COUNT = 2**17  # cells scaled at once, so that float64 temporaries fit in the CPU cache


class Scaler(nn.Module):
    """Map raw rows to inputs: scaled numbers, missing-value indicators and one-hot categories.

    A numeric column is interpolated linearly from `knots` to `scores`, and clamped at both ends.
    The constructor takes the buffers by name, and an absent one is empty. The names are
    checkpoint keys.

    If the schema has outage columns, the last input is 1 in a row that lacks any of them.
    """

    numbers: Tensor  # (C,): indices of the numeric columns
    knots: Tensor  # (C, K): ascending raw values of each numeric column
    scores: Tensor  # (C, K): the scaled value at each knot
    gaps: Tensor  # (M,): indices of the columns that have a missing-value indicator
    coded: Tensor  # (V,): the column index of each one-hot input
    codes: Tensor  # (V,): the category code of each one-hot input
    stuck_values: Tensor  # (width,): the value that counts as missing in each column, or NaN
    outage_columns: Tensor  # (O,): indices of the columns that had an outage
    outage_minima: Tensor  # (O,): the lowest value of each that is not missing
    outage_inputs: Tensor  # indices of the inputs that derive from those columns, and of the last

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in "numbers", "knots", "scores", "gaps", "coded", "codes":
            self.register_buffer(name, state.get(name, torch.zeros(0, dtype=torch.long)))
        for name in "stuck_values", "outage_columns", "outage_minima", "outage_inputs":
            buffer = state.get(name, torch.zeros(0, dtype=torch.long))
            self.register_buffer(name, buffer, persistent=name in state)  # older states lack them
        self.has_outages = len(self.outage_columns) > 0
        self.output_count = len(self.numbers) + len(self.gaps) + len(self.coded) + self.has_outages

    def forward(self, raw: Tensor) -> Tensor:
        """Scale `raw`, in which NaN is a missing value.   (N, width) -> (N, output_count)"""
        columns = raw.T  # a table is stored by column, so this selects contiguous memory
        if self.has_outages:
            columns = columns.masked_fill(columns == self.stuck_values[:, None], torch.nan)
        x = columns.index_select(0, self.numbers).double()
        x = x.clamp(self.knots[:, :1], self.knots[:, -1:])
        segments = torch.searchsorted(self.knots[:, 1:-1].contiguous(), x.contiguous())
        fraction = x - self.knots.gather(1, segments)
        fraction.div_(self.knots.diff().gather(1, segments))
        low = self.scores.gather(1, segments)
        high = self.scores[:, 1:].gather(1, segments)
        scaled = low.lerp(high, fraction.float().nan_to_num_())  # equal knots give 0 / 0
        scaled.masked_fill_(x.isnan(), 0)
        is_missing = columns.index_select(0, self.gaps).isnan()
        one_hot = columns.index_select(0, self.coded) == self.codes[:, None]
        inputs = [scaled.T, is_missing.T, one_hot.T]
        if self.has_outages:
            is_present = columns.index_select(0, self.outage_columns) >= self.outage_minima[:, None]
            inputs.append(~is_present.all(0)[:, None])
        return torch.cat(inputs, 1)


def sample_rows(row_indices: Tensor, width: int) -> Tensor:
    """Return a deterministic sample of `row_indices`, sized for a table of `width` columns."""
    order = torch.randperm(len(row_indices), generator=torch.Generator().manual_seed(0))
    sample_size = max(MIN_SAMPLE_ROW_COUNT, SAMPLE_CELL_COUNT // max(width, 1))
    return row_indices[order[:sample_size]]


def fit_column_scaler(
    raw: Tensor,
    schema: Columns,
    source_rows: Tensor,
    training_rows: Tensor,
    compute_scores: Callable[[np.ndarray], tuple[Tensor, Tensor]],
) -> Scaler:
    """Return a scaler for a table's numeric and categorical columns.

    Inputs are ordered by column name, so they do not depend on the order of the file's columns.
    A numeric column of `raw` (N, width) that is constant in `source_rows` gets no scaled input, and
    one with a missing value in them gets an indicator. `compute_scores` estimates each scale from
    `training_rows`, which are the sources and the probes.
    """
    indices: dict[str, list[int]] = {"numbers": [], "gaps": [], "coded": [], "codes": []}
    knots, scores = [], []
    sampled_rows = sample_rows(training_rows, schema.width)
    names = list(schema.columns)
    outages = [schema.types.get(name, {}).get("outage", {}) for name in names]
    stuck_values = np.array([outage.get("stuck_value") for outage in outages], float)
    for index in sorted(range(schema.width), key=lambda i: (names[i].casefold(), names[i])):
        categories = schema.columns[names[index]]
        if categories is not None:
            indices["coded"] += [index] * len(categories)
            indices["codes"] += range(len(categories))
            continue

        column = raw[:, index].numpy()
        if not np.isnan(stuck_values[index]):
            column = np.where(column == stuck_values[index], np.nan, column)
        source_values = column[source_rows.numpy()]
        if np.isnan(source_values).any():
            indices["gaps"].append(index)
        source_values = source_values[np.isfinite(source_values)]
        if not len(source_values) or source_values.min() == source_values.max():
            continue
        sample = np.append(column[sampled_rows.numpy()], [source_values.min(), source_values.max()])
        column_knots, column_scores = compute_scores(sample[np.isfinite(sample)])
        indices["numbers"].append(index)
        knots.append(column_knots)
        scores.append(column_scores)

    state = {name: torch.tensor(values, dtype=torch.long) for name, values in indices.items()}
    state["knots"] = torch.stack(knots) if knots else raw.new_zeros(0, KNOT_COUNT)
    state["scores"] = torch.stack(scores) if scores else torch.zeros(0, KNOT_COUNT)
    if any(outages):
        columns = torch.tensor([index for index, outage in enumerate(outages) if outage])
        input_columns = torch.cat([state["numbers"], state["gaps"], state["coded"], columns[:1]])
        is_categorical = torch.isin(columns, state["coded"])
        state["stuck_values"] = torch.from_numpy(stuck_values)
        state["outage_columns"] = columns
        state["outage_minima"] = torch.where(is_categorical, 0, -torch.inf).double()
        state["outage_inputs"] = torch.isin(input_columns, columns).nonzero()[:, 0]
    return Scaler(state)


def compute_normal_scores(sample: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `KNOT_COUNT` quantiles of `sample`, and the normal score of each one's mid-rank.

    A sample of two distinct values has the scores 0 and 1 instead.
    """
    values = torch.from_numpy(np.sort(sample))  # faster than torch.sort
    knots = values[torch.linspace(0, len(values) - 1, KNOT_COUNT).round().long()]
    if len(values.unique_consecutive()) == 2:
        return knots, (knots > knots[0]).float()
    rank_sums = torch.searchsorted(values, knots) + torch.searchsorted(values, knots, right=True)
    scores = torch.special.ndtri(rank_sums / (2 * len(values)))
    return knots, scores + compute_cluster_offsets(knots)


def compute_cluster_offsets(knots: Tensor) -> Tensor:
    """Return score offsets that keep clusters of values apart.   (KNOT_COUNT,) -> (KNOT_COUNT,)

    A quantile transform alone would remove the empty interval between two clusters. An interval
    between knots counts as empty if it is over four times as long as most intervals near it. It
    then raises the scores above it by up to 2. The median's offset is 0.
    """
    values = knots.numpy()  # NumPy has less overhead, and this runs for each column
    intervals = np.diff(values)
    if np.count_nonzero(intervals) < KNOT_COUNT // 2:  # in a discrete column, all would be empty
        return torch.zeros(KNOT_COUNT)
    tail = KNOT_COUNT // 6 - 1  # the knot at the 16th percentile
    robust_deviation = (values[-1 - tail] - values[tail]) / 2
    padded = np.pad(intervals, 8, constant_values=np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, 17)
    typical_intervals = np.sort(windows)[:, -4]
    excess = ((intervals - 4 * typical_intervals) / robust_deviation).clip(0, 1)
    offsets = np.append(0, 2 * excess.cumsum())
    return torch.from_numpy(offsets - offsets[KNOT_COUNT // 2]).float()


def compute_standard_scores(sample: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return evenly spaced knots, and scores that standardise `sample` linearly between them.

    The knots span three times the range of the central 99% of the distinct values, so an outlier
    is clamped. They are several, so that float32 interpolation keeps the precision of the scores.
    A sample of two distinct values has the scores 0 and 1 at these values instead.
    """
    distinct = np.unique(sample)
    trimmed_count = (len(distinct) > 4) + len(distinct) // 200
    low, high = distinct[trimmed_count], distinct[-1 - trimmed_count]
    steps = np.linspace(-1, 2, STANDARD_KNOT_COUNT)
    knots = low + (high - low) * steps
    if len(distinct) > 2:
        fractions = (sample.clip(knots[0], knots[-1]) - low) / (high - low)
        steps = (steps - fractions.mean()) / fractions.std()
    return torch.from_numpy(knots), torch.from_numpy(steps).float()


def fit_standard_scaler(embeddings: Tensor) -> Scaler:
    """Return a scaler that standardises each dimension of `embeddings` (N, width).

    It clamps values at six standard deviations, and drops the constant dimensions.
    """
    deviation, mean = torch.std_mean(embeddings.double(), 0, correction=0)
    indices = deviation.nonzero()[:, 0]
    limits = torch.tensor([-6.0, 6.0])
    knots = (mean[:, None] + limits * deviation[:, None])[indices]
    return Scaler({"numbers": indices, "knots": knots, "scores": limits.repeat(len(indices), 1)})


@dataclass(frozen=True)
class ScaledRows:
    """A lazy view of `raw` (N, width): indexing with (B,) row indices gives (B, output_count)."""

    raw: Tensor
    scaler: Scaler

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, indices: Tensor) -> Tensor:
        chunk_size = max(16, CHUNK_CELL_COUNT // self.scaler.output_count)
        scaled = torch.empty(len(indices), self.scaler.output_count, dtype=torch.float32)
        chunks = zip(indices.split(chunk_size), scaled.split(chunk_size), strict=True)
        for chunk_indices, chunk in chunks:
            chunk.copy_(self.scaler(self.raw[chunk_indices]))
        return scaled


def read_embeddings(path: Path) -> Tensor:
    """Return the .npy file at `path` as finite float32 values (N, width), or raise a ValueError."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is corrupt, or is not a .npy file of numbers") from error
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not 0 < array.shape[1] <= MAX_COLUMNS:
        raise ValueError(
            f"{path} has dtype {array.dtype} and shape {array.shape}; expected numbers of shape "
            f"(samples, width), with a width from 1 to {MAX_COLUMNS:,}"
        )
    return check_finite(torch.from_numpy(np.array(array, np.float32)), str(path))


def check_finite(embeddings: Tensor, name: str) -> Tensor:
    """Return `embeddings` (N, width), or raise a ValueError with `name` if a row is not finite."""
    invalid_rows = (~embeddings.isfinite().all(1)).nonzero()[:, 0].tolist()
    if invalid_rows:
        raise ValueError(
            f"row {invalid_rows[0] + 1} of {name} has NaN or infinity; expected finite numbers"
        )
    return embeddings
