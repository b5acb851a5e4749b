"""The benchmarks: `python -m harness.speed [--device cuda] [KEYWORD ...]`, on an idle machine.

All inputs are synthetic. Each case runs in a new process, so that its peak memory is its own.
"""

import itertools
import math
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch

import cda
from cda_toolkit.export import ONNX_PACKAGES
from cda_toolkit.provenance import get_hardware_name

from . import cli
from .arguments import Parser
from .benchmarks import interfaces, steps
from .benchmarks.interfaces import Benchmark, Jobs
from .benchmarks.steps import AUTHORS_SIZES, Sizes, prepare_step

WARM_UP_ROUNDS = 2
MIN_TIMED_ROUNDS = 3

Cases = dict[str, Callable[[torch.device], Benchmark]]  # by name


def create_cases(name: str, prepare: Callable[..., Benchmark], *counts: int) -> Cases:
    """Return a case for each of `counts`, which replaces N in `name` and is passed to `prepare`."""
    return {name.replace(" N ", f" {count:,} "): partial(prepare, count) for count in counts}


ROW_COUNTS = 1000, 1_000_000
CASES: Cases = {
    "cda, default sizes": partial(prepare_step, Sizes()),
    "cda, authors' sizes": partial(prepare_step, AUTHORS_SIZES),
    **create_cases("cda.fit, N rows", steps.prepare_fit, *ROW_COUNTS),
    "command, --help": lambda _: interfaces.prepare_command("--help"),
    "command, --predict on one image": interfaces.prepare_image_command,
    "command, --predict on one row": interfaces.prepare_row_command,
    **create_cases("predict, N JPEGs", interfaces.prepare_image_prediction, 100, 3000),
    **create_cases("predict, N rows", interfaces.prepare_row_prediction, *ROW_COUNTS),
    **create_cases("frozen ResNet-18, N JPEGs", interfaces.prepare_feature_extraction, 40, 400),
    **create_cases("trajectory, a table of N rows", interfaces.prepare_table_run, 3000, 300_000),
    **create_cases("regressor, fit, N rows", interfaces.prepare_regressor_fit, 10_000, 1_000_000),
    **create_cases("regressor, predict, N rows", interfaces.prepare_regression, *ROW_COUNTS),
    **create_cases("walk-forward, N rows", interfaces.prepare_walk_forward, 1000, 100_000),
    **create_cases("evaluate against, N rows", interfaces.prepare_comparison, *ROW_COUNTS),
}
for class_count in 2, interfaces.CLASS_COUNT:
    prepare = partial(interfaces.prepare_probabilities, class_count=class_count)
    CASES |= create_cases(f"predict_proba, N rows of {class_count} classes", prepare, *ROW_COUNTS)
if all(map(find_spec, ONNX_PACKAGES)):
    CASES["ONNX, loading in a new process"] = interfaces.prepare_onnx_loading
    CASES["ONNX, one row"] = partial(interfaces.prepare_onnx_prediction, 1)
    CASES["ONNX, 1,000,000 rows"] = partial(interfaces.prepare_onnx_prediction, 1_000_000)

GPU_CASES: Cases = {}
for title, sizes in ("a default step", Sizes()), ("a step at the authors' sizes", AUTHORS_SIZES):
    GPU_CASES[f"GPU, {title}"] = partial(prepare_step, sizes)
    GPU_CASES[f"GPU, {title}, CUDA graph"] = partial(prepare_step, sizes, uses_graph=True)


def measure_jobs(jobs: Jobs, device: torch.device, seconds: float = 10) -> dict[str, float]:
    """Run `jobs` in turn for at least `seconds`, and return each one's median milliseconds.

    If the first round takes longer than `seconds`, it is the only one.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + seconds
    for round_count in itertools.count(1):
        for name, job in jobs.items():
            start_time = time.perf_counter()
            job()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            durations[name].append(time.perf_counter() - start_time)
        is_enough = round_count == 1 or round_count >= WARM_UP_ROUNDS + MIN_TIMED_ROUNDS
        if is_enough and time.perf_counter() >= deadline:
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
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measured, reference = (CASES | GPU_CASES)[case_name](device)
        times = measure_jobs(measured | reference, device)
    reference_time = sum(times[name] for name in reference)
    ratio = f"{sum(times[name] for name in measured) / reference_time:.2f}" if reference else ""

    def format_times(jobs: Jobs) -> str:
        return ", ".join(f"{name} {times[name]:,.1f}" for name in jobs)

    peak_gigabytes = f"{get_peak_memory(device) / 1e9:.2f}"
    cells = case_name, format_times(measured), format_times(reference), ratio, peak_gigabytes
    return f"| {' | '.join(cells)} |"


@cli.exit_on_error()
def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("keywords", nargs="*", help="run only the cases whose names have them all")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = cda.select_device(options.device)
    available = (CASES | GPU_CASES) if device.type == "cuda" else CASES
    selected = [name for name in available if all(word in name for word in options.keywords)]
    if not selected:
        keywords, names = " ".join(options.keywords), "; ".join(available)
        raise ValueError(f"no case on {device} matches {keywords}; choose from: {names}")

    hardware = get_hardware_name(device) or device
    print(f"torch {torch.__version__}, {hardware}, native bf16: {cda.has_native_bf16(device)}\n")
    print("| case | milliseconds | reference milliseconds | ratio | peak GB |")
    print("| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in selected:
            print(pool.submit(run_case, name, device).result(), flush=True)


if __name__ == "__main__":
    main()
