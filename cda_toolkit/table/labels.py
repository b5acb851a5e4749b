"""Read a label column, to train or to score, and raise where a value's meaning is ambiguous."""

import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .. import dataset
from ..messages import InputError, Option, format_name_list
from ..settings import TableSettings
from . import encoding, numbers
from .column import (
    BLANK_MARKERS,
    MISSING_MARKERS,
    PLACEHOLDERS,
    SPREADSHEET_ERRORS,
    Column,
    make_key,
    match_pattern,
    normalize_text,
)
from .table import Table

UNLABELLED = -1
MAX_CLASSES = 10_000
MAX_ORDINAL_CLASSES = 50  # more distinct numbers than this may be measurements
TRUE_KEYS = "true", "yes", "1"
FALSE_KEYS = "false", "no", "0"
EXPORTED_NULLS = {"NA", "NaN", "nan", "NULL"}  # as R, NumPy and databases write a missing value
POSSIBLE_PLACEHOLDERS = PLACEHOLDERS | {"unknown", "unlabelled", "unlabeled", "tbd"}
SENTINELS = {"-1", "-9", "-99", "-999", "-9999"}  # scikit-learn marks an unlabelled row with -1
MIN_SENTINEL_COUNT = 5  # a rarer extreme value is an outlier, which the learner tolerates
MAX_DISCRETE_VALUE_COUNT = 10  # among so few distinct values, a wide gap marks no missing label


@dataclass(frozen=True)
class Labels:
    """The labels of N rows: indices into `classes`, or numbers if they have a `number_format`."""

    name: str  # of the column
    classes: list[str]
    values: np.ndarray  # (N,), with -1 for a blank class and NaN for a blank number
    number_format: dict[str, Any] | None = None  # as an entry of a schema's `types`

    @cached_property
    def y(self) -> np.ndarray:
        """The class indices. Every number is class 0, so that none decides what is held out."""
        return np.where(np.isnan(self.values), -1, 0) if self.number_format else self.values

    def describe(self) -> str:
        values = self.values[self.y >= 0]
        if not self.number_format:
            return dataset.describe_classes(self.classes, np.bincount(values).tolist())
        return (
            f"Target: {len(values):,} values of {self.name}, from {values.min():g} to "
            f"{values.max():g}, with the median {np.median(values):g}"
        )

    def check_sources(self, is_source: np.ndarray) -> None:
        values = self.values[is_source]
        if not len(values):
            actual = "none"
        elif values.min() < values.max():
            return
        elif self.number_format:
            actual = f"the constant {values[0]:g} in {len(values):,} sample(s)"
        else:
            actual = f"one class, {self.classes[values[0]]}"
        expected = "two values" if self.number_format else "two classes"
        raise ValueError(
            f"the sources need {expected} or more in column {self.name}, and have {actual}"
        )

    def encode(
        self, is_source: np.ndarray, is_scored: np.ndarray
    ) -> tuple[np.ndarray, tuple[str, ...], dict[str, Any] | None, tuple[str, ...]]:
        """Return the `y`, `classes`, `label_format` and `notes` of a `Dataset`.

        The classes of the sources are numbered from 0. Any other class is unknown to the model.
        """
        y = self.values
        if self.number_format:
            return y, (), self.number_format | {"mean": float(y[is_source].mean())}, ()
        known_indices = np.unique(y[is_source])
        is_unknown = ~np.isin(y, known_indices) & (y >= 0)
        class_indices = np.searchsorted(known_indices, y)
        class_indices[is_unknown] = dataset.encode_unknown_classes(y[is_unknown])
        unknown_classes = [self.classes[i] for i in np.setdiff1d(y[is_scored], known_indices)]
        classes = tuple(self.classes[index] for index in known_indices)
        return class_indices, classes, None, dataset.describe_unknown_classes(unknown_classes)


def parse_target(
    table: Table,
    settings: TableSettings,
    attribute_values: np.ndarray,
    notes: list[str],
    is_resumed: bool = False,
) -> Labels:
    """Parse `settings.label` as classes or, with `settings.regression`, as numbers.

    `notes` receives a message for each placeholder, and each class with several spellings. If
    `is_resumed`, a stored run has already accepted these labels.
    """
    name, *categorical_names = table.resolve_names([settings.label, *(settings.categorical or ())])
    if settings.regression:
        return Labels(name, [], *parse_numeric_target(table.get_column(name)))
    column = table.get_column(name, BLANK_MARKERS if table.is_file else set())
    is_literal = name in categorical_names  # every non-empty value is then a class
    # Fail before the keys are computed. The halving allows for several spellings of a class.
    check_class_count(column, len(column.distinct.texts) // 2)
    spellings = column.count_spellings(normalize_text)
    spellings.pop("", None)
    if table.is_file and not is_literal:
        for key in find_placeholders(column, spellings, attribute_values):
            placeholder = " and ".join(spellings.pop(key))
            notes.append(f"{placeholder} in column {column.name} is treated as a blank label")
    if not (is_literal or is_resumed or column.is_categorical):
        check_sentinels(column, spellings.keys())

    for key, counts in spellings.items():
        if len(key) == 1 and key.isalpha():
            check_one_spelling(column, counts)
        if len(counts) > 1:
            notes.append(f"{' and '.join(counts)} in column {column.name} are treated as one class")
    if not is_literal and spellings.keys() <= {*TRUE_KEYS, *FALSE_KEYS}:
        for synonyms in TRUE_KEYS, FALSE_KEYS:
            first_spellings = [next(iter(spellings[key])) for key in synonyms if key in spellings]
            check_one_spelling(column, first_spellings)
    class_indices = {key: index for index, key in enumerate(sorted(spellings))}
    check_class_count(column, len(class_indices))
    if not is_literal:
        check_numeric_classes(column, {key: counts.total() for key, counts in spellings.items()})
    classes = [spellings[key].most_common(1)[0][0] for key in class_indices]
    return Labels(name, classes, column.map_keys(lambda key: class_indices.get(key, -1)))


def find_placeholders(
    column: Column, spellings: dict[str, Counter[str]], attribute_values: np.ndarray
) -> list[str]:
    """Return the keys of `spellings` that mark a missing label. Raise for an ambiguous key.

    A class occurs within the attribute range of the other classes, and a placeholder outside it.
    """
    reason = "which is a spreadsheet error; correct or empty that cell"
    column.check_cells(match_keys(column, SPREADSHEET_ERRORS), reason)
    placeholders = sorted(spellings.keys() & BLANK_MARKERS)
    class_keys = spellings.keys() - POSSIBLE_PLACEHOLDERS - BLANK_MARKERS
    if not class_keys:
        return placeholders
    labelled_values = attribute_values[match_keys(column, class_keys)]
    low, high = labelled_values.min(), labelled_values.max()
    is_outside = (attribute_values < low) | (attribute_values > high)
    has_blanks = match_keys(column, BLANK_MARKERS).any()

    for key in sorted(spellings.keys() & POSSIBLE_PLACEHOLDERS):
        has_key = match_keys(column, {key})
        is_mostly_outside = is_outside[has_key].mean() > 0.5
        is_partly_outside = is_outside[has_key].sum() > max(2, has_key.sum() / 5)
        replaces_blanks = spellings[key].keys() <= EXPORTED_NULLS and not has_blanks
        is_null_spelling = spellings[key].keys() & {"null", "NULL", "nan", "NaN"}
        if key in ("na", "nan", "null") and (is_mostly_outside or replaces_blanks):
            placeholders.append(key)
        elif is_mostly_outside or is_partly_outside or is_null_spelling:
            raise_placeholder_error(column, key)
    return placeholders


def check_sentinels(column: Column, keys: Collection[str]) -> None:
    """Raise if the only negative class is one of `SENTINELS`, beside two or more other classes."""
    negative_keys = [key for key in keys if re.match(r"-\d", key)]
    if 0 < len(negative_keys) <= len(keys) - 2 and SENTINELS.issuperset(negative_keys):
        raise_placeholder_error(column, negative_keys[0])


def match_keys(column: Column, keys: Collection[str]) -> np.ndarray:
    return column.map_keys(keys.__contains__)


def raise_placeholder_error(column: Column, key: str) -> None:
    column.raise_cell_error(
        match_keys(column, {key}),
        "which may be a class or a missing label; make those labels blank, or add ",
        Option("categorical", column.name),
        " to treat every value as a class",
    )


def check_numeric_classes(column: Column, counts_by_key: dict[str, int]) -> None:
    """Raise if the classes look like measurements, or if two are spellings of one number."""
    keys_by_value = defaultdict(list)
    for key in counts_by_key:
        with suppress(ValueError):
            keys_by_value[float(key.strip("$€£¥% ").replace(",", "."))].append(key)
    for keys in keys_by_value.values():
        if not any(key.isdigit() and len(key) > 15 for key in keys):
            check_one_spelling(column, keys)
    if len(keys_by_value) <= max(MAX_ORDINAL_CLASSES, len(counts_by_key) / 2):
        return

    values = np.array(sorted(keys_by_value))
    counts = np.array([counts_by_key[keys_by_value[value][0]] for value in values])
    # Class ids are consecutive from 0 or 1, or have several rows each, and the row counts of
    # adjacent ids are uncorrelated. A histogram of measurements is smooth.
    is_enumeration = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    has_singletons = (counts == 1).mean() > 0.01
    root_counts = np.sqrt(counts)
    is_smooth = np.diff(root_counts).var() < root_counts.var() and counts.max() > 2 * counts.min()
    if (values % 1).any() or is_smooth or (has_singletons and not is_enumeration):
        raise InputError(
            f"column {column.name} has {len(counts_by_key):,} distinct numbers, which look like "
            "continuous measurements, and not classes; use ",
            Option("regression"),
            " to predict a number or, if each names a class, add ",
            Option("categorical", column.name),
        )


def check_class_count(column: Column, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(
            f"column {column.name} has {len(column.distinct.texts) - 1:,} distinct values; a label "
            f"needs classes, at most {MAX_CLASSES:,}, and not ids. To predict a number, use ",
            Option("regression"),
        )


def check_one_spelling(column: Column, spellings: Collection[str]) -> None:
    if len(spellings) > 1:
        raise ValueError(
            f"{' and '.join(spellings)} in column {column.name} may be one class or two; use one "
            "spelling for one class, or distinct names for two"
        )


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


class LabelColumn(NamedTuple):
    """The labels of N samples."""

    labels: np.ndarray  # (N,): numbers, or class indices with at most `UNKNOWN` for a new class
    is_labelled: np.ndarray  # (N,)
    notes: Sequence[str] = ()


def read_classes(table: Table, name: str, classes: list[str]) -> LabelColumn:
    """Read the column `name`. A placeholder that is not one of `classes` is unlabelled."""
    column = table.get_column(name, BLANK_MARKERS if table.is_file else set())
    labels = encoding.encode_categories(column, classes)
    text_indices, texts = column.distinct
    markers = SENTINELS | (MISSING_MARKERS | POSSIBLE_PLACEHOLDERS if table.is_file else {""})
    is_marker = np.array([key in markers for key in column.keys])[text_indices]
    is_unknown = (labels < 0) & ~is_marker
    labels[is_unknown] = np.array(list(map(encode_unknown_class, texts)))[text_indices[is_unknown]]

    unknown_names = [texts[index] for index in np.unique(text_indices[is_unknown])]
    notes = describe_unknown_classes(labels, unknown_names, classes)
    is_labelled = labels != UNLABELLED
    return LabelColumn(labels, is_labelled, notes + describe_unlabelled(is_labelled, column))


def describe_unlabelled(is_labelled: np.ndarray, column: Column) -> list[str]:
    count = (~is_labelled).sum()
    return [f"{count:,} rows have no {column.name}, and are not scored"] if count else []


def encode_unknown_class(name: str) -> int:
    """Return a label of at most `UNKNOWN`, which is the same wherever this class occurs."""
    return dataset.UNKNOWN - zlib.crc32(os.fsencode(make_key(name)))


def describe_unknown_classes(
    labels: np.ndarray, unknown_names: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return a note on `unknown_names`, which lists the `classes` if there are no other labels."""
    if not unknown_names:
        return []
    note = f"classes that the model lacks count as errors: {format_name_list(unknown_names)}"
    if not (labels >= 0).any():
        note += f"; expected any of the model's: {format_name_list(classes)}"
    return [note]


def read_numbers(table: Table, name: str, label_format: Mapping[str, Any]) -> LabelColumn:
    """Read the column `name` as the target was read in training, with NaN where it is blank."""
    column = table.get_column(name)
    if column.is_text and label_format["unit"] != "%":
        reason = "but the training labels had no %; convert it"
        column.check_cells(match_pattern(column.values, "%"), reason)
    values = encoding.encode_quantities(column, dict(label_format))
    values = convert_target_values(column, values, label_format["unit"])
    return LabelColumn(values, ~np.isnan(values), describe_unlabelled(~np.isnan(values), column))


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
