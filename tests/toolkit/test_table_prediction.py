"""Prediction checks a table against the stored schema, on every interface. Data is synthetic."""

import gc
import json
import re
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import needs_package
from table_support import (
    CLASS_INDEX,
    COLUMN_FLAGS,
    NOISE,
    ROW_COUNT,
    SIGNAL,
    make_frame,
    predict_lines,
    save_frame,
)

from harness import cli
from harness.predict import Classifier

FRAME = make_frame(
    paid=CLASS_INDEX + NOISE[2] / 2 > 0.5,
    flag=(NOISE[2] > 0).astype(int),
    weight=[f"{20 + value / 6:.1f} kg" for value in SIGNAL + 3 * NOISE[2]],
    vendor=np.array(["007", "Acme Inc.", "Straße", "b"])[2 * CLASS_INDEX + (NOISE[2] > 0)],
    rate=[f"{value:.0f}%" for value in 50 + 5 * NOISE[2]],
)
FEATURES = FRAME.drop(columns=["period", "label"])
reuses_fixtures = settings(
    max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    path = save_frame(FRAME, directory / "t.csv")
    flags = f"--table {path} {COLUMN_FLAGS} --steps 40 --device cpu --out {directory / 'run'}"
    cli.main(flags.split())
    return directory / "run"


@pytest.fixture(autouse=True)
def link_run(isolated, run_directory):
    Path("run").symlink_to(run_directory)


@pytest.mark.parametrize(
    "changes",
    [
        {"paid": FRAME.paid.astype(int)},
        {"paid": FRAME.paid.astype(float)},
        {"paid": np.where(FRAME.paid, "Yes", "No")},
        {"flag": FRAME.flag.astype(bool)},
        {"weight": FRAME.weight.str.removesuffix(" kg")},
        {"rate": FRAME.rate.str.removesuffix("%").astype(int) / 100},
        {"vendor": FRAME.vendor.replace("007", "7").str.upper()},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_equivalent_cell_formats_give_equal_predictions(run_command, changes):
    expected = predict_lines(run_command, save_frame(FRAME))
    assert predict_lines(run_command, save_frame(FRAME.assign(**changes))) == expected
    assert list(Classifier("run", "cpu").predict(FRAME.assign(**changes))) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": FRAME.weight.str.replace("kg", "lb")}, "weight has the unit lb.* the unit kg"),
        ({"rate": FRAME.rate.str.removesuffix("%")}, "rate has no unit.* the unit %"),
        ({"noise": np.nan}, "noise is blank in every row.* --ignore noise"),
        ({"noise": "NA"}, "noise is blank in every row"),
        ({"noise": pd.Timestamp("2024-01-31")}, "in column noise, but expected a number"),
        ({"vendor": CLASS_INDEX}, "vendor has none of its categories"),
    ],
)
def test_schema_violation_raises_unless_column_is_ignored(
    run_command, run_failing_command, changes, message
):
    frame = FRAME.assign(**changes)
    [name] = changes
    assert re.search(message, run_failing_command("--out run --predict", save_frame(frame)))
    with pytest.raises(ValueError, match=message.replace("--ignore noise", r"ignore=\['noise'\]")):
        list(Classifier("run", "cpu").predict("t.csv"))
    lines = predict_lines(run_command, "t.csv", f"--ignore {name}")
    assert list(Classifier("run", "cpu", [name]).predict(frame.drop(columns=name))) == lines
    assert len(lines) == ROW_COUNT


def test_single_row_with_missing_values_is_predicted(run_command):
    path = save_frame(FRAME[:1].assign(noise=np.nan, vendor="new"))
    assert len(predict_lines(run_command, path)) == 1


def test_out_of_range_values_are_reported_by_column(run_command):
    assert not run_command("--out run --predict", save_frame(FRAME[200:])).err
    output = run_command("--out run --predict", save_frame(FRAME.assign(noise=NOISE[1] + 99)))
    assert output.status == 0 and "outside the training range: noise (400)" in output.err


def test_probabilities_name_every_class(run_command):
    for line in predict_lines(run_command, save_frame(FRAME[:9]), "--probabilities"):
        probabilities = line["probabilities"]
        assert list(probabilities) == ["bad", "ok"]
        assert sum(probabilities.values()) == pytest.approx(1)
        assert probabilities[line["class"]] == pytest.approx(line["confidence"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "na_rep"),
    [
        ("t.csv", "NA"),
        ("t.csv", ""),
        ("t.parquet", None),
        pytest.param("t.xlsx", "NA", marks=needs_package("openpyxl")),
    ],
)
@reuses_fixtures
@given(st.lists(st.tuples(st.integers(0, ROW_COUNT - 1), st.booleans()), min_size=1, max_size=9))
def test_interfaces_agree_on_row_numbers_and_classes(run_command, name, na_rep, rows):
    indices, is_blank = map(list, zip(*rows, (0, False), strict=True))
    frame = FEATURES.iloc[indices].astype(object)
    frame.loc[is_blank] = None
    expected = list(Classifier("run", "cpu").predict(frame))
    assert [line["row"] for line in expected] == list(range(1, len(frame) + 1))
    options = {} if na_rep is None else {"na_rep": na_rep}
    assert predict_lines(run_command, save_frame(frame, name, **options)) == expected
    Path("out.csv").unlink(missing_ok=True)
    assert run_command(f"--out run --predict {name} --write out.csv").status == 0
    assert pd.read_csv("out.csv").prediction.tolist() == [line["class"] for line in expected]


CELL_STRATEGIES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string(): st.text(),
    pa.binary(): st.binary(),
    pa.date32(): st.dates(),
    pa.timestamp("us", "CET"): st.integers(0, 10**15),
    pa.duration("ms"): st.integers(0, 10**12),
    pa.decimal128(30, 4): st.integers(-(10**20), 10**20).map(lambda n: Decimal(n) / 100),
    pa.list_(pa.int64()): st.lists(st.integers(0, 9), max_size=2000),
    pa.dictionary(pa.int32(), pa.string()): st.sampled_from("ab"),
}


@pytest.mark.slow
@reuses_fixtures
@given(st.data())
def test_write_preserves_every_parquet_column(run_command, data):
    table = pa.Table.from_pandas(FEATURES[:3])
    for index, (arrow_type, cells) in enumerate(CELL_STRATEGIES.items()):
        values = data.draw(st.lists(st.none() | cells, min_size=3, max_size=3))
        table = table.append_column(f"extra {index} ", pa.array(values, arrow_type))
    pq.write_table(table, "t.parquet")
    Path("out.parquet").unlink(missing_ok=True)
    assert run_command("--out run --predict t.parquet --write out.parquet").status == 0
    copied_columns = pq.read_table("out.parquet").select(table.column_names)
    assert copied_columns.equals(pq.read_table("t.parquet"))


@pytest.mark.slow
@reuses_fixtures
@given(st.lists(st.text(' 0179.,e"\n;aNA/é', max_size=22), min_size=3, max_size=3))
def test_write_preserves_every_csv_cell(run_command, cells):
    options = {"dtype": str, "keep_default_na": False}
    expected = pd.read_csv(save_frame(FEATURES[:3].assign(extra=cells)), **options)
    Path("out.csv").unlink(missing_ok=True)
    assert run_command("--out run --predict t.csv --write out.csv").status == 0
    assert pd.read_csv("out.csv", **options)[list(expected)].equals(expected)


@pytest.mark.parametrize(
    "name", ["out.parquet", pytest.param("out.xlsx", marks=needs_package("openpyxl"))]
)
def test_write_converts_only_numbers_from_csv(run_command, name):
    extras = {
        "id": ["1234567890123456789", ""],
        "zip": ["02134", "10001"],
        "price": ["1,234.5", "NA"],
        "long": ["9" * 22, "1"],
    }
    save_frame(FEATURES[:2].assign(**extras))
    assert run_command(f"--out run --predict t.csv --write {name}").status == 0
    if name == "out.parquet":
        expected = extras | {"id": [1234567890123456789, None], "price": [1234.5, None]}
        assert pq.read_table(name, columns=list(extras)).to_pydict() == expected
    else:
        first_row = pd.read_excel(name, dtype=object).loc[0, list(extras)].tolist()
        assert first_row == ["1234567890123456789", "02134", 1234.5, "9" * 22]


@needs_package("openpyxl")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "text",
    [
        pytest.param("bell\a", id="control"),
        pytest.param("\uffff", id="non-XML", marks=pytest.mark.slow),
        pytest.param("a" * 40_000, id="long", marks=pytest.mark.slow),
    ],
)
def test_cell_that_excel_cannot_hold_raises_with_row(run_failing_command, text):
    save_frame(FEATURES[:2].assign(remark=["fine", text]))
    message = run_failing_command("--out run --predict t.csv --write out.xlsx")
    gc.collect()
    assert "row 3 of column 'remark'" in message and not Path("out.xlsx").exists()


def test_decimal_commas_give_equal_predictions(run_command):
    expected = predict_lines(run_command, save_frame(FRAME))
    assert predict_lines(run_command, save_frame(FRAME, sep=";", decimal=",")) == expected


def test_write_keeps_typed_values_in_csv(run_command):
    extras = {
        "id": pd.array([1234567890123456789, None]),
        "day": [date(2024, 1, 2)] * 2,
        "items": [list(range(2000))] * 2,
    }
    save_frame(FEATURES[:2].assign(**extras), "t.parquet")
    run_command("--out run --predict t.parquet --write out.csv")
    row = pd.read_csv("out.csv", dtype=str).loc[0, list(extras)].tolist()
    assert row == ["1234567890123456789", "2024-01-02", str(list(range(2000)))]


@pytest.mark.slow
def test_rows_encoded_from_about_json_match_predict(run_command):
    run_command("--out run --export model.pt2")
    extra_files = {"about.json": ""}
    program = torch.export.load("model.pt2", extra_files=extra_files).module()
    about = json.loads(extra_files["about.json"])
    columns = []
    for name, categories in about["columns"].items():
        texts = FRAME[name].astype(str)
        unit = about["types"][name].get("unit")
        if categories:
            columns.append([categories.index(text.lower()) for text in texts])
        else:
            columns.append(texts.str.removesuffix(unit).astype(float) / (100 if unit == "%" else 1))
    columns.append(FRAME[about["attribute"]["name"]])
    confidences = program(torch.tensor(np.array(columns).T)).amax(1).tolist()
    lines = predict_lines(run_command, save_frame(FRAME))
    assert confidences == pytest.approx([line["confidence"] for line in lines], abs=1e-4)
