"""The code and the hardware that produced a result. A fingerprint hashes the text of files."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

import cda

from .. import data, methods
from ..training import registry

ROOT = Path(cda.__file__).parent
# Every method runs these. The other files of methods/ and of ROOT count where they are imported.
SHARED_PATHS = (
    *(Path(cda.__file__).name, "data.py", "methods/__init__.py", "readers/"),
    *("harness/training/", "harness/run/", "harness/evaluation/"),
)
PRESENTATION_PATHS = "harness/run/plots.py", "harness/run/report.py"
REFERENCE_PATTERN = re.compile(r"^ *(?:from|import) (?:.*\([^)]*\)|.*)|\bmethods\.\w+", re.M)


def read_sources() -> dict[str, str]:
    """Return the text of each file that can affect a result, by its path relative to `ROOT`."""
    paths = list(ROOT.glob("*.py"))
    for package in "harness", "methods", "readers":
        paths += (ROOT / package).rglob("*.py")
    return {
        path.relative_to(ROOT).as_posix(): path.read_text("utf-8", "replace")
        for path in paths
        if path.is_file()  # an editor's lock file is a broken link
    }


SOURCES = read_sources()  # on import: a later edit does not change the code that this process runs


def hash_sources(module_names: Iterable[str]) -> str:
    """Hash the shared files, the local modules `module_names`, and those that any of them imports.

    A local module is a file or a whole package in methods/, or a file beside cda.py.
    """
    paths: set[str] = set()
    names = set(module_names)
    while True:
        prefixes = [*SHARED_PATHS]
        for name in names:
            prefixes += f"{name}.py", f"methods/{name}.py", f"methods/{name}/"
        added_paths = {path for path in SOURCES if path.startswith(tuple(prefixes))}
        added_paths -= {*paths, *PRESENTATION_PATHS}
        if not added_paths:
            return data.compute_fingerprint(*sorted(SOURCES[path] for path in paths))
        paths |= added_paths
        for path in added_paths:
            names.update(re.findall(r"\w+", " ".join(REFERENCE_PATTERN.findall(SOURCES[path]))))


@cache
def get_fingerprint(method: str) -> str:
    """Return the fingerprint of the code that trains `method`, which its runs store."""
    module = registry.get_trainer_type(method).__module__.removeprefix(f"{methods.__name__}.")
    return hash_sources([module.partition(".")[0], method.replace("-", "_")])


@cache
def describe_revision() -> dict[str, str | None]:
    """Return a fingerprint of the "source" that scores every method, and its "commit" if known."""
    commit = None
    if (ROOT / ".git").exists() and shutil.which("git"):
        argv = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return {"source": hash_sources([]), "commit": commit}


def get_hardware_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
