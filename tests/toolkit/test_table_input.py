"""Reading, binning, scaling, training and prediction for tables. All data is synthetic."""

import csv
import json
import math
from datetime import date, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    TABLE_FLAGS,
    load_result,
    make_column,
    make_sensor_rows,
    needs_package,
    write_domains,
)
from torch.testing import assert_close

import data
from cda_toolkit import scaling, storage
from cda_toolkit.dataset import Columns, concatenate_groups, select_held_out
from cda_toolkit.learner import select_state
from cda_toolkit.settings import TableSettings
from cda_toolkit.table import binning, labels, reading, schema
from cda_toolkit.table import table as table_module
from cda_toolkit.table.dates import parse_dates
from cda_toolkit.table.numbers import parse_numbers
from harness import arguments, cli, datasets, sweep
from harness.predict import Classifier
from harness.registry import discover_methods
from harness.task import Task, split_sources

DECIMAL_MARK_SWAP = str.maketrans(".,", ",.")


def load_sensor_dataset(flags="", path="t.csv"):
    argv = [*f"{TABLE_FLAGS} {flags}".split(), "--table", path]
    return datasets.load_dataset(arguments.parse_settings(argv))


def summarize_dataset(dataset):
    """Return everything in `dataset` that training and scoring use, in a comparable form."""

    def summarize_domain(name, rows):
        return name, dataset.x[rows].round(decimals=4).tolist(), dataset.y[rows].tolist()

    roles = dataset.sources, dataset.probes, dataset.scored
    return dataset.classes, [
        [summarize_domain(*item) for item in groups.items()] for groups in roles
    ]


def count_rows(groups):
    return len(concatenate_groups(groups))


def write_csv(rows, path="t.csv", preamble="", encoding="utf-8", **dialect):
    with open(path, "w", encoding=encoding, newline="") as file:
        file.write(preamble)
        csv.writer(file, **dialect).writerows(rows)
    return path


def transform_column(name, transform):
    """Return the sensor rows with `transform` applied to each cell of the column `name`."""
    header, *rows = make_sensor_rows()
    index = header.index(name)
    for row in rows:
        row[index] = transform(row[index])
    return [header, *rows]


def reformat_dates(date_format):
    return transform_column("date", lambda text: date.fromisoformat(text).strftime(date_format))


def swap_decimal_marks(rows):
    return [[cell.translate(DECIMAL_MARK_SWAP) for cell in row] for row in rows]


ROWS = make_sensor_rows()
ROWS_WITH_THOUSANDS = transform_column("flow", lambda text: f"{float(text):,}")
CSV_VARIANTS = {
    "semicolons, decimal commas": lambda: write_csv(swap_decimal_marks(ROWS), delimiter=";"),
    "points for thousands": lambda: write_csv(
        swap_decimal_marks(ROWS_WITH_THOUSANDS), delimiter=";"
    ),
    "quoted decimal commas": lambda: write_csv(swap_decimal_marks(ROWS)),
    "commas for thousands": lambda: write_csv(ROWS_WITH_THOUSANDS),
    "currency": lambda: write_csv(transform_column("flow", lambda text: f"${float(text):,}")),
    "a unit": lambda: write_csv(transform_column("temp", lambda text: f"{text} °C")),
    "parentheses for negatives": lambda: write_csv(
        transform_column("temp", lambda text: f"({text[1:]})" if text[0] == "-" else text)
    ),
    "tabs": lambda: write_csv(ROWS, "t.TSV", delimiter="\t"),
    "a byte-order mark": lambda: write_csv(ROWS, encoding="utf-8-sig"),
    "Windows-1252": lambda: write_csv(ROWS, encoding="cp1252"),
    "Excel's Unicode text": lambda: write_csv(ROWS, "t.txt", encoding="utf-16", delimiter="\t"),
    "short rows": lambda: write_csv([row if row[5] else row[:5] for row in ROWS]),
    "CR line endings": lambda: write_csv(ROWS, lineterminator="\r"),
    "all quoted": lambda: write_csv(ROWS, quoting=csv.QUOTE_ALL),
    "a title": lambda: write_csv(ROWS, preamble='"Readings, by\ndate"\n\ngas,all kinds\n'),
    "a separator line": lambda: write_csv(ROWS, preamble="sep=;\n", delimiter=";"),
    "empty rows": lambda: write_csv([*ROWS[:5], [], ["  "], *ROWS[5:], [""] * 6]),
    "an empty last column": lambda: write_csv([[*row, ""] for row in ROWS]),
    "row numbers": lambda: write_csv([[i or "", *row] for i, row in enumerate(ROWS)]),
    "a code for the label": lambda: write_csv([[*row, len(row[5]) or ""] for row in ROWS]),
    "upper-case header": lambda: write_csv([[f"{name.upper()} " for name in ROWS[0]], *ROWS[1:]]),
    "upper-case categories": lambda: write_csv(
        transform_column("site", lambda text: f" {text.upper()}")
    ),
    "columns reversed": lambda: write_csv([row[::-1] for row in ROWS]),
    "a totals row": lambda: write_csv([*ROWS, ["Total", "", "", "1", "2", ""]]),
    "NA for blank labels": lambda: write_csv(transform_column("gas", lambda text: text or "NA")),
    **{
        date_format: lambda date_format=date_format: write_csv(reformat_dates(date_format))
        for date_format in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y")
    },
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_clean_file(variant):
    expected = summarize_dataset(load_sensor_dataset(path=write_csv(ROWS, "clean.csv")))
    assert summarize_dataset(load_sensor_dataset(path=CSV_VARIANTS[variant]())) == expected


@pytest.mark.parametrize(
    "name", [pytest.param("t.xlsx", marks=needs_package("openpyxl")), "t.parquet"]
)
def test_excel_and_parquet_match_csv(name):
    frame = pd.read_csv(write_csv(ROWS), parse_dates=["date"])
    if name.endswith(".xlsx"):
        frame.to_excel(name, startrow=2)
    else:
        frame.set_index("date").to_parquet(name)
    assert summarize_dataset(load_sensor_dataset(path=name)) == summarize_dataset(
        load_sensor_dataset()
    )


def replace_cell(row_number, name, value):
    rows = [list(row) for row in ROWS]
    rows[row_number - 1][ROWS[0].index(name)] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (
            transform_column("date", lambda text: f"03/{text[5:7]}/2024"),
            "",
            "'03/01/2024' in column date, which is a",
        ),
        ([*reformat_dates("%d/%m/%Y"), *reformat_dates("%m/%d/%Y")[1:]], "", "has the day first"),
        (
            reformat_dates("%b-%y"),
            "",
            "row 2 has 'Jan-24' in column date, but expected a number, or a date",
        ),
        (reformat_dates("%y-%m-%d"), "", "could have the year first or last"),
        (replace_cell(9, "date", "2024-02-30"), "", "row 9 has '2024-02-30'"),
        (replace_cell(7, "temp", "about 3"), "", "row 7 has 'about 3' in column temp"),
        (
            [["date", "gas", "x"], [1, "a", "1,234"], [2, "b", 980]],
            "--ignore date",
            "1234 or 1.234",
        ),
        (ROWS, "--label gaz", "has no column gaz; its columns are gas, id, date, site, temp, flow"),
        (ROWS, "--label date", "are both date"),
        (ROWS, "--label flow", "use --regression"),
        (ROWS, "--ignore id site temp flow", "no column is left"),
        (
            ROWS,
            "--sources 2023",
            "--sources 2023 matches no row; column date ranges from 2024-01-01 to 2024-08-27",
        ),
        (ROWS, "--sources soon", "--sources takes values like"),
        (ROWS, "--sources 2024-01-01", "two classes or more in column gas, and have one class"),
        (ROWS, "--encoder resnet50", "needs a column of image paths"),
        (ROWS[:81], "--method cda", "add rows with a blank label"),
        (
            transform_column("gas", {"ammonia": "a", "ethanol": "A", "": ""}.get),
            "",
            "one class or two",
        ),
        ([[*row, row[3]] for row in ROWS], "", "2 columns named temp"),
        ([*ROWS, [*ROWS[1], "more", "cells"]], "", "line 242 has 8 cells"),
        ([ROWS[0], *([*row, "1"] for row in ROWS[1:])], "", "cannot read t.csv"),
        (ROWS[:1], "", "no rows"),
        ([], "", "empty"),
    ],
)
def test_invalid_table_fails_with_cause(run_command, rows, flags, message):
    write_csv(rows)
    output = run_command(f"{TABLE_FLAGS} {flags} --out run")
    assert output.status == 1 and message in output.err.splitlines()[-1]
    assert not Path("run/checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *product(["≥65", "µg", "Å", "é", "€", "Ã"], ["utf-8", "utf-8-sig", "utf-16"]),
        *product(["Å", "µg", "€5", "Œuf", "±", "ÅÄÖ"], ["cp1252"]),
    ],
)
def test_short_file_is_decoded(text, encoding):
    path = Path(write_csv([["a", "b"], [1, text]], encoding=encoding))
    rows = reading.read_table(path, ["a"])
    assert rows.header == ["a", "b"] and rows.get_column("b").values.to_pylist() == [text]


@pytest.mark.parametrize(
    ("stored_mark", "cell", "neighbour", "expected"),
    [
        (".", "1.875", "2.5", 1.875),
        (".", "1,875", "2.5", 1875),
        (",", "1,875", "2,5", 1.875),
        (",", "1.875", "2,5", 1875),
        (".", "2,5", "3,25", 2.5),
    ],
)
def test_number_is_read_in_stored_format(stored_mark, cell, neighbour, expected):
    for cells in [cell], [cell, neighbour], [cell, "930"]:
        assert parse_numbers(make_column(cells), stored_mark, [2, 3000]).values[0] == expected


def test_cell_whose_neighbours_contradict_stored_format_raises():
    with pytest.raises(ValueError, match=r"could be 1\.875 or 1875"):
        parse_numbers(make_column(["1.875", "2,5"]), ".", [2, 3000])
    with pytest.raises(ValueError, match="training had the day first"):
        parse_dates(make_column(["03/04/2024", "03/25/2024"]), "day first")


def test_decimal_mark_is_stored():
    dataset = load_sensor_dataset(path=write_csv(swap_decimal_marks(ROWS), delimiter=";"))
    assert dataset.input_spec.types["flow"]["decimal_mark"] == ","


def test_unsupported_encoding_fails_with_hint(run_failing_command):
    write_csv(transform_column("site", lambda text: "東京、大阪"), encoding="shift_jis")
    assert "save it as CSV UTF-8" in run_failing_command(TABLE_FLAGS)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (table_module, "MAX_ROWS", 239),
        (table_module, "MAX_COLUMNS", 5),
        (reading, "MAX_BYTES", 999),
        (labels, "MAX_CLASSES", 1),
        (schema, "MAX_CATEGORIES", 1),
    ],
)
def test_size_limit_rejects_larger_table(
    run_failing_command, table_file, monkeypatch, module, limit, value
):
    monkeypatch.setattr(module, limit, value)
    message = run_failing_command(TABLE_FLAGS)
    assert "limit" in message or "at most 1," in message


@given(st.floats(-1e9, 1e9), st.sampled_from(["{!r}", "{:,}", "{:.17e}"]), st.sampled_from(".,"))
def test_parse_numbers_round_trips_with_either_decimal_mark(value, number_format, mark):
    text = number_format.format(value).translate(DECIMAL_MARK_SWAP if mark == "," else {})
    assert parse_numbers(make_column([text, None], decimal_mark=mark)).values[0] == value


@settings(max_examples=30)
@given(
    st.lists(st.dates(date(1970, 1, 1), date(2039, 12, 31)), max_size=5),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%m/%d/%Y 6:00 PM", "%Y-%m-%dT20:00+02"]),
)
def test_parse_dates_round_trips_each_format(days, date_format):
    days = [*days, date(1999, 1, 31)]
    column = make_column([day.strftime(date_format) for day in days])
    time_of_day = 0.75 if ":" in date_format else 0  # 18:00 UTC
    parsed_days = parse_dates(column).values - time_of_day
    assert [date(1970, 1, 1) + timedelta(day) for day in parsed_days] == days


def test_row_number_column_is_excluded(table_file):
    expected = summarize_dataset(load_sensor_dataset("--ignore site id"))
    assert summarize_dataset(load_sensor_dataset("--ignore site")) == expected


def test_dotted_months_are_parsed_as_dates():
    months = ["11.2023", "12.2023", "01.2024"]
    write_csv([["date", "gas", "x"], *([month, f"g{i}", i] for month in months for i in (0, 1))])
    names = list(load_sensor_dataset("--ignore date").sources)
    assert names == ["2023-11-01", "2023-12-01", "2024-01-01"]


def test_parse_target_merges_spellings_and_keeps_none_class():
    cells = ["None", "Öl", "O\u0308l", "öl ", "007", "7.0", None, "n/a", "NA"]
    rows = reading.read_table(Path(write_csv([["c", "x"], *([cell, 1] for cell in cells)])), ["c"])
    notes = []
    parsed = labels.parse_target(rows, TableSettings(label="c"), np.zeros(9), notes)
    classes, y = parsed.classes, parsed.y
    assert classes == ["007", "NA", "None", "Öl"] and y.tolist() == [2, 3, 3, 3, 0, 0, -1, -1, 1]
    assert len(notes) == 3 and notes[0] == "n/a in column c is treated as a blank label"


# ---------------------------------------------------------------------------------- domains


def test_default_roles_follow_label_presence(table_file):
    dataset = load_sensor_dataset()
    assert list(dataset.sources) == [
        "2024-01-01..2024-01-27",
        "2024-01-28..2024-02-22",
        "2024-02-23..2024-03-20",
    ]
    assert list(map(len, dataset.probes.values())) == [16] * 10 and not dataset.target_names
    assert count_rows(dataset.sources) == 72
    assert count_rows(dataset.scored) == 8
    assert list(dataset.input_spec.columns) == ["site", "temp", "flow"]
    assert dataset.input_spec.columns["site"] == ["north", "süd"]


@pytest.mark.parametrize("spans", ["2024-01", "..31/01/2024", "2024-01-01..2024-01-30 2024-01-31"])
def test_sources_flag_scores_other_labelled_rows(table_file, spans):
    dataset = load_sensor_dataset(f"--sources {spans}")
    assert list(dataset.sources) == ["2024-01-01..2024-01-31"]
    targets = {name: dataset.scored[name] for name in dataset.target_names}
    assert count_rows(targets) == 49
    assert count_rows(dataset.probes) == 160
    backtest_dataset = load_sensor_dataset(f"--sources {spans} --backtest")
    assert count_rows(backtest_dataset.probes) == 209
    assert all(domain.labels is None for domain in Task.from_dataset(backtest_dataset).probes)


def load_weights(run_directory):
    state = storage.load_checkpoint(Path(run_directory))
    model_state = state.get("predictor") or select_state(state["trainer"], "model")
    return [state["front"], model_state]


@pytest.mark.parametrize(
    ("flags", "column"),
    [
        ("--backtest", "gas"),
        pytest.param("", "gas", marks=pytest.mark.slow),
        pytest.param("", "temp", marks=pytest.mark.slow),
    ],
)
def test_scored_rows_do_not_affect_weights(run_command, flags, column):
    modified_rows = [list(row) for row in ROWS]
    for row in modified_rows[32:81]:
        row[ROWS[0].index(column)] = "99"
    for name, rows in ("a", ROWS), ("b", modified_rows):
        write_csv(rows)
        output = run_command(f"{TABLE_FLAGS} --sources 2024-01 {flags} --steps 3 --out {name}")
        assert ("back-test" in output.out) == bool(flags) == load_result(name)["config"]["backtest"]
    assert_close(load_weights("a"), load_weights("b"), atol=0, rtol=0)


def test_validate_flag_scores_only_held_out_source_rows(run_command, table_file):
    run_command(f"{TABLE_FLAGS} --sources 2024-01 --validate --steps 40 --out run")
    scored = [
        (domain["role"], domain["count"], domain["in_mean"])
        for domain in load_result()["domains"]
        if domain["count"]
    ]
    assert scored == [("source", 6, True)] and load_result()["accuracy"] > 80


@given(
    st.lists(st.tuples(st.integers(-40, 40), st.sampled_from([1, 2, 4])), min_size=1, max_size=150),
    st.integers(0, 12),
)
def test_assign_domains_returns_ordered_disjoint_ranges(rows, bin_count):
    values, roles = map(np.array, zip(*rows, strict=True))
    attribute = binning.Attribute("t", values / 4, values / 4, {"type": "number"})
    domain_indices, means = attribute.assign_domains(roles, bin_count, has_named_sources=False)
    for i, (name, mean) in enumerate(means.items()):
        assert (attribute.match_spans([name]) == (domain_indices == i)).all()
        assert mean == pytest.approx(attribute.values[domain_indices == i].mean())
    assert list(means.values()) == sorted(means.values())
    assert set(domain_indices) == set(range(len(means)))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=200))
def test_hold_out_selects_tenth_of_each_class(labels):
    y = torch.tensor(labels)
    is_held_out = select_held_out(y, torch.zeros_like(y), False)
    assert y[is_held_out].bincount(minlength=5).equal(y.bincount(minlength=5) // 10)


@pytest.mark.parametrize(
    ("labels", "first", "second"),
    [
        ([[0, 1]], "0", "0"),
        ([[0, 1] * 9, [0, 1]], "0", "1"),
        ([[0, 1], [0, 1], [0, 1] * 2], "01", "2"),
        ([[0, 0], [1, 1]], "01", "01"),
    ],
)
def test_split_sources_returns_two_groups(labels, first, second):
    sources = [data.Domain(str(i), i, y, torch.tensor(y)) for i, y in enumerate(labels)]
    names = ["".join(domain.name for domain in group) for group in split_sources(sources)]
    assert names == [first, second]


# ---------------------------------------------------------------------------------- scaling


def fit_scaler(*columns):
    """Return a quantile scaler that is fitted on all rows of `columns`, and those raw rows."""
    raw = torch.tensor(columns, dtype=torch.float64).T
    table_schema = Columns(len(columns), dict.fromkeys("abc"[: len(columns)]))
    all_rows = torch.arange(len(raw))
    return scaling.fit_column_scaler(
        raw, table_schema, all_rows, all_rows, scaling.compute_normal_scores
    ), raw


@given(st.lists(st.floats(-1e15, 1e15), min_size=3, max_size=300, unique=True))
def test_quantile_scaler_is_monotonic_and_bounded(values):
    scaler, raw = fit_scaler(sorted(values))
    z = scaler(torch.cat([raw[:1] - math.inf, raw, raw[:1] + math.inf]))[:, 0]
    assert (z.diff() >= 0).all() and z.abs().max() < 30 and z[0] < 0 < z[-1]


def test_quantile_scaler_normalizes_skew_and_adds_missing_indicator():
    skewed = torch.randn(999, generator=torch.Generator().manual_seed(0)).mul(5).exp().tolist()
    scaler, raw = fit_scaler([*skewed, math.nan], [7, 1.7e9] * 500, [3] * 1000)
    z = scaler(raw)
    assert_close(torch.std_mean(z[:, 0]), (torch.tensor(1.0), torch.tensor(0.0)), atol=0.03, rtol=0)
    assert z[:, 1].tolist() == [0, 1] * 500 and z[-1].tolist() == [0, 1, 1] and z[:, 2].sum() == 1


def test_quantile_scaler_separates_clusters():
    noise = torch.randn(1000, generator=torch.Generator().manual_seed(0)).sort().values
    scaler, raw = fit_scaler(torch.cat([noise, noise + 20]).tolist())
    low, high = scaler(raw)[:, 0].chunk(2)
    assert high[20] - low[-20] > 1 and low[-20] - low[-60] < 0.1


@pytest.mark.slow
def test_lazy_scaling_trains_identical_weights(run_command, table_file, monkeypatch):
    run_command(f"{TABLE_FLAGS} --method cda --steps 3 --out eager")
    monkeypatch.setattr("harness.task.MEMORY_LIMIT", 0)
    assert not torch.is_tensor(Task.from_dataset(load_sensor_dataset()).probes[0].inputs)
    run_command(f"{TABLE_FLAGS} --method cda --steps 3 --out lazy")
    assert_close(load_weights("eager"), load_weights("lazy"), atol=0, rtol=0)


# ---------------------------------------------------------------------------------- runs


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name in ("cda", "trajectory") else pytest.mark.slow)
        for name in sorted(set(discover_methods()) - {"oracle"})
    ],
)
def test_method_learns_table(run_command, table_file, method):
    output = run_command(f"{TABLE_FLAGS} --sources 2024-01 --method {method} --steps 30 --out run")
    assert output.status == 0 and load_result()["accuracy"] > 90, output.err


@pytest.mark.slow
def test_categorical_only_table_is_learned(run_command):
    rows_with_label_as_site = [[*row[:2], row[5] or "new", *row[3:]] for row in ROWS[1:]]
    write_csv([ROWS[0], *rows_with_label_as_site])
    run_command(f"{TABLE_FLAGS} --ignore id temp flow --sources 2024-01 --steps 30 --out run")
    assert load_result()["accuracy"] == 100


@pytest.mark.slow
def test_table_sweep_reuses_finished_runs(table_file, capsys):
    argv = f"{TABLE_FLAGS} --sources 2024-01 --steps 2 --device cpu".split()
    sweep.main(argv)
    report = Path("runs/report/table.md").read_text("utf-8")
    assert report.count("| CDA, our defaults | ") == 1 and "not run" not in report
    sweep.main(argv)
    cli.main([*argv, "--method", "cda"])
    out, err = capsys.readouterr()
    assert "0 of 1 runs remain" in out and "already trained" in err


def test_changed_table_cannot_reuse_run(run_command, table_file):
    run_command(f"{TABLE_FLAGS} --steps 1 --out run")
    write_csv(replace_cell(5, "temp", "0.5"))
    assert "data differs" in run_command(f"{TABLE_FLAGS} --steps 1 --out run").err


def parse_predicted_classes(output):
    return [json.loads(line)["class"] for line in output.out.splitlines()]


def test_prediction_matches_columns_by_name_and_accepts_unseen_values(
    run_command, run_failing_command, table_file
):
    run_command(f"{TABLE_FLAGS} --steps 60 --out run")
    Path("t.csv").unlink()
    rows = [
        ["FLOW", "Temp", "site", "more"],
        [1000, 2, "mars", 1],
        ["", -2, "", 2],
        [1, "inf", 7, 3],
    ]
    output = run_command("--out run --predict", write_csv(rows, "new.csv"))
    assert parse_predicted_classes(output) == ["ethanol", "ammonia", "ethanol"]
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["row"] for line in lines] == [1, 2, 3]
    assert list(Classifier("run", "cpu").predict(pd.read_csv("new.csv"))) == lines
    assert "no column temp" in run_failing_command(
        "--out run --predict", write_csv([row[::2] for row in rows], "x.csv")
    )
    assert run_command("--out run --predict", write_csv(rows[:1], "none.csv")).status == 0
    with pytest.raises(ValueError, match="needs a data frame"):
        next(Classifier("run", "cpu").predict(torch.zeros(2, 3)))


@pytest.mark.parametrize(
    "name",
    [
        "out.csv",
        pytest.param("out.xlsx", marks=needs_package("openpyxl")),
        pytest.param("out.parquet", marks=pytest.mark.slow),
    ],
)
def test_write_flag_preserves_text_and_escapes_formulas(
    run_command, run_failing_command, table_file, name
):
    run_command(f"{TABLE_FLAGS} --steps 60 --out run")
    rows = [["=id", "site", "temp", "flow"], ["=1+1", "süd", "-2,50", "1"], ["007", "NA", "2", ""]]
    write_csv(rows, "new.csv", delimiter=";")
    assert run_command(f"--out run --predict new.csv --write {name}").status == 0
    escape = "'" if name.endswith("csv") else ""
    if name.endswith("csv"):
        written_rows = [*csv.reader(Path(name).read_text("utf-8-sig").splitlines(), delimiter=";")]
    elif name.endswith("xlsx"):
        import openpyxl

        sheet = openpyxl.load_workbook(name).active
        written_rows = [[cell.value or "" for cell in row] for row in sheet]
        assert sheet["A1"].data_type == sheet["A2"].data_type == "s"
    else:
        frame = pd.read_parquet(name).astype(object).fillna("")
        written_rows = [list(frame), *frame.to_numpy().tolist()]
    numbers = [["-2,50", "1"], ["2", ""]] if name.endswith("csv") else [[-2.5, 1], [2, ""]]
    assert [row[:5] for row in written_rows] == [
        [f"{escape}=id", "site", "temp", "flow", "prediction"],
        [f"{escape}=1+1", "süd", *numbers[0], "ammonia"],
        ["007", "NA", *numbers[1], "ethanol"],
    ]
    assert "exists already" in run_failing_command("--out run --predict new.csv --write new.csv")


def test_embeddings_replace_feature_columns(run_command, run_failing_command, table_file):
    x = np.array([[float(row[3]), 1000 * i, 5] for i, row in enumerate(ROWS[1:])])
    np.save("e.npy", x)
    np.save("short.npy", x[1:])
    np.save("new.npy", x[:4].astype("float16"))
    run_command(f"{TABLE_FLAGS} --embeddings e.npy --steps 60 --out run")
    output = run_command("--out run --predict new.npy")
    assert parse_predicted_classes(output) == ["ammonia", "ethanol"] * 2
    assert next(Classifier("run", "cpu").predict(torch.tensor(x[1])))["class"] == "ethanol"
    assert "short.npy has 239 rows, and t.csv has 240" in run_failing_command(
        f"{TABLE_FLAGS} --embeddings short.npy"
    )
    assert "takes embeddings" in run_failing_command("--out run --predict t.csv")


def test_image_path_column_is_read_as_manifest(run_command, run_failing_command):
    root = write_domains(Path("set/images"), "123", count=10)
    files = sorted(path.relative_to("set") for path in root.rglob("*.png"))
    rows = [[path, path.parts[1], "" if path.parts[1] == "2" else path.parts[2]] for path in files]
    write_csv([["image", "age", "side"], *rows], "set/m.csv")
    flags = "--table set/m.csv --label side --attribute age --sources 1 --size 8 --batch-size 4"
    run_command(f"{flags} --backtest --steps 40 --out run")
    counts = [(domain["role"], domain["count"]) for domain in load_result()["domains"]]
    assert counts == [("source", 2), ("probe", 0), ("probe", 20)]
    assert load_result()["accuracy"] == 100
    assert load_result()["config"]["method"] == "cda"
    output = run_command("--out run --predict set/m.csv")
    assert parse_predicted_classes(output) == [path.parts[2] for path in files]
    Path("set", files[3]).unlink()
    expected = f"row 5 of column image has the path {Path('set', files[3])}, which is not a file"
    assert expected in run_failing_command(flags)
