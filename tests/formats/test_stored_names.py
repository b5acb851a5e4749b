"""Identifiers that reach stored data. If a test fails, a rename has broken what users stored."""

import json
import tarfile
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from support import REPOSITORY, load_result, make_tiny_trainer

import data
from cda_toolkit.dataset import Columns
from harness import registry
from harness.task import ImageSpec
from harness.training import batches

METHOD_OPTIONS = {
    **{f"v{number}": [] for number in range(1, 8)},
    **{name: [] for name in ("cda", "source-only", "oracle", "paper-tuned", "no-reversal")},
    **{name: ["own_loss"] for name in ("atdoc", "bcdm", "cida", "mcc", "stablenet")},
    "trajectory": ["own_loss", "warps", "reach"],
}
FORMAT_4_FLAGS = "--no-bf16 --batch-size 8 --queue-size 8 --steps 40 --lr 0.02 --label gas"
FORMAT_4_RUNS = {
    "table": ("--table t.csv --attribute date --method cda", "new.csv"),
    "codes": ("--table codes.csv --attribute batch", "new-codes.csv"),
    "trajectory": ("--table t.csv --attribute date --method trajectory --baseline", "new.csv"),
}


def list_field_names(dataclass_type):
    return [field.name for field in fields(dataclass_type)]


def test_schema_repr_in_table_fingerprints_is_unchanged():
    schema = Columns(2, {"a": None, "b": ["x"]}, {"a": {"type": "number"}})
    assert repr(schema) == "Columns(width=2, columns={'a': None, 'b': ['x']})"


def test_input_spec_fields_match_checkpoint_keys():
    image_keys = ["channels", "size", "resample", "white", "crop", "crop_mode", "fill"]
    assert list_field_names(ImageSpec) == image_keys
    table_keys = ["width", "columns", "types", "left_out"]
    assert list_field_names(Columns) == table_keys


def test_method_names_and_options_are_unchanged():
    assert {name: list(registry.get_options(name)) for name in METHOD_OPTIONS} == METHOD_OPTIONS


def test_batch_seeds_are_unchanged():
    pixels = torch.arange(9 * 64).view(9, 1, 8, 8).remainder(251).byte()
    domain = data.Domain("a", 0, pixels, torch.arange(9))
    trainer, _ = make_tiny_trainer("cda")
    trainer.step = 3
    batch = next(batches.create_batch_iterators([domain, domain], [], trainer, 0.2, 0)[1])
    assert batch["y"].tolist() == [2, 4, 6, 3]
    expected_pixels = [0.57244, 0.09511, 0.61294, 0.90621]
    assert batch["x"][:, 0, 3, 3].tolist() == pytest.approx(expected_pixels, abs=1e-4)


@pytest.mark.parametrize("name", FORMAT_4_RUNS)
def test_format_4_run_opens_predicts_and_resumes(run_command, name):
    """Commit 4037510 stored these runs, with its method fingerprints, from synthetic tables."""
    with tarfile.open(REPOSITORY / "tests/formats/format-4.tar.xz") as archive:
        archive.extractall(filter="data")
    training_flags, prediction_input = FORMAT_4_RUNS[name]
    stored_result = load_result(f"{name}/run")
    stored_lines = Path(name, "predictions.jsonl").read_text().splitlines()
    expected = [pytest.approx(json.loads(line), abs=2e-3) for line in stored_lines]
    for directory in sorted(Path(name).glob("*/")):
        output = run_command(f"{training_flags} {FORMAT_4_FLAGS} --out {directory}")
        assert ("already trained" if directory.name == "run" else "resuming") in output.err
        notes = [line for line in output.err.splitlines() if "note" in line]
        assert output.status == 0 and notes, output.err
        assert all("not that of the current code" in note for note in notes)
        output = run_command(f"--out {directory} --predict {prediction_input}")
        assert list(map(json.loads, output.out.splitlines())) == expected
    assert load_result(f"{name}/run") == stored_result
