"""Building the tables of accuracy."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from .. import data
from ..run.report import format_percent
from . import keys, plan, results
from .keys import MAIN_SPLIT, TITLES
from .markup import Rows
from .results import NOT_RUN, ResultSet, compute_mean_accuracy, list_accuracies

DRIFT_BENCHMARKS = [name for name, dataset in data.DATASETS.items() if dataset.is_drift_benchmark]
CELL_LEGEND = "the mean ± the standard deviation over seeds, and (the number of seeds)"


def format_accuracies(accuracies: Sequence[float]) -> str:
    """Return a cell as `CELL_LEGEND` describes it."""
    if not accuracies:
        return NOT_RUN
    deviation = f" ± {stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{fmean(accuracies):.1f}{deviation} ({len(accuracies)})"


def format_cell(results_by_seed: results.ResultsBySeed) -> str:
    return format_accuracies(list_accuracies(results_by_seed))


def uses_splits(dataset: str, changes: keys.SettingValues) -> bool:
    return data.DATASETS[dataset].has_splits and "sources" not in dict(changes)


def build_method_table(result_set: ResultSet) -> Rows:
    """Return one accuracy for each method that ran, for results that have no splits."""
    rows = [["", "accuracy"]]
    for name in dict.fromkeys([*keys.MAIN_METHODS, *TITLES]):
        if method_results := result_set.get_results(MAIN_SPLIT, name):
            rows.append([TITLES[name], format_cell(method_results)])
    return rows


def build_planned_tables(result_set: ResultSet) -> dict[str, Rows]:
    """Return the tables of `plan.TABLES` by title. "Methods" also gets any unplanned method."""
    unplanned = sorted({key.method_name for key in result_set.index} - set(plan.METHOD_NAMES))
    tables = {}
    for title, (method_names, splits) in plan.TABLES.items():
        if title == "Methods":
            method_names = [*method_names, *unplanned]
        tables[title] = build_split_table(result_set, method_names, splits)
    return tables


def build_split_table(
    result_set: ResultSet, method_names: Sequence[str], planned_splits: Sequence[str]
) -> Rows:
    """Return a row for each method, and a column for each split and for their mean.

    A split outside `planned_splits` is shown if a method ran on it, other than the two that
    several tables share. A row has a mean only if it has every split shown.
    """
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

    def get_sort_key(key: keys.ExperimentKey) -> tuple[object, ...]:
        return key.method_name, sorted(dict(key.changes)), sorted(key.changes), key.split

    rows = [["", "with", "split", "accuracy"]]
    for key in sorted(result_set.index, key=get_sort_key):
        if changes := key.changes - result_set.shared_changes:
            flags = " ".join(keys.format_arguments(changes))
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


def build_external_table(external_baselines: Sequence[results.Record]) -> Rows:
    """Return the results of other people's code, which ran outside this repository."""
    rows = [["", "accuracy", "method", "conditions"]]
    for baseline in external_baselines:
        accuracy = format_accuracies(baseline["accuracies"])
        rows.append([baseline["peer"], accuracy, baseline["method"], baseline["how"]])
    return rows


def build_drift_table(
    result_sets: Sequence[ResultSet], external_baselines: Sequence[results.Record]
) -> Rows:
    """Return a column for each drift benchmark, and a row for each method and external baseline."""
    last_names = "trajectory", "cda", "source-only"
    other_names = {key.method_name for result_set in result_sets for key in result_set.index}
    cells: dict[str, dict[str, str]] = defaultdict(dict)  # by row title and data set
    for name in *sorted(other_names - set(last_names)), *last_names:
        for result_set in result_sets:
            cell = format_cell(result_set.get_results(MAIN_SPLIT, name))
            cells[TITLES[name]][result_set.dataset] = cell
    for baseline in external_baselines:
        cell = format_accuracies(baseline["accuracies"])
        if baseline["peer"].startswith("published"):  # its number of seeds is unknown
            cell = cell.removesuffix(" (1)")
        cells[baseline["peer"]][baseline["dataset"]] = cell

    rows = [["", *DRIFT_BENCHMARKS]]
    for title, row in cells.items():
        rows.append([title, *(row.get(dataset, "-") for dataset in DRIFT_BENCHMARKS)])
    return rows
