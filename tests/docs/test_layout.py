"""The layers that docs/code.md describes."""

import ast
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import IMAGE_FLAGS, REPOSITORY, load_result, write_smallnorb

from harness import registry

SOURCE_PATHS = [
    path.relative_to(REPOSITORY)
    for name in ("cda.py", "data.py", "cda_toolkit/**/*.py", "methods/**/*.py", "harness/**/*.py")
    for path in REPOSITORY.glob(name)
]


def parse_source(path):
    return ast.parse((REPOSITORY / path).read_text("utf-8"))


def iterate_imports(path):
    package = ".".join(["installed", *path.parent.parts])
    for node in ast.walk(parse_source(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{a.name}".removeprefix("installed.") for a in node.names)


def list_called_names(tree):
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [ast.unparse(call.func).rpartition(".")[2] for call in calls]


def list_imported_packages(directory):
    """Return the paths in `directory` that import each top-level package."""
    importers = defaultdict(set)
    for path in SOURCE_PATHS:
        if path.is_relative_to(directory):
            for module in iterate_imports(path):
                importers[module.partition(".")[0]].add(path.as_posix())
    return importers


def list_loaded_paths(code, *arguments):
    """Run `code` in a new process. Return the names of its modules, and the paths of ours."""
    script = (
        f"import json, sys; sys.path.insert(0, {str(REPOSITORY)!r}); {code}; "
        "modules = [(name, module) for name, module in sys.modules.items() if module]; "
        "print(json.dumps({name: vars(module).get('__file__') for name, module in modules}))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    modules = json.loads(output.splitlines()[-1])
    return modules.keys(), [
        path for path in SOURCE_PATHS if str(REPOSITORY / path) in modules.values()
    ]


@pytest.mark.parametrize("name", ["cda.py", "data.py"])
def test_reference_imports_only_torch_torchvision_and_numpy(name):
    packages = list_imported_packages(name).keys() - sys.stdlib_module_names
    assert "torch" in packages and packages <= {"torch", "torchvision", "numpy"}


def test_toolkit_does_not_import_harness():
    assert not list_imported_packages("cda_toolkit").keys() & {"data", "harness", "methods"}


def test_methods_import_no_harness_and_only_tabular_imports_toolkit():
    importers = list_imported_packages("methods")
    assert not importers.keys() & {"data", "harness"}
    assert importers["cda_toolkit"] == {"methods/tabular.py"}


def test_smallnorb_command_imports_under_6000_lines_and_no_table_code():
    write_smallnorb(Path("norb"))
    flags = "--dataset smallnorb --data-dir norb --steps 2 --device cpu"
    names, paths = list_loaded_paths("import cda; cda.main()", *flags.split())
    assert not {"cda_toolkit.table", "cda_toolkit.learner", "pandas", "pyarrow"} & names
    assert Path("harness/run/resume.py") in paths
    assert sum((REPOSITORY / path).read_bytes().count(b"\n") for path in paths) < 6000


def test_predicting_images_imports_no_slow_package(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    names, _ = list_loaded_paths("import cda; cda.main()", "--out", "run", "--predict", "photos/p")
    assert not {"matplotlib", "pandas", "scipy", "sklearn", "timm"} & names


def test_default_estimator_imports_nothing_of_harness():
    _, paths = list_loaded_paths(
        "import numpy; from cda_toolkit.estimator import DriftClassifier; "
        "X = numpy.random.default_rng(0).normal(size=(90, 3)); "
        "model = DriftClassifier(0).fit(X, X[:, 1] > 0); model.save('run'); "
        "DriftClassifier.load('run').evaluate(X, model.predict(X))"
    )
    assert {path.parts[0] for path in paths} == {"cda.py", "cda_toolkit"}


@pytest.mark.parametrize("package", ["harness/training", "cda_toolkit/evaluation"])
def test_in_memory_layers_write_no_file_and_handle_no_signal(package):
    forbidden_calls = {"open", "print", "save", "mkdir", "write_bytes", "write_text", "signal"}
    for path in (REPOSITORY / package).glob("*.py"):
        assert not forbidden_calls & set(list_called_names(parse_source(path))), path


@pytest.mark.parametrize("package", ["harness/run", "harness/training"])
def test_shared_layers_name_only_paper_method_and_baseline(package):
    names = registry.discover_methods().keys() - {registry.PAPER_METHOD, registry.BASELINE}
    other_methods = re.compile(rf"\b({'|'.join(names)})\b", re.I)
    for path in (REPOSITORY / package).glob("*.py"):
        assert not other_methods.search(path.read_text("utf-8")), path


@pytest.mark.slow
def test_documented_method_with_option_needs_one_file(image_directory):
    for path in SOURCE_PATHS:
        ("copy" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / path, "copy" / path)
    page = (REPOSITORY / "docs/code.md").read_text("utf-8")
    Path("copy/methods/my_idea.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    flags = (
        f"{IMAGE_FLAGS} --method my-idea --confidence-weight 0.3 --steps 2 --out run --device cpu"
    )
    subprocess.run([sys.executable, "copy/cda.py", *flags.split()], check=True)
    config = load_result()["config"]
    assert (config["confidence_weight"], config["weight_decay"]) == (0.3, 0.3)
