"""Runs and pickled estimators that earlier commits stored open, predict and resume.

The archives hold synthetic tables. In format 5 (bd04a3f), "teacher" chose the supervised model,
"student" chose self-training, and "network" is the paper's method. All but six units of each layer
started at zero, so that the archive is small. In format 6 (e847fea), "outage" has a second model
for rows in an outage, and "late" has late labels and a label-free verdict.
"""

import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import REPOSITORY, load_result

SHARED_FLAGS = "--label label --attribute date --steps 80 --lr 0.02 --batch-size 8"
TABLES = {"teacher": "sensors.csv", "student": "rotation.csv", "network": "sensors.csv"}
TABLES |= {"outage": "outage.csv", "late": "late.csv"}


@pytest.fixture(autouse=True)
def extract_archive(isolated):
    for version in 5, 6:
        with tarfile.open(REPOSITORY / f"tests/formats/format-{version}.tar.xz") as archive:
            archive.extractall(filter="data")


def repeat_command(run_command, name, directory):
    method_flag = "--method cda" if name == "network" else ""
    output = run_command(f"--table {TABLES[name]} {SHARED_FLAGS} {method_flag} --out {directory}")
    assert output.status == 0, output.err
    return output


def assert_stored_predictions(run_command, name, directory, tolerance):
    output = run_command(f"--out {directory} --predict {TABLES[name]}")
    stored_lines = Path(name, "predictions.jsonl").read_text().splitlines()
    expected = [pytest.approx(json.loads(line), abs=tolerance) for line in stored_lines]
    assert list(map(json.loads, output.out.splitlines())) == expected, output.err


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_finished_run_opens_predicts_and_exports(run_command, name):
    stored_result = load_result(f"{name}/run")
    assert "already trained" in repeat_command(run_command, name, f"{name}/run").err
    assert load_result(f"{name}/run") == stored_result
    assert_stored_predictions(run_command, name, f"{name}/run", tolerance=2e-4)
    assert run_command(f"--out {name}/run --export model.pt2").status == 0


@pytest.mark.parametrize("name", ["student", "network"])
def test_interrupted_run_resumes(run_command, name):
    assert "resuming" in repeat_command(run_command, name, f"{name}/halfway").err
    assert_stored_predictions(run_command, name, f"{name}/halfway", tolerance=1e-2)


@pytest.mark.parametrize("name", ["teacher", "student", "outage"])
def test_pickled_estimator_predicts_stored_probabilities(name):
    model = pickle.loads(Path(name, "estimator.pickle").read_bytes())
    probabilities = model.predict_proba(pd.read_csv(TABLES[name]))
    np.testing.assert_allclose(probabilities, np.load(f"{name}/probabilities.npy"), atol=1e-5)
