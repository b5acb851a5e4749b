"""Recognise identical rows, so that no row that a model trains on is also scored."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..dataset import Columns, select_held_out
from ..settings import TableSettings
from .binning import SCORED, SOURCE, TrainingTable
from .outages import MIN_RUN_LENGTH
from .schema import is_constant, parse_categories

# Repeats of a row are copies if independent columns would give fewer matches in the sources.
MAX_CHANCE_MATCHES = 0.05
MAX_GROUP_FRACTION = 0.02  # of the source rows; a larger group of chance repeats is never held out
COPIES_NOTE = "out of scoring, as they are copies of training rows"
LATE_WINDOW_SIZE = 21  # a label is late if most of this many rows around it are unlabelled


def hash_rows(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Return a 64-bit hash of each row of `columns`, each of which has `row_count` values."""
    hashes = np.zeros(row_count, np.uint64)
    for values in columns:
        canonical = np.where(np.isnan(values), np.nan, values + 0.0)  # one NaN, and no -0.0
        bits = canonical.astype(np.float64).view(np.uint64)
        hashes = (hashes ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def hash_late_rows(raw: np.ndarray, rows: TrainingTable) -> tuple[int, ...]:
    """Return the hashes of the labelled rows of `raw` (N, width) whose neighbours are unlabelled.

    Neighbours are along the attribute. A row that repeats has no hash, as a new row may equal it.
    """
    source_domains = rows.domain_indices[rows.roles == SOURCE]
    is_labelled = rows.labels.y >= 0
    is_trained = is_labelled & np.isin(rows.domain_indices, source_domains)  # or held out
    window = np.ones(LATE_WINDOW_SIZE)
    excess = np.convolve(np.where(is_labelled[rows.order], -1, 1), window)[LATE_WINDOW_SIZE // 2 :]
    late_rows = rows.order[(excess[: len(raw)] > 0) & is_trained[rows.order]]
    if not len(late_rows):
        return ()
    hashes = hash_rows(raw.T, len(raw))
    _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return tuple(hashes[late_rows[counts[groups[late_rows]] == 1]].tolist())


def select_identifying(
    rows: TrainingTable, settings: TableSettings, schema: Columns, raw: torch.Tensor
) -> list[np.ndarray]:
    """Return the columns in which identical rows agree. A stored run's hold-out depends on them."""
    if not schema.columns:  # embeddings
        return list(raw.numpy().T)
    columns = dict(zip(schema.columns, raw.numpy().T, strict=True))
    for name, categories in schema.columns.items():
        if categories:
            ids = parse_categories(rows.table.get_column(name)).values  # `raw` pools rare values
            _, counts = np.unique(ids[rows.roles == SOURCE], return_counts=True, equal_nan=False)
            if (counts > 1).any():
                columns[name] = ids
    is_unlabelled = rows.labels.y < 0
    is_checked = is_unlabelled.sum() >= MIN_RUN_LENGTH  # for a leak, in which copies may differ
    categorical_names = rows.table.resolve_names(settings.categorical)
    return [
        values
        for name, values in columns.items()
        if name in categorical_names or not (is_checked and is_constant(values[is_unlabelled]))
    ] or list(columns.values())


def classify_repeats(
    columns: Sequence[np.ndarray], is_source: np.ndarray, rows: np.ndarray, group_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks `is_copied` and `is_essential` over the row indices `rows`.

    `group_sizes` counts the source rows that are identical to each. A row is copied if its values
    are too rare to repeat by chance, as rows do in a table of a few discrete columns. A row is
    essential if holding out its group would remove a code or a category from training.
    """
    source_count = is_source.sum()
    log_match_counts = np.full(len(rows), np.log(source_count))
    is_essential = group_sizes > MAX_GROUP_FRACTION * source_count
    for values in columns:
        if (log_match_counts < np.log(MAX_CHANCE_MATCHES)).all():
            break
        distinct, counts = np.unique(values[is_source], return_counts=True)
        value_counts = counts[np.searchsorted(distinct, values[rows])]
        log_match_counts += np.log(value_counts / source_count)
        has_fractions = (np.floor(distinct) < distinct).any()
        if not has_fractions:
            is_essential |= value_counts < 2 * group_sizes
    is_copied = log_match_counts < np.log(MAX_CHANCE_MATCHES)
    return is_copied, is_essential & ~is_copied & (group_sizes > 1)


def hold_out_rows(columns: Sequence[np.ndarray], rows: TrainingTable, validate: bool) -> None:
    """Change the role of some source rows to SCORED, and remove it from copies of training rows.

    Rows that agree in all `columns`, if there are any, are held out together or not at all.
    `validate` holds out a fifth of each class instead of a tenth.
    """
    y, roles = rows.labels.y, rows.roles
    is_source, is_labelled = roles == SOURCE, y >= 0
    hashes = np.arange(len(y), dtype=np.uint64)
    if len(columns):
        labelled_columns = (values[is_labelled] for values in columns)
        hashes[is_labelled] = hash_rows(labelled_columns, is_labelled.sum())
    _, groups = np.unique(hashes, return_inverse=True)
    source_rows = np.flatnonzero(is_source)
    _, first_indices = np.unique(groups[source_rows], return_index=True)
    first_rows = np.sort(source_rows[first_indices])
    source_counts = np.bincount(groups[is_source], minlength=len(y))
    used_counts = source_counts + np.bincount(groups[(roles & SCORED) > 0], minlength=len(y))
    repeated_rows = first_rows[used_counts[groups[first_rows]] > 1]
    group_sizes = source_counts[groups[repeated_rows]]
    is_copied, is_essential = classify_repeats(columns, is_source, repeated_rows, group_sizes)

    candidates = np.setdiff1d(first_rows, repeated_rows[is_essential], assume_unique=True)
    is_held_out = select_held_out(
        torch.tensor(y[candidates]), torch.tensor(rows.domain_indices[candidates]), validate
    )
    in_held_out_group = np.isin(groups, groups[candidates[is_held_out.numpy()]])
    is_copy = np.isin(groups, groups[repeated_rows[is_copied]]) & ~in_held_out_group
    is_copy[first_rows] = False
    roles[is_source & in_held_out_group] = SCORED
    if copy_count := np.count_nonzero(roles[is_copy] & SCORED):
        rows.notes.append(f"left {copy_count:,} rows {COPIES_NOTE}")
    roles[is_copy] &= ~SCORED
