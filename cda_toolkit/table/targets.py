"""The label column of a training table, as classes or as numbers. Both have the same members."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from .. import dataset, scaling
from ..messages import Option
from ..provenance import compute_fingerprint
from . import encoding, numbers
from .column import Column, match_pattern
from .features import NUMBER
from .table import Table

MIN_SENTINEL_COUNT = 5  # a rarer extreme value is an outlier, which the learner tolerates
MAX_DISCRETE_VALUE_COUNT = 10  # among so few distinct values, a wide gap marks no missing label


class Encoding(NamedTuple):
    """The labels as a dataset holds them. The other fields are those of `Metadata`."""

    labels: np.ndarray  # (N,)
    classes: tuple[str, ...] = ()
    label_format: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ClassLabels:
    """N rows' classes."""

    name: str  # of the column
    classes: list[str]
    y: np.ndarray  # (N,): indices into `classes`, or -1 where the label is blank

    compute_scores = staticmethod(scaling.compute_normal_scores)

    @property
    def identity(self) -> object:
        """What a data fingerprint hashes, beside `y`."""
        return self.classes

    def describe(self) -> str:
        return dataset.describe_classes(self.classes, np.bincount(self.y[self.y >= 0]).tolist())

    def check_sources(self, is_source: np.ndarray) -> None:
        indices = np.unique(self.y[is_source])
        if len(indices) < 2:
            actual = f"one class, {self.classes[indices[0]]}" if len(indices) else "none"
            raise ValueError(
                f"the sources need two classes or more in column {self.name}, and have {actual}"
            )

    def encode(self, is_source: np.ndarray, is_scored: np.ndarray) -> Encoding:
        """Number the classes of the sources from 0. Any other class is unknown to the model."""
        y = self.y
        known_classes = np.unique(y[is_source])
        is_unknown = ~np.isin(y, known_classes) & (y >= 0)
        class_indices = np.searchsorted(known_classes, y)
        class_indices[is_unknown] = dataset.encode_unknown_classes(y[is_unknown])
        unknown_classes = np.setdiff1d(y[is_scored], known_classes)
        return Encoding(
            class_indices,
            classes=tuple(self.classes[index] for index in known_classes),
            notes=dataset.describe_unknown_classes([self.classes[i] for i in unknown_classes]),
        )


@dataclass(frozen=True)
class NumericLabels:
    """N rows' values of a numeric target."""

    name: str
    values: np.ndarray  # (N,) in the column's unit, with NaN where the label is blank
    column_format: Mapping[str, Any]  # as an entry of a schema's `types`

    compute_scores = staticmethod(scaling.compute_standard_scores)

    @classmethod
    def parse(cls, table: Table, name: str) -> Self:
        column = table.get_column(name)
        if column.values.null_count < len(column) and not numbers.looks_numeric(column):
            is_text = ~match_pattern(column.values.cast("string"), r"^\W*\d[\d\W]*$")
            column.raise_cell_error(
                is_text & np.asarray(column.values.is_valid()),
                "but ",
                Option("regression"),
                " needs a column of numbers, and not of text, booleans or dates",
            )
        values, unit, decimal_mark = numbers.parse_numbers(column)
        value_range = [np.nanmin(values, initial=np.inf), np.nanmax(values, initial=-np.inf)]
        column_format = {
            "type": NUMBER,
            "unit": unit,
            "decimal_mark": decimal_mark,
            "range": list(map(float, value_range)),
        }
        return cls(name, convert_target_values(column, values, unit), column_format)

    @property
    def y(self) -> np.ndarray:
        """0 in each labelled row and -1 elsewhere, so that no value decides what is held out."""
        return np.where(np.isnan(self.values), -1, 0)

    @property
    def identity(self) -> object:
        return compute_fingerprint(self.values)

    def describe(self) -> str:
        values = self.values[self.y == 0]
        return (
            f"Target: {len(values):,} values of {self.name}, from {values.min():g} to "
            f"{values.max():g}, with the median {np.median(values):g}"
        )

    def check_sources(self, is_source: np.ndarray) -> None:
        values = self.values[is_source]
        if not len(values) or values.min() == values.max():
            actual = (
                f"the constant {values[0]:g} in {len(values):,} sample(s)"
                if len(values)
                else "none"
            )
            raise ValueError(
                f"the sources need two values or more in column {self.name}, and have {actual}"
            )

    def encode(self, is_source: np.ndarray, is_scored: np.ndarray) -> Encoding:
        mean = float(self.values[is_source].mean())
        return Encoding(self.values, label_format={**self.column_format, "mean": mean})


Labels = ClassLabels | NumericLabels


def read_target_values(column: Column, label_format: Mapping[str, Any]) -> np.ndarray:
    """Parse the target of another table as in training.   -> (N,), with NaN where it is blank"""
    if column.is_text and label_format["unit"] != "%":
        is_percentage = match_pattern(column.values, "%")
        if is_percentage.any():
            column.raise_cell_error(is_percentage, "but the training labels had no %; convert it")
    values = encoding.encode_quantities(column, dict(label_format))
    return convert_target_values(column, values, label_format["unit"])


def convert_target_values(column: Column, values: np.ndarray, unit: str) -> np.ndarray:
    """Return the parsed `values` of `column` as written, so 45 for 45%. Raise for invalid ones."""
    if np.isinf(values).any():
        column.raise_cell_error(
            np.isinf(values), "but a target must be finite; correct or empty that cell"
        )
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
