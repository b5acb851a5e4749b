"""Parse a column as numbers, under one decimal mark and one unit."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .column import (
    MISSING_MARKERS,
    Column,
    ParsedColumn,
    clean_texts,
    convert_to_floats,
    extract_groups,
    match_pattern,
    replace_with_null,
)

NUMBER = "number"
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


def attach_format(values: np.ndarray, unit: str = "", mark: str = ".") -> ParsedColumn:
    """Return `values` with their decimal `mark` and `unit`. Values in "%" are fractions."""
    return ParsedColumn(values, {"type": NUMBER, "unit": unit, "decimal_mark": mark})


def parse_numbers(
    column: Column, stored_mark: str | None = None, value_range: Sequence[float] | None = None
) -> ParsedColumn:
    """Parse every cell of `column` as a number, or raise a CellError.

    `stored_mark` and `value_range` are the decimal mark and the range in training, if known.
    """
    if not column.is_text:
        if not (looks_numeric(column) or pa.types.is_boolean(column.values.type)):
            column.raise_cell_error(column.is_valid, "but expected a number")
        return attach_format(convert_to_floats(column.values))
    if stored_mark in (None, column.decimal_mark or ".") and (plain := parse_plain_numbers(column)):
        return plain

    texts = pc.replace_substring_regex(column.get_texts(), "^(true|yes)$", "1")
    texts = pc.replace_substring_regex(texts, "^(false|no)$", "0")
    parts = extract_groups(texts, NUMBER_PARTS)
    values_by_mark = parse_digits(parts["digits"])
    is_present = np.asarray(texts.is_valid())
    is_invalid = is_present & np.isnan(list(values_by_mark.values())).all(0)
    column.check_cells(is_invalid, "but expected a number; correct or empty that cell")

    signs = pc.binary_join_element_wise(parts["opening"], parts["sign"], parts["closing"], "")
    unit = find_unit(column, parts)
    divisors = np.where(match_pattern(signs, "[-(]"), -1, 1) * (100 if unit == "%" else 1)
    values_by_mark = {mark: values / divisors for mark, values in values_by_mark.items()}
    if required_mark := find_decimal_mark(values_by_mark):
        reason = f"but other cells have the decimal mark {required_mark!r}; use one number format"
        column.check_cells(is_present & np.isnan(values_by_mark[required_mark]), reason)

    file_mark = required_mark or column.decimal_mark
    mark = stored_mark or file_mark or "."
    values = apply_mark(values_by_mark, mark, value_range)
    if stored_mark or value_range or required_mark:  # then `file_mark`, if any, must agree
        is_ambiguous = is_present & (values != (values_by_mark[file_mark] if file_mark else values))
    else:
        is_ambiguous = find_ambiguous_cells(values_by_mark, file_mark)
    if is_ambiguous.any():
        point, comma = (values_by_mark[each][is_ambiguous][0] for each in ".,")
        reason = f"which could be {point:g} or {comma:g}; save it with another number format"
        column.raise_cell_error(is_ambiguous, reason)
    return attach_format(values, unit, mark)


def parse_plain_numbers(column: Column) -> ParsedColumn | None:
    """Parse a text column with Arrow's fast cast. Return None if a cell fails or is ambiguous."""
    texts = column.values
    if column.decimal_mark == ",":
        if pc.match_substring(texts, ".").true_count:
            return None
        texts = pc.replace_substring(texts, ",", ".")
    if (values := cast_texts(texts)) is None:
        values = cast_texts(replace_with_null(pc.ascii_trim_whitespace(texts), COMMON_MARKERS))
    return None if values is None else attach_format(values, "", column.decimal_mark or ".")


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


def parse_digits(digits: pa.Array) -> ValuesByMark:
    digits = pc.replace_substring_regex(digits, "[ '\u2019]", "")
    values_by_mark = {}
    for mark, separator in OTHER_MARK.items():
        valid = pc.if_else(match_pattern(digits, DIGIT_PATTERNS[mark]), digits, None)
        ungrouped = pc.replace_substring(valid, separator, "")
        values_by_mark[mark] = convert_to_floats(pc.replace_substring(ungrouped, ",", "."))
    return values_by_mark


def find_unit(column: Column, parts: dict[str, pa.Array]) -> str:
    """Return the unit in `parts`, or raise if there are two. A cell may omit any unit but "%"."""
    units = pc.binary_join_element_wise(parts["currency"], pc.utf8_trim(parts["unit"], " ."), "")
    if unit := next(filter(None, units.unique().to_pylist()), ""):
        needs_unit = (  # 5 beside 5% may be 5% or 500%
            match_pattern(parts["digits"], "[1-9]") if unit == "%" else match_pattern(units, ".")
        )
        is_other = np.asarray(pc.not_equal(units, unit).fill_null(False))
        column.check_cells(is_other & needs_unit, f"but other cells are in {unit}; use one unit")
    return unit


def find_decimal_mark(values_by_mark: ValuesByMark) -> str | None:
    """Return the mark that parses more cells, or None if both parse the same cells."""
    point_fails, comma_fails = (np.isnan(values_by_mark[mark]) for mark in ".,")
    if (point_fails == comma_fails).all():
        return None
    return "," if comma_fails.sum() < point_fails.sum() else "."


def find_ambiguous_cells(values_by_mark: ValuesByMark, file_mark: str | None) -> np.ndarray:
    """Return a mask of cells like 1.639, unless `file_mark` decides. Both marks parse all cells."""
    points, commas = values_by_mark["."], values_by_mark[","]
    differs = ~np.isnan(points) & (points != commas)
    if not differs.any():
        return differs
    separator = "." if abs(points[differs][0]) < abs(commas[differs][0]) else ","
    groups_thousands = file_mark == OTHER_MARK[separator]
    # In a column that also has integers such as 930, the separator may group thousands. In any
    # other column, the two interpretations differ only in scale.
    has_integers = (np.isfinite(points) & (points != 0) & ~differs).any()
    return differs & (not groups_thousands and (has_integers or (file_mark or ".") != separator))


def apply_mark(by_mark: ValuesByMark, mark: str, value_range: Sequence[float] | None) -> np.ndarray:
    """Return each cell's value, which depends on no other cell.

    A cell has the other mark only if `mark` does not parse it, or would take that mark for a
    thousands separator and give a value far outside `value_range`.
    """
    values, others = by_mark[mark], by_mark[OTHER_MARK[mark]]
    has_other_mark = np.isnan(values)
    if value_range:
        is_plausible = ~is_far_outside(others, *value_range) & (abs(others) < abs(values))
        has_other_mark |= is_far_outside(values, *value_range) & is_plausible
    return np.where(has_other_mark, others, values)


def is_far_outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return a mask of the `values` that are outside [low, high] by more than its width."""
    return (values < low - (high - low)) | (values > high + (high - low))


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the mark that most of a file's `cells` need, or None if no cell needs either."""
    digits = extract_groups(clean_texts(pa.array(cells, pa.string())), NUMBER_PARTS)["digits"]
    return find_decimal_mark(parse_digits(digits))


def looks_numeric(column: Column) -> bool:
    """Whether most cells are numbers. A code such as 12A counts only if all have that suffix."""
    if not column.is_text:
        checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return any(check(column.values.type) for check in checks)
    texts = column.get_texts(1000)
    parts = extract_groups(texts, NUMBER_PARTS)
    is_number = ~np.isnan(list(parse_digits(parts["digits"]).values())).all(0)
    if is_number.all() and len(parts["unit"].unique()) == 1:
        return True
    return bool((is_number & ~match_pattern(texts, r"^\d+\pL")).sum() > len(texts) / 2)
