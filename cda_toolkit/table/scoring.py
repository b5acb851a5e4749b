"""Read the labels of a table, to score a trained model."""

import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..dataset import UNKNOWN
from ..messages import format_name_list
from .column import BLANK_MARKERS, MISSING_MARKERS, make_key
from .encoding import encode_categories
from .labels import POSSIBLE_PLACEHOLDERS, SENTINELS
from .table import Table

UNLABELLED = -1


class LabelColumn(NamedTuple):
    """The labels of N samples."""

    labels: np.ndarray  # (N,): numbers, or class indices with at most `UNKNOWN` for a new class
    is_labelled: np.ndarray  # (N,)
    notes: Sequence[str] = ()


def read_classes(table: Table, name: str, classes: list[str]) -> LabelColumn:
    """Read the column `name`. A placeholder that is not one of `classes` is unlabelled."""
    column = table.get_column(name, BLANK_MARKERS if table.is_file else set())
    labels = encode_categories(column, classes)
    text_indices, texts = column.distinct
    markers = SENTINELS | (MISSING_MARKERS | POSSIBLE_PLACEHOLDERS if table.is_file else {""})
    is_marker = np.array([key in markers for key in column.keys])[text_indices]
    is_unknown = (labels < 0) & ~is_marker
    labels[is_unknown] = np.array(list(map(encode_unknown_class, texts)))[text_indices[is_unknown]]

    unknown_names = [texts[index] for index in np.unique(text_indices[is_unknown])]
    notes = describe_unknown_classes(labels, unknown_names, classes)
    is_labelled = labels != UNLABELLED
    return LabelColumn(labels, is_labelled, notes + describe_unlabelled(is_labelled, column.name))


def describe_unlabelled(is_labelled: np.ndarray, name: str) -> list[str]:
    count = (~is_labelled).sum()
    return [f"{count:,} rows have no {name}, and are not scored"] if count else []


def encode_unknown_class(name: str) -> int:
    """Return a label of at most `UNKNOWN`, which is the same wherever this class occurs."""
    return UNKNOWN - zlib.crc32(os.fsencode(make_key(name)))


def describe_unknown_classes(
    labels: np.ndarray, unknown_names: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return a note on `unknown_names`, which lists the `classes` if there are no other labels."""
    if not unknown_names:
        return []
    note = f"classes that the model lacks count as errors: {format_name_list(unknown_names)}"
    if not (labels >= 0).any():
        note += f"; expected any of the model's: {format_name_list(classes)}"
    return [note]
