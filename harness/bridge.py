"""Where the harness and the toolkit meet: a network on a table, and the learner in a run.

The toolkit imports this module, and no other of the harness, for a method with a network.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cda
from cda_toolkit import fitting, provenance, runs, storage
from cda_toolkit.dataset import Columns, Dataset
from cda_toolkit.learner import select_state
from cda_toolkit.model import restore_model
from cda_toolkit.settings import TableSettings
from cda_toolkit.storage import Checkpoint
from cda_toolkit.table import Table, manifest, preparation
from cda_toolkit.table.duplicates import hold_out_rows

from . import registry
from .images.tasks import build_manifest_task
from .run import resume
from .settings import Settings, resolve_network_settings
from .task import Task
from .training import loop


def load_table(settings: Settings) -> Task | Dataset:
    """Read `settings.table`, and add a checksum of the input files."""
    loaded = convert_table(preparation.read_training_table(settings), settings)
    paths = filter(None, [settings.table, settings.embeddings])
    checksums = map(provenance.compute_file_checksum, paths)
    return replace(loaded, dataset_fingerprint=provenance.compute_fingerprint(*checksums))


def convert_table(table: Table, settings: Settings) -> Task | Dataset:
    """Return the task of the images that `table` lists, or else the dataset of its rows."""
    stored_input = settings.stored_input or {}
    schema = Columns(**stored_input) if "columns" in stored_input else None
    training = preparation.assign_rows(table, settings, is_resumed=schema is not None)
    if not settings.embeddings and (
        paths := manifest.find_image_paths(training.table, training.feature_names)
    ):
        hold_out_rows([], training, settings.validate)
        return build_manifest_task(settings, training, paths)
    settings.check_takes_rows()
    return preparation.build_dataset(training, settings, stored_schema=schema)


LOADERS = {"table": load_table}


def check_settings(table_settings: TableSettings) -> None:
    """Raise unless the method exists, and has all `other_settings`."""
    resolve_network_settings(table_settings).check_takes_rows()


def extract_table_settings(config: Mapping[str, Any]) -> TableSettings:
    return Settings.from_dict(config).to_table_settings()


def train_network(
    dataset: Dataset, table_settings: TableSettings, show_progress: bool
) -> Checkpoint:
    """Train from the start to the end, and return the final checkpoint unsaved."""
    settings, task = resolve_network_settings(table_settings), Task.from_dataset(dataset)
    start_time = time.perf_counter()
    trainer = loop.train_network(settings, task, show_progress=show_progress)
    description = resume.describe_run(settings, task) | resume.describe_trainer(trainer, task)
    description["seconds"] = time.perf_counter() - start_time
    return resume.build_checkpoint(trainer, description, task)


def restore_network(checkpoint: Checkpoint, input_spec: Any, front: nn.Module | None) -> nn.Module:
    settings = Settings.from_dict(checkpoint["config"])
    state = select_state(checkpoint["trainer"], "model")
    network = registry.get_trainer_type(settings.method).restore_model(state)
    if network is None:
        network = loop.build_model(settings, input_spec, front, len(checkpoint["classes"]))
    network.load_state_dict(state)
    return network


def collect_table(task: Task) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the arguments of a method's hook `fit_table`."""
    dataset = task.to_dataset()
    sources, probes = (fitting.limit_size(dataset, g) for g in (dataset.sources, dataset.probes))
    rows = fitting.collect_rows(dataset, sources, probes)
    sizes = torch.tensor([len(group) for group in (*sources.values(), *probes.values())])
    values = [domain.attribute for domain in task.sources + task.probes]
    attribute = torch.tensor(values, dtype=torch.float64) if task.is_ordered else None
    return rows.x, rows.y, torch.repeat_interleave(sizes), attribute


def train_learner(
    settings: Settings, dataset: Dataset, directory: Path, stored: Checkpoint | None
) -> tuple[nn.Module, Checkpoint]:
    """Like `resume.train_or_resume`, for the learner on a table or a frozen backbone's features."""
    stored_settings: TableSettings = settings
    if isinstance(dataset.input_spec, Columns):
        stored_settings = settings.to_table_settings()
    description = resume.describe_run(stored_settings, dataset)
    checkpoint = runs.reopen_run(directory, stored, description, stored_settings, dataset)
    if checkpoint is None:
        checkpoint = description | fitting.fit_learner(dataset, settings)
        storage.save_checkpoint(directory, checkpoint)
    device = cda.select_device(settings.device)
    return restore_model(checkpoint, dataset.input_spec, dataset.preprocessor, device), checkpoint
