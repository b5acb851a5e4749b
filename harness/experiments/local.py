"""Running jobs concurrently on this machine, in worker processes that execute this module.

A worker runs one job after another, so that they share imports and data. A failed job ends it.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import cda

from ..run.pipeline import read_data
from ..settings import Settings
from .plan import Run

JOB_DONE = b"\0done\n"  # a worker's reply; its imports may have printed other lines before it

# Each run when it ends, with the reason for its failure or None. Closing it stops the other runs.
Outcomes = Generator[tuple[Run, str | None], None, None]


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


def assign_devices(device: str, job_count: int | None, is_large: bool = False) -> list[str]:
    """Return a device for each of `job_count` concurrent jobs, given the value of `--device`.

    By default each GPU has one job, or each core as far as the memory allows. A job that `is_large`
    trains a backbone.
    """
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    if gpus and device in ("auto", "cuda", *gpus):  # `select_device` would open a GPU
        if device in gpus:
            gpus = [device]
        return [gpus[index % len(gpus)] for index in range(job_count or len(gpus))]
    selected = cda.select_device(device)
    if selected.type != "cpu":
        return [str(selected)] * (job_count or 1)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    max_job_count = int(memory_bytes / (5e9 if is_large else 1.5e9))
    return ["cpu"] * (job_count or max(1, min(torch.get_num_threads(), max_job_count)))


class Worker:
    """One device's worker process, which is restarted after a failure.

    `parent_pipe` is the read end of a pipe. The process stops when the write end is closed.
    """

    def __init__(self, device: str, thread_count: int, parent_pipe: int) -> None:
        self.command = build_module_command("experiments.local", thread_count, device)
        self.parent_pipe = parent_pipe
        self.device = "cuda" if device.startswith("cuda:") else device  # it sees only one GPU
        self.process: Any = None

    def run_job(self, job: Run) -> str | None:
        """Run `job` to its end, and return the reason for its failure or None."""
        job.directory.mkdir(parents=True, exist_ok=True)
        if not self.process or self.process.poll() is not None:
            self.close()
            self.process = subprocess.Popen(
                [*self.command, str(self.parent_pipe)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self.parent_pipe],
                process_group=0,  # or Ctrl-C would signal it twice, and it would not save
            )
        request = json.dumps([job.module, [*job.argv, "--device", self.device], str(job.log_path)])
        self.process.stdin.write(f"{request}\n".encode())
        if any(line.endswith(JOB_DONE) for line in self.process.stdout):
            return None
        return job.describe_failure(self.process.wait())

    def close(self) -> None:
        if self.process:
            with self.process:  # closes its pipes, and waits for it
                self.process = None


def run_jobs(jobs: Sequence[Run], devices: Sequence[str]) -> Outcomes:
    """Run `jobs` in one worker for each of `devices`."""
    thread_count = max(1, torch.get_num_threads() // len(devices))
    read_end, write_end = os.pipe()  # every job stops when we close `write_end`, or are killed

    def run_job(job: Run) -> tuple[Run, str | None]:
        worker = idle_workers.pop()
        try:
            return job, worker.run_job(job)
        except OSError as error:
            return job, str(error)
        finally:
            idle_workers.append(worker)

    with open(read_end), ExitStack() as stack:
        idle_workers = [
            stack.enter_context(closing(Worker(device, thread_count, read_end)))
            for device in devices
        ]
        pool = stack.enter_context(ThreadPoolExecutor(len(devices)))
        stack.callback(os.close, write_end)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        for future in as_completed([pool.submit(run_job, job) for job in jobs]):
            yield future.result()


def read_cached_data(cache: dict[str, Any], settings: Settings) -> Any:
    """Like `read_data`, but `cache` keeps the last result, for a next run with the same data."""
    if settings.data_key not in cache:
        cache.clear()  # first, so that two data sets are never in memory
        cache[settings.data_key] = read_data(settings)
    return cache[settings.data_key]


def serve_jobs(parent_pipe: int) -> None:
    """In a worker, run each request of `Worker.run_job` from stdin, and reply on stdout."""

    def exit_with_parent() -> None:
        os.read(parent_pipe, 1)  # returns when the sweep ends, even if it was killed
        os.kill(os.getpid(), signal.SIGTERM)

    reader = partial(read_cached_data, {})
    threading.Thread(target=exit_with_parent, daemon=True).start()
    reply_descriptor = os.dup(1)
    for module, argv, log_path in map(json.loads, sys.stdin):
        with open(log_path, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        import_module(f"..{module}", __package__).main(argv, reader)
        sys.stdout.flush()
        gc.collect()
        os.write(reply_descriptor, JOB_DONE)


if __name__ == "__main__":
    serve_jobs(parent_pipe=int(sys.argv[1]))
