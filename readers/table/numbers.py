"""Parse a column as numbers, under one decimal mark and one unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .column import (
    MISSING_MARKERS,
    Column,
    clean_texts,
    convert_to_floats,
    match_pattern,
    replace_with_null,
)

CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf"
NUMBER_PARTS = (  # as in -$1,234.5, (12), 12- and 20.1 kg
    rf"^(?P<opening>[-+(]?) ?(?P<currency>{CURRENCY})? ?(?P<sign>[-(]?)"
    r"(?P<digits>[.,]?\d+(?:[.,]\d+|[ '’]\d{3})*[.,]?(?:e[-+]?\d+)?|inf(?:inity)?)"  # noqa: RUF001
    r"(?P<closing>[-)]?)(?P<unit> ?[\pL\p{Sc}%°][\pL/°.]{0,5}[23]?)?\)?$"
)
DIGIT_PATTERNS = {  # by decimal mark
    mark: rf"^(([1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}}|\d*)([{mark}]\d*)?"
    r"(e[-+]?\d+)?|inf(inity)?)$"
    for mark, other in (".,", ",.")
}
DECIMAL_POINT = re.compile(r"\.(\d{0,2}|\d{4,})( |$)|\b(0|\d{4,})\.|\d[eE]")
COMMON_MARKERS = MISSING_MARKERS | {marker.upper() for marker in MISSING_MARKERS} | {"None"}


class Numbers(NamedTuple):
    """A parsed numeric column."""

    values: np.ndarray  # (N,) in float64, with NaN where a value is missing
    unit: str = ""  # a unit or a currency; values in "%" are divided by 100


def is_number_type(arrow_type: pa.DataType) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(arrow_type) for check in checks)


def parse_numbers(column: Column, expected_range: Sequence[float] | None = None) -> Numbers:
    """Parse every cell of `column` as a number, or raise a CellError.

    `expected_range`, the minimum and maximum in training, resolves an ambiguous decimal mark.
    """
    if is_number_type(column.values.type) or pa.types.is_boolean(column.values.type):
        return Numbers(convert_to_floats(column.values))
    if not column.is_text:
        column.raise_cell_error(column.values.is_valid(), "but expected a number")
    if (values := parse_plain_numbers(column)) is not None:
        return Numbers(values)

    texts = clean_texts(column.values)
    texts = pc.replace_substring_regex(texts, "^(true|yes)$", "1")
    texts = pc.replace_substring_regex(texts, "^(false|no)$", "0")
    parts = split_numbers(texts)
    values_by_mark = {mark: parse_digits(parts["digits"], mark) for mark in ".,"}
    is_present = np.asarray(texts.is_valid())
    is_invalid = is_present & np.isnan(values_by_mark["."]) & np.isnan(values_by_mark[","])
    if is_invalid.any():
        column.raise_cell_error(is_invalid, "but expected a number; correct or empty that cell")

    signs = pc.binary_join_element_wise(parts["opening"], parts["sign"], parts["closing"], "")
    unit = find_unit(column, parts)
    divisors = np.where(match_pattern(signs, "[-(]"), -1, 1) * (100 if unit == "%" else 1)
    values_by_mark = {mark: values / divisors for mark, values in values_by_mark.items()}
    mark = choose_decimal_mark(column, values_by_mark, is_present, expected_range)
    return Numbers(values_by_mark[mark], unit)


def parse_plain_numbers(column: Column) -> np.ndarray | None:
    """Parse a text column with Arrow's fast cast. Return None if a cell fails or is ambiguous."""
    texts = column.values
    if column.decimal_mark == ",":
        if pc.match_substring(texts, ".").true_count:
            return None
        texts = pc.replace_substring(texts, ",", ".")
    if (values := cast_texts(texts)) is not None:
        return values
    return cast_texts(replace_with_null(pc.ascii_trim_whitespace(texts), COMMON_MARKERS))


def cast_texts(texts: pa.Array) -> np.ndarray | None:
    """Cast integers, or decimals whose point is not a thousands separator; else return None."""
    head = texts[:20]  # tried first, as a cast is slow to fail on a whole column
    with suppress(pa.ArrowInvalid):
        head.cast(pa.int64())
        return convert_to_floats(texts.cast(pa.int64()))
    with suppress(pa.ArrowInvalid):
        head.cast(pa.float64())
        if DECIMAL_POINT.search(" ".join(head.drop_null().to_pylist())):
            return convert_to_floats(texts)
        if match_pattern(texts, DECIMAL_POINT.pattern).any():
            return convert_to_floats(texts)
    return None


def split_numbers(texts: pa.Array) -> dict[str, pa.Array]:
    """Return the groups of `NUMBER_PARTS` by name; they are null for a non-numeric text."""
    parts = pc.extract_regex(texts.cast(pa.string()), NUMBER_PARTS)
    return {field.name: pc.struct_field(parts, field.name) for field in parts.type}


def parse_digits(digits: pa.Array, decimal_mark: str) -> np.ndarray:
    """Return the values under `decimal_mark`, with NaN where the digits do not fit it."""
    digits = pc.replace_substring_regex(digits, "[ '\u2019]", "")
    digits = pc.if_else(match_pattern(digits, DIGIT_PATTERNS[decimal_mark]), digits, None)
    digits = pc.replace_substring(digits, "," if decimal_mark == "." else ".", "")
    return convert_to_floats(pc.replace_substring(digits, ",", "."))


def find_unit(column: Column, parts: dict[str, pa.Array]) -> str:
    """Return the unit in `parts`, or raise if there are two. A cell may omit any unit but "%"."""
    units = pc.binary_join_element_wise(parts["currency"], pc.utf8_trim(parts["unit"], " ."), "")
    distinct_units = [unit for unit in units.unique().to_pylist() if unit]
    if not distinct_units:
        return ""
    unit = distinct_units[0]
    is_other = np.asarray(pc.not_equal(units, unit).fill_null(False))
    if unit == "%":  # 5 beside 5% may be 5% or 500%
        is_other = is_other & match_pattern(parts["digits"], "[1-9]")
    else:
        is_other = is_other & match_pattern(units, ".")
    if is_other.any():
        column.raise_cell_error(is_other, f"but other cells are in {unit}; use one unit")
    return unit


def choose_decimal_mark(
    column: Column,
    values_by_mark: dict[str, np.ndarray],
    is_present: np.ndarray,
    expected_range: Sequence[float] | None,
) -> str:
    """Return the decimal mark that parses every cell. Raise if none does, or if it is ambiguous."""
    failures = {mark: np.isnan(values) & is_present for mark, values in values_by_mark.items()}
    likelier_mark = min(".,", key=lambda mark: failures[mark].sum())
    if failures[likelier_mark].any():
        reason = f"but other cells have the decimal mark {likelier_mark!r}; use one number format"
        column.raise_cell_error(failures[likelier_mark], reason)
    is_ambiguous = is_present & (values_by_mark["."] != values_by_mark[","])
    if failures["."].any() or failures[","].any() or not is_ambiguous.any():
        return likelier_mark

    if expected_range:
        low, high = expected_range
        counts = {
            mark: ((low <= values) & (values <= high))[is_ambiguous].sum()
            for mark, values in values_by_mark.items()
        }
        if min(counts.values()) == 0 < max(counts.values()):
            return max(counts, key=counts.__getitem__)

    # Each ambiguous cell has one separator and three digits after it, as in 1.639.
    example = {mark: values[is_ambiguous][0] for mark, values in values_by_mark.items()}
    separator = min(example, key=lambda mark: abs(example[mark]))
    if column.decimal_mark not in (None, separator):
        return str(column.decimal_mark)  # so the separator groups thousands
    # In a column that also has integers such as 930, the separator may group thousands. In any
    # other column, the two interpretations differ only in scale.
    unambiguous_values = values_by_mark["."][~is_ambiguous]
    has_integers = (np.isfinite(unambiguous_values) & (unambiguous_values != 0)).any()
    if (column.decimal_mark or ".") == separator and not has_integers:
        return separator
    reason = (
        f"which could be {example['.']:g} or {example[',']:g}; save it with another number format"
    )
    column.raise_cell_error(is_ambiguous, reason)


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the mark that most of a file's `cells` need, or None if no cell needs either."""
    digits = split_numbers(clean_texts(pa.array(cells, pa.string())))["digits"]
    fits_point = ~np.isnan(parse_digits(digits, "."))
    fits_comma = ~np.isnan(parse_digits(digits, ","))
    counts = {".": (fits_point & ~fits_comma).sum(), ",": (fits_comma & ~fits_point).sum()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def looks_numeric(column: Column) -> bool:
    """Whether most cells are numbers. A code such as 12A counts only if all have that suffix."""
    if not column.is_text:
        return is_number_type(column.values.type)
    texts = clean_texts(column.sample_cells().values).drop_null()
    parts = split_numbers(texts)
    digits = parts["digits"]
    is_number = ~np.isnan(parse_digits(digits, ".")) | ~np.isnan(parse_digits(digits, ","))
    if is_number.all() and len(parts["unit"].unique()) == 1:
        return True
    return bool((is_number & ~match_pattern(texts, r"^\d+\pL")).sum() > len(texts) / 2)


def is_number_text(text: str) -> bool:
    """Whether `text` has only the characters of a signed amount, and so cannot be a formula."""
    return bool(re.fullmatch(r"[-+]?[$€£¥]? ?[\d.,' ]+([eE][-+]?\d+)? ?[%$€£¥]?|-inf", text))
