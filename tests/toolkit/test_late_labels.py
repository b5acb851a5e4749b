"""Selecting rows, training on late labels, and predicting with the attribute. Data is synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import load_result, needs_package, save_timm_weights, write_image
from table_support import save_frame

from cda import Classifier, DriftClassifier
from cda_toolkit import storage
from harness import label_suite, tables

ROW_COUNT = 900
X = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)).round(3), columns=["a", "b"])
X["date"] = pd.date_range("2024-01-01", periods=ROW_COUNT)
IS_SOURCE = X.index < 300
LABELS = pd.Series(np.where((X.a > 0) == IS_SOURCE, "high", "low"))  # reversed after the source
FLAGS = "--label label --attribute date"


@pytest.fixture(scope="module")
def first_model():
    return DriftClassifier("date", device="cpu").fit(X, LABELS.where(IS_SOURCE))


@pytest.fixture(scope="module")
def model(first_model):
    selected = 300 + first_model.select_rows(X[300:], 40)
    return DriftClassifier("date", device="cpu").fit(
        X, LABELS.where(IS_SOURCE | X.index.isin(selected))
    )


def test_selected_labels_all_train_and_correct_a_reversed_concept(first_model, model):
    assert first_model.score(X[300:], LABELS[300:]) < 0.1
    assert model.score(X[300:], LABELS[300:]) > 0.8
    assert "on 40 late labels" in model.result_["curve"]


def test_attribute_is_used_if_given_and_is_otherwise_the_latest(model):
    assert model.score(X[:250], LABELS[:250]) > 0.9
    expected = model.predict_proba(X.assign(date=X.date.max()))
    for frame in X.drop(columns="date"), X.assign(date=None), X.assign(date="2030-01-01"):
        np.testing.assert_array_equal(model.predict_proba(frame), expected)


def test_attribute_of_a_single_row_is_read_in_the_format_of_training(run_command):
    frame = X.assign(date=X.date.dt.strftime("%d/%m/%Y"), label=LABELS)
    assert run_command(f"--table {save_frame(frame)} {FLAGS} --out run").status == 0
    for date, expected in ("12/01/2024", "high"), ("01/12/2024", "low"):
        Path("row.csv").write_text(f"a,b,date\n1.5,0.25,{date}\n")
        assert json.loads(run_command("--out run --predict row.csv").out)["class"] == expected


def test_unreadable_attribute_is_an_error_unless_ignored(model):
    model.save("run")
    frame = X[:3].assign(date="soon")
    with pytest.raises(ValueError, match="'soon' in column date"):
        model.predict(frame)
    lines = Classifier("run", "cpu", ignore="date").predict(frame)
    assert [line["class"] for line in lines] == list(model.predict(frame.drop(columns="date")))


@pytest.mark.parametrize("count", [0, -1, ROW_COUNT + 1, 2.5, True, "3"])
def test_count_out_of_range_is_an_error(first_model, count):
    with pytest.raises(ValueError, match=f"from 1 to {ROW_COUNT}.*got {count!r}"):
        first_model.select_rows(X, count)


@pytest.mark.parametrize("count", [1, 30, ROW_COUNT])
def test_selected_rows_are_distinct_positions(first_model, count):
    positions = first_model.select_rows(X.set_axis(X.index[::-1] * 7), count)
    assert len(set(positions)) == count and set(positions) <= set(range(ROW_COUNT))


@pytest.mark.slow
@pytest.mark.parametrize(
    "suffix", [".csv", ".parquet", pytest.param(".xlsx", marks=needs_package("openpyxl"))]
)
def test_written_selection_is_a_table_to_fill_in_and_train_on(run_command, suffix):
    labels = (LABELS == "high").astype("Int64")
    path = save_frame(X.assign(label=labels.where(IS_SOURCE)), f"t{suffix}")
    run_command(f"--table {path} {FLAGS} --out first")
    output = run_command(f"--out first --predict {path} --select 30 --write new{suffix}")
    indices = [json.loads(line)["row"] - 1 for line in output.out.splitlines()]
    assert len(set(indices)) == 30 and min(indices) >= 300

    read_file = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".xlsx": pd.read_excel}[suffix]
    written = read_file(f"new{suffix}")
    assert list(written) == [*X, "label"] and written.a.equals(X.a)
    assert written.index[written.label == "?"].tolist() == indices
    written.loc[indices[1:], "label"] = labels[indices[1:]].astype(str)
    output = run_command(f"--table {save_frame(written, f'filled{suffix}')} {FLAGS} --out run")
    assert "on 29 late labels" in load_result()["curve"], output.err


def test_select_needs_one_input_and_enough_unlabelled_rows(run_failing_command, first_model):
    first_model.save("run")
    save_frame(X.assign(y=LABELS.where(IS_SOURCE)))
    assert "--select needs --predict" in run_failing_command("--out run --select 3")
    assert "from 1 to 600" in run_failing_command("--out run --predict t.csv --select 601")
    assert "got 0" in run_failing_command("--out run --predict t.csv --select 0")


def test_late_labels_work_on_embeddings(run_command):
    np.save("e.npy", X[["a", "b"]].to_numpy())
    frame = X[["date"]].assign(label=LABELS.where(IS_SOURCE | (X.index % 15 == 0)))
    run_command(f"--table {save_frame(frame)} {FLAGS} --embeddings e.npy --out run")
    for inputs, rows in ("t.csv --embeddings e.npy", slice(None)), ("e.npy", slice(300, None)):
        lines = map(json.loads, run_command(f"--out run --predict {inputs}").out.splitlines())
        assert (pd.DataFrame(lines)["class"] == LABELS)[rows].mean() > 0.8
        assert run_command(f"--out run --predict {inputs} --select 7").out.count("\n") == 7


@pytest.mark.slow
def test_late_labels_work_on_images_under_a_frozen_backbone(run_command):
    rng, index = np.random.default_rng(0), np.arange(240)
    for number in index:
        write_image(Path(f"photos/{number}.png"), number % 2, rng)
    is_source = index < 80
    labels = pd.Series(np.where((index % 2 == 0) == is_source, "x", "y"))
    frame = pd.DataFrame({"path": [f"photos/{i}.png" for i in index], "date": index // 80})
    save_frame(frame.assign(label=labels.where(is_source | (index % 5 == 0))))
    save_timm_weights("test_resnet")
    encoder_flags = "--encoder timm:test_resnet --size 32 --weights w.pth"
    assert run_command(f"--table t.csv {FLAGS} {encoder_flags} --out run").status == 0
    lines = map(json.loads, run_command("--out run --predict t.csv").out.splitlines())
    assert (pd.DataFrame(lines)["class"] == labels)[80:].mean() > 0.9
    for source in "t.csv", "photos":
        output = run_command(f"--out run --predict {source} --select 5")
        assert len({json.loads(line)["path"] for line in output.out.splitlines()}) == 5
    assert run_command("--out run --export model.pt2").status == 0


@pytest.mark.slow
def test_model_with_late_labels_exports(run_command, model):
    model.save("run")
    assert run_command("--out run --export model.pt2").status == 0
    program = torch.export.load("model.pt2").module()
    rows = torch.tensor(X.assign(date=(X.date - pd.Timestamp(0)).dt.days).to_numpy())
    np.testing.assert_allclose(program(rows), model.predict_proba(X), atol=1e-5)
    np.testing.assert_allclose(
        program(rows[:1, :2]), model.predict_proba(X[["a", "b"]][:1]), atol=1e-5
    )
    assert "trainer" not in storage.load_checkpoint(Path("run"))


@pytest.mark.slow
@needs_package("lightgbm")
def test_label_suite_scores_each_count_and_reports_it():
    X.rename(columns={"date": "attribute"}).assign(label=LABELS).to_parquet("reversal.parquet")
    label_suite.main([".", "--seeds", "0", "--protocols", "spread"])
    records = pd.read_json("runs/table-suite.jsonl", lines=True)
    accuracies = records.set_index(["method", "label_count"]).accuracy
    assert len(accuracies) == 10 and accuracies["selected", 100] > accuracies["selected", 0] + 50
    tables.main(["runs"])
    assert f"{accuracies['selected', 100]:.1f}" in Path("runs/report/table-suite.md").read_text()


@needs_package("lightgbm")
def test_label_suite_reports_relative_errors_of_numbers():
    table = X.rename(columns={"date": "attribute"}).assign(label=X.a + 3 * ~IS_SOURCE)
    table.to_parquet("shift.parquet")
    label_suite.main([".", "--regression", "--seeds", "0", "--protocols", "future"])
    records = pd.read_json("runs/table-suite.jsonl", lines=True)
    errors = records.set_index(["method", "label_count"]).rmse
    assert len(errors) == 14 and errors["weighted ridge", 0] == pytest.approx(3, abs=0.01)
    assert errors["selected", 30] < 0.1
    tables.main(["runs"])
    ratios = errors["weighted ridge"] / errors["weighted LightGBM", 0]
    expected = f"| shift | {ratios[0]:.2f} | {ratios[30]:.2f} |"
    assert expected in Path("runs/report/table-suite.md").read_text()
