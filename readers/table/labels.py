"""Read the label column as classes, and raise where a value's meaning is ambiguous."""

from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np

from .column import BLANK_MARKERS, PLACEHOLDERS, SPREADSHEET_ERRORS, Column, normalize_text

MAX_CLASSES = 10_000
MAX_ORDINAL_CLASSES = 50  # more distinct numbers than this may be measurements
TRUE_KEYS = "true", "yes", "1"
FALSE_KEYS = "false", "no", "0"
EXPORTED_NULLS = {"NA", "NaN", "nan", "NULL"}  # as R, NumPy and databases write a missing value
POSSIBLE_PLACEHOLDERS = PLACEHOLDERS | {
    "-1",
    "-99",
    "-999",
    "unknown",
    "unlabelled",
    "unlabeled",
    "tbd",
}


def parse_labels(
    column: Column, attribute_values: np.ndarray, is_literal: bool, notes: list[str]
) -> tuple[list[str], np.ndarray]:
    """Parse the label column, or raise a ValueError if its values may not be classes.

    Args:
        column: The label column.
        attribute_values: Each row's attribute (N,), to distinguish placeholders from classes.
        is_literal: Whether --categorical declares that every non-empty value is a class.
        notes: Receives a message for each placeholder, and each class with several spellings.

    Returns:
        The classes, each in its commonest spelling, and each row's class index (N,), which is -1
        where the label is blank.
    """
    indices, texts = column.distinct
    # Fail before the keys are computed. The halving allows for several spellings of a class.
    check_class_count(column, len(texts) // 2)
    blank_keys = {""} if is_literal else BLANK_MARKERS
    spellings: dict[str, Counter[str]] = defaultdict(Counter)  # row counts by key and spelling
    for text, key, count in zip(texts, column.keys, np.bincount(indices), strict=False):
        if key not in blank_keys:
            spellings[key][normalize_text(text)] += count
    if not is_literal:
        for key in find_placeholders(column, spellings, attribute_values):
            placeholder = " and ".join(spellings.pop(key))
            notes.append(f"{placeholder} in column {column.name} is treated as a blank label")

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

    def select_rows(keys: set[str]) -> np.ndarray:
        return np.array([key in keys for key in column.keys])[column.distinct.indices]

    is_error = select_rows(SPREADSHEET_ERRORS)
    if is_error.any():
        column.raise_cell_error(
            is_error, "which is a spreadsheet error; correct or empty that cell"
        )
    class_keys = spellings.keys() - POSSIBLE_PLACEHOLDERS
    if not class_keys or spellings.keys() == {"-1", "1"}:
        return []
    labelled_values = attribute_values[select_rows(class_keys)]
    low, high = labelled_values.min(), labelled_values.max()
    is_in_range = (low <= attribute_values) & (attribute_values <= high)
    is_blank = select_rows(BLANK_MARKERS)
    has_blanks_in_range = bool((is_blank & is_in_range).any())

    placeholders = []
    for key in sorted(spellings.keys() - class_keys):
        has_key = select_rows({key})
        outside_count = (has_key & ~is_in_range).sum()
        is_mostly_outside = outside_count > has_key.sum() / 2
        is_partly_outside = outside_count > max(2, has_key.sum() / 5)
        replaces_blanks = spellings[key].keys() <= EXPORTED_NULLS and not is_blank.any()
        if key in ("na", "nan", "null") and (is_mostly_outside or replaces_blanks):
            placeholders.append(key)
        elif (
            is_mostly_outside
            or is_partly_outside
            or may_be_placeholder(key, spellings, class_keys, has_blanks_in_range)
        ):
            column.raise_cell_error(
                has_key,
                "which may be a class or a missing label; empty those cells, or add "
                f"--categorical {column.name} to treat every value as a class",
            )
    return placeholders


def may_be_placeholder(
    key: str, spellings: dict[str, Counter[str]], class_keys: set[str], has_blanks_in_range: bool
) -> bool:
    """Whether `key` may mark a missing label, though it occurs in the classes' attribute range."""
    if key.startswith("-") and key[1:].isdigit():
        if key == "-1" and class_keys == {"1"}:
            return False
        is_rating_scale = key == "-1" and (class_keys == {"0", "1"} or "-2" in class_keys)
        return has_blanks_in_range or not is_rating_scale
    return bool(spellings[key].keys() & {"null", "NULL", "nan", "NaN"})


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
        raise ValueError(
            f"column {column.name} has {len(counts_by_key):,} distinct numbers, which look like "
            "continuous measurements; --label needs classes, as this is a classifier. Bin the "
            f"values or, if each names a class, add --categorical {column.name}"
        )


def check_class_count(column: Column, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"column {column.name} has {len(column.distinct.texts) - 1:,} distinct values; --label "
            f"needs classes, at most {MAX_CLASSES:,}, and not measurements or ids"
        )


def raise_spelling_error(column: Column, spellings: list[str]) -> None:
    raise ValueError(
        f"{' and '.join(spellings)} in column {column.name} may be one class or two; use one "
        "spelling for one class, or distinct names for two"
    )
