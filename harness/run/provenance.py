"""The fingerprint of the code that trains a run. It hashes the text of the files that run uses."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import cda
from cda_toolkit import provenance
from cda_toolkit.settings import LEARNER

from .. import methods, registry
from ..datasets import DATASETS

# Read on import, because a later edit does not change the code that this process runs.
SOURCES = provenance.read_sources(
    Path(cda.__file__).parent, "*.py", "harness/**/*.py", "methods/**/*.py"
)
# The prefixes of the files of every network, of any pretrained backbone, and of image files.
NETWORK_PATHS = (
    *(Path(cda.__file__).name, "data.py", "methods/__init__.py", "harness/training/"),
    *(f"harness/{name}.py" for name in ("datasets", "registry", "settings", "task")),
    *("harness/run/pipeline.py", "harness/run/resume.py"),
)
BACKBONE_PATHS = "harness/images/backbones.py", "harness/images/feature"
IMAGE_PATHS = tuple(f"harness/images/{name}.py" for name in ("decoding", "directory", "tasks"))
REFERENCE_PATTERN = re.compile(r"^ *(?:from|import) (?:.*\([^)]*\)|.*)|\bmethods\.\w+", re.M)


def get_fingerprint(config: Mapping[str, Any]) -> str:
    """Return the fingerprint that a run with the stored settings `config` has under this code."""
    if "other_settings" in config:  # only the toolkit's settings
        return provenance.get_learner_fingerprint()
    return hash_network_sources(
        config["method"], config["dataset"], config["encoder"] not in ("auto", "cnn")
    )


@cache
def hash_network_sources(method: str, dataset: str, is_pretrained: bool) -> str:
    info = DATASETS[dataset]
    prefixes = [*NETWORK_PATHS, f"harness/{str(info.module).replace('.', '/')}.py"]
    toolkit_prefixes = [*provenance.SCORING_PATHS]
    if info.input_kind != "arrays":  # a table may list images
        prefixes += IMAGE_PATHS
    if is_pretrained:
        prefixes += BACKBONE_PATHS
        toolkit_prefixes.append("scaling.py")
    if info.input_kind == "table":
        prefixes.append("harness/bridge.py")
        toolkit_prefixes += provenance.READER_PATHS
    if method == LEARNER and (is_pretrained or info.input_kind == "table"):
        toolkit_prefixes += provenance.LEARNER_PATHS
    module = registry.get_trainer_type(method).__module__.removeprefix(f"{methods.__name__}.")
    paths = find_sources(prefixes, {module.partition(".")[0], method.replace("-", "_")})
    return provenance.hash_sources(*toolkit_prefixes, other_texts=(SOURCES[path] for path in paths))


def find_sources(prefixes: list[str], module_names: set[str]) -> set[str]:
    """Return the files with `prefixes`, the local `module_names`, and those that they import.

    A local module is a file or a whole package in methods/, or a file beside cda.py.
    """
    paths: set[str] = set()
    while True:
        for name in module_names:
            prefixes += f"{name}.py", f"methods/{name}.py", f"methods/{name}/"
        added_paths = {path for path in SOURCES if path.startswith(tuple(prefixes))} - paths
        if not added_paths:
            return paths
        paths |= added_paths
        references = (REFERENCE_PATTERN.findall(SOURCES[path]) for path in added_paths)
        module_names = {
            name for lines in references for name in re.findall(r"\w+", " ".join(lines))
        }
