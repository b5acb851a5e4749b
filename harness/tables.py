"""Tables of accuracy, in Markdown and LaTeX: `python -m harness.tables DIR ... --out DIR`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from . import cli, data
from .arguments import Parser
from .experiments import accuracy, claims, keys, markup, plan, results, suite
from .experiments.accuracy import CELL_LEGEND, DRIFT_BENCHMARKS
from .experiments.markup import render_markdown
from .experiments.results import NOT_RUN, ResultSet
from .run import storage
from .run.report import ORIGINS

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
    if claims_page := format_claims_page(result_sets):
        pages["claims.md"] = claims_page
    if suite_records := suite.load_records(directories):
        pages["table-suite.md"] = suite.format_page(suite_records)
    for file_name, text in pages.items():
        storage.write_atomically(output_directory / file_name, text.encode())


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
        facts["Every run has"].add(" ".join(keys.format_arguments(result_set.shared_changes)))
    return " ".join(f"{label}: {'; '.join(sorted(values))}." for label, values in facts.items())


def format_dataset_pages(result_set: ResultSet, directories: Sequence[Path]) -> dict[str, str]:
    """Return a data set's Markdown and LaTeX, by file name."""
    dataset = result_set.dataset
    is_backtest = dict(result_set.shared_changes).get("backtest")
    scored_on = "in a back-test" if is_backtest else "on held-out data"
    notes = f"Accuracy (%) of the last checkpoint {scored_on}: {CELL_LEGEND}."
    if accuracy.uses_splits(dataset, result_set.shared_changes):
        notes += " A method that reads no probes has one run for S1 to S4."
        tables = accuracy.build_planned_tables(result_set)
    else:
        tables = {"Methods": accuracy.build_method_table(result_set)}
    notes += f" {format_provenance(result_set)}"
    tables["Other settings"] = accuracy.build_other_settings_table(result_set)
    tables["External baselines"] = accuracy.build_external_table(load_external_baselines(dataset))
    if dataset == results.SHIFTS_DATASET:
        tables["Synthetic shifts"] = accuracy.build_shift_table(directories)

    markdown, latex = f"# {dataset}\n\n{notes}\n", markup.LATEX_PREAMBLE
    for title, rows in tables.items():
        if len(rows) > 1:
            markdown += "\n" + render_markdown(title, rows)
            latex += "\n" + markup.render_latex(f"{title}, on {dataset}. {notes}", rows)
    return {f"{result_set.name}.md": markdown, f"{result_set.name}.tex": latex}


def load_external_baselines(*datasets: str) -> list[results.Record]:
    if not EXTERNAL_BASELINES_PATH.exists():
        return []
    baselines = map(json.loads, EXTERNAL_BASELINES_PATH.read_bytes().splitlines())
    return [baseline for baseline in baselines if baseline["dataset"] in datasets]


def format_drift_page(result_sets: Sequence[ResultSet]) -> str:
    """Return one page for all drift benchmarks, with our results and the external baselines."""
    baselines = load_external_baselines(*DRIFT_BENCHMARKS)
    rows = accuracy.build_drift_table(result_sets, baselines)
    page = render_markdown("Drift benchmarks", rows, heading_level=1)
    page += f"\nAccuracy (%): {CELL_LEGEND}.\n\n"
    for result_set in sorted(result_sets, key=lambda each: DRIFT_BENCHMARKS.index(each.dataset)):
        page += f"- {result_set.dataset}. {format_provenance(result_set)}\n"
    for record in baselines:
        version = "".join(f", at {record[key]}" for key in ("version", "commit") if key in record)
        page += "- {peer}, {dataset}: {method}{0}. {how}\n".format(version, **record)
    for result_set in result_sets:
        if len(rows := accuracy.build_other_settings_table(result_set)) > 1:
            page += "\n" + render_markdown(f"Other settings, on {result_set.dataset}", rows)
    return page


def format_claims_page(result_sets: Sequence[ResultSet]) -> str | None:
    """Return the verdicts on the paper's claims, or None if no data set has the runs for any."""
    columns = {}
    for result_set in result_sets:
        if result_set.dataset in plan.DATASETS:
            verdicts = claims.evaluate_claims(result_set)
            if set(verdicts.values()) != {NOT_RUN}:
                columns[result_set.name] = verdicts
    if not columns:
        return None
    rows = [["claim", *columns]]
    rows += [[claim, *(column[claim] for column in columns.values())] for claim in verdicts]
    return render_markdown("The paper's claims", rows, heading_level=1) + f"\n{claims.LEGEND}\n"


def create_parser(description: str | None) -> Parser:
    """Return a parser of the arguments that this command shares with `harness.figures`."""
    parser = Parser(description=description)
    parser.add_argument("directories", nargs="+", type=Path, help="hold results, at any depth")
    parser.add_argument("--out", type=Path, default=Path("runs/report"), metavar="DIR")
    return parser


def load_result_sets(directories: Sequence[Path]) -> list[ResultSet]:
    """Return the result sets in `directories`, which must hold something to report."""
    index = results.load_results(*directories)
    result_sets = results.build_result_sets(index, data.DATASETS, directories)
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
