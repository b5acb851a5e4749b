"""Infer a table's schema once, from its training rows, and describe it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..names import format_name_list
from ..vectors import Columns
from .column import MISSING_MARKERS, Column
from .encoding import BOOLEAN_KEYS, encode_categories
from .features import (
    CATEGORY,
    DATE,
    DURATION,
    NUMBER,
    Feature,
    has_integer_codes,
    is_constant,
    is_identifier,
    leaks_label,
    parse_feature,
)
from .table import Table

MAX_CATEGORIES = 20_000
MIN_UNLABELLED_ROWS = 10  # needed to conclude that a column is blank or constant in those rows
NO_REPEATS = "no value repeats, as in an id or free text"
HEADINGS = {NUMBER: "Numeric", CATEGORY: "Categorical", DATE: "Dates", DURATION: "Durations"}


class SchemaBuilder:
    """Infer a schema in two stages: the constructor before the hold-out, `build_schema` after it.

    The constructor uses no class labels. It parses the candidate `features`, and records in
    `left_out` why each other column is excluded.

    Args:
        table: The table, of N rows.
        names: The names of the candidate feature columns.
        categorical_names: The columns that --categorical declares.
        is_source: A mask (N,) of the source rows, including those to be held out.
        is_unlabelled: A mask (N,) of the rows with a blank label.
        domain_indices: Each row's domain (N,).
    """

    def __init__(
        self,
        table: Table,
        names: Sequence[str],
        categorical_names: Collection[str],
        is_source: np.ndarray,
        is_unlabelled: np.ndarray,
        domain_indices: np.ndarray,
    ) -> None:
        self.table = table
        self.features: dict[str, Feature] = {}
        self.left_out: dict[str, str] = {}
        self.constant_names: list[str] = []  # features that are constant in the unlabelled rows
        self.is_unlabelled = is_unlabelled
        self.domain_indices = domain_indices
        has_unlabelled = is_unlabelled.sum() >= MIN_UNLABELLED_ROWS

        def find_blank_reason(is_present: np.ndarray) -> str | None:
            if not is_present[is_source].any():
                return "blank in the sources"
            if has_unlabelled and not is_present[is_unlabelled].any():
                return "blank in every unlabelled row"
            return None

        for name in names:
            column = table.get_column(name)
            is_categorical = name in categorical_names
            if reason := find_blank_reason(np.asarray(column.values.is_valid())):
                self.left_out[name] = reason
                continue
            feature = parse_feature(column, is_categorical)
            reason = find_blank_reason(~np.isnan(feature.values))
            reason = reason or find_unusable_reason(feature, is_source, domain_indices)
            if reason:
                self.left_out[name] = reason
                continue
            self.features[name] = feature
            if has_unlabelled and not is_categorical and is_constant(feature.values[is_unlabelled]):
                self.constant_names.append(name)

    def get_identifying_values(self) -> list[np.ndarray]:
        """Return the columns in which two rows must agree to be identical."""
        names = (self.features.keys() - self.constant_names) or self.features
        return [feature.values for name, feature in self.features.items() if name in names]

    def build_schema(
        self,
        y: np.ndarray,
        is_source: np.ndarray,
        is_probe: np.ndarray,
        is_copy: np.ndarray,
        stored_schema: Columns | None = None,
    ) -> tuple[Columns, np.ndarray]:
        """Return the schema and the transposed raw rows (width, N). This consumes `features`.

        Args:
            y: Each row's class index (N,).
            is_source: A mask (N,) of the source rows, excluding the held-out rows.
            is_probe: A mask (N,) of the probe rows.
            is_copy: A mask (N,) of the copies of training rows, which the statistical tests skip.
            stored_schema: That of a resumed run, which decides which integers are codes.
        """
        distinct_rows = np.flatnonzero(is_source & ~is_copy)
        leak_names = [
            name
            for name in self.constant_names
            if leaks_label(self.features[name], distinct_rows, y, self.is_unlabelled)
        ]
        if len(leak_names) == len(self.features):  # there is nothing else to learn from
            leak_names = []
        for name in leak_names:
            self.left_out[name] = "predicts the class, but is constant in the unlabelled rows"
            del self.features[name]

        categories_by_name: dict[str, list[str] | None] = {}
        for name, feature in self.features.items():
            categories_by_name[name] = None
            if stored_schema:
                has_codes = bool(stored_schema.columns.get(name))
            else:
                has_codes = has_integer_codes(feature, distinct_rows, y, is_probe)
            if feature.type == CATEGORY or has_codes:
                column = self.table.get_column(name)
                categories = list_categories(column, is_source)
                categories_by_name[name] = categories
                codes = encode_categories(column, categories)
                self.features[name] = Feature(CATEGORY, codes)
                if not categories:
                    self.left_out[name] = NO_REPEATS
                    del categories_by_name[name]
        check_category_count(categories_by_name)

        raw = np.empty((len(categories_by_name), len(y)))
        types = {}
        is_training = is_source | is_probe
        for values, name in zip(raw, categories_by_name, strict=True):
            feature = self.features.pop(name)  # so that the values are in memory only once
            values[:] = feature.values
            types[name] = summarize_feature(
                feature, values[is_training], self.domain_indices[is_training]
            )
        return Columns(len(raw), categories_by_name, types, self.left_out), raw


def find_unusable_reason(
    feature: Feature, is_source: np.ndarray, domain_indices: np.ndarray
) -> str | None:
    """Return the reason to exclude `feature`, or None if it is usable."""
    source_values = feature.values[is_source]
    if is_constant(source_values):
        return "constant in the sources"
    if feature.type == CATEGORY:
        counts = np.bincount(source_values[~np.isnan(source_values)].astype(int))
        return NO_REPEATS if counts.max() == 1 else None
    return "numbers the rows, as an id does" if is_identifier(feature, domain_indices) else None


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
        raise ValueError(
            f"the categorical columns have {sum(counts.values()):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}; column {name} has {counts[name]:,}, so add --ignore {name}"
        )


def summarize_feature(
    feature: Feature, values: np.ndarray, domain_indices: np.ndarray
) -> dict[str, Any]:
    """Return the entry of `feature` in the schema's `types`, from its raw `values` in training."""
    is_missing = values < 0 if feature.type == CATEGORY else np.isnan(values)
    missing_fraction = 0.0
    if is_missing.any():
        row_counts = np.bincount(domain_indices).clip(min=1)
        missing_fraction = (np.bincount(domain_indices, is_missing) / row_counts).max()
    summary = {"type": feature.type, **feature.format, "missing": float(missing_fraction)}
    if feature.type != CATEGORY:
        summary["range"] = [float(np.nanmin(values)), float(np.nanmax(values))]
    return summary


def describe_schema(schema: Columns) -> list[str]:
    """Return the lines that list the columns of `schema` by type, or by reason for exclusion."""
    names_by_heading = defaultdict(list)
    for name, categories in schema.columns.items():
        summary = schema.types[name]
        detail = len(categories) if categories else summary.get("unit") or summary.get("order")
        names_by_heading[HEADINGS[summary["type"]]].append(f"{name} ({detail})" if detail else name)
    for name, reason in schema.left_out.items():
        names_by_heading[f"Left out ({reason})"].append(name)
    return [
        f"{heading}: {format_name_list(names, 50)}" for heading, names in names_by_heading.items()
    ]
