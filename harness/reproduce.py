"""The paper's experiments, with their tables and figures. `reproduce.sh` runs this.

Any other flag of cda.py is passed to every run. Repeat the command to resume.
"""

import sys
from argparse import BooleanOptionalAction
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import cda

from . import cli, data, figures
from .datasets import DATASETS
from .experiments import local, plan, results
from .experiments.plan import MAIN_SPLIT, METHOD_NAMES, PAPER, TABLES, Run, create_run
from .images.faces import find_faces_directory
from .run import directories, provenance
from .sweep import Sweep, create_parser, parse_forwarded_flags

DEFAULT_DATASETS = "smallnorb", "emnist", "faces"
FACES_NOTE = "There is no Face Age Synthesis directory, so FG-NET runs, as fgnet."
SEEDS = 0, 1, 2
QUEUE_SIZES = 8, 4096, 16384  # V6 and the default give two more sizes
STUDIES = [("benchmark", "source-only")]  # each study's name, and its method's
STUDIES += [("history", name) for name in ("source-only", "cda", "trajectory", PAPER)]


def iterate_runs(
    datasets: Sequence[str], is_full: bool, output_directory: Path, overrides: Mapping[str, Any]
) -> Iterator[Run]:
    """Yield the runs on each data set, the most informative first. A run may be repeated.

    With `is_full`, every method runs on every split with all `SEEDS`. Otherwise the cells of
    `TABLES` outside `MAIN_SPLIT` have one seed. `overrides` are the settings of every run.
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


def iterate_remaining_studies(sweep: Sweep, overrides: Mapping[str, Any]) -> Iterator[Run]:
    """Yield the studies that are not stored. In the sweep's `--out`, only current code counts."""
    output_directory = sweep.options.out
    stored = results.load_studies(*sweep.options.reuse)
    stored += filter(results.is_current, results.load_studies(output_directory))
    finished = {(study["study"], results.get_record_key(study)): study for study in stored}
    for dataset, (study_name, method_name) in product(sweep.fingerprints, STUDIES):
        run = create_run(dataset, MAIN_SPLIT, method_name, 0, output_directory, **overrides)
        study = finished.get((study_name, plan.get_key(run.settings)))
        if not study or (study_name == "history" and not study["t-SNE"]):
            code = provenance.get_fingerprint(run.settings.to_dict())[: directories.HASH_LENGTH]
            directory = output_directory / f"{run.directory.name}-{study_name}-code-{code}"
            yield Run("experiments.studies", (study_name, *run.arguments), directory, run.settings)


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser("bash reproduce.sh [DATASET]", __doc__)
    parser.add_argument(
        "--datasets", nargs="+", choices=plan.PAPER_DATASETS, default=DEFAULT_DATASETS
    )
    full_help = "every method and split with three seeds (default: on a GPU or with --slurm)"
    parser.add_argument("--full", action=BooleanOptionalAction, help=full_help)
    options, run_arguments = parser.parse_known_args(argv)
    overrides = parse_forwarded_flags(run_arguments)
    if options.full is None:
        device = overrides.get("device", "auto")
        options.full = options.slurm is not None or "cuda" in local.assign_devices(device, 1)[0]
    datasets, data_config = options.datasets, data.DataConfig(data_dir=overrides.get("data_dir"))
    if "faces" in datasets and not find_faces_directory(data_config):  # it was never released
        print(FACES_NOTE, file=sys.stderr)
        datasets = ["fgnet" if name == "faces" else name for name in datasets]

    sweep = Sweep(iterate_runs(datasets, options.full, options.out, overrides), options)
    studies = list(iterate_remaining_studies(sweep, overrides))
    print(f"{len(studies)} more, for the figures, remain.", flush=True)
    if not options.dry_run:
        sweep.remaining_runs += studies
        sweep.execute_runs()
        for result_set in sweep.write_tables(list(sweep.fingerprints)):
            figures.write_figures(result_set, sweep.report_directory)
        sweep.check_completion()


if __name__ == "__main__":
    main()
