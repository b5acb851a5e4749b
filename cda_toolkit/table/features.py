"""Infer a feature column's type, and detect row identifiers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..messages import InputError, Option
from . import dates, numbers
from .column import MISSING_MARKERS, CellError, Column, clean_texts, match_pattern

NUMBER, CATEGORY, DATE, DURATION = "number", "category", "date", "duration"
MAX_LEVELS = 20  # up to this many repeated values are categories, even if most are numeric
MIN_IDENTIFIER_ROWS = 50  # in fewer rows, a measurement may be monotonic by chance


@dataclass
class Feature:
    """A parsed feature column."""

    type: str  # NUMBER, CATEGORY, DATE or DURATION
    values: np.ndarray  # (N,) in float64, with NaN where missing; a category has an integer id
    format: dict[str, Any] = field(default_factory=dict)  # see `Columns.types`


def parse_feature(column: Column, is_categorical: bool) -> Feature:
    """Infer the type of `column` and parse it, or raise a CellError for a cell that does not fit.

    `is_categorical` forces the type CATEGORY, as --categorical does.
    """
    if pa.types.is_nested(column.values.type):
        raise InputError(
            f"column {column.name} has the nested type {column.values.type}, but expected one "
            "value per cell; expand it, or add ",
            Option("ignore", column.name),
        )
    if is_categorical or column.is_categorical or has_digit_codes(column):
        return parse_categories(column)
    if column.is_text:
        if (values := numbers.parse_plain_numbers(column)) is not None:
            return Feature(NUMBER, values, {"unit": "", "decimal_mark": column.decimal_mark or "."})
        has_digit = match_pattern(clean_texts(column.sample_cells(200).values).drop_null(), r"\d")
        if has_digit.sum() < len(has_digit) / 2:
            return parse_categories(column)
    try:
        if dates.looks_like_dates(column):
            instants, _, order = dates.parse_dates(column)
            return Feature(DATE, instants, {"order": order})
        if dates.looks_like_durations(column):
            return Feature(DURATION, dates.parse_durations(column))
        if numbers.looks_numeric(column):
            values, unit, mark = numbers.parse_numbers(column)
            return Feature(NUMBER, values, {"unit": unit, "decimal_mark": mark})
    except CellError as error:
        if not may_be_categories(column):
            remedy = Option("categorical", column.name)
            raise CellError(error, ". If it holds codes, add ", remedy) from error
    return parse_categories(column)


def parse_categories(column: Column) -> Feature:
    """Give each distinct key in `column` an id, and each missing-value marker NaN."""
    ids = dict.fromkeys(MISSING_MARKERS, np.nan)
    values = np.array([ids.setdefault(key, len(ids)) for key in column.keys], float)
    return Feature(CATEGORY, values[column.distinct.indices])


def count_texts(column: Column) -> np.ndarray:
    """Return how often each distinct text occurs."""
    return np.bincount(column.distinct.indices)[: len(column.distinct.texts) - 1]


def has_digit_codes(column: Column) -> bool:
    """Whether `column` repeats digits that a float64 would alter, as in 02134 or with over 15."""
    if not (column.is_text or pa.types.is_integer(column.values.type)):
        return False
    sample = column.sample_cells(200).values.cast(pa.string())
    if not match_pattern(sample, r"^\s*(0\d{2,}|\d{16,})\s*$").any():
        return False
    is_digits = match_pattern(sample, r"^\s*\d+\s*$").mean() > 0.5
    return bool(is_digits and count_texts(column).mean() >= 2)


def may_be_categories(column: Column) -> bool:
    """Whether a column that failed to parse has levels like 1, 2 and 3+, or codes like V57."""
    counts = count_texts(column)
    if len(counts) <= MAX_LEVELS and counts.min() > 1:
        return True
    has_codes = column.is_typed and match_pattern(column.values, r"^\pL+\d|^\d+\pL").any()
    return bool(has_codes and counts.mean() >= 2 and not dates.looks_like_dates(column))


def is_constant(values: np.ndarray) -> bool:
    """Whether all values are equal, or all are missing."""
    return bool((values == values[:1]).all() or np.isnan(values).all())


def is_identifier(feature: Feature, domain_indices: np.ndarray | None) -> bool:
    """Whether `feature` has integers or dates that restate the row number or the attribute.

    Such a column leaks the class if rows are sorted by class. `domain_indices` (N,) are the rows'
    domains, or None if the attribute is only the row order, which any feature may have determined.
    """
    is_present = np.isfinite(feature.values)
    values = feature.values[is_present]
    is_integer = feature.type == NUMBER and (np.floor(values) == values).all()
    if not (is_integer or feature.type == DATE) or len(values) < MIN_IDENTIFIER_ROWS:
        return False
    steps = np.diff(values)
    if steps[0] and np.ptp(steps) < 1e-6:  # a row counter
        return True
    if domain_indices is None or len(np.unique(values)) < 0.75 * len(values):
        return False
    domain_indices = domain_indices[is_present]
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
