"""The runs and studies that the paper's tables and figures need."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import cda

from .. import data
from ..datasets import DATASETS
from ..run import directories, provenance
from . import keys, results
from .keys import ABLATIONS, COMPARISON_METHODS, MAIN_SPLIT, PAPER, PAPER_BASELINE
from .runs import Run, create_run

PAPER_DATASETS = [name for name, dataset in DATASETS.items() if dataset.probe_counts]
SEEDS = 0, 1, 2
TABLES: dict[str, tuple[Sequence[str], Sequence[str]]] = {  # title: (method names, splits)
    "Methods": (("source-only", *COMPARISON_METHODS, "cda", "trajectory"), data.SPLITS),
    "Bounds and controls": (
        (PAPER_BASELINE, PAPER, "paper-tuned", "source-only", "no-reversal", "cda", "oracle"),
        [MAIN_SPLIT],
    ),
    "Ablations": (("cda", *ABLATIONS), ["P1S1", "P2S1", "P3S1", "P4S1"]),
}
METHOD_NAMES = list(dict.fromkeys(name for names, _ in TABLES.values() for name in names))
QUEUE_SIZES = 8, 4096, 16384  # V6 and the default give two more sizes
STUDIES = [("benchmark", "source-only")]  # each study's name, and its method's
STUDIES += [("history", name) for name in ("source-only", "cda", "trajectory", PAPER)]


def iterate_runs(
    datasets: Sequence[str], is_full: bool, output_directory: Path, overrides: Mapping[str, Any]
) -> Iterator[Run]:
    """Yield the runs on each data set, the most informative first. A run may be repeated.

    Args:
        is_full: whether to run every method on every split with all `SEEDS`. Otherwise the cells
            of `TABLES` outside `MAIN_SPLIT` have one seed.
        overrides: the settings of every run.
    """
    seeds = SEEDS if is_full else SEEDS[:1]
    cells = list(product(SEEDS, [MAIN_SPLIT], METHOD_NAMES))
    for method_names, splits in TABLES.values():
        cells += product([0], splits, method_names)
    if is_full:
        cells += product(SEEDS, data.SPLITS, METHOD_NAMES)
    for dataset in datasets:
        for seed, split, name in cells:
            yield create_run(dataset, split, name, seed, output_directory, **overrides)
        variations = [("cda", {setting: value}) for setting, value in cda.PAPER.items()]
        variations += [("cda", {"queue_size": size}) for size in QUEUE_SIZES]
        for name, count in product(("cda", "trajectory"), DATASETS[dataset].probe_counts):
            variations.append((name, {"probes": count}))
        for seed, (name, change) in product(seeds, variations):
            values = {**overrides, **change}
            yield create_run(dataset, MAIN_SPLIT, name, seed, output_directory, **values)


def iterate_remaining_studies(
    datasets: Sequence[str],
    output_directory: Path,
    reused_directories: Sequence[Path],
    overrides: Mapping[str, Any],
) -> Iterator[Run]:
    """Yield the studies that are not stored. In `output_directory`, only current code counts."""
    stored = results.load_studies(*reused_directories)
    stored += filter(results.is_current, results.load_studies(output_directory))
    finished = {(study["study"], results.get_record_key(study)): study for study in stored}
    for dataset, (study_name, method_name) in product(datasets, STUDIES):
        run = create_run(dataset, MAIN_SPLIT, method_name, 0, output_directory, **overrides)
        study = finished.get((study_name, keys.get_key(run.settings)))
        if not study or (study_name == "history" and not study["t-SNE"]):
            code = provenance.get_fingerprint(run.settings.to_dict())[: directories.HASH_LENGTH]
            directory = output_directory / f"{run.directory.name}-{study_name}-code-{code}"
            yield Run("experiments.studies", (study_name, *run.arguments), directory, run.settings)
