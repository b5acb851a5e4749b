"""One run from start to end: load the data, train, score, and write the run directory."""

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import cda
from cda_toolkit import migrations, plots, report, storage
from cda_toolkit.dataset import Dataset
from cda_toolkit.results import build_result
from cda_toolkit.settings import LEARNER
from cda_toolkit.storage import Checkpoint, Result

from .. import datasets, registry
from ..registry import BASELINE, PAPER_METHOD
from ..settings import Settings, get_baseline_settings, resolve_settings
from ..task import Task
from ..training import loop
from . import directories, resume
from .verdict import build_verdict

DataReader = Callable[[Settings], Task | Dataset]


def read_data(settings: Settings) -> Task | Dataset:
    """The default `DataReader`. Its result depends only on `settings.data_key`."""
    return extract_any_features(datasets.load_dataset(settings), settings)


def extract_any_features(loaded: Task | Dataset, settings: Settings) -> Task | Dataset:
    """Return `loaded` with the inputs that the model takes: features, if its backbone is frozen."""
    if isinstance(loaded, Dataset) or not settings.has_frozen_backbone:
        return loaded
    from ..images.features import Backbone, extract_features

    backbone = Backbone(settings.encoder, settings.size, weights=settings.weights)
    return extract_features(loaded, backbone.to(cda.select_device(settings.device)))


def prepare_data(
    loaded: Task | Dataset, settings: Settings, needs_network: bool = False
) -> Task | Dataset:
    """Return a `Dataset` for the learner, which is the method for vectors, or else a `Task`."""
    if isinstance(loaded, Task):
        loaded = shuffle_probe_order(loaded, settings)
    dataset = loaded.to_dataset()
    if settings.method == LEARNER and dataset.preprocessor and not needs_network:
        return dataset.exclude_late_labels(trains_on_all=True)
    task = loaded if isinstance(loaded, Task) else Task.from_dataset(loaded)
    scored_names = dataset.exclude_late_labels(trains_on_all=False).scored
    return replace(task, test_domains=[d for d in task.test_domains if d.name in scored_names])


def shuffle_probe_order(task: Task, settings: Settings) -> Task:
    """Shuffle `task.probes` unless `task.is_ordered`, so that their indices do not leak the order.

    Only a method that reads the field "domain" sees those indices.
    """
    if task.is_ordered or "domain" not in registry.get_trainer_type(settings.method).probe_fields:
        return task
    return replace(task, probes=random.Random(settings.seed).sample(task.probes, len(task.probes)))


def train_in_memory(
    settings: Settings, loaded: Task | Dataset, **hooks: Any
) -> tuple[nn.Module, Dataset]:
    """Return a new model and the data to score it on. `hooks` are passed to `loop.run_steps`."""
    prepared = prepare_data(loaded, settings)
    if isinstance(prepared, Task):
        model: nn.Module = loop.train_network(settings, prepared, **hooks, show_progress=True).model
    else:
        from cda_toolkit import fitting, learner

        model = learner.restore_predictor(fitting.fit_learner(prepared, settings)["predictor"])
    return model, prepared.to_dataset()


def open_run(
    overrides: Mapping[str, Any], reader: DataReader
) -> tuple[Settings, Task | Dataset, Path, Checkpoint | None]:
    """Return the settings, the result of `prepare_data`, the run directory and its checkpoint.

    If `overrides` names no method, the paper's is used where the directory holds a run of it, and
    where a table turns out to list images. A repeated run keeps its stored crop or schema.
    """
    settings = resolve_settings(**overrides)
    directory = directories.get_run_directory(settings)
    checkpoint = storage.find_checkpoint(directory)
    if "method" not in overrides and checkpoint and checkpoint["config"]["method"] == PAPER_METHOD:
        settings = resolve_settings(**overrides, method=PAPER_METHOD)
    if not checkpoint or Settings.from_dict(checkpoint["config"]).identity != settings.identity:
        loaded = reader(settings)
    else:
        loaded = reader(replace(settings, stored_input=checkpoint["input"]))
        has_other_rows = checkpoint["data"] != loaded.fingerprint
        if has_other_rows and migrations.has_obsolete_hold_out(checkpoint):
            backup = directory / f"old-{storage.CHECKPOINT}"
            (directory / storage.CHECKPOINT).rename(backup)
            print(f"note: {backup} held out other rows, so the run restarts", file=sys.stderr)
            return open_run(overrides, reader)
    if "method" not in overrides and settings.method == LEARNER and not loaded.preprocessor:
        settings = resolve_settings(**overrides, method=PAPER_METHOD)
        directory, checkpoint = directories.get_run_directory(settings), None
    needs_network = checkpoint is not None and "trainer" in checkpoint
    return settings, prepare_data(loaded, settings, needs_network), directory, checkpoint


def run_pipeline(overrides: Mapping[str, Any], reader: DataReader = read_data) -> Result:
    """Train or resume the run with the settings `overrides`, print its scores and return them."""
    settings, prepared, directory, checkpoint = open_run(overrides, reader)
    dataset = prepared.to_dataset()
    for note in dataset.notes:
        print(f"note: {note}", file=sys.stderr)
    print(*dataset.summary, sep="\n", end="\n\n", flush=True)

    def train_and_score(
        settings: Settings, prepared: Task | Dataset, directory: Path, stored: Checkpoint | None
    ) -> tuple[nn.Module, Checkpoint, Result]:
        stored = stored or storage.find_checkpoint(directory)
        if isinstance(prepared, Task):
            model, trained = resume.train_or_resume(settings, prepared, directory, stored)
        else:
            from ..bridge import train_learner

            model, trained = train_learner(settings, prepared, directory, stored)
        if not (directory / storage.RESULT).exists():  # otherwise it is of this run, as was checked
            is_detailed = not settings.has_split
            result = build_result(model, dataset, trained, is_detailed, show_progress=True)
            storage.save_result(directory, result)
        return model, trained, storage.load_result(directory / storage.RESULT)

    with storage.lock_directory(directory):
        model, checkpoint, result = train_and_score(settings, prepared, directory, checkpoint)
        results = [result]
        if settings.baseline and settings.method != BASELINE:
            task = prepared if isinstance(prepared, Task) else Task.from_dataset(prepared)
            with storage.lock_directory(directory / BASELINE):
                baseline, _, baseline_result = train_and_score(
                    get_baseline_settings(settings), task, directory / BASELINE, None
                )
            results.append(baseline_result)
            if "verdict" not in result:
                result["verdict"] = build_verdict(model, baseline, dataset, settings, directory)
                storage.save_result(directory, result)
        png = plots.plot_run(results, settings.title, dataset.classes)
        storage.write_plot(directory / storage.PLOT, png)
    print(report.format_report(results, settings.title, checkpoint["findings"]))
    print(f"Saved in {directory}")
    return result
