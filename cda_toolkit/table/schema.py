"""Infer a table's schema once, from its training rows, and describe it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dataset import Columns
from ..messages import InputError, Option, format_name_list
from .binning import PROBE, SOURCE, RowAssignment
from .column import MISSING_MARKERS, Column
from .encoding import BLANK_CODE, BOOLEAN_KEYS, OTHER_CODE, encode_categories
from .features import (
    CATEGORY,
    DATE,
    DURATION,
    NUMBER,
    Feature,
    is_constant,
    is_identifier,
    parse_feature,
)
from .outages import OutageDetector
from .table import Table

MAX_CATEGORIES = 20_000
IGNORED = "ignored"
NO_NAME = "no name"
NO_REPEATS = "no value repeats, as in an id or free text"
OUTAGE = "blank or stuck in unlabelled rows"
INDEX_NAMES = "Unnamed: 0", "__index_level_0__"  # as pandas names a saved index
HEADINGS = {NUMBER: "Numeric", CATEGORY: "Categorical", DATE: "Dates", DURATION: "Durations"}


def infer_schema(
    table: Table,
    names: Sequence[str],
    categorical_names: Collection[str],
    rows: RowAssignment,
    outage_detector: OutageDetector,
    has_attribute: bool,
) -> tuple[Columns, Tensor]:
    """Return the schema of the columns `names`, and the raw rows (N, width). It reads no class.

    `has_attribute` is False if the attribute is only the row order.
    """
    is_source, training_rows = rows.roles == SOURCE, rows.find_rows(SOURCE | PROBE)
    domain_indices = rows.domain_indices if has_attribute else None
    raw = np.empty((len(names), len(table)))
    columns: dict[str, list[str] | None] = {}
    types = {}
    left_out = {f"column {i + 1}": NO_NAME for i, name in enumerate(table.column_names) if not name}
    for name in names:
        column = table.get_column(name)
        if not np.asarray(column.values.is_valid())[is_source].any():
            left_out[name] = "blank in the sources"
            continue
        feature = parse_feature(column, name in categorical_names)
        categories = list_categories(column, is_source) if feature.type == CATEGORY else None
        outage_row = outage_detector.find_outage_row(feature.values)
        if is_constant(feature.values[is_source]):
            left_out[name] = "constant in the sources"
        elif categories == []:
            left_out[name] = NO_REPEATS
        elif name in INDEX_NAMES or is_identifier(feature, domain_indices):
            left_out[name] = "row identifier"
        elif outage_row is not None and not outage_detector.keeps_columns:
            left_out[name] = OUTAGE
        else:
            if categories:
                feature.values = encode_categories(column, categories, has_other_code=True)
            raw[len(columns)] = feature.values
            columns[name] = categories
            types[name] = summarize_feature(feature, rows, training_rows, outage_row)
    check_category_count(columns)
    return Columns(len(columns), columns, types, left_out), torch.from_numpy(raw[: len(columns)]).T


def list_categories(column: Column, is_source: np.ndarray) -> list[str]:
    """Return the values in two or more source rows, each in its commonest lower-case spelling."""
    indices, texts = column.distinct
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    counts = np.bincount(indices[is_source])
    for index in np.flatnonzero(counts):
        key = column.keys[index]
        if key not in MISSING_MARKERS:
            spellings[key][texts[index].strip().lower()] += counts[index]
    if len(spellings) > 2 and spellings.keys() <= BOOLEAN_KEYS:
        return ["false", "true"]
    return [
        spellings[key].most_common(1)[0][0]
        for key in sorted(spellings)
        if spellings[key].total() > 1
    ]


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
    feature: Feature, rows: RowAssignment, training_rows: np.ndarray, outage_row: int | None
) -> dict[str, Any]:
    """Return the entry of `feature`, which has raw values, in the schema's `types`."""
    is_missing = feature.values < 0 if feature.type == CATEGORY else np.isnan(feature.values)
    domain_indices = rows.domain_indices[training_rows]
    missing_counts = np.bincount(domain_indices, is_missing[training_rows])
    missing_fraction = (missing_counts / np.bincount(domain_indices).clip(min=1)).max()
    summary = {"type": feature.type, **feature.format, "missing": float(missing_fraction)}
    if feature.type == CATEGORY:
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
    names_by_heading = defaultdict(list)
    for name, categories in schema.columns.items():
        summary = schema.types[name]
        detail = len(categories) if categories else summary.get("unit") or summary.get("order")
        names_by_heading[HEADINGS[summary["type"]]].append(f"{name} ({detail})" if detail else name)
    lines = [
        f"{heading}: {format_name_list(names, 50)}" for heading, names in names_by_heading.items()
    ]
    return lines + describe_reasons(schema.left_out, "Left out")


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
    names_by_reason = defaultdict(list)
    for name, reason in reasons_by_name.items():
        names_by_reason[reason].append(name)
    return [
        f"{heading} ({reason}): {format_name_list(names, 50)}"
        for reason, names in names_by_reason.items()
    ]
