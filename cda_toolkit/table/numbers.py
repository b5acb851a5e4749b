"""Parse a column as numbers, under one decimal mark and one unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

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
OTHER_MARK = {".": ",", ",": "."}
DIGIT_PATTERNS = {  # by decimal mark
    mark: rf"^(([1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}}|\d*)([{mark}]\d*)?"
    r"(e[-+]?\d+)?|inf(inity)?)$"
    for mark, other in OTHER_MARK.items()
}
DECIMAL_POINT = re.compile(r"\.(\d{0,2}|\d{4,})( |$)|\b(0|\d{4,})\.|\d[eE]")
COMMON_MARKERS = MISSING_MARKERS | {marker.upper() for marker in MISSING_MARKERS} | {"None"}

ValuesByMark = dict[str, np.ndarray]  # the cells (N,) under each decimal mark; NaN if invalid


class Numbers(NamedTuple):
    """A parsed numeric column."""

    values: np.ndarray  # (N,) in float64, with NaN where a value is missing
    unit: str = ""  # a unit or a currency; values in "%" are divided by 100
    decimal_mark: str = "."


def is_number_type(arrow_type: pa.DataType) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(arrow_type) for check in checks)


def parse_numbers(
    column: Column, stored_mark: str | None = None, value_range: Sequence[float] | None = None
) -> Numbers:
    """Parse every cell of `column` as a number, or raise a CellError.

    `stored_mark` and `value_range` are the decimal mark and the range in training, if known.
    """
    if is_number_type(column.values.type) or pa.types.is_boolean(column.values.type):
        return Numbers(convert_to_floats(column.values))
    if not column.is_text:
        column.raise_cell_error(column.values.is_valid(), "but expected a number")
    file_mark = column.decimal_mark or "."
    if stored_mark in (None, file_mark) and (values := parse_plain_numbers(column)) is not None:
        return Numbers(values, "", file_mark)

    texts = clean_texts(column.values)
    texts = pc.replace_substring_regex(texts, "^(true|yes)$", "1")
    texts = pc.replace_substring_regex(texts, "^(false|no)$", "0")
    parts = split_numbers(texts)
    values_by_mark = parse_digits(parts["digits"])
    is_invalid = np.asarray(texts.is_valid()) & np.isnan(list(values_by_mark.values())).all(0)
    if is_invalid.any():
        column.raise_cell_error(is_invalid, "but expected a number; correct or empty that cell")

    signs = pc.binary_join_element_wise(parts["opening"], parts["sign"], parts["closing"], "")
    unit = find_unit(column, parts)
    divisors = np.where(match_pattern(signs, "[-(]"), -1, 1) * (100 if unit == "%" else 1)
    values_by_mark = {mark: values / divisors for mark, values in values_by_mark.items()}
    mark = find_decimal_mark(column, values_by_mark)
    if stored_mark or value_range:
        stored_mark = stored_mark or mark or "."
        values = apply_stored_mark(column, values_by_mark, stored_mark, mark, value_range)
        return Numbers(values, unit, stored_mark)
    check_ambiguity(column, values_by_mark)
    return Numbers(values_by_mark[mark or "."], unit, mark or ".")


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
        head_has_point = DECIMAL_POINT.search(" ".join(head.drop_null().to_pylist()))
        if head_has_point or match_pattern(texts, DECIMAL_POINT.pattern).any():
            return convert_to_floats(texts)
    return None


def split_numbers(texts: pa.Array) -> dict[str, pa.Array]:
    """Return the groups of `NUMBER_PARTS` by name; they are null for a non-numeric text."""
    parts = pc.extract_regex(texts.cast(pa.string()), NUMBER_PARTS)
    return {field.name: pc.struct_field(parts, field.name) for field in parts.type}


def parse_digits(digits: pa.Array) -> ValuesByMark:
    digits = pc.replace_substring_regex(digits, "[ '\u2019]", "")
    values_by_mark = {}
    for mark, separator in OTHER_MARK.items():
        valid = pc.if_else(match_pattern(digits, DIGIT_PATTERNS[mark]), digits, None)
        ungrouped = pc.replace_substring(valid, separator, "")
        values_by_mark[mark] = convert_to_floats(pc.replace_substring(ungrouped, ",", "."))
    return values_by_mark


def find_required_marks(values_by_mark: ValuesByMark) -> dict[str, np.ndarray]:
    """Return, for each decimal mark, a mask of the cells that only it parses."""
    fits_point, fits_comma = (~np.isnan(values_by_mark[mark]) for mark in ".,")
    return {".": fits_point & ~fits_comma, ",": fits_comma & ~fits_point}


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


def find_decimal_mark(column: Column, values_by_mark: ValuesByMark) -> str | None:
    """Return the mark that a cell of `column` needs, or else the file's. Raise if cells differ."""
    needs = find_required_marks(values_by_mark)
    mark = max(needs, key=lambda mark: needs[mark].sum())
    if needs[OTHER_MARK[mark]].any():
        reason = f"but other cells have the decimal mark {mark!r}; use one number format"
        column.raise_cell_error(needs[OTHER_MARK[mark]], reason)
    return mark if needs[mark].any() else column.decimal_mark


def check_ambiguity(column: Column, values_by_mark: ValuesByMark) -> None:
    """Raise if both marks parse every cell, and nothing shows which is meant, as in 1.639."""
    points, commas = values_by_mark["."], values_by_mark[","]
    is_ambiguous = ~np.isnan(points) & (points != commas)
    if (np.isnan(points) != np.isnan(commas)).any() or not is_ambiguous.any():
        return
    separator = "." if abs(points[is_ambiguous][0]) < abs(commas[is_ambiguous][0]) else ","
    if column.decimal_mark == OTHER_MARK[separator]:  # so the separator groups thousands
        return
    # In a column that also has integers such as 930, the separator may group thousands. In any
    # other column, the two interpretations differ only in scale.
    has_integers = (np.isfinite(points) & (points != 0) & ~is_ambiguous).any()
    if has_integers or (column.decimal_mark or ".") != separator:
        raise_ambiguity_error(column, values_by_mark, is_ambiguous)


def apply_stored_mark(
    column: Column,
    values_by_mark: ValuesByMark,
    stored_mark: str,
    file_mark: str | None,
    value_range: Sequence[float] | None,
) -> np.ndarray:
    """Return each cell's value, which depends on no other cell. Raise if `file_mark` disagrees.

    A cell has the other mark only if `stored_mark` does not parse it, or would take that mark for
    a thousands separator and give a value far outside `value_range`.
    """
    values, others = values_by_mark[stored_mark], values_by_mark[OTHER_MARK[stored_mark]]
    has_other_mark = np.isnan(values)
    if value_range:
        is_implausible = is_far_outside(values, *value_range)
        is_plausible = ~is_far_outside(others, *value_range) & (abs(others) < abs(values))
        has_other_mark |= is_implausible & is_plausible
    values = np.where(has_other_mark, others, values)
    if file_mark:
        is_disputed = ~np.isnan(values) & (values != values_by_mark[file_mark])
        if is_disputed.any():
            raise_ambiguity_error(column, values_by_mark, is_disputed)
    return values


def is_far_outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return a mask of the `values` that are outside [low, high] by more than its width."""
    return (values < low - (high - low)) | (values > high + (high - low))


def raise_ambiguity_error(
    column: Column, values_by_mark: ValuesByMark, is_ambiguous: np.ndarray
) -> NoReturn:
    point, comma = (values_by_mark[mark][is_ambiguous][0] for mark in ".,")
    reason = f"which could be {point:g} or {comma:g}; save it with another number format"
    column.raise_cell_error(is_ambiguous, reason)


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the mark that most of a file's `cells` need, or None if no cell needs either."""
    digits = split_numbers(clean_texts(pa.array(cells, pa.string())))["digits"]
    counts = {mark: mask.sum() for mark, mask in find_required_marks(parse_digits(digits)).items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def looks_numeric(column: Column) -> bool:
    """Whether most cells are numbers. A code such as 12A counts only if all have that suffix."""
    if not column.is_text:
        return is_number_type(column.values.type)
    texts = clean_texts(column.sample_cells().values).drop_null()
    parts = split_numbers(texts)
    is_number = ~np.isnan(list(parse_digits(parts["digits"]).values())).all(0)
    if is_number.all() and len(parts["unit"].unique()) == 1:
        return True
    return bool((is_number & ~match_pattern(texts, r"^\d+\pL")).sum() > len(texts) / 2)


def is_number_text(text: str) -> bool:
    """Whether `text` has only the characters of a signed amount, and so cannot be a formula."""
    return bool(re.fullmatch(r"[-+]?[$€£¥]? ?[\d.,' ]+([eE][-+]?\d+)? ?[%$€£¥]?|-inf", text))
