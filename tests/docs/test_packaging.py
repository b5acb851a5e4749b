"""The two forms of distribution: a copy of cda.py, and an installed package."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import IMAGE_FLAGS, REPOSITORY, load_result, needs_package
from table_support import make_sensor_frame

from cda import DriftClassifier

README = (REPOSITORY / "README.md").read_text(encoding="utf-8")


def find_snippet(text):
    """Return the README's only Python block that contains `text`."""
    snippets = re.findall(r"```python\n(.*?)```", README, re.S)
    [snippet] = [code for code in snippets if text in code]
    return snippet


def run_python(*arguments, python_path=""):
    env = os.environ | {"PYTHONPATH": python_path}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=env)


def test_readme_snippet_runs_with_only_cda_py():
    shutil.copy(REPOSITORY / "cda.py", ".")
    check = "assert not {'torchvision', 'matplotlib', 'PIL', 'harness', 'data'} & set(sys.modules)"
    script = f"import sys, torch; torch.manual_seed(0)\n{find_snippet('cda.fit')}{check}"
    output = run_python("-B", "-c", script)
    assert output.returncode == 0, output.stderr
    assert float(output.stdout) > 0.9
    assert os.listdir() == ["cda.py"]


@pytest.mark.slow
@pytest.mark.parametrize("build", ["build_wheel", "build_editable"])
@needs_package("hatchling")
@needs_package("editables")
def test_wheel_installs_two_packages_that_run(image_directory, build, monkeypatch):
    from hatchling import build as backend

    output_directory = Path.cwd()
    with monkeypatch.context() as patch:
        patch.chdir(REPOSITORY)
        wheel = getattr(backend, build)(str(output_directory))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    packages = {
        path for path in Path("site").iterdir() if path.suffix not in (".dist-info", ".pth")
    }
    assert packages == {Path("site/cda"), Path("site/cda_toolkit")}
    assert not any(path.read_text().strip() for path in Path("site").glob("*.pth"))
    assert "cda = cda:main" in next(Path("site").glob("*/entry_points.txt")).read_text()

    Path("data.py").write_text("raise SystemExit('a module of the user was imported')")
    argv = f"{IMAGE_FLAGS} --method source-only --steps 1 --out run".split()
    output = run_python("-c", "import cda; cda.main()", *argv, python_path="site")
    assert output.returncode == 0, output.stderr
    assert load_result()["config"]["method"] == "source-only"

    if build == "build_wheel":
        x, y, _ = make_sensor_frame()
        x.to_parquet("t.parquet")
        model = DriftClassifier(attribute="date").fit(x, y)
        Path("checkout.pickle").write_bytes(pickle.dumps(model))
        code = (
            "import pickle, pandas; from cda import Classifier, DriftClassifier\n"
            "X = pandas.read_parquet('t.parquet')\n"
            "y = pickle.load(open('checkout.pickle', 'rb')).predict(X)\n"
            "model = DriftClassifier(attribute='date').fit(X, y)\n"
            "with open('installed.pickle', 'wb') as file: pickle.dump(model, file)"
        )
        output = run_python("-c", code, python_path="site")
        assert (output.returncode, output.stderr) == (0, "")
        installed_model = pickle.loads(Path("installed.pickle").read_bytes())
        assert installed_model.score(x, model.predict(x)) > 0.95

        # A sweep imports most modules, and starts its workers by name
        sweep_flags = IMAGE_FLAGS.replace("--dataset", "--datasets")
        argv = f"{sweep_flags} --methods trajectory --steps 1".split()
        output = run_python("-m", "cda.harness.sweep", *argv, python_path="site")
        assert output.returncode == 0 and Path("runs/report/folder.md").exists(), output.stderr


def test_requirements_txt_matches_pyproject():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    lines = (REPOSITORY / "requirements.txt").read_text().splitlines()
    requirements = [name for line in lines if (name := line.partition("#")[0].strip())]
    test_requirements = ["pytest", "hypothesis", "pytest-xdist>=3.6"]
    assert sorted(requirements) == sorted(project["dependencies"] + test_requirements)
