"""`--evaluate`, on synthetic tables and images."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import IMAGE_FLAGS, REPOSITORY, load_result
from table_support import make_sensor_frame

from cda_toolkit import storage

TRAINING_FLAGS = "--table t.csv --label gas --attribute date --steps 40 --out run"
X, Y, LABELS = make_sensor_frame()


@pytest.fixture
def evaluate(run_command):
    """Return a function that runs `--evaluate`, and returns its JSON record and its text."""

    def run(path, flags="", run_directory="run"):
        output = run_command(f"--out {run_directory} --evaluate {path} {flags}")
        assert output.status == 0, output.err
        json_path = Path(output.out.rpartition("Saved in ")[2].partition(",")[0])
        assert json_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return json.loads(json_path.read_bytes()), output.out

    return run


@pytest.fixture
def later_rows(run_command):
    """Train on a table whose last 100 rows are unlabelled, and return those with their labels."""
    X.assign(gas=Y).to_csv("t.csv", index=False)
    assert run_command(TRAINING_FLAGS).status == 0
    return X.assign(gas=LABELS)[200:]


def test_backtest_and_evaluation_report_same_metrics(run_command, evaluate):
    X.assign(gas=LABELS).to_csv("t.csv", index=False)
    X.assign(gas=LABELS)[200:].to_csv("late.csv", index=False)
    output = run_command(f"{TRAINING_FLAGS} --sources ..2024-07-18 --backtest")
    stored_files = {path: path.read_bytes() for path in Path("run").iterdir()}
    record, text = evaluate("late.csv")

    result = load_result()
    assert record["overall"].pop("classes") == result["overall"].pop("classes")
    assert record["overall"] == pytest.approx(result["overall"], abs=1e-4)
    targets = [domain for domain in result["domains"] if domain["in_mean"]]
    for key in "name", "count", "auc", "classes":
        assert [domain[key] for domain in record["domains"]] == [d[key] for d in targets]
    assert record["column_drift"][0]["distance"] == result["column_drift"][0]["distance"]
    assert text[text.index("domain") : text.index("All but")].strip() in output.out
    assert record["column_drift"][0]["column"] == "wear" and ": wear (0." in text
    assert {path: path.read_bytes() for path in stored_files} == stored_files


def test_evaluation_skips_blank_labels_and_counts_unknown_classes(later_rows, evaluate):
    labels = [None, "n/a", "NULL", "argon", *later_rows.gas[4:].str.upper()]
    later_rows.assign(gas=labels, date=[*later_rows.date[:-1], None]).to_csv("a.csv", index=False)
    record, text = evaluate("a.csv", "--bins 2")
    assert record["overall"]["count"] == 97 and record["overall"]["accuracy"] > 80
    assert [domain["count"] for domain in record["domains"]] in ([46, 50], [47, 49])
    assert record["overall"]["classes"]["(unknown)"]["count"] == 1
    for note in "count as errors: argon", "3 rows have no gas", "1 rows have no date":
        assert note in text


@pytest.mark.slow
def test_each_unknown_class_counts_in_balanced_accuracy(run_command, evaluate):
    rows = X.assign(gas=[*LABELS[:-2], "argon", "neon"])
    rows.to_csv("t.csv", index=False)
    rows[200:].to_csv("late.csv", index=False)
    run_command(f"{TRAINING_FLAGS} --sources ..2024-07-18")
    for overall in evaluate("late.csv")[0]["overall"], load_result()["overall"]:
        recalls = [overall["classes"][name]["recall"] for name in ("ammonia", "ethanol")]
        assert overall["balanced_accuracy"] == pytest.approx(sum(recalls) / 4)


def test_evaluation_needs_no_attribute_and_keeps_earlier_files(later_rows, evaluate):
    rows = later_rows.drop(columns=["date", "wear"]).rename(columns={"gas": "truth"})
    for count in 50, 60:
        rows[:count].to_csv("a.csv", index=False)
        record, _ = evaluate("a.csv", "--label truth --ignore wear")
    assert [(domain["name"], domain["count"]) for domain in record["domains"]] == [("all", 60)]
    assert {column["column"] for column in record["column_drift"]} == {"site", "temp", "flow"}
    assert len(list(Path("run/evaluations").glob("a-*.json"))) == 2


def test_evaluation_names_bad_input(later_rows, run_failing_command):
    for rows, message in [
        (later_rows.drop(columns="gas"), "a.csv has no column gas"),
        (later_rows[:0], "a.csv has no rows"),
    ]:
        rows.to_csv("a.csv", index=False)
        assert message in run_failing_command("--out run --evaluate a.csv")
    assert "--evaluate needs a table" in run_failing_command("--out run --evaluate .")
    assert "--evaluate needs --out" in run_failing_command("--evaluate a.csv")


def test_drift_does_not_stop_evaluation(later_rows, evaluate):
    later_rows.assign(gas=1, temp=None, site="east").to_csv("a.csv", index=False)
    record, text = evaluate("a.csv")
    assert record["overall"]["accuracy"] == 0
    assert "expected any of the model's: ammonia, ethanol" in text
    distances = {column["column"]: column["distance"] for column in record["column_drift"]}
    assert distances["temp"] == distances["site"] == 1


def test_checkpoint_stores_no_row_of_the_table(later_rows):
    reference = storage.load_checkpoint(Path("run"))["column_reference"]
    torch.testing.assert_close(reference, reference.sort(0).values, equal_nan=True)


def test_image_directory_is_scored_with_or_without_domains(run_command, image_directory, evaluate):
    run_command(f"{IMAGE_FLAGS} --steps 30 --out run")
    expected = load_result()["overall"]
    by_domain, _ = evaluate(image_directory)
    counts = {domain["name"]: domain["count"] for domain in by_domain["domains"]}
    assert counts == {"a": 10, "b": 10, "p": 0, "z": 10}
    assert by_domain["domains"][-1]["classes"] == expected["classes"]
    flat, _ = evaluate(image_directory / "z")
    assert flat["overall"]["log_loss"] == pytest.approx(expected["log_loss"], abs=1e-4)


def test_embeddings_are_scored_with_their_table(run_command, evaluate):
    X.assign(gas=Y).to_csv("t.csv", index=False)
    np.save("e.npy", X[["temp", "wear"]].to_numpy())
    run_command(f"{TRAINING_FLAGS} --embeddings e.npy")
    record, _ = evaluate("t.csv", "--embeddings e.npy")
    assert record["overall"]["count"] == 200 and record["overall"]["auc"] > 90


@pytest.mark.parametrize("version", [3, 4])
def test_run_of_earlier_format_is_scored(evaluate, version):
    with tarfile.open(REPOSITORY / f"tests/formats/format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = pd.read_json("table/predictions.jsonl", lines=True)
    pd.read_csv("new.csv", dtype=str).assign(gas=stored["class"]).to_csv("a.csv", index=False)
    record, text = evaluate("a.csv", run_directory="table/run")
    assert record["overall"]["accuracy"] == 100 and "train again to get column drift" in text
    assert record["overall"]["log_loss"] == pytest.approx(
        -np.log(stored.confidence).mean(), abs=1e-3
    )
