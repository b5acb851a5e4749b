"""The cases of `harness.speed`.

Each writes its synthetic inputs to the working directory, and returns the jobs to time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Jobs = dict[str, Callable[[], Any]]  # by name


class Benchmark(NamedTuple):
    """Its ratio is the total time of `measured`, divided by that of `reference`."""

    measured: Jobs
    reference: Jobs  # the lower bound: the work that is unavoidable. On tables, also LightGBM.
