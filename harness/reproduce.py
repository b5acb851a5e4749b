"""The paper's experiments, with their tables and figures. `reproduce.sh` runs this.

Any other flag of cda.py is passed to every run. Repeat the command to resume.
"""

import argparse
import sys
from collections.abc import Sequence

from . import cli, data, figures, sweep
from .experiments import local, plan
from .experiments.runs import Run


def select_available_dataset(dataset: str, data_dir: str | None) -> str:
    """Return `dataset`, or fgnet in place of faces if `data_dir` lacks that unreleased data set."""
    if dataset != "faces" or data.find_faces_directory(data.DataConfig(dataset, data_dir=data_dir)):
        return dataset
    print("There is no Face Age Synthesis directory, so FG-NET runs, as fgnet.", file=sys.stderr)
    return "fgnet"


def uses_gpu(device: str) -> bool:
    return local.assign_devices(device, job_count=1, gigabytes_per_job=1)[0].startswith("cuda")


def main(argv: Sequence[str] | None = None) -> None:
    with cli.exit_on_error():
        parser = sweep.create_parser("bash reproduce.sh [DATASET]", __doc__)
        parser.add_argument(
            "--datasets",
            nargs="+",
            choices=plan.PAPER_DATASETS,
            default=["smallnorb", "emnist", "faces"],
        )
        parser.add_argument(
            "--full",
            action=argparse.BooleanOptionalAction,
            help="every method and split with three seeds (default: on a GPU or with --slurm)",
        )
        options, run_arguments = parser.parse_known_args(argv)
        overrides = sweep.parse_forwarded_flags(run_arguments)
        is_full = options.full
        if is_full is None:
            is_full = options.slurm is not None or uses_gpu(overrides.get("device", "auto"))
        data_dir = overrides.get("data_dir")
        datasets = [select_available_dataset(name, data_dir) for name in options.datasets]
        datasets = list(dict.fromkeys(datasets))

        runs: list[Run] = []
        for dataset in datasets:
            runs += plan.iterate_runs(dataset, is_full, options.out, overrides)
        remaining_runs, skipped_datasets = sweep.prepare_runs(runs, options)
        datasets = [dataset for dataset in datasets if dataset not in skipped_datasets]
        studies: list[Run] = []
        for dataset in datasets:
            studies += plan.iterate_remaining_studies(
                dataset, options.out, options.reuse, overrides
            )
        print(f"{len(studies)} more, for the figures, remain.", flush=True)
        if options.dry_run:
            return
        failure_count = sweep.execute_runs(remaining_runs + studies, options)

        for result_set in sweep.write_tables(datasets, options):
            figures.write_figures(result_set, [options.out, *options.reuse], options.out / "report")
        sweep.check_completion(failure_count, skipped_datasets)


if __name__ == "__main__":
    main()
