"""The types that all readers share: a `DataConfig` selects a `Task`, which holds `Domain`s."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from . import download, images
from .vectors import Columns

MEMORY_LIMIT = 2**29  # bytes; larger inputs are decoded or scaled lazily, batch by batch
UNKNOWN = -100  # the label of a class that no source has; cross-entropy ignores it


class IndexableInputs(Protocol):
    """uint8 images (N, C, H, W) or float vectors (N, D), as a tensor or computed lazily."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Domain:
    """The samples at one value, or in one range, of the attribute."""

    name: str
    attribute: float | None  # None if the domain has no numeric value
    inputs: IndexableInputs
    labels: Tensor | None  # (N,) class indices, or numbers in float64; None if it is unlabelled
    attribute_values: Tensor | None = None  # (N,) in float64, if each sample has its own
    weights: Tensor | None = None  # (N,): the user's sample weights

    def get_attribute_values(self) -> Tensor:
        """Return each sample's value (N,), which is NaN if the domain has none."""
        if self.attribute_values is not None:
            return self.attribute_values
        value = torch.nan if self.attribute is None else self.attribute
        return torch.full((len(self.inputs),), value, dtype=torch.float64)

    def select_samples(self, indices: Tensor) -> "Domain":
        """Return the samples at `indices`. Image files stay on disk."""
        inputs = self.inputs
        if isinstance(inputs, images.ImageFiles):
            inputs = replace(inputs, paths=[inputs.paths[index] for index in indices])
        else:
            inputs = inputs[indices]
        labels = None if self.labels is None else self.labels[indices]
        values = self.get_attribute_values()[indices]
        weights = None if self.weights is None else self.weights[indices]
        return Domain(self.name, self.attribute, inputs, labels, values, weights)


@dataclass(frozen=True)
class Task:
    """One split of one data set. Only `sources` and the inputs of `probes` are trained on."""

    classes: tuple[str, ...]  # empty for a numeric target
    sources: list[Domain]
    probes: list[Domain]  # the unlabelled target domains
    test_domains: list[Domain]  # their labels are used only for evaluation
    target_names: list[str]  # the test domains that the reported accuracy is averaged over
    input_spec: images.ImageSpec | Columns
    attribute: str  # the attribute's display name
    fingerprint: str
    origin: str  # official, not official, unverified, synthetic or user's
    notes: tuple[str, ...] = ()  # warnings to print
    dataset_fingerprint: str | None = None  # of a user's whole image directory or table
    preprocessor: nn.Module | None = None  # maps raw rows or images to the domains' vectors
    is_ordered: bool = False  # whether the user supplied attribute values, which methods may use
    is_dated: bool = False  # whether the attribute is in days since 1970
    attribute_format: Mapping[str, Any] | None = None  # how to read it, if new rows can have it
    label_format: Mapping[str, Any] | None = None  # of a numeric target, with its "mean"
    summary: tuple[str, ...] = ()  # lines that describe the classes and a table's schema
    # For a table's columns: samples of raw rows (n, width), of the sources and of each domain.
    source_rows: Tensor | None = None
    rows_by_domain: Mapping[str, Tensor] = field(default_factory=dict)
    late_row_hashes: tuple[int, ...] = ()  # of a table's labelled rows among unlabelled ones


@dataclass(frozen=True)
class DataConfig:
    """Selects a task; each field is the command-line setting of the same name."""

    dataset: str
    split: str = "P2S1"
    data_dir: str | None = None
    sources: Sequence[str] | None = None
    probes: int = 3
    seed: int = 0
    validate: bool = False
    size: int = 32
    table: str | None = None
    label: str | None = None
    regression: bool = False
    attribute: str | None = None
    ignore: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    embeddings: str | None = None
    bins: int = 0
    backtest: bool = False
    image_spec: images.ImageSpec | None = None  # not a setting: the encoder's input format
    schema: Columns | None = None  # not a setting: the stored schema of a resumed run
    uses_tabular_learner: bool = True  # not a setting: only that learner handles outages

    @property
    def data_directory(self) -> Path:
        return Path(self.data_dir).expanduser() if self.data_dir else download.get_cache_directory()


def compute_fingerprint(*parts: Tensor | np.ndarray | str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(os.fsencode(part) if isinstance(part, str) else np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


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


def describe_origin(*is_official: bool | None) -> str:
    """Return `Task.origin`, given whether each file is official; None means unverified."""
    if False in is_official:
        return "not official"
    return "official" if all(is_official) else "unverified"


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
        raise ValueError(
            "--validate needs a class with five or more distinct samples in the sources"
        )
    return is_held_out[order.argsort()]
