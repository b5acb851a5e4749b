"""Isolating a fit, or the construction of a model, from torch's process-wide state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GLOBAL_STATE_LOCK = threading.RLock()


@contextmanager
def isolate_torch_state(gpu_count: int = 0) -> Iterator[None]:
    """Run the block in float32 with gradients, in one thread at a time.

    Afterwards, restore the default dtype, cuDNN's benchmark flag, and the random state of the CPU
    and of the first `gpu_count` GPUs.
    """
    with GLOBAL_STATE_LOCK:
        was_benchmarking, default_dtype = torch.backends.cudnn.benchmark, torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.random.fork_rng(range(gpu_count)), torch.enable_grad():
                yield
        finally:
            torch.backends.cudnn.benchmark = was_benchmarking
            torch.set_default_dtype(default_dtype)
