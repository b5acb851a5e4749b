"""Many runs in one command: data sets x splits x methods x seeds, and then their tables.

Any other flag of cda.py is passed to every run. Repeat the command to resume.
"""

import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cda_toolkit.messages import Option, format_message

from . import cli, data, registry, tables
from .arguments import COMMAND_FLAGS, Parser, parse_overrides
from .datasets import DATASETS, load_dataset
from .experiments import local, results, slurm
from .experiments.plan import LOG_NAME, MAIN_SPLIT, TITLES, Run, create_run, get_key, get_method
from .images.backbones import Backbone
from .run import directories, pipeline

SINGLE_RUN_FLAGS = "dataset", "split", "method", "seed", "paper", "baseline", *COMMAND_FLAGS

Grid = dict[tuple[str, str, str, int], Run]  # by data set, split, method name and seed


class Sweep:
    """Finds which of `runs` have no result, and executes them with `create_parser`'s `options`."""

    def __init__(self, runs: Iterable[Run], options: Namespace) -> None:
        if options.jobs is not None and options.jobs < 1:
            raise ValueError(f"--jobs must be at least 1; got {options.jobs}")
        for directory in options.reuse:
            if not directory.is_dir():
                raise NotADirectoryError(f"--reuse must be a directory of results; got {directory}")
        self.options = options
        self.report_directory = options.out / "report"
        self.fingerprints: dict[str, str | None] = {}  # of each data set that loaded
        self.problems: list[str] = []  # the failed runs and the skipped data sets

        self.load_results()
        runs = {run.directory: run for run in runs}.values()
        for dataset in dict.fromkeys(run.settings.dataset for run in runs):
            try:
                dataset_runs = [run for run in runs if run.settings.dataset == dataset]
                self.fingerprints[dataset] = self.prepare_dataset(dataset, dataset_runs)
            except (OSError, ValueError) as error:
                print(f"Skipping {dataset}: {format_message(error)}", file=sys.stderr)
                self.problems.append(f"{dataset} was skipped")
        runs = [run for run in runs if run.settings.dataset in self.fingerprints]
        remaining_runs = [run for run in runs if not self.find_result(run)]
        print(f"{len(remaining_runs)} of {len(runs)} runs remain.", flush=True)
        self.remaining_runs = self.assign_directories(remaining_runs)

    def load_results(self) -> None:
        self.index = results.load_results(*self.options.reuse, current_only=self.options.out)

    def find_result(self, run: Run) -> results.Record | None:
        key = get_key(run.settings, self.fingerprints.get(run.settings.dataset))
        return self.index.get(key, {}).get(run.settings.seed)

    def prepare_dataset(self, dataset: str, runs: Sequence[Run]) -> str | None:
        """Download and check `dataset` and its backbone, and return its `dataset_fingerprint`.

        A dry run reads it only to identify a stored result. Only a local sweep fills a frozen
        backbone's cache, which needs the runs' device.
        """
        needs_fingerprint = any(k.dataset == dataset and k.dataset_fingerprint for k in self.index)
        if self.options.dry_run and not needs_fingerprint:
            return None
        run = next(filter(self.find_result, runs), runs[0])
        settings, task = run.settings, load_dataset(run.settings)
        if (result := self.find_result(run)) and result["data"]["fingerprint"] != task.fingerprint:
            raise ValueError(
                "its finished runs were made from other files (fingerprint "
                f"{result['data']['fingerprint']}, now {task.fingerprint}); choose another --out"
            )
        if settings.has_frozen_backbone and self.options.slurm is None and not self.options.dry_run:
            pipeline.extract_any_features(task, settings)
        elif settings.is_pretrained:
            Backbone(settings.encoder, settings.size, weights=settings.weights)
        return task.dataset_fingerprint

    def assign_directories(self, runs: Iterable[Run]) -> list[Run]:
        """Return `runs`, with a new directory for each whose own was trained by other code."""
        reused = [path.resolve() for path in self.options.reuse]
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
                f"note: other code trained {moved_count} of the stored runs, which stay as they "
                "are; --reuse DIR accepts the finished ones in DIR",
                file=sys.stderr,
            )
        return assigned_runs

    def execute_runs(self) -> None:
        """Execute `remaining_runs` locally or on Slurm, and print each outcome."""
        runs, options = self.remaining_runs, self.options
        if not runs:
            return
        if options.slurm is None:
            settings = [run.settings for run in runs]
            is_large = any(each.is_pretrained and not each.has_frozen_backbone for each in settings)
            devices = local.assign_devices(settings[0].device, options.jobs, is_large)
            outcomes, concurrency = local.run_jobs(runs, devices), len(devices)
        else:
            outcomes, concurrency = slurm.run_jobs(runs, options.out / "slurm", options.slurm), 1

        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # stop the runs, as Ctrl-C does
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        start_time = time.monotonic()
        failure_count = 0
        with closing(outcomes):
            for finished_count, (job, failure) in enumerate(outcomes, 1):
                failure_count += failure is not None
                # The first `concurrency` jobs end at about the same time.
                seconds_per_job = (time.monotonic() - start_time) / max(finished_count, concurrency)
                estimate = tqdm.format_interval(seconds_per_job * (len(runs) - finished_count))
                progress = f"{finished_count}/{len(runs)}, about {estimate} to go"
                status = f"FAILED ({failure})" if failure else "done"
                print(f"[{progress}] {job.directory}: {status}", flush=True)
        if failure_count:
            self.problems.insert(0, f"{failure_count} failed, and each has a {LOG_NAME}")
        self.load_results()

    def write_tables(self, datasets: Sequence[str]) -> list[results.ResultSet]:
        """Write the tables of those `datasets` that have results, and return their result sets."""
        paths = [self.options.out, *self.options.reuse]
        result_sets = results.build_result_sets(self.index, datasets, paths)
        tables.write_report(result_sets, paths, self.report_directory)
        if result_sets:
            print(f"The report is in {self.report_directory}")
        return result_sets

    def check_completion(self) -> None:
        if self.problems:
            raise RuntimeError("; ".join(self.problems))


def create_parser(program: str, description: str | None) -> Parser:
    """Return a parser of the options that this command shares with `reproduce` and `compare`."""
    parser = Parser(program, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, default="runs", metavar="DIR", help="receives a directory for each run")
    reuse_help = "accept the finished results in DIR, whichever code produced them"
    add("--reuse", type=Path, nargs="+", default=[], metavar="DIR", help=reuse_help)
    add("--jobs", type=int, metavar="N", help="concurrent runs (default: one for each core or GPU)")
    add("--slurm", nargs="*", metavar="NAME=VALUE", help="submit to Slurm, with submitit's options")
    add("--dry-run", action="store_true", help="only count the remaining runs")
    return parser


def parse_forwarded_flags(argv: Sequence[str]) -> dict[str, Any]:
    """Return the settings of every run, from the flags of cda.py in `argv`."""
    overrides = parse_overrides(argv)
    for name in SINGLE_RUN_FLAGS:
        if name in overrides:
            raise ValueError(f"{Option(name).format_flag()} is for a single run; see --help")
    return overrides | {"baseline": False}


def parse_grid(
    parser: Parser, argv: Sequence[str] | None, is_comparison: bool = False
) -> tuple[Grid, Namespace]:
    """Return a run for each data set, split, method and seed in `argv`, and the parsed options.

    A comparison adds the baseline, has three seeds by default, and passes a method's option only
    to the methods that have it. Otherwise every method must have it.
    """
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=["table"])
    parser.add_argument("--splits", nargs="+", choices=[*data.SPLITS, "all"], default=[MAIN_SPLIT])
    parser.add_argument("--methods", nargs="+", choices=[*TITLES, "all"], default=["cda"])
    default_seeds = [0, 1, 2] if is_comparison else [0]
    parser.add_argument("--seeds", nargs="+", type=int, default=default_seeds, metavar="N")
    options, run_arguments = parser.parse_known_args(argv)
    overrides = parse_forwarded_flags(run_arguments)
    if "table" in options.datasets and "table" not in overrides:
        raise ValueError("a sweep needs --datasets or --table")
    if {"sources", "table"} & overrides.keys() and options.splits != [MAIN_SPLIT]:
        raise ValueError(
            "--splits cannot be used with --sources or --table, which replace the split"
        )
    splits = data.SPLITS if "all" in options.splits else options.splits
    methods = [registry.BASELINE, *options.methods] if is_comparison else options.methods
    methods = list(TITLES) if "all" in methods else methods
    option_names = {name: set(registry.get_options(get_method(name))) for name in methods}
    all_option_names = set().union(*option_names.values()) if is_comparison else set()

    grid = {}
    for seed, dataset, split, name in product(options.seeds, options.datasets, splits, methods):
        inapplicable = all_option_names - option_names[name]
        values = {key: value for key, value in overrides.items() if key not in inapplicable}
        cell = dataset, split, name, seed
        grid[cell] = create_run(*cell, options.out, **values)
    return grid, options


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    grid, options = parse_grid(create_parser(f"python -m {__package__}.sweep", __doc__), argv)
    sweep = Sweep(grid.values(), options)
    if not options.dry_run:
        sweep.execute_runs()
        sweep.write_tables(options.datasets)
        sweep.check_completion()


if __name__ == "__main__":
    main()
