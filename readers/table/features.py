"""Infer a feature column's type, and detect identifiers, label leaks and integer codes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from . import dates, numbers
from .column import MISSING_MARKERS, CellError, Column, clean_texts, match_pattern

NUMBER, CATEGORY, DATE, DURATION = "number", "category", "date", "duration"
MAX_LEVELS = 20  # up to this many repeated values are categories, even if most are numeric
MIN_CODES = 8  # with fewer distinct values, a numeric input is as expressive as a one-hot one
MAX_TABLE_CELLS = 10**7  # of a contingency table


@dataclass
class Feature:
    """A parsed feature column."""

    type: str  # NUMBER, CATEGORY, DATE or DURATION
    values: np.ndarray  # (N,) in float64, with NaN where missing; a category has an integer id
    format: dict[str, Any] = field(default_factory=dict)  # the "unit" or the date "order"


def parse_feature(column: Column, is_categorical: bool) -> Feature:
    """Infer the type of `column` and parse it, or raise a CellError for a cell that does not fit.

    `is_categorical` forces the type CATEGORY, as --categorical does.
    """
    if pa.types.is_nested(column.values.type):
        raise ValueError(
            f"column {column.name} has the nested type {column.values.type}, but expected one "
            f"value per cell; add --ignore {column.name}, or use --embeddings"
        )
    if is_categorical or column.is_categorical or has_long_codes(column):
        return parse_categories(column)
    if column.is_text:
        sample = column.sample_cells(200).values
        if has_digit_codes(column, sample):
            return parse_categories(column)
        if (values := numbers.parse_plain_numbers(column)) is not None:
            return Feature(NUMBER, values, {"unit": ""})
        has_digit = match_pattern(clean_texts(sample).drop_null(), r"\d")
        if has_digit.sum() < len(has_digit) / 2:
            return parse_categories(column)
    try:
        if dates.looks_like_dates(column):
            instants, _, order = dates.parse_dates(column)
            return Feature(DATE, instants, {"order": order})
        if dates.looks_like_durations(column):
            return Feature(DURATION, dates.parse_durations(column))
        if numbers.looks_numeric(column):
            values, unit = numbers.parse_numbers(column)
            return Feature(NUMBER, values, {"unit": unit})
    except CellError as error:
        if not may_be_categories(column):
            hint = f"If it holds codes, add --categorical {column.name}"
            raise CellError(f"{error}. {hint}") from error
    return parse_categories(column)


def parse_categories(column: Column) -> Feature:
    """Give each distinct key in `column` an id, and each missing-value marker NaN."""
    ids = dict.fromkeys(MISSING_MARKERS, np.nan)
    values = np.array([ids.setdefault(key, len(ids)) for key in column.keys], float)
    return Feature(CATEGORY, values[column.distinct.indices])


def count_texts(column: Column) -> np.ndarray:
    """Return how often each distinct text occurs."""
    return np.bincount(column.distinct.indices)[: len(column.distinct.texts) - 1]


def has_long_codes(column: Column) -> bool:
    """Whether `column` repeats integers with more digits than a float64 represents exactly."""
    if not (column.is_text or pa.types.is_integer(column.values.type)):
        return False
    head = map(str, column.values[:20].to_pylist())
    is_long = any(text.isdigit() and len(text) > 15 for text in head)
    return is_long and count_texts(column).mean() >= 2


def has_digit_codes(column: Column, sample: pa.Array) -> bool:
    """Whether `column` repeats digit strings that are typed as text, or zero-padded like 02134."""
    if not (column.is_typed or match_pattern(sample, r"^\s*0\d{2,}\s*$").any()):
        return False
    is_digits = match_pattern(sample, r"^\s*\d+\s*$").mean() > 0.5
    return bool(is_digits and count_texts(column).mean() >= 2)


def may_be_categories(column: Column) -> bool:
    """Whether a text column that failed to parse has levels such as 1, 2 and 3+, or typed codes."""
    counts = count_texts(column)
    is_repetitive = column.is_typed and counts.mean() >= 10 and not dates.looks_like_dates(column)
    return bool((len(counts) <= MAX_LEVELS and counts.min() > 1) or is_repetitive)


def is_constant(values: np.ndarray) -> bool:
    """Whether all values are equal, or all are missing."""
    return bool((values == values[:1]).all() or np.isnan(values).all())


def is_identifier(feature: Feature, domain_indices: np.ndarray) -> bool:
    """Whether `feature` is a row identifier, which leaks the class if rows are sorted by class.

    An identifier is an integer or a date that rarely repeats. Either its values are too dense to
    be distinct by chance, or they are monotonic in the rows' `domain_indices` (N,).
    """
    head = feature.values[:100]
    is_integer = feature.type == NUMBER and not (np.floor(head) < head).any()
    if not (is_integer or feature.type == DATE):
        return False
    if len(np.unique(head)) < np.isfinite(head).sum() / 4:
        return False
    is_present = np.isfinite(feature.values)
    values = feature.values[is_present]
    domain_indices = domain_indices[is_present]
    if len(values) < 50 or (is_integer and (np.floor(values) < values).any()):
        return False
    repeat_count = len(values) - len(np.unique(values))
    if repeat_count > len(values) / 4:
        return False
    spread = 2 * np.subtract(*np.quantile(values, [0.75, 0.25]))
    # By the birthday problem, n random integers in that spread repeat about n² / (2 spread) times.
    if is_integer and len(values) ** 2 / (2 * spread) > 10 * (repeat_count + 1):
        return True
    return follows_domains(values, domain_indices) or follows_domains(-values, domain_indices)


def follows_domains(values: np.ndarray, domain_indices: np.ndarray) -> bool:
    """Whether `values` increase from domain to domain as a counter does.

    A measurement that shifts once, by a large step, does not count.
    """
    order = values.argsort(kind="stable")
    sorted_domains = domain_indices[order]
    steps = np.diff(values[order])
    latest_below = np.maximum.accumulate(sorted_domains)[:-1]
    earliest_above = np.minimum.accumulate(sorted_domains[::-1])[::-1][1:]
    is_boundary = latest_below < earliest_above  # at this step, no domain has values on both sides
    if is_boundary.sum() >= max(2, len(np.unique(domain_indices)) // 2):
        return True
    inner = slice(len(values) // 10, -len(values) // 10)
    return bool((is_boundary & (steps <= 20 * np.median(steps)))[inner].any())


def count_classes_by_value(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the class counts (V, K) of the values that repeat, in ascending order of value."""
    distinct, indices = np.unique(values, return_inverse=True)
    class_count = y.max() + 1
    if len(distinct) * class_count > MAX_TABLE_CELLS:
        return np.zeros((0, class_count))
    counts = np.bincount(indices * class_count + y, minlength=len(distinct) * class_count)
    counts = counts.reshape(-1, class_count)
    return counts[counts.sum(1) > 1]


def compute_disagreement(counts: np.ndarray) -> np.ndarray:
    """Return the probability that two distinct rows differ in class.   (..., K) counts -> (...)"""
    row_count = counts.sum(-1)
    return 1 - (counts * (counts - 1)).sum(-1) / (row_count * (row_count - 1))


def leaks_label(
    feature: Feature, source_rows: np.ndarray, y: np.ndarray, is_unlabelled: np.ndarray
) -> bool:
    """Whether a feature that is constant in the unlabelled rows predicts the class in the sources.

    Args:
        feature: The feature to test.
        source_rows: Indices of the source rows to test it on.
        y: Each row's class index (N,).
        is_unlabelled: A mask (N,) of the rows with a blank label.
    """
    values = feature.values[source_rows]
    is_placeholder = values == feature.values[is_unlabelled][0]
    if is_placeholder.mean() ** is_unlabelled.sum() > 0.01:  # constant by chance
        return False
    if feature.type != CATEGORY:
        deciles = np.nanquantile(values, np.linspace(0, 1, 11), method="nearest")
        values = np.where(is_placeholder, -1, np.searchsorted(deciles, values))
    counts = count_classes_by_value(values, y[source_rows])
    if not len(counts):
        return False
    within_values = np.average(compute_disagreement(counts), weights=counts.sum(1))
    return bool(within_values < 0.8 * compute_disagreement(counts.sum(0)))


def has_integer_codes(
    feature: Feature, source_rows: np.ndarray, y: np.ndarray, is_probe: np.ndarray
) -> bool:
    """Whether `feature` has integer codes: a value predicts the class, but adjacent values do not.

    Args:
        feature: The feature to test.
        source_rows: Indices of the source rows to test it on.
        y: Each row's class index (N,).
        is_probe: A mask (N,) of the probe rows. If most have new values, they are not codes.
    """
    values = feature.values[source_rows]
    is_present = np.isfinite(values)
    values = values[is_present]
    y = y[source_rows][is_present]
    is_integer = feature.format == {"unit": ""} and not (values[:1000] % 1).any()
    if not is_integer or not len(values) or np.ptp(values) < MIN_CODES - 1:
        return False
    counts = count_classes_by_value(values, y)
    if len(counts) < MIN_CODES or counts.sum() < 0.8 * len(values):
        return False
    if counts.sum(1).max() > len(values) / 2:  # as in a count that is mostly zero
        return False
    log_counts = np.log(counts.sum(1))
    if np.diff(log_counts).var() < log_counts.var() / 2:  # a quantity has a smooth histogram
        return False

    # Compare the class disagreement of rows with equal, adjacent and arbitrary values.
    proportions = counts / counts.sum(1, keepdims=True)
    within_values = compute_disagreement(counts).mean()
    between_neighbours = 1 - (proportions[1:] * proportions[:-1]).sum(1).mean()
    between_any = 1 - np.square(proportions.mean(0)).sum()
    standard_error = np.sqrt(between_any * (1 / counts.sum(1)).mean() / len(counts))
    effect = between_any - within_values
    is_predictive = effect > max(0.1 * between_any, 3 * standard_error)
    if not (is_predictive and between_neighbours - within_values > effect / 2):
        return False
    probe_values = feature.values[is_probe]
    is_new = ~np.isin(probe_values, values) & ~np.isnan(probe_values)
    return bool(is_new.sum() <= len(is_new) / 2)
