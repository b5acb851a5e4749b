"""The scripts in examples/ run beside a lone copy of cda.py, and from a checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from PIL import Image
from support import REPOSITORY

MATPLOTLIB_CACHE = matplotlib.get_cachedir()  # otherwise each script rebuilds the font cache


@pytest.fixture
def standalone_directory():
    directory = Path("standalone")
    shutil.copytree(REPOSITORY / "examples", directory)
    shutil.copy(REPOSITORY / "cda.py", directory)
    return directory


def run_script(path, *arguments):
    """Run a script on one CPU thread, and return its standard output."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "MPLCONFIGDIR": MATPLOTLIB_CACHE,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": "",
    }
    process = subprocess.run(
        [sys.executable, path, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def parse_accuracies(output):
    return {name: float(value) for name, value in re.findall(r"^(\S+): ([\d.]+)%$", output, re.M)}


def assert_figure_written(path):
    with Image.open(path) as image:
        assert image.format == "PNG"
        assert image.convert("L").entropy() > 0.5  # a blank figure has 0


@pytest.mark.slow
def test_two_moons_writes_figure_and_beats_source_only(standalone_directory):
    accuracies = parse_accuracies(run_script(standalone_directory / "two_moons.py"))
    assert accuracies["CDA"] > accuracies["source-only"] > 75
    assert_figure_written("two_moons.png")


@pytest.mark.slow
def test_own_cnn_beats_source_only(standalone_directory):
    accuracies = parse_accuracies(run_script(standalone_directory / "own_cnn.py"))
    assert accuracies["source-only"] > 40  # chance is 25
    assert accuracies["CDA"] > accuracies["source-only"] + 3


@pytest.mark.slow
def test_two_moons_ablation_runs_from_checkout_and_prints_documented_rows():
    script = REPOSITORY / "examples/two_moons_ablation.py"
    output = run_script(script, "--seeds", "0", "1", "--steps", "2")
    row_names = re.findall(r"^\| (\w[^|]*) \|", output, re.M)
    page = (REPOSITORY / "docs/method.md").read_text("utf-8")
    assert len(row_names) == 8  # the header and seven variants
    assert [name for name in row_names if f"\n| {name} |" not in page] == []
    assert_figure_written("losses.png")
