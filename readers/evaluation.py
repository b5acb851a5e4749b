"""Read the labels and the domains of a table or an image directory, to score a trained model."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import image_directory
from .domains import UNKNOWN, get_domain_sort_key
from .names import format_name_list, parse_number
from .table import Table, convert_frame, make_key
from .table.binning import SCORED
from .table.column import BLANK_MARKERS, MISSING_MARKERS
from .table.encoding import encode_categories
from .table.labels import POSSIBLE_PLACEHOLDERS, SENTINELS
from .table.periods import MAX_PERIOD_COUNT, assign_periods
from .table.targets import read_target_values
from .table.task import read_attribute

UNLABELLED = -1
WHOLE_INPUT = "all"  # the name of the one domain, if there is no attribute


class LabelColumn(NamedTuple):
    """The labels of N samples."""

    labels: np.ndarray  # (N,): numbers, or class indices with at most `UNKNOWN` for a new class
    is_labelled: np.ndarray  # (N,)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Periods:
    """The domain of each of N samples."""

    indices: np.ndarray  # (N,): into `attribute_by_domain`; -1 if the attribute is missing
    attribute_by_domain: dict[str, float | None]
    attribute_name: str = "domain"
    is_dated: bool = False
    notes: tuple[str, ...] = ()

    def group_rows(self) -> dict[str, np.ndarray]:
        """Return the row indices of each domain that has any, by its name."""
        order = self.indices.argsort(kind="stable")
        starts = np.searchsorted(self.indices[order], range(len(self.attribute_by_domain)))
        groups = zip(self.attribute_by_domain, np.split(order, starts)[1:], strict=True)
        return {name: indices for name, indices in groups if len(indices)}


def read_periods(table: Table, attribute_name: str | None, bins: int | str) -> Periods:
    """Bin the rows by their attribute. With no `attribute_name`, they are one domain.

    `bins` is the setting of that name, or a calendar period such as "M". A calendar period with no
    rows is listed too.
    """
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    if not isinstance(bins, str) and bins not in range(MAX_PERIOD_COUNT + 1):
        raise ValueError(
            f"bins must be a whole number, from 0 to {MAX_PERIOD_COUNT}, or a calendar period such "
            f"as M; got {bins!r}"
        )
    indices = np.zeros(len(table), int)
    if attribute_name is None:
        if isinstance(bins, str):
            raise ValueError(
                f"the period {bins} needs an attribute of dates; {table.name} has none"
            )
        return Periods(indices, {WHOLE_INPUT: None})

    attribute = read_attribute(table, attribute_name, as_written=True)
    is_present = np.isfinite(attribute.values)
    notes = []
    if not is_present.all():
        notes.append(f"{(~is_present).sum():,} rows have no {attribute.name}, and so no domain")
    attribute = replace(
        attribute,
        values=attribute.values[is_present],
        written_values=attribute.written_values[is_present],
    )
    indices[~is_present] = -1
    if isinstance(bins, str):
        indices[is_present], means = assign_periods(attribute, bins)
    else:
        roles = np.full(is_present.sum(), SCORED)
        indices[is_present], means = attribute.assign_domains(roles, int(bins), False)
    return Periods(indices, {**means}, attribute.name, attribute.is_dated, tuple(notes))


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


def read_numbers(table: Table, name: str, label_format: Mapping[str, Any]) -> LabelColumn:
    column = table.get_column(name)
    values = read_target_values(column, label_format)
    is_labelled = ~np.isnan(values)
    return LabelColumn(values, is_labelled, describe_unlabelled(is_labelled, column.name))


def describe_unlabelled(is_labelled: np.ndarray, name: str) -> list[str]:
    count = (~is_labelled).sum()
    return [f"{count:,} rows have no {name}, and are not scored"] if count else []


def encode_unknown_class(name: str) -> int:
    """Return a label of at most `UNKNOWN`, which is the same wherever this class occurs."""
    return UNKNOWN - zlib.crc32(os.fsencode(make_key(name)))


def encode_predicted_classes(predictions: Any, classes: list[str]) -> np.ndarray:
    """Return another model's `predictions` (N,) as labels. Raise if none is one of `classes`."""
    import pandas as pd

    table = convert_frame(pd.DataFrame({"prediction": np.asarray(predictions).ravel()}))
    labels = read_classes(table, "prediction", classes).labels
    if not (labels >= 0).any():
        actual = format_name_list(table.get_column("prediction").distinct.texts[:-1])
        raise ValueError(
            f"the other model predicts {actual}; expected the classes {format_name_list(classes)}"
        )
    return labels


def read_directory_set(root: Path, classes: list[str]) -> tuple[list[str], LabelColumn, Periods]:
    """Return the paths, labels and domains of the images in `root`/[<domain>/]<class>/."""
    records, skipped_paths = image_directory.list_images(root)
    class_indices = {name: index for index, name in enumerate(classes)}
    known_domain_count = sum(record.domain in class_indices for record in records)
    if known_domain_count > sum(record.label in class_indices for record in records):
        records = [record._replace(domain=WHOLE_INPUT, label=record.domain) for record in records]

    labels = np.array(
        [
            class_indices.get(r.label, encode_unknown_class(r.label)) if r.label else UNLABELLED
            for r in records
        ]
    )
    if (labels == UNLABELLED).all():
        raise ValueError(
            f"{root} has no labelled images; expected [<domain>/]<class>/<image>, with the "
            f"classes {format_name_list(classes)}"
        )
    unknown_names = sorted({record.label for record in records if record.label} - set(classes))
    notes = describe_unknown_classes(labels, unknown_names, classes)
    if skipped_paths:
        notes.append(f"skipped {len(skipped_paths)} files, such as {skipped_paths[0]}")

    values = {record.domain: parse_number(record.domain) for record in records}
    names = sorted(values, key=lambda name: get_domain_sort_key(name, values[name]))
    index_by_name = {name: index for index, name in enumerate(names)}
    domain_indices = np.array([index_by_name[record.domain] for record in records])
    attributes = {name: values[name] for name in names}
    paths = [record.path for record in records]
    return (
        paths,
        LabelColumn(labels, labels != UNLABELLED, notes),
        Periods(domain_indices, attributes),
    )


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
