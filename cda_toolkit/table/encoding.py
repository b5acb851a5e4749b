"""Encode a table under a stored schema, and check its rows against the training statistics."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dataset import Columns
from ..messages import InputError, Option, format_name_list
from . import dates, numbers
from .column import MISSING_MARKERS, Column, make_key
from .table import Table

BOOLEAN_PAIRS = ("false", "true"), ("no", "yes"), ("0", "1"), ("f", "t"), ("n", "y")
BOOLEAN_KEYS = {key for pair in BOOLEAN_PAIRS[:3] for key in pair}
BLANK_CODE, OTHER_CODE = -1, -2  # the model treats them alike, and column drift does not
MIN_CHECKED_ROWS = 20  # in fewer rows, a column may be entirely missing by chance
RAW_ROW_FORMAT = (
    "A missing value is NaN. By its entry in `types`, a number is in its unit, or a fraction if "
    "that is %; a date is days since 1970 in UTC; and a duration is seconds. A category is its "
    "index in its column's list, or else -1. The list has the commonest spelling of each, in lower "
    "case. To match any other spelling, on both sides apply Unicode NFKC and case folding, trim "
    "and collapse white space, drop one final full stop, and write a whole number without leading "
    "zeros, exponent or decimal part. In a list of booleans, true, yes, t, y and 1 are one value, "
    "as are false, no, f, n and 0"
)


def match_columns(schema: Columns, names: Collection[str]) -> list[bool]:
    """Return whether each column of `schema` is in `names`, comparing by `make_key`."""
    keys = set(map(make_key, names))
    return [make_key(name) in keys for name in schema.columns]


def encode_table(table: Table, schema: Columns, ignored_names: Collection[str] = ()) -> Tensor:
    """Return `table` as raw float64 rows (N, width), as `RAW_ROW_FORMAT` describes them.

    The columns of `schema` are found by name. Those in `ignored_names` are encoded as missing.
    """
    raw = np.empty((schema.width, len(table)))
    columns = zip(raw, schema.columns.items(), match_columns(schema, ignored_names), strict=True)
    for values, (name, categories), is_ignored in columns:
        if is_ignored:
            values[:] = BLANK_CODE if categories else np.nan
        elif categories:
            other_code = (
                OTHER_CODE if "rare" in schema.types[name] else BLANK_CODE
            )  # before format 6
            values[:] = encode_categories(table.get_column(name), categories, other_code)
        else:
            values[:] = encode_quantities(table.get_column(name), schema.types[name])
    return torch.from_numpy(raw).T


def encode_categories(column: Column, categories: list[str], other: int = BLANK_CODE) -> np.ndarray:
    """Return each cell's index in `categories`, or else `BLANK_CODE` if it is blank, or `other`."""
    codes = {make_key(category): code for code, category in enumerate(categories)}
    for pair in BOOLEAN_PAIRS:  # any spelling of a boolean matches
        is_unambiguous = pair in BOOLEAN_PAIRS[:2]  # a lone "0", "f" or "n" may not be a boolean
        if codes.keys() == set(pair) or (is_unambiguous and codes.keys() < set(pair)):
            codes = {each[i]: codes.get(pair[i], other) for each in BOOLEAN_PAIRS for i in (0, 1)}
            break
    codes = dict.fromkeys(MISSING_MARKERS, BLANK_CODE) | codes
    return column.map_keys(lambda key: codes.get(key, other))


def encode_quantities(column: Column, summary: dict[str, Any]) -> np.ndarray:
    """Parse `column` with the type and unit in `summary`, its entry in the schema's `types`."""
    if column.values.null_count == len(column):
        return np.full(len(column), np.nan)
    if summary["type"] == dates.DATE:
        return dates.parse_dates(column, summary["order"]).values
    if summary["type"] == dates.DURATION:
        return dates.parse_durations(column).values

    parsed = numbers.parse_numbers(column, summary.get("decimal_mark"), summary["range"])
    values, unit, expected_unit = parsed.values, parsed.format["unit"], summary["unit"]
    if expected_unit in (None, unit) or np.isnan(values).all():
        return values
    # A unit may be omitted, as in training. Only an omitted % can change the scale of a value.
    low, high = summary["range"]
    is_rescaled = "%" in (unit, expected_unit) and numbers.is_far_outside(values, low, high).any()
    if (unit and expected_unit) or is_rescaled:
        actual, expected = (f"the unit {u}" if u else "no unit" for u in (unit, expected_unit))
        raise ValueError(
            f"column {column.name} has {actual}, but in training it had {expected} and values "
            f"from {low:g} to {high:g}; convert it"
        )
    return values


def iterate_columns(
    raw: Tensor, schema: Columns, ignored_names: Collection[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name, the values and the missing-value mask of each column that is not ignored."""
    is_ignored = match_columns(schema, ignored_names)
    for index, (name, categories) in enumerate(schema.columns.items()):
        if len(raw) and not is_ignored[index]:
            values = raw[:, index].numpy()
            yield name, values, values < 0 if categories else np.isnan(values)


def check_blank_columns(raw: Tensor, schema: Columns, ignored_names: Collection[str]) -> None:
    """Raise if a column of a file is missing in every row, which is improbable after training."""
    for name, _, is_missing in iterate_columns(raw, schema, ignored_names):
        summary, categories = schema.types[name], schema.columns[name]
        expects_values = len(raw) >= MIN_CHECKED_ROWS and summary["missing"] ** len(raw) < 1e-3
        if is_missing.all() and expects_values and "outage" not in summary:
            problem = "is blank in every row"
            if categories:
                problem = f"has none of its categories ({format_name_list(categories)}) in any row"
            raise InputError(
                f"column {name} {problem}, but it had values in training; correct it, or add ",
                Option("ignore", name),
                " to predict without it",
            )


def describe_drift(raw: Tensor, schema: Columns, ignored_names: Collection[str]) -> list[str]:
    """Return a warning for each way in which the rows `raw` (N, width) differ from training."""
    outlier_counts = []
    missing_columns = []
    is_empty = np.ones(len(raw), bool)
    for name, values, is_missing in iterate_columns(raw, schema, ignored_names):
        summary = schema.types[name]
        is_empty &= is_missing
        if is_missing.mean() > min(summary["missing"] + 0.05, 0.99):
            missing_columns.append(f"{name} ({is_missing.mean():.0%})")
        low, high = summary.get("range") or (-np.inf, np.inf)
        outliers = values[(values < low) | (values > high)]
        if len(outliers) > len(values) / 100 or numbers.is_far_outside(outliers, low, high).any():
            outlier_counts.append((len(outliers), name))

    outlier_columns = [f"{name} ({n:,})" for n, name in sorted(outlier_counts, reverse=True)]
    empty_rows = [str(index + 1) for index in np.flatnonzero(is_empty)]
    notes = {
        f"of {len(raw):,} rows, these lie outside the training range": outlier_columns,
        "more rows than in training are blank, or have an unknown category": missing_columns,
        "these rows have no known value, so their predictions are unreliable": empty_rows,
    }
    return [f"{text}: {format_name_list(names, 50)}" for text, names in notes.items() if names]
