"""A result of other code is never shown as the current code's. Each test edits a source copy."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import IMAGE_FLAGS, REPOSITORY, interrupt_after_checkpoint, load_result, read_files

from cda_toolkit import storage
from harness import sweep, tables
from harness.experiments import local, results
from harness.run import provenance

METHOD_SOURCE = '''
"""A method."""
import cda
from . import _losses

WEIGHT = 1.0


class Method(cda.Trainer):
    def update(self, s1, s2, t):
        e_s1, e_s2 = self.encode_sources(s1, s2)  # a comment
        loss = WEIGHT * _losses.scale_loss(self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"]))
        self.descend(loss)
        return {"L_ce": loss.detach()}
'''
RUN_FLAGS = f"{IMAGE_FLAGS} --steps 4 --device cpu"
SWEEP_FLAGS = RUN_FLAGS.replace("--dataset", "--datasets")


@pytest.fixture
def source_copy():
    for name in "cda_toolkit", "harness", "methods":
        shutil.copytree(REPOSITORY / name, f"copy/{name}", ignore=shutil.ignore_patterns("*.pyc"))
    for name in "cda.py", "data.py":
        shutil.copy(REPOSITORY / name, "copy")
    Path("copy/methods/my_idea.py").write_text(METHOD_SOURCE)
    Path("copy/methods/_losses.py").write_text("def scale_loss(loss):\n    return 2 * loss\n")


def edit_source(name, pattern, replacement):
    path = Path("copy", name)
    text, count = re.subn(pattern, replacement, path.read_text("utf-8"), count=1)
    assert count == 1
    path.write_text(text, "utf-8")


def run_module(module, arguments):
    environment = os.environ | {"PYTHONPATH": str(Path("copy").resolve())}
    argv = [sys.executable, "-B", "-m", f"harness.{module}", *arguments.split()]
    return subprocess.run(argv, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_edited_method_opens_with_note_and_still_predicts(source_copy, image_directory):
    arguments = f"{RUN_FLAGS} --method my-idea --out run"
    assert run_module("cli", arguments).returncode == 0
    stored_files = read_files("run")
    edit_source("methods/my_idea.py", "WEIGHT = 1.0", "WEIGHT = -1.0")
    output = run_module("cli", arguments)
    assert output.returncode == 0 and "the code of my-idea has changed" in output.stderr
    assert "already trained" in output.stderr and read_files("run") == stored_files
    assert run_module("cli", "--out run --predict photos/p").stdout.count("confidence") == 10


@pytest.mark.slow
def test_sweep_retrains_only_edited_method(source_copy, image_directory):
    arguments = f"{SWEEP_FLAGS} --methods my-idea source-only --jobs 1"
    assert run_module("sweep", arguments).returncode == 0
    [old_directory] = Path("runs").glob("*my-idea*")
    storage.save_result(old_directory, load_result(old_directory) | {"accuracy": 12.3})
    stored_files = read_files(old_directory)
    edit_source("methods/_losses.py", "2", "-2")

    assert "1 of 2 runs remain" in run_module("sweep", arguments).stdout
    [report] = Path("runs/report").glob("folder*.md")
    assert "| my-idea |" in report.read_text("utf-8") and "12.3" not in report.read_text("utf-8")
    assert read_files(old_directory) == stored_files


RUNS = {
    **{name: {"method": name} for name in ("cda", "source-only", "v1", "v5", "mcc", "my-idea")},
    "photos": {"dataset": "folder", "data_dir": "photos"},
    "backbone": {"dataset": "folder", "data_dir": "photos", "encoder": "timm:test_resnet"},
    "network on a table": {"table": "t.csv", "label": "y", "method": "cda"},
    "learner": {"table": "t.csv", "label": "y"},
}
NETWORKS = RUNS.keys() - {"learner"}
AFFECTED_RUNS = {  # by the file that is edited
    "methods/my_idea.py": {"my-idea"},
    "methods/_losses.py": {"my-idea"},
    "methods/ablations.py": {"v1", "v5"},
    "methods/__init__.py": NETWORKS,
    "cda.py": NETWORKS,
    "data.py": NETWORKS,
    "harness/training/batches.py": NETWORKS,
    "harness/run/resume.py": NETWORKS,
    "harness/images/decoding.py": {"photos", "backbone", "network on a table"},
    "harness/images/backbones.py": {"backbone"},
    "harness/sweep.py": set(),
    "cda_toolkit/table/column.py": {"network on a table", "learner"},
    "cda_toolkit/learner/ensemble.py": {"backbone", "learner"},
    "cda_toolkit/results.py": RUNS.keys(),
    "cda_toolkit/report.py": set(),
}
PRINT_FINGERPRINTS = """
import importlib, json, pathlib, sys
from harness.run import provenance
from harness.settings import resolve_settings

def print_fingerprints():
    importlib.reload(provenance.provenance)
    importlib.reload(provenance)
    print(json.dumps({name: provenance.get_fingerprint(configs[name]) for name in configs}))

runs = {name: resolve_settings(**flags) for name, flags in json.load(sys.stdin).items()}
runs["learner"] = runs["learner"].to_table_settings()
configs = {name: settings.to_dict() for name, settings in runs.items()}
print_fingerprints()
for path in map(pathlib.Path, sys.argv[1:]):
    text = path.read_text("utf-8")
    path.write_text(text + "EDITED = 1", "utf-8")
    print_fingerprints()
    path.write_text(text, "utf-8")
"""


@pytest.mark.slow
def test_fingerprint_changes_for_exactly_the_runs_that_use_the_file(source_copy):
    argv = [sys.executable, "-c", PRINT_FINGERPRINTS, *AFFECTED_RUNS]
    output = subprocess.run(
        argv, input=json.dumps(RUNS), cwd="copy", capture_output=True, text=True
    )
    assert output.returncode == 0, output.stderr
    original, *edited = map(json.loads, output.stdout.splitlines())
    actual = {
        path: {name for name in RUNS if fingerprints[name] != original[name]}
        for path, fingerprints in zip(AFFECTED_RUNS, edited, strict=True)
    }
    assert actual == AFFECTED_RUNS


@pytest.fixture
def change_code(monkeypatch):
    """Return a function that changes one method's fingerprint in this process."""
    get_fingerprint = provenance.get_fingerprint
    changes = {}
    monkeypatch.setattr(
        provenance,
        "get_fingerprint",
        lambda config: changes.get(config["method"]) or get_fingerprint(config),
    )
    return lambda method: changes.update({method: "0123456789abcdef"})


@pytest.fixture
def run_sweep(run_command, capsys, monkeypatch):
    """Return a function that runs a sweep and its jobs in this process, and returns its stdout."""

    def run_jobs(jobs, _):
        for job in jobs:
            yield job, run_command("", *job.argv).status or None

    def run(arguments=""):
        monkeypatch.setattr(local, "run_jobs", run_jobs)
        sweep.main(f"{SWEEP_FLAGS} {arguments}".split())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("uses_out", [False, True])
def test_unfinished_run_of_other_code_resumes_and_is_current_for_neither(
    run_command, run_sweep, image_directory, monkeypatch, change_code, uses_out
):
    with monkeypatch.context() as patch:
        interrupt_after_checkpoint(patch)
        assert run_command(f"{RUN_FLAGS} --save-every 0").status == 130
    [directory] = Path("runs").iterdir()
    config = storage.load_checkpoint(directory)["config"]
    original = provenance.get_fingerprint(config)
    change_code("cda")
    output = run_command(f"{RUN_FLAGS} --out {directory}" if uses_out else RUN_FLAGS)
    assert output.status == 0 and "resuming" in output.err
    assert "the code of cda has changed" in output.err
    fingerprint = load_result(directory)["revision"]["method"]
    assert fingerprint not in (None, original, provenance.get_fingerprint(config))
    assert "1 of 1 runs remain" in run_sweep("--dry-run")


def test_finished_run_of_other_code_is_trained_again(run_command, image_directory, change_code):
    run_command(RUN_FLAGS)
    [directory] = Path("runs").iterdir()
    stored_files = read_files(directory)
    change_code("cda")
    output = run_command(RUN_FLAGS)
    assert output.status == 0 and "already trained" not in output.err
    assert "already trained" in run_command(RUN_FLAGS).err
    assert read_files(directory) == stored_files


def test_sweep_does_not_resume_other_code(
    run_command, run_sweep, image_directory, monkeypatch, change_code
):
    with monkeypatch.context() as patch:
        interrupt_after_checkpoint(patch)
        run_command(f"{RUN_FLAGS} --save-every 0")
    [directory] = Path("runs").iterdir()
    stored_files = read_files(directory)
    change_code("cda")
    run_sweep()
    assert read_files(directory) == stored_files
    assert "0 of 1 runs remain" in run_sweep("--dry-run")


def test_baseline_of_other_code_is_named(run_command, image_directory, change_code):
    run_command(f"{RUN_FLAGS} --baseline")
    [directory] = Path("runs").iterdir()
    change_code("source-only")
    output = run_command(f"{RUN_FLAGS} --baseline --out {directory}")
    assert output.status == 0 and "the code of source-only has changed" in output.err
    output = run_command(f"{RUN_FLAGS} --baseline")
    assert output.status == 0 and "already trained" not in output.err


def test_reuse_accepts_other_code_and_tables_prefer_current_code(
    image_directory, run_sweep, change_code
):
    run_sweep()
    [directory] = Path("runs").glob("folder-*")
    storage.save_result(directory, load_result(directory) | {"accuracy": 12.3})
    (directory / storage.CHECKPOINT).unlink()
    change_code("cda")
    assert "0 of 1 runs remain" in run_sweep("--reuse runs")
    report = Path("runs/report/folder.md").read_text("utf-8")
    assert "12.3" in report and "Made by other code than the current: cda." in report

    assert "1 of 1 runs remain" in run_sweep("--dry-run")
    run_sweep()
    tables.main(["runs", "--collect", "collected"])
    assert "12.3" not in Path("runs/report/folder.md").read_text("utf-8")
    [(_, _, record)] = results.iterate_records(Path("collected"))
    assert results.is_current(record)


def test_run_of_earlier_release_is_never_counted_as_current(run_command, run_sweep):
    with tarfile.open(REPOSITORY / "tests/formats/format-2.tar.xz") as archive:
        archive.extractall(filter="data")
    flags = "--no-bf16 --queue-size 8 --steps 40"
    for directory in "run", "halfway":
        output = run_command(f"{IMAGE_FLAGS} {flags} --out {directory}")
        assert output.status == 0 and "an earlier release trained" in output.err
    assert "1 of 1 runs remain" in run_sweep(f"{flags} --out . --dry-run")
    assert "0 of 1 runs remain" in run_sweep(f"{flags} --reuse halfway --dry-run")


@pytest.mark.slow
def test_subclass_does_not_share_report_row_with_parent(source_copy, image_directory):
    source = "from .ablations import V5\n\nclass Method(V5):\n    pass\n"
    Path("copy/methods/my_idea.py").write_text(source)
    assert run_module("sweep", f"{SWEEP_FLAGS} --methods my-idea --jobs 1").returncode == 0
    assert "my-idea" in Path("runs/report/folder.md").read_text("utf-8")
