"""Compare methods with source-only over seeds: `python -m harness.compare --methods A B ...`.

It takes the flags of `harness.sweep`, trains the runs that are missing, and prints one table.
"""

from collections import defaultdict
from collections.abc import Sequence

from . import cli, data, sweep
from .experiments import results
from .experiments.report import comparison, markdown
from .experiments.results import ResultIndex
from .experiments.runs import Run
from .run import storage
from .training.registry import BASELINE

FILE_NAME = "comparison.md"


def main(argv: Sequence[str] | None = None) -> None:
    with cli.exit_on_error():
        parser = sweep.create_parser(f"python -m {__package__}.compare", __doc__)
        sweep.add_grid_arguments(parser, default_seeds=[0, 1, 2])
        options, run_arguments = parser.parse_known_args(argv)
        options.methods = [BASELINE, *options.methods]
        runs = sweep.create_grid(options, run_arguments, filters_options=True)
        remaining_runs, skipped_datasets = sweep.prepare_runs(runs.values(), options)
        if options.dry_run:
            return
        failure_count = sweep.execute_runs(remaining_runs, options)

        index = results.load_results(*options.reuse, current_only=options.out)
        runs = {cell: run for cell, run in runs.items() if cell.dataset not in skipped_datasets}
        rows = comparison.build_comparison_table(collect_accuracies(runs, index))
        text = (
            f"{markdown.render_table('Comparison', rows, heading_level=1)}\n{comparison.LEGEND}\n"
        )
        storage.write_atomically(options.out / "report" / FILE_NAME, text.encode())
        print(f"\n{text}\nSaved in {options.out / 'report' / FILE_NAME}")
        sweep.check_completion(failure_count, skipped_datasets)


def collect_accuracies(
    runs: dict[sweep.GridCell, Run], index: ResultIndex
) -> comparison.Accuracies:
    """Look up the accuracy of each of `runs`. One that failed or scored nothing is left out."""
    fingerprints = {}
    accuracies: comparison.Accuracies = defaultdict(dict)
    for cell, run in runs.items():
        if data.DATASETS[cell.dataset].is_user_supplied and cell.dataset not in fingerprints:
            task = data.load_task(run.settings.extract_config(data.DataConfig))
            fingerprints[cell.dataset] = task.dataset_fingerprint
        task_name = f"{cell.dataset} {cell.split}" if run.settings.has_split else cell.dataset
        by_seed = accuracies[task_name].setdefault(cell.method_name, {})
        result = run.find_result(index, fingerprints.get(cell.dataset))
        if result and result["accuracy"] is not None:
            by_seed[cell.seed] = result["accuracy"]
    return accuracies


if __name__ == "__main__":
    main()
