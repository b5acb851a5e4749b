"""The code and the hardware that produced a result."""

import shutil
import subprocess
from pathlib import Path

import torch

import cda

from .. import data

SOURCE_PACKAGES = "harness/run", "harness/training", "harness/evaluation", "methods", "readers"


def describe_revision() -> dict[str, str | None]:
    """Return a fingerprint of the "source" that determines a result, and its "commit" if known."""
    root = Path(cda.__file__).parent
    paths = [Path(cda.__file__), root / "data.py"]
    for package in SOURCE_PACKAGES:
        paths += sorted((root / package).rglob("*.py"))
    commit = None
    if (root / ".git").exists() and shutil.which("git"):
        argv = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(argv, cwd=root, capture_output=True, text=True).stdout.strip()
    fingerprint = data.compute_fingerprint(*(path.read_text("utf-8") for path in paths))
    return {"source": fingerprint, "commit": commit}


def get_hardware_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
