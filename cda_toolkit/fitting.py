"""From a `Dataset` to the checkpoint of a fitted model."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import cda

from . import learner, provenance, runs
from .calibration import fit_calibration, sample_held_out
from .dataset import Dataset, Groups, concatenate_groups, sample_rows
from .evaluation.targets import create_target
from .settings import LEARNER, TableSettings
from .storage import Checkpoint

MAX_TABLE_CELLS = 2**27  # of the labelled rows, and of the unlabelled rows
MIN_SAMPLE_SIZE = 100  # of a domain, so that a few late labels are never dropped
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


def import_bridge() -> Any:
    """Return the one module of the harness that the toolkit uses, for a method with a network."""
    return cda.import_sibling("harness.bridge")


def fit_checkpoint(
    dataset: Dataset, settings: TableSettings, show_progress: bool = False
) -> Checkpoint:
    """Fit `settings.method` in memory: the learner, or else a network of the harness."""
    if settings.method != LEARNER:
        return import_bridge().train_network(dataset, settings, show_progress)
    description = runs.describe_run(dataset, settings, provenance.get_learner_fingerprint())
    return description | fit_learner(dataset, settings)


def fit_learner(dataset: Dataset, settings: TableSettings) -> dict[str, Any]:
    """Fit on the sources and the probes, and return the entries that this adds to a checkpoint."""
    start_time = time.perf_counter()
    names = list(dataset.sources | dataset.probes)
    held_out = sample_held_out(dataset)
    predictor, decision, order = learner.fit_predictor(
        collect_rows(dataset, dataset.sources, dataset.probes),
        learner.ClassTarget(len(dataset.classes)) if dataset.classes else learner.NumberTarget(),
        held_out=collect_rows(dataset, held_out, {}) if held_out else None,
        outage_inputs=getattr(dataset.preprocessor, "outage_inputs", None),
        seed=settings.seed,
    )
    findings: dict[str, Any] = {"curve": decision}
    if not dataset.is_ordered:
        findings["order"] = [names[index] for index in order]
    return {
        "seconds": time.perf_counter() - start_time,
        "calibration": fit_calibration(predictor, dataset, settings.balanced),
        "predictor": predictor.state_dict(),
        "findings": findings,
    }


def collect_rows(dataset: Dataset, labelled: Groups, unlabelled: Groups) -> learner.Rows:
    """Return the `labelled` rows and then the `unlabelled` ones, each by domain.

    Seeded results depend on that order. A domain's index is its position among the sources and
    then the probes.
    """
    labelled, unlabelled = limit_size(dataset, labelled), limit_size(dataset, unlabelled)
    rows = concatenate_groups(labelled, unlabelled)
    y = dataset.y[rows]
    blank_label = create_target(dataset.classes, dataset.label_format).blank_label
    y[len(concatenate_groups(labelled)) :] = blank_label  # a benchmark's probes have labels
    names = list(dataset.sources | dataset.probes)
    groups = [*labelled.items(), *unlabelled.items()]
    return learner.Rows(
        x=dataset.x[rows],
        y=y,
        domains=torch.cat([torch.full_like(part, names.index(name)) for name, part in groups]),
        attribute=dataset.attribute_values[rows] if dataset.is_ordered else None,
        is_attribute_an_input=dataset.attribute_format is not None,
        weights=None if dataset.weights is None else dataset.weights[rows],
    )


def limit_size(dataset: Dataset, groups: Groups) -> Groups:
    """Subsample `groups` uniformly if their inputs have more than `MAX_TABLE_CELLS` values."""
    cell_count = len(concatenate_groups(groups)) * dataset.x[torch.arange(1)].numel()
    if cell_count <= MAX_TABLE_CELLS:
        return groups
    fraction = MAX_TABLE_CELLS / cell_count
    return {
        name: sample_rows(name, rows, max(MIN_SAMPLE_SIZE, int(fraction * len(rows))))
        for name, rows in groups.items()
    }
