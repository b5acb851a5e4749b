"""A run of a sweep: one of the harness's commands, to execute in another process."""

import os
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..run import directories
from ..settings import Settings, resolve_settings
from . import keys
from .results import Record, ResultIndex

LOG_NAME = "log.txt"


@dataclass(frozen=True)
class Run:
    """It runs outside the sweep's process, so that its crash cannot stop another run."""

    module: str  # "cli" or "experiments.studies"
    arguments: tuple[str, ...]  # without --out
    directory: Path  # its --out, which also receives its log
    settings: Settings

    @property
    def argv(self) -> list[str]:
        return [*self.arguments, "--out", str(self.directory)]

    @property
    def log_path(self) -> Path:
        return self.directory / LOG_NAME

    def describe_failure(self, exit_status: int) -> str | None:
        """Return the reason for a non-zero `exit_status`, from the log if possible, or None."""
        if exit_status == 0:
            return None
        if exit_status < 0:
            return f"killed by signal {-exit_status}"
        log = self.log_path.read_text("utf-8", "replace") if self.log_path.is_file() else ""
        lines = log.strip().splitlines()
        return lines[-1] if lines else f"exit status {exit_status}"

    def find_result(self, index: ResultIndex, fingerprint: str | None = None) -> Record | None:
        """Return its result in `index`. `fingerprint` is that of a user-supplied data set."""
        return index.get(keys.get_key(self.settings, fingerprint), {}).get(self.settings.seed)


# Each run when it ends, with the reason for its failure or None. Closing it stops the other runs.
Outcomes = Generator[tuple[Run, str | None], None, None]


def create_run(
    dataset: str, split: str, method_name: str, seed: int, output_directory: Path, **overrides: Any
) -> Run:
    """Return a run with the settings `overrides`, in a subdirectory of `output_directory`.

    The subdirectory has the name that cda.py gives it, so each command finds the other's runs.
    """
    default_encoder = dict(keys.get_default_settings(dataset, method_name))["encoder"]
    if overrides.get("encoder", default_encoder) in ("auto", "cnn"):
        overrides.pop("weights", None)  # they are for another of the sweep's data sets
    flags = keys.build_run_flags(dataset, split, method_name, seed, **overrides)
    settings = resolve_settings(**flags)
    values = settings.to_dict()
    arguments = keys.format_arguments((name, values[name]) for name in flags)
    directory = output_directory / directories.format_directory_name(settings)
    directories.check_outside_data(directory, settings)
    return Run("cli", tuple(arguments), directory, settings)


def build_module_command(module: str, thread_count: int, device: str = "") -> list[str]:
    """Return the argv that runs `harness.MODULE`, on any node that has these files.

    If `device` is cuda:N, only that GPU is visible to the process, so it opens no other.
    """
    root = Path(__file__).parents[str(__package__).count(".") + 1]
    harness_package = str(__package__).rpartition(".")[0]
    python_path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    environment = [f"OMP_NUM_THREADS={thread_count}", f"PYTHONPATH={python_path}"]
    if device.startswith("cuda:"):
        gpu = device.removeprefix("cuda:")
        if visible_gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
            gpu = visible_gpus.split(",")[int(gpu)]
        environment.append(f"CUDA_VISIBLE_DEVICES={gpu}")
    # -P: a data.py in the working directory must not be imported in place of ours.
    return ["env", *environment, sys.executable, "-P", "-m", f"{harness_package}.{module}"]
