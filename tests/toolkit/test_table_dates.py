"""Date parsing and row selection in a table's attribute column. All data is synthetic."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs_package
from table_support import LABELS, PERIOD, SIGNAL, load_frame_dataset, make_frame

EPOCH = datetime(1970, 1, 1)
NUMERIC_FORMATS = [
    separator.join(fields)
    for separator in "/-. "
    for fields in [("%d", "%m", "%Y"), ("%Y", "%m", "%d"), ("%d", "%m", "%y"), ("%y", "%m", "%d")]
] + ["%m/%d/%Y", "%m-%d-%Y", "%m %d %Y", "%m/%d/%y", "%m-%d-%y"]
NAMED_FORMATS = ["%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y", "%Y%m%d", "%Y年%m月%d日"]
TIME_FORMATS = ["", " %H:%M:%S", "T%H:%M:%S", " %I:%M:%S %p", ", %H:%M:%S UTC"]


def load_periods(cells, flags="", name="t.csv"):
    """Return the dataset of a fully labelled table whose four periods are `cells`."""
    periods = pd.Series(cells).take(PERIOD).reset_index(drop=True)
    return load_frame_dataset(make_frame(reading=SIGNAL, period=periods, label=LABELS), flags, name)


def list_instants(dataset):
    days = [dataset.attribute_by_domain[name] for name in dataset.sources]
    return [EPOCH + timedelta(seconds=round(86400 * day)) for day in days]


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(st.datetimes(datetime(1950, 1, 1), datetime(2039, 1, 1)), min_size=4, max_size=4),
    st.sampled_from(["", "%a ", "%A, "]),
    st.sampled_from(NUMERIC_FORMATS + NAMED_FORMATS),
    st.sampled_from(TIME_FORMATS),
)
def test_date_format_round_trips_or_raises(times, weekday_format, date_format, time_format):
    cells = [time.strftime(weekday_format + date_format + time_format) for time in times]
    resolution = "s" if time_format else "D"
    expected = sorted({pd.Timestamp(time).floor(resolution) for time in times})
    try:
        assert list_instants(load_periods(cells)) == expected
    except ValueError as error:
        assert "in column period" in str(error) and "ambiguous" in str(error)
        assert not date_format.startswith("%Y")
        assert "%y" in date_format or max(time.day for time in times) <= 12


@pytest.mark.parametrize(
    "date_format",
    [
        "%a %d/%m/%Y",
        "%d/%m/%YT00:00",
        "%d %m %Y",
        "00:00 %d/%m/%Y",
        "%d/%m/%y",
        "%d/%b/%Y:00:00:00 +0000",
        "%a %b %d 00:00:00 %Y",
        "%m/%d/%Y 12 AM",
        "%Y%m%dT000000Z",
    ],
)
def test_date_parser_preserves_day_and_month_order(date_format):
    days = [datetime(2018, 2, 1), datetime(2018, 2, 13), datetime(2018, 3, 2), datetime(2018, 4, 1)]
    assert list_instants(load_periods([day.strftime(date_format) for day in days])) == days


@pytest.mark.parametrize(
    ("zone", "utc_hour"),
    [
        (" UTC+8", 13),
        (" GMT+0800 (China Standard Time)", 13),
        ("+08:00", 13),
        (" -02", 23),
        ("Z", 21),
    ],
)
def test_date_parser_applies_utc_offset(zone, utc_hour):
    dataset = load_periods([f"2024-03-{day} 21:00:00{zone}" for day in range(14, 18)])
    assert list_instants(dataset) == [datetime(2024, 3, day, utc_hour) for day in range(14, 18)]


MONTH_STARTS = [
    datetime(2024, month, 1, tzinfo=timezone(timedelta(hours=1))) for month in range(1, 5)
]


@pytest.mark.parametrize(
    ("cells", "selection", "name"),
    [
        ([time.isoformat() for time in MONTH_STARTS], "2024-01..2024-02", "t.csv"),
        (MONTH_STARTS, "2024-01..2024-02", "t.parquet"),
        ([20240131, 20240229, 20240331, 20240430], "2024-01..2024-02", "t.csv"),
        ([20240131, 20240229, 20240331, 20240430], "20240131..20240229", "t.parquet"),
        pytest.param(
            [202311, 202312, 202401, 202402], "2023", "t.xlsx", marks=needs_package("openpyxl")
        ),
        (["2023Q3", "2023Q4", "2024Q1", "2024Q2"], "2023", "t.csv"),
        (pd.period_range("2023-11", periods=4, freq="M"), "2023", "t.parquet"),
        ([date(2024, month, 5) for month in range(1, 5)], "..2024-02", "t.parquet"),
        (np.float32([0.1, 0.3, 0.5, 0.7]), "0.1..0.3", "t.parquet"),
    ],
)
def test_sources_flag_selects_by_written_value(cells, selection, name):
    dataset = load_periods(cells, f"--sources {selection}", name)
    assert len(dataset.sources) == len(dataset.target_names) == 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"6/14/{year}" for year in range(67, 71)], "row 2 has '6/14/67' .* century"),
        ([f"2024-03-{day} 10:00 CET" for day in range(14, 18)], "row 2 has .* column period"),
        (["2024-01-01", "2024-02-01", "2024-03-01", "9999-12-31"], "row 302 has '9999-12-31'"),
        (["0001-01-01", "2024-02-01", "2024-03-01", "2024-04-01"], "row 2 has '0001-01-01'"),
        (["31.01.2024", "29.02.2024", "31.03.2024", "31.12.9999"], "row 302 has '31.12.9999'"),
        ([f"0{day} février 2024" for day in range(1, 5)], "row 2 has .* column period"),
    ],
)
def test_invalid_date_raises_with_row_number(cells, message):
    with pytest.raises(ValueError, match=message):
        load_periods(cells)
