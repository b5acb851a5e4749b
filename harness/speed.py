"""The benchmarks: `python -m harness.speed [--device cuda] [KEYWORD ...]`, on an idle machine.

All inputs are synthetic. Each case runs in a new process, so that its peak memory is its own.
"""

import argparse
import math
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch

import cda

from .benchmarks import Jobs, interfaces, serving, steps, validation
from .benchmarks.steps import GPU_CASES
from .run.provenance import get_hardware_name

CASES = steps.CASES | interfaces.CASES | validation.CASES | serving.CASES
WARM_UP_ROUNDS = 2
MIN_TIMED_ROUNDS = 3


def measure_jobs(jobs: Jobs, device: torch.device, seconds: float = 10) -> dict[str, float]:
    """Run `jobs` in turn for at least `seconds`, and return each one's median milliseconds.

    If the first round takes longer than `seconds`, it is the only one.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + seconds
    round_count = 0
    while round_count < WARM_UP_ROUNDS + MIN_TIMED_ROUNDS or time.perf_counter() < deadline:
        for name, job in jobs.items():
            start_time = time.perf_counter()
            job()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            durations[name].append(time.perf_counter() - start_time)
        round_count += 1
        if round_count == 1 and time.perf_counter() > deadline:
            break
    return {
        name: 1000 * median(values[WARM_UP_ROUNDS:] or values) for name, values in durations.items()
    }


def get_peak_memory(device: torch.device) -> float:
    """Return the most bytes that this process has used on `device`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":  # it has no module `resource`
        return math.nan
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_case(case_name: str, device: torch.device) -> str:
    """Time one case, and return its row of the Markdown table."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # as in a run
    with tempfile.TemporaryDirectory() as directory:
        measured, reference = (CASES | GPU_CASES)[case_name](device, Path(directory))
        times = measure_jobs(measured | reference, device)
    ratio = ""
    if reference:
        measured_time = sum(times[name] for name in measured)
        reference_time = sum(times[name] for name in reference)
        ratio = f"{measured_time / reference_time:.2f}"

    def format_times(jobs: Jobs) -> str:
        return ", ".join(f"{name} {times[name]:,.1f}" for name in jobs)

    peak_gigabytes = f"{get_peak_memory(device) / 1e9:.2f}"
    cells = case_name, format_times(measured), format_times(reference), ratio, peak_gigabytes
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keywords", nargs="*", help="run only the cases whose names have them all")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    try:
        device = cda.select_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    available = (CASES | GPU_CASES) if device.type == "cuda" else CASES
    selected = [name for name in available if all(word in name for word in options.keywords)]
    if not selected:
        keywords = " ".join(options.keywords)
        parser.error(f"no case on {device} matches {keywords}; choose from: {'; '.join(available)}")

    hardware = get_hardware_name(device) or device
    print(f"torch {torch.__version__}, {hardware}, native bf16: {cda.has_native_bf16(device)}\n")
    print("| case | milliseconds | reference milliseconds | ratio | peak GB |")
    print("| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in selected:
            print(pool.submit(run_case, name, device).result(), flush=True)


if __name__ == "__main__":
    main()
