"""Compare methods with source-only over seeds: `python -m harness.compare --methods A B ...`.

It takes the flags of `harness.sweep`, trains the runs that are missing, and prints one table.
"""

from collections.abc import Sequence
from statistics import fmean

from cda_toolkit import storage

from . import cli
from .experiments.claims import compute_paired_differences
from .experiments.markup import Rows, render_markdown
from .experiments.results import ResultsBySeed
from .registry import BASELINE
from .sweep import Grid, Sweep, create_parser, parse_grid
from .tables import CELL_LEGEND, format_cell

LEGEND = (
    f"Accuracy (%) is {CELL_LEGEND}. The difference from {BASELINE} is paired by seed, and has "
    "Student's t interval. The seeds share the data, so the interval omits its sampling error."
)


def format_difference(differences: Sequence[float]) -> list[str]:
    """Return the mean of the paired `differences`, and its 95% interval."""
    from scipy import stats  # slow to import

    if not differences:
        return ["-", "-"]
    mean = fmean(differences)
    if len(differences) == 1:
        return [f"{mean:+.1f}", "needs two seeds"]
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return [f"{mean:+.1f}", f"{mean - margin:+.1f} to {mean + margin:+.1f}"]


def build_table(grid: Grid, sweep: Sweep) -> Rows:
    """Return a row for each task and method. A run that failed or scored nothing is excluded."""
    experiments: dict[tuple[str, str], ResultsBySeed] = {}  # by task and method name
    for (dataset, split, method_name, seed), run in grid.items():
        if dataset in sweep.fingerprints:
            task = f"{dataset} {split}" if run.settings.has_split else dataset
            results = experiments.setdefault((task, method_name), {})
            if (result := sweep.find_result(run)) and result["accuracy"] is not None:
                results[seed] = result

    rows = [["data", "method", "accuracy", f"difference from {BASELINE}", "95% interval"]]
    for (task, method_name), results in experiments.items():
        baseline = {} if method_name == BASELINE else experiments[task, BASELINE]
        differences = compute_paired_differences([(results, baseline)])
        rows.append([task, method_name, format_cell(results), *format_difference(differences)])
    return rows


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(f"python -m {__package__}.compare", __doc__)
    grid, options = parse_grid(parser, argv, is_comparison=True)
    sweep = Sweep(grid.values(), options)
    if not options.dry_run:
        sweep.execute_runs()
        table = render_markdown("Comparison", build_table(grid, sweep), heading_level=1)
        path = sweep.report_directory / "comparison.md"
        storage.write_atomically(path, f"{table}\n{LEGEND}\n".encode())
        print(f"\n{table}\n{LEGEND}\n\nSaved in {path}")
        sweep.check_completion()


if __name__ == "__main__":
    main()
