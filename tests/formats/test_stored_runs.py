"""Runs that commit 5af8e8a stored (format 3) open, predict, export and resume as they did.

The archive holds synthetic inputs and, for each run, its final state, its state halfway and its
predictions. All but six units of each layer started at zero, so that the archive is small.
"""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from support import REPOSITORY, load_result
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from cda_toolkit import storage

SHARED_FLAGS = "--no-bf16 --batch-size 8 --queue-size 8 --steps 40 --lr 0.02"
FOLDER_FLAGS = "--dataset folder --data-dir photos --sources a b"
TRAINING_FLAGS = {
    "table": "--table t.csv --label gas --attribute date --method cda",
    "trajectory": "--table t.csv --label gas --attribute date --method trajectory",
    # Zip codes, a date feature, a sparse id and duplicate rows, as that commit read them.
    "codes": "--table codes.csv --label gas --attribute batch --method cda",
    "backbone": f"{FOLDER_FLAGS} --encoder timm:test_resnet --size 32 --weights w.pth --method cda",
}
PREDICTION_INPUTS = {
    "table": "new.csv",
    "trajectory": "new.csv",
    "codes": "new-codes.csv",
    "backbone": "photos/p",
}


@pytest.fixture(autouse=True)
def extract_archive(isolated):
    with tarfile.open(REPOSITORY / "tests/formats/format-3.tar.xz") as archive:
        archive.extractall(filter="data")


def load_stored_predictions(name):
    return list(map(json.loads, Path(name, "predictions.jsonl").read_text().splitlines()))


def load_weights(directory):
    state = storage.load_checkpoint(directory)["trainer"]
    return {key: tensor for key, tensor in state.items() if key.endswith("weight")}


def assert_stored_predictions(run_command, name, directory, tolerance):
    output = run_command(f"--out {name}/{directory} --predict {PREDICTION_INPUTS[name]}")
    actual = list(map(json.loads, output.out.splitlines()))
    expected = [pytest.approx(line, abs=tolerance) for line in load_stored_predictions(name)]
    assert actual == expected, output.err


@pytest.mark.parametrize("name", TRAINING_FLAGS)
def test_stored_run_predicts_and_opens_unchanged(run_command, name):
    assert_stored_predictions(run_command, name, "run", tolerance=2e-4)
    stored_result = load_result(f"{name}/run")
    output = run_command(f"{TRAINING_FLAGS[name]} {SHARED_FLAGS} --out {name}/run")
    assert output.status == 0 and "already trained" in output.err, output.err
    assert load_result(f"{name}/run") == stored_result


def test_run_that_held_out_other_rows_restarts_and_keeps_its_checkpoint(run_command):
    stored_bytes = Path("codes/halfway/checkpoint.pt").read_bytes()
    output = run_command(f"{TRAINING_FLAGS['codes']} {SHARED_FLAGS} --out codes/halfway")
    assert output.status == 0 and "so the run restarts" in output.err
    assert Path("codes/halfway/old-checkpoint.pt").read_bytes() == stored_bytes


@pytest.mark.parametrize("name", ["table", "trajectory", "backbone"])
def test_stored_run_resumes_to_stored_weights(run_command, name):
    output = run_command(f"{TRAINING_FLAGS[name]} {SHARED_FLAGS} --out {name}/halfway")
    assert "resuming at step 20" in output.err, output.err
    assert_close(
        load_weights(Path(name, "halfway")), load_weights(Path(name, "run")), atol=5e-3, rtol=0
    )
    assert_stored_predictions(run_command, name, "halfway", tolerance=5e-3)


def export_stored_run(run_command, name):
    assert run_command(f"--out {name}/run --export model.pt2").status == 0
    extra_files = {"about.json": ""}
    program = torch.export.load("model.pt2", extra_files=extra_files).module()
    return program, json.loads(extra_files["about.json"])


@pytest.mark.parametrize("name", ["table", "trajectory"])
def test_stored_table_run_exports(run_command, name):
    program, about = export_stored_run(run_command, name)
    assert list(about["columns"]) == ["site", "paid", "temp", "flow", "weight"]
    frame = pd.read_csv("new.csv")
    rows = frame[list(about["columns"])].assign(
        site=frame.site.map({"007": 0, "Acme Inc.": 1, "North": 2, "süd": 3}),
        weight=frame.weight.str.removesuffix(" kg"),
    )
    confidences, labels = program(torch.tensor(rows.to_numpy(float))).max(1)
    expected = pd.DataFrame(load_stored_predictions(name))
    assert [about["classes"][label] for label in labels] == expected["class"].tolist()
    assert confidences.tolist() == pytest.approx(expected.confidence.tolist(), abs=2e-4)


@pytest.mark.slow
def test_stored_backbone_run_exports(run_command):
    program, about = export_stored_run(run_command, "backbone")
    expected = pd.DataFrame(load_stored_predictions("backbone"))
    images = torch.stack([to_tensor(Image.open(path)) for path in expected.path])
    labels = program(images).argmax(1)
    assert [about["classes"][label] for label in labels] == expected["class"].tolist()
