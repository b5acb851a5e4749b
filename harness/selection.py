"""Choosing the rows to label next, with a finished run."""

import warnings
from collections import Counter
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import methods, table
from .comparators import Comparator
from .evaluation.comparison import Decisions
from .predict import Classifier, check_table_paths, replace_row_with_path, write_table
from .run.inputs import Inputs, is_table_file
from .training.inference import iterate_outputs

MARKER = "?"  # in the label column of a selected row; training reads it as a blank label


def select_rows(
    classifier: Classifier,
    inputs: Inputs,
    count: int,
    pool: Tensor | None = None,
    other: Decisions | None = None,
) -> Tensor:
    """Return the indices of `count` samples of `inputs`, from the indices `pool` or from all.

    They are to train on or, with `other`, to compare the two models. Unless they are a fair sample,
    they are added to `classifier.selected_hashes`.
    """
    indices = torch.arange(len(inputs.samples)) if pool is None else pool
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count <= len(indices):
        raise ValueError(
            f"the count of rows to select must be a whole number from 1 to {len(indices):,}, the "
            f"number of unlabelled rows; got {count!r}"
        )
    if other is None:
        selected = select_training_rows(classifier, inputs, indices, int(count))
        is_fair = count == len(indices)
    else:
        decisions = classifier.target.decide(classifier.compute_outputs(inputs))
        is_discordant = classifier.target.find_disagreements(decisions, other.values)
        discordant = indices[torch.from_numpy(is_discordant)[indices]]
        selected = sample_discordant_rows(discordant, int(count), classifier.config["seed"])
        is_fair = len(discordant) == len(indices)
    if not is_fair:
        counts = Counter(take_samples(inputs, selected).hash_rows().tolist())
        classifier.selected_hashes += (counts - Counter(classifier.selected_hashes)).elements()
    return selected


def sample_discordant_rows(indices: Tensor, count: int, seed: int) -> Tensor:
    """Return a uniform sample of `indices`, the rows where two models disagree, ascending."""
    if not len(indices):
        raise ValueError(
            "the two models agree on every unlabelled row, so no label can compare them"
        )
    if len(indices) < count:
        warnings.warn(f"the two models disagree on only {len(indices):,} rows", stacklevel=5)
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(seed))
    return indices[order[:count].sort().values]


def select_training_rows(
    classifier: Classifier, inputs: Inputs, indices: Tensor, count: int
) -> Tensor:
    attribute = inputs.attribute
    if attribute is None:
        attribute = torch.full((len(inputs.samples),), torch.nan)
    attribute = attribute[indices]

    def describe_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        selected = take_samples(inputs, indices[rows])
        if classifier.front is None:  # pixels say little, so only the predictions count
            p = classifier.compute_outputs(selected)
            return p, p, methods.tabular.compute_uncertainty(p)
        x = classifier.prepare_inputs(selected.samples)[torch.arange(len(rows))]
        p = torch.cat(list(iterate_outputs(classifier.model, x, selected.attribute)))
        if (predictor := classifier.predictor) is None:
            return x, p, methods.tabular.compute_uncertainty(p)
        return x * predictor.importances.cpu().sqrt(), *predictor.describe_outputs(p)

    seed = classifier.config["seed"]
    return indices[methods.tabular.select_rows(describe_rows, attribute, count, seed)]


def take_samples(inputs: Inputs, indices: Tensor) -> Inputs:
    samples, attribute = inputs
    samples = samples[indices] if isinstance(samples, Tensor) else [samples[i] for i in indices]
    return Inputs(samples, None if attribute is None else attribute[indices])


def select_from_path(
    classifier: Classifier,
    path: Path,
    count: int,
    output_path: str | None,
    probabilities: bool,
    against: Comparator | None = None,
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
        is_labelled = classifier.target.read_labels(rows, label_name).is_labelled
        pool = torch.from_numpy(np.flatnonzero(~is_labelled))
    source = path if rows is None else rows
    inputs = classifier.reader.read_inputs(source)
    indices = select_rows(
        classifier, inputs, count, pool, against and against(classifier.target, source)
    )
    selected = take_samples(inputs, indices)
    lines = classifier.describe_predictions(classifier.compute_outputs(selected), 1, probabilities)
    if output_path and rows is not None:
        marked_rows = mark_rows(rows, label_name, indices.numpy(), MARKER)
        write_table(marked_rows, {}, Path(output_path).expanduser())
    lines = [line | {"row": index + 1} for line, index in zip(lines, indices.tolist(), strict=True)]
    return list(map(replace_row_with_path, lines, selected.samples))


def mark_rows(
    rows: table.Table, label_name: str, indices: np.ndarray, marker: str | None
) -> table.Table:
    """Return `rows` with `marker` at `indices` of the label column, which is added if absent."""
    if not rows.has_column(label_name):
        blank_cells = np.full(len(rows), None)
        rows = replace(rows, header=[*rows.header, label_name], cells=[*rows.cells, blank_cells])
    labels = np.array(table.writing.list_cells(rows.cells[rows.find_column(label_name)]), object)
    labels[indices] = marker
    return rows.replace_column(label_name, table.table.convert_to_arrow(labels))
