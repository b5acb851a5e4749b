"""Running jobs on a Slurm cluster, through the optional package submitit."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .local import Outcomes, build_module_command
from .plan import Run

DEFAULT_OPTIONS = {"name": "cda", "timeout_min": 240, "cpus_per_task": 1, "mem_gb": 6}
MAX_ARRAY_SIZE = 1000  # Slurm's default limit
SHUTDOWN_TIMEOUT_SECONDS = 30
FINAL_STATES = (  # sacct may append to one, as in "CANCELLED by 1000"
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "REVOKED", "TIMEOUT"),
)


def parse_options(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse the NAME=VALUE arguments of `--slurm`. A value is JSON, or else a string."""
    options: dict[str, Any] = dict(DEFAULT_OPTIONS)
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if not separator:
            raise ValueError(f"--slurm takes NAME=VALUE, such as gpus_per_node=1; got {argument}")
        try:
            options[name] = json.loads(value)
        except ValueError:
            options[name] = value
    return options


def run_jobs(jobs: Sequence[Run], log_directory: Path, arguments: Sequence[str]) -> Outcomes:
    """Submit `jobs` with submitit's options, the `arguments` of `--slurm`, and wait for them."""
    options = parse_options(arguments)
    if not find_spec("submitit"):
        raise RuntimeError("--slurm needs submitit: pip install submitit")
    from submitit.helpers import as_completed

    executor = create_executor(log_directory, **options)
    runner = create_runner()
    pending: dict[Any, Run] = {}  # by submitit's job
    try:
        for start in range(0, len(jobs), MAX_ARRAY_SIZE):
            array = jobs[start : start + MAX_ARRAY_SIZE]
            commands = []
            for job in array:
                job.directory.mkdir(parents=True, exist_ok=True)
                command = [*build_module_command(job.module, options["cpus_per_task"]), *job.argv]
                commands.append(["sh", "-c", 'exec "$@" >> "$0" 2>&1', str(job.log_path), *command])
            pending.update(zip(executor.map_array(runner, commands), array, strict=True))
        for slurm_job in as_completed(list(pending), poll_frequency=1):
            job = pending.pop(slurm_job)
            if error := slurm_job.exception():  # cancelled, or out of time or memory
                yield job, describe_error(error, slurm_job.state)
            else:
                yield job, job.describe_failure(slurm_job.result())
    finally:
        for slurm_job in pending:
            slurm_job.cancel(check=False)


def create_executor(log_directory: Path, /, cluster: str = "slurm", **parameters: Any) -> Any:
    import submitit
    from submitit.slurm.slurm import SlurmInfoWatcher

    class FinalStateWatcher(SlurmInfoWatcher):
        """submitit's own treats any state that it does not list, such as SUSPENDED, as final."""

        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            return self.get_state(job_id, mode).upper().startswith(FINAL_STATES)

    submitit.SlurmJob.watcher = FinalStateWatcher()
    executor = submitit.AutoExecutor(log_directory, cluster=cluster)
    try:
        executor.update_parameters(**parameters)
    except (NameError, AssertionError) as error:
        raise ValueError(f"submitit rejected the options of --slurm: {error}") from error
    return executor


def create_runner() -> Any:
    """Return the callable that a node runs. It takes an argv, and returns the exit status.

    Its class is local, so it is pickled by value, and a node loads it without this package.
    """
    from submitit import helpers

    class ResumableRunner(helpers.Checkpointable):
        """On a timeout or preemption the run saves and is requeued; the same command resumes it."""

        def __call__(self, command: list[str]) -> int:
            self.process = subprocess.Popen(command)
            exit_status = self.process.wait()
            if exit_status in (130, -signal.SIGTERM):
                # Slurm stopped the run first. Wait for the signal that makes submitit requeue it.
                time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
            return exit_status

        def checkpoint(self, command: list[str]) -> Any:  # type: ignore[override]
            self.process.terminate()
            with suppress(ChildProcessError):  # not `wait`, whose lock `__call__` holds
                os.waitpid(self.process.pid, 0)
            return helpers.DelayedSubmission(ResumableRunner(), command)

    return ResumableRunner()


def describe_error(error: BaseException, state: str) -> str:
    """Return the reason in submitit's `error`, whose first line is generic, or else `state`."""
    reasons = re.findall(r"not requeued because: (.*)\.", str(error))
    return reasons[-1] if reasons else f"Slurm's state is {state}"
