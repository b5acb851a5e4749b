"""Tables of accuracy, in Markdown and LaTeX: `python -m harness.tables DIR ... --out DIR`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from cda_toolkit import storage
from cda_toolkit.report import ORIGINS, format_percent

from . import cli, data
from .arguments import Parser
from .datasets import DATASETS
from .experiments import claims, markup, plan, results, suite
from .experiments.markup import Rows, render_markdown
from .experiments.plan import MAIN_SPLIT, TITLES
from .experiments.results import NOT_RUN, ResultSet, compute_mean_accuracy, list_accuracies

DRIFT_BENCHMARKS = [name for name, dataset in DATASETS.items() if dataset.is_drift_benchmark]
CELL_LEGEND = "the mean ± the standard deviation over seeds, and (the number of seeds)"
# Only a checkout has this file. The key "peer" of a line is the external baseline's name.
EXTERNAL_BASELINES_PATH = Path(__file__).parents[1] / "results" / "peers.jsonl"


def write_report(
    result_sets: Sequence[ResultSet], directories: Sequence[Path], output_directory: Path
) -> None:
    """Write every page that has results. `directories` have the shifts and the table suite."""
    pages: dict[str, str] = {}
    for result_set in result_sets:
        if result_set.dataset not in DRIFT_BENCHMARKS:
            pages |= format_dataset_pages(result_set, directories)
    if drift_sets := [each for each in result_sets if each.dataset in DRIFT_BENCHMARKS]:
        pages["drift.md"] = format_drift_page(drift_sets)
    if claims_page := claims.format_page(result_sets):
        pages["claims.md"] = claims_page
    if suite_records := suite.load_records(directories):
        pages["table-suite.md"] = suite.format_page(suite_records)
    for file_name, text in pages.items():
        storage.write_atomically(output_directory / file_name, text.encode())


def format_accuracies(accuracies: Sequence[float]) -> str:
    """Return a cell as `CELL_LEGEND` describes it."""
    if not accuracies:
        return NOT_RUN
    deviation = f" ± {stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{fmean(accuracies):.1f}{deviation} ({len(accuracies)})"


def format_cell(results_by_seed: results.ResultsBySeed) -> str:
    return format_accuracies(list_accuracies(results_by_seed))


def format_provenance(result_set: ResultSet) -> str:
    """Return sentences on the data, hardware, code and shared settings of the results."""
    facts = defaultdict(set)
    for result in result_set.results:
        commit, source = result["revision"]["commit"], result["revision"]["source"]
        facts["Data"].add(ORIGINS[result["data"]["origin"]])
        facts["Hardware"].add(f"{result['hardware']} in {result['precision']}")
        facts["torch"].add(result["torch"])
        facts["Revision"].add(commit or (f"source {source}" if source else "not recorded"))
        if not results.is_current(result):
            facts["Made by other code than the current"].add(result["config"]["method"])
    if result_set.dataset_fingerprint:
        facts["Files"] = set(map(str, result_set.paths))
    if result_set.shared_changes:
        facts["Every run has"].add(" ".join(plan.format_arguments(result_set.shared_changes)))
    return " ".join(f"{label}: {'; '.join(sorted(values))}." for label, values in facts.items())


def format_dataset_pages(result_set: ResultSet, directories: Sequence[Path]) -> dict[str, str]:
    """Return a data set's Markdown and LaTeX, by file name."""
    dataset = result_set.dataset
    is_backtest = dict(result_set.shared_changes).get("backtest")
    scored_on = "in a back-test" if is_backtest else "on held-out data"
    notes = f"Accuracy (%) of the last checkpoint {scored_on}: {CELL_LEGEND}."
    if uses_splits(dataset, result_set.shared_changes):
        notes += " A method that reads no probes has one run for S1 to S4."
        tables = {title: build_split_table(result_set, title) for title in plan.TABLES}
    else:
        tables = {"Methods": [["", "accuracy"]]}
        for name in dict.fromkeys([*plan.MAIN_METHODS, *TITLES]):
            if method_results := result_set.get_results(MAIN_SPLIT, name):
                tables["Methods"].append([TITLES[name], format_cell(method_results)])
    notes += f" {format_provenance(result_set)}"
    tables["Other settings"] = build_other_settings_table(result_set)
    tables["External baselines"] = [["", "accuracy", "method", "conditions"]] + [
        [record["peer"], format_accuracies(record["accuracies"]), record["method"], record["how"]]
        for record in load_external_baselines(dataset)
    ]
    if dataset == results.SHIFTS_DATASET:
        tables["Synthetic shifts"] = build_shift_table(directories)

    markdown, latex = f"# {dataset}\n\n{notes}\n", markup.LATEX_PREAMBLE
    for title, rows in tables.items():
        if len(rows) > 1:
            markdown += "\n" + render_markdown(title, rows)
            latex += "\n" + markup.render_latex(f"{title}, on {dataset}. {notes}", rows)
    return {f"{result_set.name}.md": markdown, f"{result_set.name}.tex": latex}


def uses_splits(dataset: str, changes: plan.SettingValues) -> bool:
    return DATASETS[dataset].has_splits and "sources" not in dict(changes)


def build_split_table(result_set: ResultSet, title: str) -> Rows:
    """Return a table of `plan.TABLES`: a row for each method, and a column for each split.

    An unplanned split is shown if a method ran on it, other than the two that
    several tables share. A row has a mean only if it has every split shown.
    """
    method_names, planned_splits = plan.TABLES[title]
    if title == "Methods":  # it also has any unplanned method
        stored_names = {key.method_name for key in result_set.index}
        method_names = [*method_names, *sorted(stored_names - set(plan.METHOD_NAMES))]
    specific_names = [name for name in method_names if name not in ("cda", "source-only")]
    specific_keys = [result_set.get_key(*cell) for cell in product(data.SPLITS, specific_names)]
    stored_splits = {key.split for key in specific_keys if key in result_set.index}
    splits = [split for split in data.SPLITS if split in {*planned_splits, *stored_splits}]
    rows = [["", *splits, "mean"]]
    for name in method_names:
        cells = [result_set.get_results(split, name) for split in splits]
        mean = f"{fmean(map(compute_mean_accuracy, cells)):.1f}" if all(cells) else NOT_RUN
        rows.append([TITLES[name], *map(format_cell, cells), mean])
    return rows if len(splits) > 1 else [row[:-1] for row in rows]


def build_other_settings_table(result_set: ResultSet) -> Rows:
    """Return the experiments with non-default settings, which the other tables leave out."""

    def get_sort_key(key: plan.ExperimentKey) -> tuple[object, ...]:
        return key.method_name, sorted(dict(key.changes)), sorted(key.changes), key.split

    rows = [["", "with", "split", "accuracy"]]
    for key in sorted(result_set.index, key=get_sort_key):
        if changes := key.changes - result_set.shared_changes:
            flags = " ".join(plan.format_arguments(changes))
            split = key.split if uses_splits(key.dataset, key.changes) else "-"
            rows.append([TITLES[key.method_name], flags, split, format_cell(result_set.index[key])])
    return rows


def build_shift_table(directories: Sequence[Path]) -> Rows:
    """Return the records of `harness.shifts` in `directories`."""
    columns = "accuracy", "worst", "like the sources", "like the probes"
    rows = [
        [record["shift"], record["flags"], *(format_percent(record.get(name)) for name in columns)]
        for _, _, record in results.iterate_records(*directories)
        if "shift" in record
    ]
    return [["shift", "with", *columns], *sorted(rows)]


def load_external_baselines(*datasets: str) -> list[results.Record]:
    if not EXTERNAL_BASELINES_PATH.exists():
        return []
    baselines = map(json.loads, EXTERNAL_BASELINES_PATH.read_bytes().splitlines())
    return [baseline for baseline in baselines if baseline["dataset"] in datasets]


def format_drift_page(result_sets: Sequence[ResultSet]) -> str:
    """Return one page for all drift benchmarks, with our results and the external baselines."""
    baselines = load_external_baselines(*DRIFT_BENCHMARKS)
    last_names = "trajectory", "cda", "source-only"
    other_names = {key.method_name for result_set in result_sets for key in result_set.index}
    cells: dict[str, dict[str, str]] = defaultdict(dict)  # by row title and data set
    for name, each in product([*sorted(other_names - set(last_names)), *last_names], result_sets):
        cells[TITLES[name]][each.dataset] = format_cell(each.get_results(MAIN_SPLIT, name))
    for record in baselines:
        cell = format_accuracies(record["accuracies"])
        if record["peer"].startswith("published"):  # its number of seeds is unknown
            cell = cell.removesuffix(" (1)")
        cells[record["peer"]][record["dataset"]] = cell
    rows = [["", *DRIFT_BENCHMARKS]]
    for title, row in cells.items():
        rows.append([title, *(row.get(dataset, "-") for dataset in DRIFT_BENCHMARKS)])

    page = render_markdown("Drift benchmarks", rows, heading_level=1)
    page += f"\nAccuracy (%): {CELL_LEGEND}.\n\n"
    for result_set in sorted(result_sets, key=lambda each: DRIFT_BENCHMARKS.index(each.dataset)):
        page += f"- {result_set.dataset}. {format_provenance(result_set)}\n"
    for record in baselines:
        version = "".join(f", at {record[key]}" for key in ("version", "commit") if key in record)
        page += "- {peer}, {dataset}: {method}{0}. {how}\n".format(version, **record)
    for result_set in result_sets:
        if len(rows := build_other_settings_table(result_set)) > 1:
            page += "\n" + render_markdown(f"Other settings, on {result_set.dataset}", rows)
    return page


def create_parser(description: str | None) -> Parser:
    """Return a parser of the arguments that this command shares with `harness.figures`."""
    parser = Parser(description=description)
    parser.add_argument("directories", nargs="+", type=Path, help="hold results, at any depth")
    parser.add_argument("--out", type=Path, default=Path("runs/report"), metavar="DIR")
    return parser


def load_result_sets(directories: Sequence[Path]) -> list[ResultSet]:
    """Return the result sets in `directories`, which must hold something to report."""
    index = results.load_results(*directories)
    result_sets = results.build_result_sets(index, DATASETS, directories)
    if not result_sets and not suite.load_records(directories):
        names = ", ".join(map(str, directories))
        raise FileNotFoundError(f"there are no scored results in {names}")
    return result_sets


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    collect_help = "also add the results to DIR/DATASET.jsonl"
    parser.add_argument("--collect", type=Path, metavar="DIR", help=collect_help)
    options = parser.parse_args(argv)
    write_report(load_result_sets(options.directories), options.directories, options.out)
    if options.collect:
        results.collect_records(options.directories, options.collect)


if __name__ == "__main__":
    main()
