"""Training data as flat arrays: the inputs and labels of N rows, and which rows have each role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from .messages import InputError, Option, format_name_list
from .provenance import compute_fingerprint

UNKNOWN = -100  # the label of a class that no source has; cross-entropy ignores it
MAX_LATE_LABELS = 100

Groups = dict[str, Tensor]  # row indices, by the name of their domain


class Indexable(Protocol):
    """A tensor, or an object that computes the samples at the given indices (n,) on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Columns:
    """A table's schema. It is saved with the model, so prediction parses columns as training did.

    The field names are checkpoint keys, and the repr, which includes the class name, is hashed
    into a run's data fingerprint. Neither may change.

    Attributes:
        width: The number of values in a raw row.
        columns: Each column's categories, or None if it is not categorical. Empty for embeddings.
        types: Each column's "type", and the largest fraction of a training domain in which it was
            "missing". A quantity has its "range" in training, and its "unit" and "decimal_mark" or
            its date "order". A category has the fraction of its source values that are too "rare"
            to be listed. A column that was blank or stuck in unlabelled rows has an "outage",
            whose "stuck_value" is the raw value that counts as missing, or None.
        left_out: The reason why each excluded column is not a feature.
    """

    width: int
    columns: dict[str, list[str] | None]
    types: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    left_out: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What a checkpoint and a result record of the data."""

    classes: tuple[str, ...]  # empty for a numeric target
    label_format: Mapping[str, Any] | None = None  # of a numeric target, with its "mean"
    input_spec: Any  # a dataclass: `Columns`, or the format of images
    preprocessor: nn.Module | None = None  # maps raw rows or images to vectors, if the inputs are
    attribute: str  # its display name
    attribute_format: Mapping[str, Any] | None = None  # how to read it, if new rows can have it
    is_ordered: bool = False  # whether the user supplied attribute values, which methods may use
    is_dated: bool = False  # whether the attribute is in days since 1970
    target_names: list[str]  # the scored domains that the primary metric is averaged over
    fingerprint: str  # of the samples used
    dataset_fingerprint: str | None = None  # of a user's whole table or image directory
    origin: str = "user's"  # or official, not official, unverified or synthetic
    notes: tuple[str, ...] = ()  # warnings to print
    summary: tuple[str, ...] = ()  # lines that describe the labels and a table's schema
    # For a table's columns: samples of raw rows (n, width), of the sources and of each domain.
    source_rows: Tensor | None = None
    rows_by_domain: Mapping[str, Tensor] = field(default_factory=dict)
    late_row_hashes: tuple[int, ...] = ()  # of a table's labelled rows among unlabelled ones

    def get_metadata(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Metadata)}


@dataclass(frozen=True, kw_only=True)
class Dataset(Metadata):
    """N rows. Training sees only the rows in `sources`, and the inputs of those in `probes`."""

    x: Indexable  # the model's inputs (N, ...), in float32
    y: Tensor  # (N,): class indices, or numbers in float64; arbitrary in an unlabelled row
    attribute_values: Tensor  # (N,) in float64, with NaN in a domain that has no value
    weights: Tensor | None = None  # (N,): the user's sample weights
    attribute_by_domain: Mapping[str, float | None]
    sources: Groups
    probes: Groups
    scored: Groups  # their labels are used only for evaluation and calibration

    def to_dataset(self) -> Self:
        return self

    def exclude_late_labels(self, trains_on_all: bool) -> Self:
        """Score no row in a source domain where labels are scarce, as they may have been selected.

        Most rows of such a domain are unlabelled, and it has fewer than `MAX_LATE_LABELS` labels or
        under half the labelled fraction of the densest domain. If `trains_on_all`, its held-out
        rows join the sources. A network keeps its sources, so that it resumes with equal batches.
        """
        fractions = {
            name: len(rows) / (len(rows) + len(self.probes.get(name, ())))
            for name, rows in self.sources.items()
        }
        sources, scored = dict(self.sources), dict(self.scored)
        for name in sources.keys() & scored.keys() - set(self.target_names):
            dense_fraction = 1 if len(sources[name]) < MAX_LATE_LABELS else max(fractions.values())
            if fractions[name] < dense_fraction / 2:
                held_out = scored.pop(name)
                if trains_on_all:
                    sources[name] = torch.cat([sources[name], held_out])
        return replace(self, sources=sources, scored=scored)


def concatenate_groups(*all_groups: Groups) -> Tensor:
    empty = torch.zeros(0, dtype=torch.long)
    return torch.cat([empty, *(rows for groups in all_groups for rows in groups.values())])


def sample_rows(name: str, rows: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` of the `rows` of a domain at random, seeded by its `name`."""
    generator = torch.Generator().manual_seed(int(compute_fingerprint(name), 16))
    return rows[torch.randperm(len(rows), generator=generator)[:max_count]]


def sample_groups(groups: Groups, count: int) -> Groups:
    """Return a uniform sample of about `count` of the rows in `groups`."""
    total = sum(map(len, groups.values()))
    return {
        name: sample_rows(name, rows, 1 + int(count / total * len(rows)))
        for name, rows in groups.items()
    }


def encode_unknown_classes(keys: np.ndarray) -> np.ndarray:
    """Return a label for each of `keys` (N,): `UNKNOWN` or below, and distinct for distinct keys.

    Each such class then counts separately in the balanced accuracy.
    """
    return UNKNOWN - np.unique(keys, return_inverse=True)[1]


def describe_classes(classes: Sequence[str], counts: Sequence[int]) -> str:
    """Return a line with the sample count of each class, or of the 100 largest classes."""
    largest_indices = sorted(range(len(classes)), key=lambda index: -counts[index])[:100]
    entries = [f"{classes[index]} ({counts[index]:,})" for index in sorted(largest_indices)]
    omitted_count = len(classes) - len(entries)
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    return f"Classes: {', '.join(entries)}{suffix}"


def describe_unknown_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """Return a note on the test `classes` that no source has, if any."""
    if not classes:
        return ()
    return (f"classes that no source has count as errors: {format_name_list(classes)}",)


def get_domain_sort_key(name: str, attribute: float | None) -> tuple[bool, float, str]:
    """Return a key that sorts domains by `attribute`, and those without one last, by `name`."""
    return attribute is None, attribute or 0, name


def select_held_out(labels: Tensor, domain_indices: Tensor, validate: bool) -> Tensor:
    """Return a boolean mask (N,) of the source samples to evaluate on and not train on.

    The selection is stratified by class and spread over the domains. Counts are rounded down, so
    a rare class keeps all of its samples for training.

    Args:
        labels: (N,) the class index of each sample.
        domain_indices: (N,) the domain index of each sample.
        validate: hold out a fifth of each class instead of a tenth.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for sort_key in domain_indices, labels:
        order = order[sort_key[order].argsort(stable=True)]
    rank_in_class = torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order])
    interval = 5 if validate else 10
    is_held_out = rank_in_class % interval == interval - 1
    if validate and not is_held_out.any():
        requirement = " needs a class with five or more distinct samples in the sources"
        raise InputError(Option("validate"), requirement)
    return is_held_out[order.argsort()]
