"""Infer a table's schema from its training rows: each column's type, and whether it is used."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..dataset import Columns
from ..messages import InputError, Option, format_name_list
from ..settings import LEARNER, TableSettings
from . import dates, numbers
from .binning import PROBE, SOURCE, TrainingTable
from .column import MISSING_MARKERS, CellError, Column, ParsedColumn, match_pattern
from .dates import DATE, DURATION
from .encoding import BLANK_CODE, BOOLEAN_KEYS, OTHER_CODE, encode_categories
from .numbers import NUMBER
from .outages import OutageDetector

CATEGORY = "category"
MAX_CATEGORIES = 20_000
MAX_LEVELS = 20  # up to this many repeated values are categories, even if most are numeric
MIN_IDENTIFIER_ROWS = 50  # in fewer rows, a measurement may be monotonic by chance
IGNORED = "ignored"
NO_NAME = "no name"
NO_REPEATS = "no value repeats, as in an id or free text"
OUTAGE = "blank or stuck in unlabelled rows"
INDEX_NAMES = "Unnamed: 0", "__index_level_0__"  # as pandas names a saved index
HEADINGS = {NUMBER: "Numeric", CATEGORY: "Categorical", DATE: "Dates", DURATION: "Durations"}


def infer_schema(rows: TrainingTable, settings: TableSettings) -> tuple[Columns, Tensor]:
    """Return the schema of the feature columns, and the raw rows (N, width). It reads no class."""
    table, names = rows.table, rows.feature_names
    is_source, training_rows = rows.roles == SOURCE, rows.find_rows(SOURCE | PROBE)
    categorical_names = table.resolve_names(settings.categorical)
    keeps_outages = settings.method == LEARNER
    outage_detector = OutageDetector(rows, keeps_outages)
    raw = np.empty((len(names), len(table)))
    columns: dict[str, list[str] | None] = {}
    types = {}
    left_out = {f"column {i + 1}": NO_NAME for i, name in enumerate(table.column_names) if not name}
    for name in names:
        column = table.get_column(name)
        if not column.is_valid[is_source].any():
            left_out[name] = "blank in the sources"
            continue
        feature = parse_feature(column, name in categorical_names)
        is_category = feature.format["type"] == CATEGORY
        categories = list_categories(column, is_source) if is_category else None
        outage_row = outage_detector.find_outage_row(feature.values)
        if is_constant(feature.values[is_source]):
            left_out[name] = "constant in the sources"
        elif categories == []:
            left_out[name] = NO_REPEATS
        elif name in INDEX_NAMES or is_identifier(feature, rows):
            left_out[name] = "row identifier"
        elif outage_row is not None and not keeps_outages:
            left_out[name] = OUTAGE
        else:
            if categories:
                feature = feature._replace(values=encode_categories(column, categories, OTHER_CODE))
            raw[len(columns)] = feature.values
            columns[name] = categories
            types[name] = summarize_feature(feature, rows, training_rows, outage_row)
    check_category_count(columns)
    left_out |= dict.fromkeys(table.resolve_names(settings.ignore), IGNORED)
    return Columns(len(columns), columns, types, left_out), torch.from_numpy(raw[: len(columns)]).T


def parse_feature(column: Column, is_categorical: bool) -> ParsedColumn:
    """Infer the type of `column`, unless it `is_categorical`, and parse it or raise a CellError."""
    if pa.types.is_nested(column.values.type):
        raise InputError(
            f"column {column.name} has the nested type {column.values.type}, but expected one "
            "value per cell; expand it, or add ",
            Option("ignore", column.name),
        )
    if is_categorical or column.is_categorical or has_digit_codes(column):
        return parse_categories(column)
    if column.is_text:
        if plain_numbers := numbers.parse_plain_numbers(column):
            return plain_numbers
        has_digit = match_pattern(column.get_texts(200), r"\d")
        if has_digit.sum() < len(has_digit) / 2:
            return parse_categories(column)
    try:
        if dates.looks_like_dates(column):
            return dates.parse_dates(column)
        if dates.looks_like_durations(column):
            return dates.parse_durations(column)
        if numbers.looks_numeric(column):
            return numbers.parse_numbers(column)
    except CellError as error:
        if not may_be_categories(column):
            remedy = Option("categorical", column.name)
            raise CellError(error, ". If it holds codes, add ", remedy) from error
    return parse_categories(column)


def parse_categories(column: Column) -> ParsedColumn:
    """Give each distinct key in `column` an id, and each missing-value marker NaN."""
    ids = dict.fromkeys(MISSING_MARKERS, np.nan)
    values = column.map_keys(lambda key: float(ids.setdefault(key, len(ids))))
    return ParsedColumn(values, {"type": CATEGORY})


def count_texts(column: Column) -> np.ndarray:
    """Return how often each distinct text occurs."""
    return np.bincount(column.distinct.indices)[: len(column.distinct.texts) - 1]


def has_digit_codes(column: Column) -> bool:
    """Whether `column` repeats digits that a float64 would alter, as in 02134 or with over 15."""
    if not (column.is_text or pa.types.is_integer(column.values.type)):
        return False
    sample = column.sample_cells(200)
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


def is_identifier(feature: ParsedColumn, rows: TrainingTable) -> bool:
    """Whether `feature` has integers or dates that restate the row number or the attribute.

    Such a column leaks the class if rows are sorted by class.
    """
    is_present = np.isfinite(feature.values)
    values = feature.values[is_present]
    is_integer = feature.format["type"] == NUMBER and (np.floor(values) == values).all()
    if not (is_integer or feature.format["type"] == DATE) or len(values) < MIN_IDENTIFIER_ROWS:
        return False
    steps = np.diff(values)
    if steps[0] and np.ptp(steps) < 1e-6:  # a row counter
        return True
    if not rows.has_attribute or len(np.unique(values)) < 0.75 * len(values):
        return False  # without an attribute, any feature may have determined the row order
    domain_indices = rows.domain_indices[is_present]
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


def list_categories(column: Column, is_source: np.ndarray) -> list[str]:
    """Return the values in two or more source rows, each in its commonest lower-case spelling."""
    spellings = column.count_spellings(lambda text: text.strip().lower(), is_source)
    keys = sorted(spellings.keys() - MISSING_MARKERS)
    if len(keys) > 2 and BOOLEAN_KEYS.issuperset(keys):
        return ["false", "true"]
    return [spellings[key].most_common(1)[0][0] for key in keys if spellings[key].total() > 1]


def check_category_count(categories_by_name: dict[str, list[str] | None]) -> None:
    counts = {name: len(categories or ()) for name, categories in categories_by_name.items()}
    if sum(counts.values()) > MAX_CATEGORIES:
        name = max(counts, key=counts.__getitem__)
        raise InputError(
            f"the categorical columns have {sum(counts.values()):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}; column {name} has {counts[name]:,}, so add ",
            Option("ignore", name),
        )


def summarize_feature(
    feature: ParsedColumn, rows: TrainingTable, training_rows: np.ndarray, outage_row: int | None
) -> dict[str, Any]:
    """Return the entry of `feature`, which has raw values, in the schema's `types`."""
    is_category = feature.format["type"] == CATEGORY
    is_missing = feature.values < 0 if is_category else np.isnan(feature.values)
    domain_indices = rows.domain_indices[training_rows]
    missing_counts = np.bincount(domain_indices, is_missing[training_rows])
    missing_fraction = (missing_counts / np.bincount(domain_indices).clip(min=1)).max()
    summary = feature.format | {"missing": float(missing_fraction)}
    if is_category:
        codes = feature.values[rows.roles == SOURCE]
        summary["rare"] = float((codes[codes != BLANK_CODE] == OTHER_CODE).mean())
    else:
        values = feature.values[training_rows]
        summary["range"] = [float(np.nanmin(values)), float(np.nanmax(values))]
    if outage_row is not None:
        stuck_value = None if is_missing[outage_row] else float(feature.values[outage_row])
        summary["outage"] = {"stuck_value": stuck_value}
    return summary


def describe_schema(schema: Columns) -> list[str]:
    """Return the lines that list the columns of `schema` by type, or by reason for exclusion."""
    entries = []
    for name, categories in schema.columns.items():
        summary = schema.types[name]
        detail = len(categories) if categories else summary.get("unit") or summary.get("order")
        entries.append((HEADINGS[summary["type"]], f"{name} ({detail})" if detail else name))
    return list_by_heading(entries) + describe_reasons(schema.left_out, "Left out")


def find_partial_use(schema: Columns) -> dict[str, str]:
    """Return, for each column of `schema` that the model uses only in some rows, the reason."""
    reasons = {}
    for name, summary in schema.types.items():
        if "outage" in summary:
            reasons[name] = f"{OUTAGE}, so unused in any row that lacks one of these columns"
        elif summary.get("rare", 0) > 0.5:
            reasons[name] = "most values occur once, as in free text, and those are unused"
    return reasons


def describe_reasons(reasons_by_name: Mapping[str, str], heading: str) -> list[str]:
    """Return a line for each reason, with the names of its columns."""
    return list_by_heading((f"{heading} ({why})", name) for name, why in reasons_by_name.items())


def list_by_heading(entries: Iterable[tuple[str, str]]) -> list[str]:
    """Return a line for each heading, with its names, given `entries` of a heading and a name."""
    groups = defaultdict(list)
    for heading, name in entries:
        groups[heading].append(name)
    return [f"{heading}: {format_name_list(names, 50)}" for heading, names in groups.items()]
