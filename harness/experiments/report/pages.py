"""Assembling the tables and their notes into the report's files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...run import storage
from ...run.report import ORIGINS
from .. import claims, keys, plan, results, studies, suite_results
from ..result_set import NOT_RUN, ResultSet
from . import accuracy, latex, markdown, suite
from .accuracy import CELL_LEGEND, DRIFT_BENCHMARKS

# Only a checkout has this file. The key "peer" of a line is the external baseline's name.
EXTERNAL_BASELINES_PATH = Path(__file__).parents[3] / "results" / "peers.jsonl"


def write_report(
    result_sets: Sequence[ResultSet], directories: Sequence[Path], output_directory: Path
) -> None:
    """Write every page that has results.

    `directories` are searched for the other records: studies, shifts and the table suite's.
    """
    pages: dict[str, str] = {}
    for result_set in result_sets:
        if result_set.dataset not in DRIFT_BENCHMARKS:
            pages |= format_dataset_pages(result_set, directories)
    if drift_sets := [each for each in result_sets if each.dataset in DRIFT_BENCHMARKS]:
        pages["drift.md"] = format_drift_page(drift_sets)
    if claims_page := format_claims_page(result_sets, directories):
        pages["claims.md"] = claims_page
    if suite_records := suite_results.load_records(directories):
        pages["table-suite.md"] = format_suite_page(list(suite_records.values()))
    for file_name, text in pages.items():
        storage.write_atomically(output_directory / file_name, text.encode())


def format_revision(revision: dict[str, str | None]) -> str:
    if revision["commit"]:
        return revision["commit"]
    return f"source {revision['source']}" if revision["source"] else "not recorded"


def format_provenance(result_set: ResultSet) -> str:
    """Return sentences on the data, hardware, code and shared settings of the results."""
    facts = defaultdict(set)
    for result in result_set.results:
        facts["Data"].add(ORIGINS[result["data"]["origin"]])
        facts["Hardware"].add(f"{result['hardware']} in {result['precision']}")
        facts["torch"].add(result["torch"])
        facts["Revision"].add(format_revision(result["revision"]))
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
    baselines = load_external_baselines([dataset])
    tables["External baselines"] = accuracy.build_external_table(baselines)
    if dataset == results.SHIFTS_DATASET:
        tables["Synthetic shifts"] = accuracy.build_shift_table(directories)

    markdown_parts = [f"# {dataset}\n\n{notes}\n"]
    latex_parts = [latex.PREAMBLE]
    for title, rows in tables.items():
        if len(rows) > 1:
            markdown_parts.append(markdown.render_table(title, rows))
            latex_parts.append(latex.render_table(f"{title}, on {dataset}. {notes}", rows))
    return {
        f"{result_set.name}.md": "\n".join(markdown_parts),
        f"{result_set.name}.tex": "\n".join(latex_parts),
    }


def load_external_baselines(datasets: Sequence[str]) -> list[results.Record]:
    if not EXTERNAL_BASELINES_PATH.exists():
        return []
    baselines = map(json.loads, EXTERNAL_BASELINES_PATH.read_bytes().splitlines())
    return [baseline for baseline in baselines if baseline["dataset"] in datasets]


def describe_external_baseline(baseline: results.Record) -> str:
    version = "".join(f", at {baseline[key]}" for key in ("version", "commit") if key in baseline)
    subject = f"{baseline['peer']}, {baseline['dataset']}"
    return f"{subject}: {baseline['method']}{version}. {baseline['how']}"


def format_drift_page(result_sets: Sequence[ResultSet]) -> str:
    """Return one page for all drift benchmarks, with our results and the external baselines."""
    baselines = load_external_baselines(DRIFT_BENCHMARKS)
    rows = accuracy.build_drift_table(result_sets, baselines)
    parts = [
        markdown.render_table("Drift benchmarks", rows, heading_level=1),
        f"Accuracy (%): {CELL_LEGEND}.",
        "",
    ]
    for result_set in sorted(result_sets, key=lambda each: DRIFT_BENCHMARKS.index(each.dataset)):
        parts.append(f"- {result_set.dataset}. {format_provenance(result_set)}")
    parts += [f"- {describe_external_baseline(baseline)}" for baseline in baselines]
    parts.append("")
    for result_set in result_sets:
        rows = accuracy.build_other_settings_table(result_set)
        if len(rows) > 1:
            parts.append(markdown.render_table(f"Other settings, on {result_set.dataset}", rows))
    return "\n".join(parts)


def format_claims_page(result_sets: Sequence[ResultSet], directories: Sequence[Path]) -> str | None:
    """Return the verdicts on the paper's claims, or None if no data set has the runs for any."""
    columns = {}
    for result_set in result_sets:
        if result_set.dataset in plan.PAPER_DATASETS:
            matching_studies = studies.load_matching_studies(result_set, directories)
            verdicts = claims.judge_claims(result_set, matching_studies)
            if set(verdicts.values()) != {NOT_RUN}:
                columns[result_set.name] = verdicts
    if not columns:
        return None
    rows = [["claim", *columns]]
    rows += [[claim, *(column[claim] for column in columns.values())] for claim in verdicts]
    table = markdown.render_table("The paper's claims", rows, heading_level=1)
    return f"{table}\n{claims.LEGEND}\n"


def format_suite_page(records: list[suite_results.Record]) -> str:
    def join_values(key: str) -> str:
        return "; ".join(sorted({str(record[key]) for record in records}))

    notes = (
        "Scores are means over seeds, in percent. A relative RMSE is a geometric mean of ratios "
        "to LightGBM with no late label. "
        f"Hardware: {join_values('hardware')}. Revision: {join_values('commit')}."
    )
    tables = [markdown.render_table(*table) for table in suite.build_tables(records).items()]
    return "\n".join([f"# The table suite\n\n{notes}\n", *tables])
