"""cda.py and data.py, copied to an empty directory, need only torch, torchvision and numpy."""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import REPOSITORY, write_file

from cda_toolkit import storage

RUNTIME_DISTRIBUTIONS = "torch", "torchvision", "numpy"
COMMON_FLAGS = "--dataset glyphs --steps 4 --batch-size 8 --seed 1 --device cpu"
TRAINING_SCRIPT = """
import importlib.util, sys, torch, cda
for name in "tqdm", "matplotlib", "pandas", "sklearn", "scipy", "pyarrow", "harness", "cda_toolkit":
    assert not importlib.util.find_spec(name), name
torch.set_num_threads(int(sys.argv[1]))
torch.save([cda.run_experiment(flags.split())[0].state_dict() for flags in sys.argv[2:]], "all.pt")
"""


def collect_requirements(names):
    """Return the distributions `names` and all that they require, without any extras."""
    collected, pending = set(), list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in collected:
            collected.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            pending += [r.name for r in requirements if not r.marker or r.marker.evaluate()]
    return collected


@cache
def list_blocked_modules(distributions):
    """Return our other packages, and each installed module that `distributions` do not require."""
    allowed = collect_requirements(distributions)
    blocked = {"harness", "methods", "cda_toolkit"} | {
        module
        for module, owners in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, owners))
    }
    return sorted(blocked - {*sys.stdlib_module_names, "cda", "data"})


def create_isolated_runner(root, file_names, distributions):
    """Copy `file_names` to `root`/copy, and return a function that runs Python there.

    That Python cannot import a third-party module unless `distributions` require it.
    """
    for name in "copy", "site":
        (root / name).mkdir()
    for name in file_names:
        shutil.copy(REPOSITORY / name, root / "copy")
    blocker = (
        f"import sys; sys.modules.update(dict.fromkeys({list_blocked_modules(distributions)}))"
    )
    (root / "site/sitecustomize.py").write_text(blocker)
    environment = {"PYTHONPATH": str(root / "site"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run_python(*arguments):
        argv = [sys.executable, *map(str, arguments)]
        options = {"cwd": root / "copy", "env": os.environ | environment}
        return subprocess.run(argv, capture_output=True, text=True, **options)

    return run_python


@pytest.fixture
def run_python(tmp_path):
    return create_isolated_runner(tmp_path, ["cda.py", "data.py"], RUNTIME_DISTRIBUTIONS)


@pytest.mark.parametrize(
    "variants",
    [["--method cda"], pytest.param(["--method source-only", "--paper"], marks=pytest.mark.slow)],
    ids=", ".join,
)
def test_weights_are_bit_identical_to_those_of_harness(run_python, run_command, variants):
    all_flags = [f"{COMMON_FLAGS} {variant}" for variant in variants]
    process = run_python("-c", TRAINING_SCRIPT, torch.get_num_threads(), *all_flags)
    assert process.returncode == 0, process.stderr
    states = torch.load("copy/all.pt", weights_only=True)
    for index, (flags, actual) in enumerate(zip(all_flags, states, strict=True)):
        assert run_command(f"{flags} --no-baseline --out run{index}").status == 0
        stored = storage.load_checkpoint(Path(f"run{index}"))["trainer"]
        expected = {k.removeprefix("model."): stored[k] for k in stored if k.startswith("model.")}
        torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_script_trains_and_reports_error_in_one_line(run_python):
    process = run_python("cda.py", *COMMON_FLAGS.split())
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1].startswith("mean over the targets: ")
    process = run_python("cda.py", "--split", "P1S4")
    assert process.returncode == 1 and process.stderr.count("\n") == 1
    assert process.stderr.startswith("cda: error: invalid --split P1S4")


@pytest.mark.slow
def test_copied_tests_need_only_pytest_and_hypothesis(tmp_path):
    distributions = *RUNTIME_DISTRIBUTIONS, "pytest", "hypothesis"
    run_python = create_isolated_runner(
        tmp_path, ["cda.py", "data.py", "test_cda.py"], distributions
    )
    process = run_python("-m", "pytest", "-k", "download or experiment or queue")
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_reproduce_script_runs_both_methods_on_each_data_set_without_harness():
    for name in "reproduce.sh", "requirements.txt":
        shutil.copy(REPOSITORY / name, ".")
    write_file(Path(".venv/requirements.txt"), Path("requirements.txt").read_bytes())
    write_file(Path(".venv/bin/python"), b'#!/bin/sh\necho "$@"\n').chmod(0o755)
    output = subprocess.check_output(["bash", "reproduce.sh", "--seed", "1"], text=True)
    assert [line.partition("cda.py ")[2] for line in output.splitlines() if "cda.py" in line] == [
        f"--dataset {dataset} --method {method} --seed 1"
        for dataset in ("smallnorb", "emnist")
        for method in ("source-only", "cda")
    ]
