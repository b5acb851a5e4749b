"""Runs and pickled estimators of format 7 (04db0fc) open, predict, export and resume.

The archive holds synthetic inputs. All but six units of each layer started at zero, so that it is
small. "late" has late labels, `--balanced` and ten selected rows.
"""

import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import REPOSITORY, load_result

from cda import DriftClassifier

CLASS_FLAGS = "--table classes.csv --label label --attribute date"
FOLDER_FLAGS = "--dataset folder --data-dir photos --sources a b"
NETWORK_FLAGS = "--no-bf16 --batch-size 8 --queue-size 8 --steps 40 --lr 0.02"
RUNS = {  # the flags of training, and the input of the stored predictions
    "regressor": ("--table numbers.csv --label label --attribute date --regression", "numbers.csv"),
    "late": (f"{CLASS_FLAGS} --balanced", "classes.csv"),
    "embeddings": (f"{CLASS_FLAGS} --embeddings e.npy", "e.npy"),
    "network": (f"{CLASS_FLAGS} --method cda {NETWORK_FLAGS}", "classes.csv"),
    "backbone": (
        f"{FOLDER_FLAGS} --encoder timm:test_resnet --size 32 --weights w.pth",
        "photos/p",
    ),
    "images": (f"{FOLDER_FLAGS} --size 8 {NETWORK_FLAGS}", "photos/p"),
}


@pytest.fixture(autouse=True)
def extract_archive(isolated):
    with tarfile.open(REPOSITORY / "tests/formats/format-7.tar.xz") as archive:
        archive.extractall(filter="data")


def assert_stored_predictions(run_command, name, directory, tolerance):
    output = run_command(f"--out {name}/{directory} --predict {RUNS[name][1]}")
    stored_lines = Path(name, "predictions.jsonl").read_text().splitlines()
    expected = [pytest.approx(json.loads(line), abs=tolerance) for line in stored_lines]
    assert list(map(json.loads, output.out.splitlines())) == expected, output.err


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_finished_run_opens_predicts_and_exports(run_command, name):
    stored_result = load_result(f"{name}/run")
    output = run_command(f"{RUNS[name][0]} --out {name}/run")
    assert output.status == 0 and "already trained" in output.err, output.err
    assert load_result(f"{name}/run") == stored_result
    assert_stored_predictions(run_command, name, "run", tolerance=2e-4)
    assert run_command(f"--out {name}/run --export model.pt2").status == 0


@pytest.mark.parametrize("name", RUNS)
def test_deleted_result_is_scored_again_with_same_values(run_command, name):
    stored_result = load_result(f"{name}/run")
    Path(name, "run/result.json").unlink()
    assert run_command(f"{RUNS[name][0]} --out {name}/run").status == 0
    result = load_result(f"{name}/run")
    assert result.keys() == stored_result.keys() and result["data"] == stored_result["data"]
    for domain, stored_domain in zip(result["domains"], stored_result["domains"], strict=True):
        for key in domain.keys() - {"classes"}:
            assert domain[key] == pytest.approx(stored_domain[key], abs=1e-2), key


@pytest.mark.parametrize("name", ["network", "images"])
def test_interrupted_run_resumes(run_command, name):
    assert "resuming at step 20" in run_command(f"{RUNS[name][0]} --out {name}/halfway").err
    assert_stored_predictions(run_command, name, "halfway", tolerance=1e-2)


@pytest.mark.parametrize("name", ["regressor", "late", "network"])
def test_pickled_estimator_predicts_stored_outputs(name):
    model = pickle.loads(Path(name, "estimator.pickle").read_bytes())
    predict = model.predict if name == "regressor" else model.predict_proba
    outputs = predict(pd.read_csv(RUNS[name][1]))
    np.testing.assert_allclose(outputs, np.load(f"{name}/outputs.npy"), atol=1e-5)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_late_and_selected_rows_are_still_not_scored(is_pickled):
    if is_pickled:
        model = pickle.loads(Path("late/estimator.pickle").read_bytes())
    else:
        model = DriftClassifier.load("late/run")
    X = pd.read_csv("classes.csv")
    y = X.pop("label").fillna("ethanol")
    y[len(y) - 1] = None  # in a fully labelled period, selected rows would be scored
    notes = " ".join(model.evaluate(X, y, bins=1).record["notes"])
    assert "a model trained on their labels" in notes and "they were selected" in notes
