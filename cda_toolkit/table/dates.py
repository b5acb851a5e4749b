"""Parse a column as dates, under one order of day, month and year, or as durations."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .column import Column, ParsedColumn, convert_to_floats, extract_groups, match_pattern

DATE, DURATION = "date", "duration"
MICROSECONDS_PER_DAY = 86_400e6
MAX_DAYS = 365 * 500  # from 1970; a date beyond this is a placeholder such as 9999-12-31

# The formats apply to the words and numbers of a date, joined by spaces.
UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b"),
)
FORMATS_BY_ORDER = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}
MONTHS = "january february march april may june july august september october november december"
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
MONTH_BY_WORD = {name[:n]: name[:3] for name in MONTHS.split() for n in range(3, 10)}
IGNORED_WORDS = {name[:n] for name in WEEKDAYS.split() for n in range(2, 10)}
IGNORED_WORDS |= {"st", "nd", "rd", "th", "of", "at", "年", "月", "日"}

COMPACT_DATE = r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)?"
POSSIBLE_DATE = r"\d{4}|\d\D+\d+\D+\d|\d\w{3}\d|\d \w+ \d|\d-\w+-\d"  # a fast prefilter
TIME_PARTS = (
    r"^(?P<before>.*?)(?:(?:t|\b|_)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?:(?P<meridiem>[ap])\.?m\b\.?)? ?(?:z|utc|gmt)? ?"
    r"(?:(?P<offset_sign>[-+])(?P<offset_hour>[01]?\d):?(?P<offset_minute>[0-5]\d)?)?"
    r"(?: ?(?:\(.*\)|\[.*\]))?(?P<after>.*))?$"
)
DURATION_PATTERN = (  # as in 2 days 03:00:00, 1:30, 1:30 pm, 1h 30m and PT90M
    r"^-?(\d+ days?\b|\d+:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?$"
    r"|(\d+ ?(d|h|hours?|m|min|minutes?|s|sec|seconds?) ?){2,}$|p(\d+d)?t\d.*[hms]$)"
)


def parse_dates(column: Column, expected_order: str | None = None) -> ParsedColumn:
    """Parse every cell of `column` as a date, or raise a CellError.

    `expected_order`, a key of `FORMATS_BY_ORDER`, is the order of every cell that fits it.
    """
    date_format = {"type": DATE, "order": None}
    if getattr(column.values.type, "tz", None):
        local_times = convert_to_days(pa.array(column.values.to_pandas().dt.tz_localize(None)))
        return ParsedColumn(convert_to_days(column.values), date_format, local_times)
    if column.is_text or looks_like_dates(column):
        with suppress(pa.ArrowInvalid):  # text takes this path if it is ISO 8601 with no zone
            return ParsedColumn(convert_to_days(column.values), date_format)

    date_texts, times, offsets = split_times(column.get_texts())
    days, date_format["order"] = parse_date_texts(column, date_texts, expected_order)
    local_times = days * MICROSECONDS_PER_DAY + times
    instants = (local_times - offsets) / MICROSECONDS_PER_DAY
    return ParsedColumn(instants, date_format, local_times / MICROSECONDS_PER_DAY)


def convert_to_days(values: pa.Array) -> np.ndarray:
    """Return dates, timestamps or ISO 8601 texts as days since 1970, with NaN for a null."""
    timestamps = values.cast(pa.timestamp("us"), safe=False)
    return convert_to_floats(timestamps.cast(pa.int64())) / MICROSECONDS_PER_DAY


def split_times(texts: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the texts without their times, and the times and UTC offsets in microseconds."""
    texts = pc.replace_substring_regex(texts, r"^(\d{8})t?(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4")
    texts = pc.replace_substring_regex(texts, r"(^| )(\d\d?) ?([ap]m)\b", r"\1\2:00\3")
    parts = extract_groups(texts, "(?s)" + TIME_PARTS)

    def get_number(name: str) -> np.ndarray:
        return convert_to_floats(pc.utf8_lpad(pc.replace_substring(parts[name], ",", "."), 1, "0"))

    hours = get_number("hour")
    hours = np.where(match_pattern(parts["meridiem"], "a|p"), hours % 12, hours)
    hours = hours + 12 * match_pattern(parts["meridiem"], "p")
    seconds = 3600 * hours + 60 * get_number("minute") + get_number("second")
    offsets = 3600 * get_number("offset_hour") + 60 * get_number("offset_minute")
    offsets = np.where(match_pattern(parts["offset_sign"], "-"), -offsets, offsets)
    date_texts = pc.binary_join_element_wise(parts["before"], parts["after"], " ")
    return date_texts, (1e6 * seconds).round(), 1e6 * offsets


def tokenize_date(text: str) -> str:
    """Normalise a date's fields: "thu, 1st february 2018" gives "1 feb 2018".

    Compact dates are split, so "20180201" gives "2018 02 01". A quarter becomes its first month.
    """
    text = re.sub(rf"\b{COMPACT_DATE}\b", r"\1 \2 \3", text)
    text = re.sub(r"q([1-4])\b", lambda quarter: f" {3 * int(quarter[1]) - 2} ", text)
    words = re.findall(r"\d+|[^\W\d_]+", text)
    return " ".join(MONTH_BY_WORD.get(word, word) for word in words if word not in IGNORED_WORDS)


def parse_in_each_order(tokens: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return days since 1970 for each field order, and a mask of the `tokens` that need one."""
    import pandas as pd

    def fill_days(days: np.ndarray, formats: tuple[str, ...]) -> np.ndarray:
        for date_format in formats:
            is_unparsed = np.isnan(days)
            parsed = pd.to_datetime(texts[is_unparsed], format=date_format, errors="coerce")
            days[is_unparsed] = convert_to_days(pa.array(parsed))
        return days

    texts = np.array(tokens, object)
    days = fill_days(np.full(len(tokens), np.nan), UNAMBIGUOUS_FORMATS)
    days_by_order = {
        order: fill_days(days.copy(), each) for order, each in FORMATS_BY_ORDER.items()
    }
    return days_by_order, np.isnan(days)


def parse_date_texts(
    column: Column, date_texts: pa.Array, expected_order: str | None
) -> tuple[np.ndarray, str | None]:
    """Return each cell's days since 1970, and the field order if any cell needs one.

    Raise a CellError for `column` if no order fits all `date_texts`, or if two fit and disagree.
    """
    encoded = date_texts.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    indices = encoded.indices.fill_null(len(texts)).to_numpy()
    tokens = [tokenize_date(text) for text in texts]
    days_by_order, needs_order = parse_in_each_order(tokens)

    def check_texts(is_invalid: np.ndarray | np.bool, reason: str) -> None:
        if is_invalid.any():
            column.raise_cell_error(np.append(is_invalid, False)[indices], reason)

    hint = "write dates as 2024-01-31"
    failures = {order: np.isnan(days) for order, days in days_by_order.items()}
    reason = "but expected a number, or a date such as 2024-01-31 or 2024-01-31 10:00+01:00"
    check_texts(np.all(list(failures.values()), 0), reason)
    best_order = min(failures, key=lambda order: failures[order].sum())
    check_texts(failures[best_order], f"but another cell has the {best_order}; {hint}")

    orders = [order for order in failures if not failures[order].any()]
    if expected_order in orders:
        orders = [str(expected_order)]
    elif expected_order:
        differs = days_by_order[expected_order] != days_by_order[best_order]
        reason = f"but other cells have the {best_order}, and training had the {expected_order}"
        check_texts(differs & ~failures[expected_order], f"{reason}; {hint}")
    order, *other_orders = drop_unlikely_orders(orders, np.array(texts, str)[needs_order])
    days = days_by_order[order]
    for other_order in other_orders:
        choice = "year first or last" if other_order == "year first" else "day or the month first"
        reason = f"which is ambiguous: it could have the {choice}; {hint}"
        check_texts(days_by_order[other_order] != days, reason)

    # Libraries disagree on the century of these years: to strptime, 68 is 2068 and 69 is 1969.
    has_short_year = np.array([not re.search(r"\d{4}", text) for text in tokens], bool)
    is_from_2040 = days >= np.datetime64("2040-01-01").astype(int)
    check_texts(has_short_year & is_from_2040, f"whose century is ambiguous; {hint}")
    cell_days = np.append(days, np.nan)[indices]  # a null cell has the last index
    return cell_days, (order if needs_order.any() else None)


def drop_unlikely_orders(orders: list[str], texts: np.ndarray) -> list[str]:
    """Return `orders`, which all fit the numeric dates `texts`, without the unconventional ones."""
    if "day first" in orders and all(re.search(r"\d\. ?\d+\.", text) for text in texts):
        orders = [order for order in orders if order != "month first"]
    if len(orders) > 1 and "year first" in orders:
        fields = [tokenize_date(text).split() for text in texts]
        years = {date[0] for date in fields}
        days = {date[2] for date in fields}
        # Many years that share few days of the month are implausible, unless the data is monthly.
        if len(years) >= 3 * len(days) and not days & {"1", "01"}:
            orders = [order for order in orders if order != "year first"]
    return orders


def looks_like_dates(column: Column) -> bool:
    """Whether the column has a date type, or most of its texts are dates in some order."""
    if not column.is_text:
        return pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type)
    texts = column.get_texts(100)
    if match_pattern(texts, POSSIBLE_DATE).sum() <= len(texts) / 2:
        return False
    date_texts, _, _ = split_times(texts)
    days_by_order, _ = parse_in_each_order([tokenize_date(text) for text in date_texts.to_pylist()])
    return bool(np.isfinite(list(days_by_order.values())).any(0).mean() > 0.5)


def has_dates_in_digits(column: Column) -> bool:
    """Whether every cell is a date that also parses as a number, such as 20240131 or 03.2024."""
    month_and_year = r"(0[1-9]|1[0-2])\.(19|20)\d\d" if column.is_text else "$^"
    pattern = rf"^({COMPACT_DATE}(\d{{6}})?(\.0)?|{month_and_year})$"
    is_sample_match = match_pattern(column.get_texts(20), pattern).all()
    return bool(is_sample_match and match_pattern(column.get_texts().drop_null(), pattern).all())


def looks_like_durations(column: Column) -> bool:
    """Whether the column holds durations or times of day, by its type or by most of its texts."""
    if not column.is_text:
        return pa.types.is_duration(column.values.type) or pa.types.is_time(column.values.type)
    texts = column.get_texts(100)
    return bool(match_pattern(texts, DURATION_PATTERN).sum() > len(texts) / 2)


def parse_durations(column: Column) -> ParsedColumn:
    """Parse each cell as seconds, or raise a CellError. A time of day counts from 00:00."""
    import pandas as pd

    if not column.is_text and looks_like_durations(column):
        make_type = pa.duration if pa.types.is_duration(column.values.type) else pa.time64
        microseconds = column.values.cast(make_type("us"), safe=False).cast(pa.int64())
        return ParsedColumn(convert_to_floats(microseconds) / 1e6, {"type": DURATION})

    texts = column.get_texts()
    if match_pattern(texts, r"\d ?[ap]m$").any():
        remainders, times, _ = split_times(texts)
        seconds = np.where(match_pattern(remainders, r"\S"), np.nan, times / 1e6)
    else:
        has_two_fields = match_pattern(texts, r"^-?\d+:\d\d$")
        if has_two_fields.any() and match_pattern(texts, r":\d\d:").any():
            column.check_cells(has_two_fields, "which could be h:mm or m:ss; write h:mm:ss")
        texts_with_seconds = pc.replace_substring_regex(texts, r"^(-?\d+:\d\d)$", r"\1:00")
        iso_texts = pc.if_else(pc.starts_with(texts, "p"), pc.utf8_upper(texts), texts_with_seconds)
        with_units = pc.if_else(match_pattern(texts, "[:a-z]"), iso_texts, None)
        durations = pd.to_timedelta(with_units.to_pandas(), errors="coerce")
        seconds = durations.dt.total_seconds().to_numpy()
    is_invalid = np.isnan(seconds) & np.asarray(texts.is_valid())
    column.check_cells(is_invalid, "but expected a duration such as 1:30:00")
    return ParsedColumn(seconds, {"type": DURATION})
