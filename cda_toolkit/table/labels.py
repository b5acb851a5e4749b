"""Read the label column as classes, and raise where a value's meaning is ambiguous."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from ..messages import InputError, Option
from .column import BLANK_MARKERS, PLACEHOLDERS, SPREADSHEET_ERRORS, Column, normalize_text
from .table import Table

MAX_CLASSES = 10_000
MAX_ORDINAL_CLASSES = 50  # more distinct numbers than this may be measurements
TRUE_KEYS = "true", "yes", "1"
FALSE_KEYS = "false", "no", "0"
EXPORTED_NULLS = {"NA", "NaN", "nan", "NULL"}  # as R, NumPy and databases write a missing value
POSSIBLE_PLACEHOLDERS = PLACEHOLDERS | {"unknown", "unlabelled", "unlabeled", "tbd"}
SENTINELS = {"-1", "-9", "-99", "-999", "-9999"}  # scikit-learn marks an unlabelled row with -1


def parse_labels(
    table: Table,
    name: str,
    attribute_values: np.ndarray,
    is_literal: bool,
    notes: list[str],
    is_resumed: bool = False,
) -> tuple[list[str], np.ndarray]:
    """Parse the label column, or raise a ValueError if its values may not be classes.

    Args:
        table: The table, of N rows.
        name: The name of the label column.
        attribute_values: Each row's attribute (N,), to distinguish placeholders from classes.
        is_literal: Whether --categorical declares that every non-empty value is a class.
        notes: Receives a message for each placeholder, and each class with several spellings.
        is_resumed: Whether a stored run has already accepted these labels.

    Returns:
        The classes, each in its commonest spelling, and each row's class index (N,), which is -1
        where the label is blank.
    """
    column = table.get_column(name, BLANK_MARKERS if table.is_file else set())
    indices, texts = column.distinct
    # Fail before the keys are computed. The halving allows for several spellings of a class.
    check_class_count(column, len(texts) // 2)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)  # row counts by key and spelling
    for text, key, count in zip(texts, column.keys, np.bincount(indices), strict=False):
        if key:
            spellings[key][normalize_text(text)] += count
    if table.is_file and not is_literal:
        for key in find_placeholders(column, spellings, attribute_values):
            placeholder = " and ".join(spellings.pop(key))
            notes.append(f"{placeholder} in column {column.name} is treated as a blank label")
    if not (is_literal or is_resumed or column.is_categorical):
        check_sentinels(column, spellings.keys())

    for key, counts in spellings.items():
        if len(counts) > 1 and len(key) == 1 and key.isalpha():
            raise_spelling_error(column, list(counts))
        if len(counts) > 1:
            notes.append(f"{' and '.join(counts)} in column {column.name} are treated as one class")
    if not is_literal and spellings.keys() <= {*TRUE_KEYS, *FALSE_KEYS}:
        for synonyms in TRUE_KEYS, FALSE_KEYS:
            keys = [key for key in synonyms if key in spellings]
            if len(keys) > 1:
                raise_spelling_error(column, [next(iter(spellings[key])) for key in keys])
    class_indices = {key: index for index, key in enumerate(sorted(spellings))}
    check_class_count(column, len(class_indices))
    if not is_literal:
        check_numeric_classes(column, {key: counts.total() for key, counts in spellings.items()})
    classes = [spellings[key].most_common(1)[0][0] for key in class_indices]
    return classes, np.array([class_indices.get(key, -1) for key in column.keys])[indices]


def find_placeholders(
    column: Column, spellings: dict[str, Counter[str]], attribute_values: np.ndarray
) -> list[str]:
    """Return the keys of `spellings` that mark a missing label. Raise for an ambiguous key.

    A class occurs within the attribute range of the other classes, and a placeholder outside it.
    """

    is_error = match_keys(column, SPREADSHEET_ERRORS)
    if is_error.any():
        column.raise_cell_error(
            is_error, "which is a spreadsheet error; correct or empty that cell"
        )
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
    if (
        len(keys) - len(negative_keys) >= 2
        and negative_keys
        and SENTINELS.issuperset(negative_keys)
    ):
        raise_placeholder_error(column, negative_keys[0])


def match_keys(column: Column, keys: Collection[str]) -> np.ndarray:
    return np.array([key in keys for key in column.keys])[column.distinct.indices]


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
        if len(keys) > 1 and not any(key.isdigit() and len(key) > 15 for key in keys):
            raise_spelling_error(column, keys)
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


def raise_spelling_error(column: Column, spellings: list[str]) -> None:
    raise ValueError(
        f"{' and '.join(spellings)} in column {column.name} may be one class or two; use one "
        "spelling for one class, or distinct names for two"
    )
