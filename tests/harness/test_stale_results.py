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
    for name in "harness", "methods", "readers":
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


def test_edited_method_opens_with_note_and_still_predicts(source_copy, image_directory):
    arguments = f"{RUN_FLAGS} --method my-idea --out run"
    assert run_module("cli", arguments).returncode == 0
    stored_files = read_files("run")
    edit_source("methods/my_idea.py", "WEIGHT = 1.0", "WEIGHT = -1.0")
    output = run_module("cli", arguments)
    assert output.returncode == 0 and "the code of my-idea has changed" in output.stderr
    assert "already trained" in output.stderr and read_files("run") == stored_files
    assert run_module("cli", "--out run --predict photos/p").stdout.count("confidence") == 10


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


# Each edit ends with the methods that it affects.
ALL_METHODS = {"cda", "source-only", "v1", "v5", "mcc", "my-idea"}
EDITS = [
    ("methods/my_idea.py", "1.0", "0.0", {"my-idea"}),
    ("methods/my_idea.py", r"\Z", "Method.descents = 1\n", {"my-idea"}),
    ("methods/my_idea.py", "import _losses", "import mcc as _losses", {"my-idea"}),
    ("methods/_losses.py", "2", "3", {"my-idea"}),
    (
        "methods/ablations.py",
        r"(?s)(\ndef compute_discriminator_loss.*?return )",
        r"\1-",
        {"v1", "v5"},
    ),
    ("cda.py", r"(\nclass CDA\(.*\n)", r"\1    edited = 1\n", ALL_METHODS),
    ("cda.py", r"(\nclass Trainer\(.*\n)", r"\1    edited = 1\n", ALL_METHODS),
    ("cda.py", r"(\nclass Encoder\(.*\n)", r"\1    edited = 1\n", ALL_METHODS),
    ("harness/training/batches.py", r"\Z", "EDITED = 1\n", ALL_METHODS),
    ("harness/training/loop.py", "config.augment, config.seed", "0, config.seed", ALL_METHODS),
    ("harness/run/resume.py", r"\Z", "EDITED = 1\n", ALL_METHODS),
    ("readers/rotation.py", r"\Z", "EDITED = 1\n", ALL_METHODS),
    ("methods/hooks.py", "descents = 2", "descents = 3", ALL_METHODS),
    ("harness/run/report.py", r"\Z", "EDITED = 1\n", set()),
]
PRINT_FINGERPRINTS = """
import importlib, json, pathlib, re, sys
from harness.run import provenance

def print_fingerprints():
    print(json.dumps({name: provenance.get_fingerprint(name) for name in sys.argv[1:]}))

print_fingerprints()
for name, pattern, replacement in json.load(sys.stdin):
    text = pathlib.Path(name).read_text("utf-8")
    edited_text, count = re.subn(pattern, replacement, text, count=1)
    assert count == 1, pattern
    pathlib.Path(name).write_text(edited_text, "utf-8")
    importlib.reload(provenance)
    pathlib.Path(name).write_text(text, "utf-8")
    print_fingerprints()
"""


def test_fingerprint_covers_package_that_method_imports(monkeypatch):
    original = provenance.hash_sources(["trajectory"])
    monkeypatch.setitem(provenance.SOURCES, "methods/tabular/__init__.py", "EDITED = 1")
    assert provenance.hash_sources(["trajectory"]) != original


def test_fingerprint_changes_for_exactly_affected_methods(source_copy):
    argv = [sys.executable, "-c", PRINT_FINGERPRINTS, *ALL_METHODS]
    edits = json.dumps([edit[:3] for edit in EDITS])
    output = subprocess.run(argv, input=edits, cwd="copy", capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    original, *edited = map(json.loads, output.stdout.splitlines())
    for edit, fingerprints in zip(EDITS, edited, strict=True):
        assert {name for name in original if fingerprints[name] != original[name]} == edit[3], edit


@pytest.fixture
def change_code(monkeypatch):
    """Return a function that changes one method's fingerprint in this process."""
    get_fingerprint = provenance.get_fingerprint
    changes = {}
    monkeypatch.setattr(
        provenance, "get_fingerprint", lambda name: changes.get(name) or get_fingerprint(name)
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
    original = provenance.get_fingerprint("cda")
    change_code("cda")
    output = run_command(f"{RUN_FLAGS} --out {directory}" if uses_out else RUN_FLAGS)
    assert output.status == 0 and "resuming" in output.err
    assert "the code of cda has changed" in output.err
    fingerprint = load_result(directory)["revision"]["method"]
    assert fingerprint not in (None, original, provenance.get_fingerprint("cda"))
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


def test_subclass_does_not_share_report_row_with_parent(source_copy, image_directory):
    source = "from .ablations import V5\n\nclass Method(V5):\n    pass\n"
    Path("copy/methods/my_idea.py").write_text(source)
    assert run_module("sweep", f"{SWEEP_FLAGS} --methods my-idea --jobs 1").returncode == 0
    assert "my-idea" in Path("runs/report/folder.md").read_text("utf-8")
