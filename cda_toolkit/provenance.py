"""The data, the code and the hardware that produced a result."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

ROOT = Path(__file__).parent
# The prefixes of the files that read a table, that fit the learner, and that score any run.
READER_PATHS = "table/", "scaling.py", "calibration.py"
LEARNER_PATHS = "learner/", "fitting.py", "calibration.py"
SCORING_PATHS = "evaluation/", "dataset.py", "inference.py", "results.py", "settings.py"


def compute_fingerprint(*parts: Tensor | np.ndarray | str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(os.fsencode(part) if isinstance(part, str) else np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


def compute_file_checksum(path: str | Path) -> str:
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def read_sources(root: Path, *patterns: str) -> dict[str, str]:
    """Return the text of each file that matches any of `patterns`, by its path below `root`."""
    return {
        path.relative_to(root).as_posix(): path.read_text("utf-8", "replace")
        for pattern in patterns
        for path in root.glob(pattern)
        if path.is_file()  # an editor's lock file is a broken link
    }


# Read on import, because a later edit does not change the code that this process runs.
SOURCES = read_sources(ROOT, "**/*.py")


def hash_sources(*prefixes: str, other_texts: Iterable[str] = ()) -> str:
    """Return a fingerprint of `other_texts`, and of the toolkit's files that have any prefix."""
    texts = [text for path, text in SOURCES.items() if path.startswith(prefixes)]
    return compute_fingerprint(*sorted([*texts, *other_texts]))


def get_learner_fingerprint() -> str:
    """Return the fingerprint of the code that trains and scores the learner on a table."""
    return hash_sources(*READER_PATHS, *LEARNER_PATHS, *SCORING_PATHS)


@cache
def describe_revision() -> dict[str, str | None]:
    """Return a fingerprint of the "source" that scores every method, and its "commit" if known."""
    commit = None
    if (ROOT.parent / ".git").exists() and shutil.which("git"):
        argv = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return {"source": hash_sources(*SCORING_PATHS), "commit": commit}


def get_hardware_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
