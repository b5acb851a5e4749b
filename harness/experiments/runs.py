"""The runs of a sweep: their settings, directories and data."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..datasets import load_dataset
from ..images.backbones import Backbone
from ..run import directories
from ..run.pipeline import extract_any_features
from ..settings import Settings
from . import keys
from .jobs import Job
from .results import Record, ResultIndex


@dataclass(frozen=True)
class Run(Job):
    settings: Settings

    def find_result(self, index: ResultIndex, fingerprint: str | None = None) -> Record | None:
        """Return its result in `index`. `fingerprint` is that of a user-supplied data set."""
        return index.get(keys.get_key(self.settings, fingerprint), {}).get(self.settings.seed)


def create_run(
    dataset: str, split: str, method_name: str, seed: int, output_directory: Path, **overrides: Any
) -> Run:
    """Return a run with the settings `overrides`, in a subdirectory of `output_directory`.

    The subdirectory has the name that cda.py gives it, so each command finds the other's runs.
    """
    default_encoder = dict(keys.get_default_settings(dataset, method_name))["encoder"]
    if overrides.get("encoder", default_encoder) in ("auto", "cnn"):
        overrides.pop("weights", None)  # they are for another of the sweep's data sets
    settings = keys.resolve_run_settings(dataset, split, method_name, seed, **overrides)

    names = {"dataset", "method", "seed", "paper", *keys.apply_sweep_defaults(dataset, overrides)}
    if settings.has_split:
        names.add("split")
    values = settings.to_dict()
    arguments = keys.format_arguments((name, values[name]) for name in names)
    directory = output_directory / directories.format_directory_name(settings)
    directories.check_outside_data(directory, settings)
    return Run("cli", tuple(arguments), directory, settings)


def prepare_data(runs: Sequence[Run], index: ResultIndex, caches_features: bool) -> str | None:
    """Download one data set and its backbone once for all `runs`, and check them.

    Only `caches_features`, which fills a frozen backbone's cache, needs the runs' device.
    Returns `Task.dataset_fingerprint`.
    """
    run = next((run for run in runs if run.find_result(index)), runs[0])
    settings = run.settings
    task = load_dataset(settings)
    if (result := run.find_result(index)) and result["data"]["fingerprint"] != task.fingerprint:
        raise ValueError(
            "its finished runs were made from other files (fingerprint "
            f"{result['data']['fingerprint']}, now {task.fingerprint}); choose another --out"
        )
    if caches_features and settings.has_frozen_backbone:
        extract_any_features(task, settings)
    elif settings.is_pretrained:
        Backbone(settings.encoder, settings.size, weights=settings.weights)
    return task.dataset_fingerprint


def assign_directories(runs: Iterable[Run], reused_directories: Sequence[Path]) -> list[Run]:
    """Return `runs`, with a new directory for each whose own was trained by other code."""
    reused = [path.resolve() for path in reused_directories]
    assigned_runs = []
    moved_count = 0
    for run in runs:
        directory = default_directory = directories.find_renamed_directory(run.directory)
        is_reused = any(map(directory.resolve().is_relative_to, reused))
        with suppress(ValueError):  # a damaged checkpoint fails its own job, and no other
            directory = directories.select_directory(directory, run.settings, not is_reused)
        moved_count += directory != default_directory
        assigned_runs.append(replace(run, directory=directory))
    if moved_count:
        print(
            f"note: other code trained {moved_count} of the stored runs, which stay as they are; "
            "--reuse DIR accepts the finished ones in DIR",
            file=sys.stderr,
        )
    return assigned_runs
