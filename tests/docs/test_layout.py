"""The layers that docs/code.md describes."""

import ast
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import IMAGE_FLAGS, REPOSITORY, load_result, write_smallnorb

from harness.registry import BASELINE, METHODS, PAPER_METHOD

LAYERS = (  # from the bottom up
    *("cda", "readers", "data", "methods"),
    *("harness.evaluation", "harness.training", "harness.run", "harness.experiments"),
    *("harness.benchmarks", "harness"),
)
EXCLUDED_LAYERS = {
    "readers": {"cda"},
    "data": {"cda"},
    "methods": {"readers", "data"},
    "harness.evaluation": {"cda"},  # it takes no model
}
EXTRA_LAYERS = {"harness.benchmarks": {"harness"}, "harness.experiments": {"harness"}}  # commands
# Every import by string, with the layer that it loads.
DYNAMIC_IMPORTS = {
    "cda.py": "harness",  # `main` and the lazy names, which importing the file skips
    "readers/__init__.py": "readers",
    "harness/training/registry.py": "methods",
    "harness/experiments/local.py": "harness",
}
SOURCE_PATHS = [
    path.relative_to(REPOSITORY)
    for pattern in ("cda.py", "data.py", "readers/**/*.py", "methods/**/*.py", "harness/**/*.py")
    for path in REPOSITORY.glob(pattern)
]


def get_layer(module):
    """`harness/__init__.py` re-exports the modules below it."""
    module = re.sub(r"^harness\.(data|methods)$", r"\1", module)
    module = re.sub(r"^harness\.(images|table|vectors|IndexableInputs)$", "readers", module)
    return next((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), None)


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


def test_imports_point_downwards():
    assert len(SOURCE_PATHS) > 40
    for path in SOURCE_PATHS:
        layer = get_layer(".".join(path.with_suffix("").parts))
        allowed = {None, *LAYERS[: LAYERS.index(layer) + 1], *EXTRA_LAYERS.get(layer, ())}
        allowed -= EXCLUDED_LAYERS.get(layer, set())
        imported = {get_layer(module) for module in iterate_imports(path)}
        if path.name != "cda.py":
            imported.add(DYNAMIC_IMPORTS.get(path.as_posix()))
        assert imported <= allowed, path


def test_imports_by_string_are_declared():
    importers = {"import_module", "__import__", "run_module", "run_path", "exec"}
    actual = {
        path.as_posix()
        for path in SOURCE_PATHS
        if importers & set(list_called_names(parse_source(path)))
    }
    assert actual == DYNAMIC_IMPORTS.keys()


def test_cda_py_imports_harness_only_on_demand():
    statements = parse_source("cda.py").body
    importers = {"import_module", "import_harness"}
    names = [s.name for s in statements if importers & set(list_called_names(s))]
    assert names == ["import_harness", "__getattr__", "main"]


def test_smallnorb_command_does_not_import_table_reader():
    write_smallnorb(Path("norb"))
    flags = "--dataset smallnorb --data-dir norb --steps 2 --device cpu"
    script = (
        f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); import cda; cda.main(); "
        "assert not {'readers.table', 'pandas', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, *flags.split()], check=True)


@pytest.mark.parametrize("package", ["training", "evaluation"])
def test_in_memory_layers_write_no_file_and_handle_no_signal(package):
    forbidden_calls = {"open", "print", "save", "mkdir", "write_bytes", "write_text", "signal"}
    for path in (REPOSITORY / "harness" / package).glob("*.py"):
        assert not forbidden_calls & set(list_called_names(parse_source(path))), path


@pytest.mark.parametrize("package", ["run", "training", "evaluation"])
def test_shared_layers_name_only_paper_method_and_baseline(package):
    other_methods = re.compile(rf"\b({'|'.join(set(METHODS) - {PAPER_METHOD, BASELINE})})\b", re.I)
    for path in (REPOSITORY / "harness" / package).glob("*.py"):
        assert not other_methods.search(path.read_text("utf-8")), path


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
