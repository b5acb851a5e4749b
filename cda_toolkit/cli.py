"""The table commands. Each reads a file, calls a model, and prints. `harness.cli` has the flags."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from . import storage
from .evaluate import Comparator, Report, evaluate_samples, evaluate_table
from .fitting import fit_checkpoint
from .model import TableModel, is_table_file
from .selection import select_samples
from .settings import TableSettings
from .table import Table, reading, writing
from .table.binning import resolve_dates
from .table.preparation import prepare_dataset, read_training_table
from .table.table import convert_to_arrow

if TYPE_CHECKING:
    from .walk_forward import Fold

MARKER = "?"  # in the label column of a selected row; training reads it as a blank label


def run_write(model: TableModel, path: Path, output_path: Path, probabilities: bool) -> None:
    """Copy a table to a new file, with each row's prediction, and a class's confidence."""
    check_table_paths(path, output_path)
    table = model.read_table(path)
    lines = list(model.predict(table, probabilities=probabilities))
    write_table(table, model.target.tabulate_predictions(lines, probabilities), output_path)


def run_select(
    model: TableModel,
    directory: Path,
    path: Path,
    count: int,
    output_path: Path | None,
    probabilities: bool,
    against: Comparator | None,
) -> None:
    """Print the predictions of `count` unlabelled samples, and record them in the run `directory`.

    If `output_path` is given, copy the table there, with `MARKER` as the label of those rows.
    """
    label_name = model.config["label"] or "label"
    if output_path:
        check_table_paths(path, output_path)
    table = model.read_table(path, label_name) if is_table_file(path) else None
    pool = None
    if table is not None and table.has_column(label_name):
        is_labelled = model.target.read_labels(table, label_name).is_labelled
        pool = torch.from_numpy(np.flatnonzero(~is_labelled))
    source = path if table is None else table
    inputs = model.read_inputs(source)
    indices = select_samples(model, inputs, count, pool, against and against(model.target, source))
    lines = list(model.predict_lines(inputs.take(indices), (indices + 1).tolist(), probabilities))
    if output_path and table is not None:
        write_table(mark_rows(table, label_name, indices.numpy(), MARKER), {}, output_path)
    print_json_lines(iter(lines))
    try:
        storage.save_selection(directory, model.selected_hashes)
    except OSError as error:  # a run may be read-only
        warnings.warn(f"--evaluate will not know these rows as selected: {error}", stacklevel=1)


def run_evaluate(
    model: TableModel,
    directory: Path,
    path: Path,
    against: Comparator | None,
    label: str | None = None,
    attribute: str | None = None,
    bins: int | str = 0,
) -> None:
    """Score `path`, and save that in the run `directory`. The columns default to the run's."""
    label = label or model.config["label"]
    if not is_table_file(path):
        inputs, labels, periods = model.read_labelled_path(path)
        other = against and against(model.target, inputs)
        evaluation = evaluate_samples(model, inputs, labels, periods, path.resolve().name, other)
    elif label is None:
        raise ValueError(f"--evaluate {path} needs --label, as this run was not trained on a table")
    else:
        table = model.read_table(path, label)
        evaluation = evaluate_table(model, table, label, attribute, bins, against)
    print_and_save(evaluation, directory / "evaluations")


def run_walk_forward(
    settings: TableSettings,
    baseline: TableSettings | None,
    directory: Path,
    period: str | int,
    delay: int,
    job_count: int | None,
) -> None:
    """Replay `settings.table`, with any `baseline` refitted too, and save that in `directory`."""
    from .walk_forward import replay_history  # it imports pandas and scikit-learn

    for name in "sources", "validate", "embeddings":
        if getattr(settings, name):
            raise ValueError(f"--{name} cannot be used with --walk-forward")
    table = resolve_dates(read_training_table(settings), str(settings.attribute))
    model = partial(fit_and_predict, settings, table)
    baselines = {baseline.method: partial(fit_and_predict, baseline, table)} if baseline else {}
    replay = replay_history(settings, table, model, baselines, period, delay, job_count)
    print_and_save(replay, directory / "walk-forward")


def fit_and_predict(settings: TableSettings, table: Table, fold: "Fold") -> np.ndarray:
    unlabelled = np.flatnonzero(~np.isin(fold.known, fold.labelled))
    known = mark_rows(table.select_rows(fold.known), str(settings.label), unlabelled, None)
    model = TableModel(fit_checkpoint(prepare_dataset(known, settings), settings), settings.device)
    inputs = model.read_inputs(table.select_rows(fold.scored), allows_blank_columns=True)
    return model.target.decode(model.compute_outputs(inputs))


def print_and_save(report: Report, directory: Path) -> None:
    print(report, flush=True)
    print(f"Saved in {report.save(directory)}, with a .png beside it")


def print_json_lines(records: Iterator[dict[str, Any]]) -> None:
    """Print one record a line. Serialising 512 in one call is three times as fast as one each."""
    while chunk := list(islice(records, 512)):
        text = json.dumps(chunk, ensure_ascii=False, check_circular=False, separators=("\n", ": "))
        print(text[1:-1].replace('\n"', ', "'))  # line breaks within strings are escaped


def check_table_paths(input_path: Path, output_path: Path) -> None:
    """Raise unless both are names of tables, and `output_path` does not exist."""
    for path in input_path, output_path:
        if path.suffix.lower() not in reading.SUFFIXES:
            suffixes = ", ".join(reading.SUFFIXES)
            raise ValueError(f"a table's name must end in one of {suffixes}; got {path}")
    storage.check_absent(output_path)


def write_table(table: Table, new_columns: dict[str, list[Any]], path: Path) -> None:
    with reading.wrap_errors(path, "write"):
        contents = writing.serialize_table(table, new_columns, path.suffix.lower())
    storage.write_atomically(path, contents)


def mark_rows(table: Table, label_name: str, indices: np.ndarray, marker: str | None) -> Table:
    """Return `table` with `marker` at `indices` of the label column, which is added if absent."""
    if not table.has_column(label_name):
        blank_cells = np.full(len(table), None)
        table = replace(
            table, header=[*table.header, label_name], cells=[*table.cells, blank_cells]
        )
    labels = np.array(writing.list_cells(table.cells[table.find_column(label_name)]), object)
    labels[indices] = marker
    return table.replace_column(label_name, convert_to_arrow(labels))
