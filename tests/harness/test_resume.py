"""Resuming after a signal, a kill or a failed write, and protecting what a run directory holds."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch
from support import (
    EVERY_METHOD,
    IMAGE_FLAGS,
    REPOSITORY,
    interrupt_after_checkpoint,
    load_result,
    needs_cuda,
    read_files,
    write_domains,
    write_file,
)
from torch.testing import assert_close

import cda
import data
from cda_toolkit import storage
from harness import tables

RUN_FLAGS = "--dataset folder --data-dir photos --size 8 --batch-size 4 --queue-size 20 --steps 120"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def numeric_domains():
    return write_domains(Path("photos"), "01234")


def start_process(flags, **options):
    argv = [sys.executable, REPOSITORY / "cda.py", "--device", "cpu", *flags.split()]
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=env, **options)


def wait_for_checkpoint(process, after_step=0):
    while not Path("run", storage.CHECKPOINT).exists() or load_step() <= after_step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def load_step():
    return storage.load_checkpoint(Path("run"))["step"]


def assert_resume_matches_uninterrupted_run(run_command, flags):
    assert 0 < load_step() < 120 and not Path("run", storage.RESULT).exists()
    assert "resuming at step" in run_command(f"{flags} --out run").err
    run_command(f"{flags} --out uninterrupted")
    resumed, uninterrupted = (
        storage.load_checkpoint(Path(directory))["trainer"]
        for directory in ("run", "uninterrupted")
    )
    for state in resumed, uninterrupted:
        del state["_extra_state"]["optimizer"]["param_groups"]  # hyperparameters, not tensors
    assert_close(resumed, uninterrupted, atol=0, rtol=0)
    assert load_result()["domains"] == load_result("uninterrupted")["domains"]


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("method", ["cda", "source-only", "trajectory"])
def test_killed_run_resumes_to_identical_weights(run_command, numeric_domains, method):
    flags = f"{RUN_FLAGS} --method {method} --save-every 0"  # the kill may interrupt a write
    with start_process(f"{flags} --out run") as process:
        wait_for_checkpoint(process, after_step=7)
        process.kill()
    assert_resume_matches_uninterrupted_run(run_command, f"{flags} --save-every 99")


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_checkpoint_holds_all_state_of_every_method(
    run_command, numeric_domains, monkeypatch, method
):
    flags = f"{RUN_FLAGS} --method {method} --steps 12"
    steps = 2, 7  # trajectory is collecting samples at step 2, and has fitted its curve by step 7
    with monkeypatch.context() as patch:
        interrupt_after_checkpoint(patch, steps)
        for _ in steps:
            assert run_command(f"{flags} --save-every 0 --out run").status == 130
    assert_resume_matches_uninterrupted_run(run_command, flags)


@needs_cuda
@pytest.mark.parametrize("graph_flag", ["--cuda-graph", "--no-cuda-graph"])
@pytest.mark.parametrize("method", ["cda", "stablenet", "trajectory"])
def test_resume_restores_cuda_random_state(run_command, numeric_domains, method, graph_flag):
    flags = f"{RUN_FLAGS} --method {method} --device cuda {graph_flag} --steps 600 --save-every 0"
    with start_process(f"{flags} --out run") as process:
        wait_for_checkpoint(process)
        process.kill()
    assert "resuming at step" in run_command(f"{flags} --save-every 99 --out run").err
    run_command(f"{flags} --save-every 99 --out uninterrupted")
    resumed, uninterrupted = (
        storage.load_checkpoint(Path(directory)) for directory in ("run", "uninterrupted")
    )
    assert torch.equal(resumed["cuda_rng"], uninterrupted["cuda_rng"])


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_stop_signal_saves_current_step(
    run_command, run_failing_command, numeric_domains, monkeypatch, name
):
    update = cda.CDA.update

    def signal_and_update(self, *batches):
        if self.step == 4:
            os.kill(os.getpid(), getattr(signal, name))
        return update(self, *batches)

    with monkeypatch.context() as patch:
        patch.setattr(cda.CDA, "update", signal_and_update)
        output = run_command(f"{RUN_FLAGS} --out run")
    assert output.status == 130
    assert output.err == "cda: stopped at step 5; the same command resumes\n"
    assert "stopped at step 5 of 120" in run_failing_command("--out run --predict photos")
    assert_resume_matches_uninterrupted_run(run_command, RUN_FLAGS)


@pytest.mark.slow
@needs_posix
def test_failed_write_keeps_previous_checkpoint(
    run_command, run_failing_command, numeric_domains, monkeypatch
):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save_checkpoint = storage.save_checkpoint

    def save_with_size_limit(directory, checkpoint):
        if checkpoint["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            save_checkpoint(directory, checkpoint)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_checkpoint", save_with_size_limit)
        assert "cannot write" in run_failing_command(f"{RUN_FLAGS} --save-every 0 --out run")
    assert load_step() == 2 and not list(Path("run").glob("*.partial"))
    assert_resume_matches_uninterrupted_run(run_command, RUN_FLAGS)


def test_resume_rejects_different_run_and_lists_differences(
    run_command, run_failing_command, image_directory
):
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    before = read_files()
    message = run_failing_command(f"{IMAGE_FLAGS} --steps 3 --seed 1 --out run")
    assert "--steps is 2 there and 3 here, --seed is 0 there and 1 here" in message
    (image_directory / "a/left/0.png").write_bytes((image_directory / "a/left/1.png").read_bytes())
    assert "the data differs" in run_failing_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    assert read_files() == before


def test_finished_run_is_reported_again_after_data_moves(run_command, image_directory):
    first = run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    before = read_files()
    image_directory.rename("moved")
    second = run_command(f"{IMAGE_FLAGS} --steps 2 --out run --data-dir moved")
    assert "already trained" in second.err and second.out == first.out
    assert read_files() == before


def test_trained_run_without_result_is_scored(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    expected = load_result()
    Path("run/result.json").unlink()
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    assert load_result() == expected


def test_default_directory_is_unique_to_settings(run_command, image_directory):
    for flags in "--steps 1", "--steps 2", "--steps 1 --lr 0.1", "--steps 1":
        assert run_command(f"{IMAGE_FLAGS} {flags}").status == 0
    assert len(list(Path("runs").iterdir())) == 3


def test_result_without_checkpoint_is_not_overwritten(
    run_command, run_failing_command, image_directory
):
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    Path("run/checkpoint.pt").unlink()
    assert "already has a result.json" in run_failing_command(f"{IMAGE_FLAGS} --steps 3 --out run")
    assert load_result()["config"]["steps"] == 2


def test_locked_directory_rejects_second_run(run_failing_command, image_directory):
    with storage.lock_directory(Path("run")):
        message = run_failing_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    assert "another run is using run" in message


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path, raw: path.write_bytes(raw[:5000]), "damaged"),
        (lambda path, raw: path.write_bytes(raw[:200_000] + b"rot" + raw[200_003:]), "damaged"),
        (lambda path, _: torch.save({"format": 1, "code": Path("x")}, path), "damaged"),
        (lambda path, _: torch.save({"weight": torch.ones(1)}, path), "not a checkpoint"),
        (lambda path, _: torch.save({"format": 99}, path), "has format 99"),
    ],
)
def test_invalid_checkpoint_is_rejected_and_unchanged(
    run_command, run_failing_command, image_directory, corrupt, message
):
    run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    path = Path("run/checkpoint.pt")
    corrupt(path, path.read_bytes())
    before = read_files()
    assert message in run_failing_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    assert read_files() == before


def test_checkpoint_with_cuda_tensors_loads_on_cpu(run_command, image_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    assert b"cuda:0" in Path("run/checkpoint.pt").read_bytes()
    assert run_command("--out run --predict photos/p").out.count("\n") == 10
    assert "already trained" in run_command(f"{IMAGE_FLAGS} --steps 1 --out run").err


def test_run_with_older_name_and_fewer_settings_is_found(run_command):
    """An earlier release gave this run the hash 5887dc, and one before it had no `cuda_graph`."""
    run_command("--steps 1 --no-baseline")
    [current_directory] = Path("runs").iterdir()
    directory = current_directory.rename("runs/glyphs-P2S1-cda-seed0-5887dc")
    checkpoint = storage.load_checkpoint(directory)
    del checkpoint["config"]["cuda_graph"]
    storage.save_checkpoint(directory, checkpoint)
    assert "already trained" in run_command("--steps 1 --no-baseline").err
    assert list(Path("runs").iterdir()) == [directory]


def test_unfinished_run_with_older_name_resumes_only_with_its_settings(
    run_command, image_directory, monkeypatch
):
    flags = f"{IMAGE_FLAGS} --steps 3 --save-every 0"
    with monkeypatch.context() as patch:
        interrupt_after_checkpoint(patch)
        assert run_command(flags).status == 130
    [current_directory] = Path("runs").iterdir()
    directory = current_directory.rename("runs/folder-P2S1-cda-seed0-aaaaaa")
    write_file(Path("runs/folder-P2S1-cda-seed0-000000", storage.CHECKPOINT), b"damaged")

    output = run_command(f"{flags} --lr 0.01")
    assert output.status == 0 and "resuming" not in output.err
    assert f"{directory}: resuming at step 1" in run_command(flags).err
    assert load_result(directory)["config"]["steps"] == 3 and not current_directory.exists()


def test_checkpoint_format_is_unchanged(run_command, image_directory):
    """If this fails, increment `migrations.FORMAT` and migrate users' files on loading."""
    run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    checkpoint = storage.load_checkpoint(Path("run"))
    keys = "classes config cuda_rng data format front input pretrained rng seconds step trainer"
    newer_keys = "method_fingerprint calibration column_reference estimator attribute_format"
    newer_keys += " label_format late_row_hashes precision"
    assert sorted(checkpoint) == sorted([*keys.split(), *newer_keys.split()])
    assert checkpoint["input"] == {
        "channels": 3,
        "size": 8,
        "resample": "BILINEAR",
        "white": None,
        "crop": None,
        "crop_mode": None,
        "fill": None,
    }
    layout = [
        (name, list(getattr(value, "shape", []))) for name, value in checkpoint["trainer"].items()
    ]
    assert data.compute_fingerprint(repr(layout)) == "d4f30ebae763385a"


@pytest.mark.parametrize("version", [1, 2])
def test_old_format_run_predicts_reports_and_resumes(run_command, version):
    """Commits 090731f and 0d54fab wrote these archives, from synthetic images.

    Each has a finished run, its predictions, and its checkpoint at step 20. All but six units of
    each layer started at zero, so that the archive is small.
    """
    with tarfile.open(REPOSITORY / f"tests/formats/format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    before = read_files()
    flags = f"{IMAGE_FLAGS} --no-bf16 --queue-size 8 --steps 40"
    stored_lines = Path("predictions.jsonl").read_text().splitlines()
    lines = run_command("--out run --predict new").out.splitlines()
    for line, stored_line in zip(lines, stored_lines, strict=True):
        assert json.loads(line) == pytest.approx(json.loads(stored_line), abs=2e-4)

    output = run_command(f"{flags} --out run")
    assert "already trained" in output.err and f"{load_result()['accuracy']:.1f}" in output.out
    assert before.items() <= read_files().items()
    [result_set] = tables.load_result_sets([Path("run")])
    assert result_set.name == "folder"

    assert "resuming at step 20" in run_command(f"{flags} --out halfway").err
    resumed, uninterrupted = (
        storage.load_checkpoint(Path(directory))["trainer"] for directory in ("halfway", "run")
    )
    for name in uninterrupted:
        if name.endswith("weight"):
            assert_close(resumed[name], uninterrupted[name], atol=5e-3, rtol=0)


def test_figure_of_old_format_run_is_not_redrawn(run_command, image_directory):
    """An earlier release numbered the probes differently, so a new figure could mislabel them."""
    flags = f"{IMAGE_FLAGS} --method trajectory --no-warps --steps 2 --out run"
    run_command(flags)
    Path("run/curve.png").unlink()
    checkpoint = storage.load_checkpoint(Path("run"))
    storage.save_checkpoint(Path("run"), checkpoint | {"method_fingerprint": None})
    assert run_command(flags).status == 0 and not Path("run/curve.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["curve.png", "accuracy.png", ".lock"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_run_never_overwrites_foreign_file(run_command, image_directory, name, is_finished):
    flags = f"{IMAGE_FLAGS} --method trajectory --no-warps --steps 2 --out run"
    if is_finished:
        run_command(flags)
    write_file(Path("run", name), b"mine")
    output = run_command(f"{flags} --baseline")
    assert Path("run", name).read_bytes() == b"mine"
    assert name in output.err or (name, output.status) == (".lock", 0)


def test_plot_is_redrawn_when_baseline_is_added(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    plot_without_baseline = Path("run/accuracy.png").read_bytes()
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run --baseline")
    assert Path("run/accuracy.png").read_bytes() != plot_without_baseline
