"""A job: one of the harness's commands, to run in another process."""

import os
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

LOG_NAME = "log.txt"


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


@dataclass(frozen=True)
class Job:
    """It runs outside the sweep's process, so that its crash cannot stop another job."""

    module: str  # "cli" or "experiments.studies"
    arguments: tuple[str, ...]  # without --out
    directory: Path  # its --out, which also receives its log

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


# Each job when it ends, with the reason for its failure or None. Closing it stops the other jobs.
Outcomes = Generator[tuple[Job, str | None], None, None]
