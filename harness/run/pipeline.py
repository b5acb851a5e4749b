"""One run from start to end: load the data, train, score, and write the run directory."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import data, images
from ..training import late_labels, loop, tabular
from ..training.batches import convert_to_float
from ..training.models import ModelConfig
from ..training.registry import BASELINE, PAPER_METHOD
from . import checkpoints, directories, plots, provenance, report, storage
from .features import prepare_task
from .results import build_result, get_findings, list_domain_names
from .resume import train_or_resume
from .settings import Settings, get_baseline_settings, resolve_settings
from .storage import Checkpoint, Result
from .verdict import build_verdict

TaskReader = Callable[[data.DataConfig, ModelConfig, str | None, str], data.Task]


def read_task(
    data_config: data.DataConfig, model_config: ModelConfig, weights: str | None, device: str
) -> data.Task:
    """The default `TaskReader`. Its result is the same for every method, and is never modified."""
    return prepare_task(data.load_task(data_config), model_config, weights, device)


def load_task(
    settings: Settings, checkpoint: Checkpoint | None = None, reader: TaskReader = read_task
) -> data.Task:
    """Return the task of a run. A resumed run keeps the crop or schema of its `checkpoint`."""
    data_config = settings.extract_config(data.DataConfig)
    if checkpoint and Settings.from_dict(checkpoint["config"]).identity == settings.identity:
        stored_spec = checkpoints.restore_input_spec(checkpoint)
        if isinstance(stored_spec, images.ImageSpec):
            if data_config.image_spec:
                data_config = replace(data_config, image_spec=replace(stored_spec, white=None))
        else:
            data_config = replace(data_config, schema=stored_spec)
    model_config = settings.extract_config(ModelConfig)
    task = reader(data_config, model_config, settings.weights, settings.device)
    is_tabular = tabular.is_tabular(settings, task) and not (checkpoint and "trainer" in checkpoint)
    task = late_labels.exclude_from_scoring(task, trains_on_all=is_tabular)
    return loop.shuffle_probe_order(task, settings)


def open_run(
    overrides: Mapping[str, Any], reader: TaskReader
) -> tuple[Settings, data.Task, Path, Checkpoint | None]:
    """Return the settings, the task, the run directory and its checkpoint.

    If `overrides` names no method, the paper's is used where the directory holds a run of it, and
    where a table turns out to list images.
    """
    settings = resolve_settings(**overrides)
    directory = directories.get_run_directory(settings)
    checkpoint = storage.find_checkpoint(directory)
    expects_vectors = "method" not in overrides and settings.method != PAPER_METHOD
    if expects_vectors and checkpoint and checkpoint["config"]["method"] == PAPER_METHOD:
        settings = resolve_settings(**overrides, method=PAPER_METHOD)
        expects_vectors = False
    task = load_task(settings, checkpoint, reader)
    if expects_vectors and not task.preprocessor:
        settings = resolve_settings(**overrides, method=PAPER_METHOD)
        directory, checkpoint = directories.get_run_directory(settings), None
    return settings, task, directory, checkpoint


def run_pipeline(overrides: Mapping[str, Any], reader: TaskReader = read_task) -> Result:
    """Train or resume the run with the settings `overrides`, print its scores and return them."""
    settings, task, directory, checkpoint = open_run(overrides, reader)
    for note in task.notes:
        print(f"note: {note}", file=sys.stderr)
    print(*task.summary, sep="\n", end="\n\n", flush=True)

    with storage.lock_directory(directory):
        trainer, result = train_and_score(settings, task, directory, checkpoint)
        results = [result]
        if settings.baseline and settings.method != BASELINE:
            baseline_directory = directory / BASELINE
            with storage.lock_directory(baseline_directory):
                baseline, baseline_result = train_and_score(
                    get_baseline_settings(settings), task, baseline_directory
                )
            results.append(baseline_result)
            if "verdict" not in result:
                result["verdict"] = build_verdict(
                    trainer.model, baseline.model, task, settings, directory
                )
                storage.save_result(directory, result)
        storage.write_plot(directory / storage.PLOT, plots.plot_run(results, task.classes))
    print(report.format_report(results, finding_names=get_findings(trainer, task)))
    print(f"Saved in {directory}")
    return result


def train_and_score(
    settings: Settings, task: data.Task, directory: Path, checkpoint: Checkpoint | None = None
) -> tuple[tabular.Trained, Result]:
    """Return the trainer at its last step and the result, which is computed only once."""
    trainer, description = train_or_resume(settings, task, directory, checkpoint)
    if (directory / storage.RESULT).exists():  # it is of this run, as resuming has checked
        result = storage.load_result(directory / storage.RESULT)
        if result["revision"]["method"] == provenance.get_fingerprint(settings.method):
            save_method_figures(trainer, task, directory)  # other code drew other figures
        return trainer, result
    save_method_figures(trainer, task, directory)
    result = build_result(settings, task, trainer, description, show_progress=True)
    storage.save_result(directory, result)
    return trainer, result


@plots.use_plain_text
def save_method_figures(trainer: tabular.Trained, task: data.Task, directory: Path) -> None:
    """Save the figures of the trainer's `draw` hook, which gets five images of the first source."""
    if task.preprocessor or isinstance(trainer, tabular.FittedTable):
        return
    inputs = task.sources[0].inputs
    x = convert_to_float(inputs[torch.linspace(0, len(inputs) - 1, 5).long()])
    for name, figure in trainer.draw(x, list_domain_names(task)).items():
        storage.write_plot(directory / name, plots.render_png(figure))
