"""The paper's experiments, with their tables and figures. `reproduce.sh` runs this.

Any other flag of cda.py is passed to every run. Repeat the command to resume.
"""

import sys
from argparse import BooleanOptionalAction
from collections.abc import Sequence

from . import cli, data, figures
from .experiments import local, plan
from .images.faces import find_faces_directory
from .sweep import Sweep, create_parser, parse_forwarded_flags

DEFAULT_DATASETS = "smallnorb", "emnist", "faces"


def select_available_dataset(dataset: str, data_dir: str | None) -> str:
    """Return `dataset`, or fgnet in place of faces if `data_dir` lacks that unreleased data set."""
    if dataset != "faces" or find_faces_directory(data.DataConfig(dataset, data_dir=data_dir)):
        return dataset
    print("There is no Face Age Synthesis directory, so FG-NET runs, as fgnet.", file=sys.stderr)
    return "fgnet"


def uses_gpu(device: str) -> bool:
    return local.assign_devices(device, job_count=1, gigabytes_per_job=1)[0].startswith("cuda")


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
        options.full = options.slurm is not None or uses_gpu(overrides.get("device", "auto"))
    data_dir = overrides.get("data_dir")
    datasets = [select_available_dataset(name, data_dir) for name in options.datasets]

    sweep = Sweep(plan.iterate_runs(datasets, options.full, options.out, overrides), options)
    datasets = list(sweep.fingerprints)  # those that loaded
    studies = list(plan.iterate_remaining_studies(datasets, options.out, options.reuse, overrides))
    print(f"{len(studies)} more, for the figures, remain.", flush=True)
    if not options.dry_run:
        sweep.remaining_runs += studies
        sweep.execute_runs()
        for result_set in sweep.write_tables(datasets):
            figures.write_figures(result_set, sweep.report_directory)
        sweep.check_completion()


if __name__ == "__main__":
    main()
