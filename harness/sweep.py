"""Many runs in one command: data sets x splits x methods x seeds, and then their tables.

Any other flag of cda.py is passed to every run. Repeat the command to resume.
"""

import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cda_toolkit.messages import Option, format_message

from . import cli, data, registry, tables
from .arguments import COMMAND_FLAGS, Parser, parse_overrides
from .datasets import DATASETS
from .experiments import local, results, slurm
from .experiments.jobs import LOG_NAME
from .experiments.keys import MAIN_SPLIT, TITLES, get_method
from .experiments.runs import Run, assign_directories, create_run, prepare_data

SINGLE_RUN_FLAGS = "dataset", "split", "method", "seed", "paper", "baseline", *COMMAND_FLAGS

Grid = dict[tuple[str, str, str, int], Run]  # by data set, split, method name and seed


class Sweep:
    """Finds which of `runs` have no result yet, and executes them.

    Args:
        options: the values of the arguments of `create_parser`.

    Attributes:
        fingerprints: `Task.dataset_fingerprint` by data set. One that failed to load is absent.
        problems: the failed runs and skipped data sets, which `check_completion` reports.
    """

    def __init__(self, runs: Iterable[Run], options: Namespace) -> None:
        if options.jobs is not None and options.jobs < 1:
            raise ValueError(f"--jobs must be at least 1; got {options.jobs}")
        for directory in options.reuse:
            if not directory.is_dir():
                raise NotADirectoryError(f"--reuse must be a directory of results; got {directory}")
        self.options = options
        self.report_directory = options.out / "report"
        self.fingerprints: dict[str, str | None] = {}
        self.problems: list[str] = []

        index = self.load_results()
        runs = {run.directory: run for run in runs}.values()
        for dataset in dict.fromkeys(run.settings.dataset for run in runs):
            self.load_dataset(dataset, [r for r in runs if r.settings.dataset == dataset], index)
        runs = [run for run in runs if run.settings.dataset in self.fingerprints]
        remaining_runs = [run for run in runs if not self.find_result(run, index)]
        print(f"{len(remaining_runs)} of {len(runs)} runs remain.", flush=True)
        self.remaining_runs = assign_directories(remaining_runs, options.reuse)

    def load_results(self) -> results.ResultIndex:
        return results.load_results(*self.options.reuse, current_only=self.options.out)

    def find_result(self, run: Run, index: results.ResultIndex) -> results.Record | None:
        return run.find_result(index, self.fingerprints[run.settings.dataset])

    def load_dataset(self, dataset: str, runs: Sequence[Run], index: results.ResultIndex) -> None:
        """Add `dataset` to `fingerprints`. A dry run reads it only to identify a stored result."""
        needs_fingerprint = any(key.dataset == dataset and key.dataset_fingerprint for key in index)
        if self.options.dry_run and not needs_fingerprint:
            self.fingerprints[dataset] = None
            return
        caches_features = self.options.slurm is None and not self.options.dry_run
        try:
            self.fingerprints[dataset] = prepare_data(runs, index, caches_features)
        except (OSError, ValueError) as error:
            print(f"Skipping {dataset}: {format_message(error)}", file=sys.stderr)
            self.problems.append(f"{dataset} was skipped")

    def execute_runs(self) -> None:
        """Execute `remaining_runs` locally or on Slurm, and print each outcome."""
        runs, options = self.remaining_runs, self.options
        if not runs:
            return
        if options.slurm is None:
            is_large = any(run.settings.trains_backbone for run in runs)
            gigabytes_per_job = 5 if is_large else 1.5
            devices = local.assign_devices(runs[0].settings.device, options.jobs, gigabytes_per_job)
            outcomes, concurrency = local.run_jobs(runs, devices), len(devices)
        else:
            slurm_options = slurm.parse_options(options.slurm)
            outcomes, concurrency = slurm.run_jobs(runs, options.out / "slurm", slurm_options), 1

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

    def write_tables(self, datasets: Sequence[str]) -> list[results.ResultSet]:
        """Write the tables of those `datasets` that have results, and return their result sets."""
        directories = [self.options.out, *self.options.reuse]
        result_sets = results.build_result_sets(self.load_results(), datasets, directories)
        tables.write_report(result_sets, directories, self.report_directory)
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


def add_grid_arguments(parser: Parser, default_seeds: list[int]) -> None:
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=["table"])
    parser.add_argument("--splits", nargs="+", choices=[*data.SPLITS, "all"], default=[MAIN_SPLIT])
    parser.add_argument("--methods", nargs="+", choices=[*TITLES, "all"], default=["cda"])
    parser.add_argument("--seeds", nargs="+", type=int, default=default_seeds, metavar="N")


def create_grid(options: Namespace, argv: Sequence[str], filters_options: bool = False) -> Grid:
    """Return a run for each combination of the options of `add_grid_arguments`.

    `argv` has flags of cda.py. With `filters_options`, a method's option reaches only the methods
    that have it. Otherwise every method must have it.
    """
    overrides = parse_forwarded_flags(argv)
    if "table" in options.datasets and "table" not in overrides:
        raise ValueError("a sweep needs --datasets or --table")
    if {"sources", "table"} & overrides.keys() and options.splits != [MAIN_SPLIT]:
        raise ValueError(
            "--splits cannot be used with --sources or --table, which replace the split"
        )
    splits = data.SPLITS if "all" in options.splits else options.splits
    methods = list(TITLES) if "all" in options.methods else options.methods
    option_names = {name: set(registry.get_options(get_method(name))) for name in methods}
    all_option_names = set().union(*option_names.values()) if filters_options else set()

    grid = {}
    for seed, dataset, split, name in product(options.seeds, options.datasets, splits, methods):
        inapplicable = all_option_names - option_names[name]
        values = {key: value for key, value in overrides.items() if key not in inapplicable}
        cell = dataset, split, name, seed
        grid[cell] = create_run(*cell, options.out, **values)
    return grid


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(f"python -m {__package__}.sweep", __doc__)
    add_grid_arguments(parser, default_seeds=[0])
    options, run_arguments = parser.parse_known_args(argv)
    sweep = Sweep(create_grid(options, run_arguments).values(), options)
    if not options.dry_run:
        sweep.execute_runs()
        sweep.write_tables(options.datasets)
        sweep.check_completion()


if __name__ == "__main__":
    main()
