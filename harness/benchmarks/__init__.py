"""The cases of `harness.speed`.

Each writes its synthetic inputs to the working directory, and returns the jobs to time.
"""

import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

Jobs = dict[str, Callable[[], Any]]  # by name


class Benchmark(NamedTuple):
    """Its ratio is the total time of `measured`, divided by that of `reference`."""

    measured: Jobs
    reference: Jobs  # the lower bound: the work that is unavoidable. On tables, also LightGBM.


def run_python(*arguments: object) -> None:
    """Run a new interpreter. If it fails, raise RuntimeError with its stderr."""
    argv = [sys.executable, *map(str, arguments)]
    process = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if process.returncode:
        raise RuntimeError(process.stderr.decode())
