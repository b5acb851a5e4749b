"""Choosing the rows to label next, with a finished run."""

from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import data, methods, table
from .predict import Classifier, check_table_paths, replace_row_with_path, write_table
from .run.inputs import Inputs, is_table_file
from .training.inference import iterate_probabilities

MARKER = "?"  # in the label column of a selected row; training reads it as a blank label


def select_rows(
    classifier: Classifier, inputs: Inputs, count: int, pool: Tensor | None = None
) -> Tensor:
    """Return the indices of `count` samples of `inputs`, from the indices `pool` or from all."""
    indices = torch.arange(len(inputs.samples)) if pool is None else pool
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count <= len(indices):
        raise ValueError(
            f"the count of rows to select must be a whole number from 1 to {len(indices):,}, the "
            f"number of unlabelled rows; got {count!r}"
        )
    attribute = inputs.attribute
    if attribute is None:
        attribute = torch.full((len(inputs.samples),), torch.nan)
    attribute = attribute[indices]

    def describe_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        selected = take_samples(inputs, indices[rows])
        if classifier.front is None:  # pixels say little, so only the predictions count
            p = torch.cat(list(classifier.iterate_probabilities(*selected)))
            return p, p, methods.tabular.compute_uncertainty(p)
        x = classifier.prepare_inputs(selected.samples)[torch.arange(len(rows))]
        p = torch.cat(list(iterate_probabilities(classifier.model, x, selected.attribute)))
        if (predictor := classifier.predictor) is None:
            return x, p, methods.tabular.compute_uncertainty(p)
        return x * predictor.importances.cpu().sqrt(), *predictor.describe_outputs(p)

    seed = classifier.config["seed"]
    return indices[methods.tabular.select_rows(describe_rows, attribute, int(count), seed)]


def take_samples(inputs: Inputs, indices: Tensor) -> Inputs:
    samples, attribute = inputs
    samples = samples[indices] if isinstance(samples, Tensor) else [samples[i] for i in indices]
    return Inputs(samples, None if attribute is None else attribute[indices])


def select_from_path(
    classifier: Classifier, path: Path, count: int, output_path: str | None, probabilities: bool
) -> list[dict[str, Any]]:
    """Return the predictions of the selected samples of `path`. No row with a label is selected.

    If `output_path` is given, copy the table there, with `MARKER` as the label of those rows.
    """
    label_name = classifier.config["label"] or "label"
    if output_path:
        check_table_paths(path, output_path)
    rows = classifier.reader.read_table(path, label_name) if is_table_file(path) else None
    pool = None
    if rows is not None and rows.has_column(label_name):
        labels, _ = data.evaluation.read_labels(rows, label_name, classifier.classes)
        pool = torch.from_numpy(np.flatnonzero(labels == data.evaluation.UNLABELLED))
    inputs = classifier.reader.read_inputs(path if rows is None else rows)
    indices = select_rows(classifier, inputs, count, pool)
    if output_path and rows is not None:
        write_table(mark_rows(rows, label_name, indices), {}, Path(output_path).expanduser())

    selected = take_samples(inputs, indices)
    p = torch.cat(list(classifier.iterate_probabilities(*selected)))
    lines = classifier.describe_predictions(p, 1, probabilities)
    lines = [line | {"row": index + 1} for line, index in zip(lines, indices.tolist(), strict=True)]
    return list(map(replace_row_with_path, lines, selected.samples))


def mark_rows(rows: table.Table, label_name: str, indices: Tensor) -> table.Table:
    """Return `rows` with `MARKER` at `indices` of the label column, which is added if absent."""
    if not rows.has_column(label_name):
        blank_cells = np.full(len(rows), None)
        rows = replace(rows, header=[*rows.header, label_name], cells=[*rows.cells, blank_cells])
    cells = list(rows.cells)
    column_index = rows.find_column(label_name)
    labels = np.array(table.writing.list_cells(cells[column_index]), object)
    labels[indices.numpy()] = MARKER
    cells[column_index] = table.table.convert_to_arrow(labels)
    return replace(rows, cells=cells)
