"""The cases of `harness.speed`. Each creates its synthetic inputs, and returns the jobs to time."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

Jobs = dict[str, Callable[[], object]]  # by name


class Benchmark(NamedTuple):
    """Its ratio is the total time of `measured`, divided by that of `reference`."""

    measured: Jobs
    reference: Jobs  # the lower bound: the work that is unavoidable. On tables, also LightGBM.


Case = Callable[[torch.device, Path], Benchmark]  # the path is an empty directory
