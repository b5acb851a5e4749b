"""Read the label column as numbers, for regression."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..messages import Option
from . import encoding, numbers
from .column import Column, match_pattern

MIN_SENTINEL_COUNT = 5  # a rarer extreme value is an outlier, which the learner tolerates
MAX_DISCRETE_VALUE_COUNT = 10  # among so few distinct values, a wide gap marks no missing label


def parse_numeric_target(column: Column) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the values (N,) of a training target, and its format, as in a schema's `types`."""
    if column.is_valid.any() and not numbers.looks_numeric(column):
        is_text = ~match_pattern(column.values.cast("string"), r"^\W*\d[\d\W]*$")
        requirement = " needs a column of numbers, and not of text, booleans or dates"
        column.raise_cell_error(
            is_text & column.is_valid, "but ", Option("regression"), requirement
        )
    values, number_format, _ = numbers.parse_numbers(column)
    value_range = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=-np.inf)
    number_format["range"] = list(map(float, value_range))
    return convert_target_values(column, values, number_format["unit"]), number_format


def read_target_values(column: Column, label_format: Mapping[str, Any]) -> np.ndarray:
    """Parse the target of another table as in training.   -> (N,), with NaN where it is blank"""
    if column.is_text and label_format["unit"] != "%":
        reason = "but the training labels had no %; convert it"
        column.check_cells(match_pattern(column.values, "%"), reason)
    values = encoding.encode_quantities(column, dict(label_format))
    return convert_target_values(column, values, label_format["unit"])


def convert_target_values(column: Column, values: np.ndarray, unit: str) -> np.ndarray:
    """Return the parsed `values` of `column` as written, so 45 for 45%. Raise for invalid ones."""
    column.check_cells(np.isinf(values), "but a target must be finite; correct or empty that cell")
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) > MAX_DISCRETE_VALUE_COUNT:
        for index, others in (0, distinct[1:]), (-1, distinct[:-1]):
            value = distinct[index]
            is_code = value % 1 == 0 and (value < 0 or set(f"{value:.0f}") == {"9"})
            is_isolated = numbers.is_far_outside(value, others[0], others[-1])
            if is_code and is_isolated and counts[index] >= MIN_SENTINEL_COUNT:
                column.raise_cell_error(
                    values == value,
                    f"as {counts[index]:,} rows do, far from every other value, so it probably "
                    "marks a missing label; make those labels blank",
                )
    return 100 * values if unit == "%" else values
