"""A task as a run trains a network on it, and its conversion to and from the flat `Dataset`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cda_toolkit.dataset import Dataset, Groups, Metadata, concatenate_groups

from . import data

MEMORY_LIMIT = 2**29  # bytes; larger inputs are decoded or scaled lazily, batch by batch


@dataclass(frozen=True)
class ImageSpec:
    """A model's input format. It is stored in the checkpoint, so prediction matches training."""

    channels: int
    size: int
    resample: str = "BILINEAR"  # a member of PIL.Image.Resampling
    white: int | None = None  # the value of white in 16-bit files, if the data set had any
    crop: float | None = None  # timm's `crop_pct`; None resizes the whole image to a square
    crop_mode: str | None = None  # timm's center, squash or border; None is center, never padded
    fill: tuple[int, ...] | None = None  # the colour of any padding, from 0 to 255 by channel


@dataclass(frozen=True)
class Selection:
    """The `rows` of `inputs`, which are computed only when they are indexed."""

    inputs: data.Indexable
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.inputs[self.rows[indices]]


class Concatenation:
    """The inputs of several domains, without a copy. Indexing returns floats."""

    def __init__(self, parts: Sequence[data.Indexable]) -> None:
        self.parts = parts
        self.starts = torch.tensor([0, *accumulate(map(len, parts))])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, indices: Tensor) -> Tensor:
        part_indices = torch.bucketize(indices, self.starts, right=True) - 1
        offsets = indices - self.starts[part_indices]
        chunks = [self.parts[i][offsets[part_indices == i]] for i in part_indices.unique()]
        return data.convert_to_float(torch.cat(chunks)[part_indices.argsort(stable=True).argsort()])


@dataclass(frozen=True, kw_only=True)
class Task(Metadata, data.Task):
    """Its inputs are uint8 images or, if it has a `preprocessor`, float vectors (N, D)."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        row_count = len(concatenate_groups(dataset.sources, dataset.probes, dataset.scored))
        fits_in_memory = 4 * row_count * dataset.x[torch.arange(1)].numel() <= MEMORY_LIMIT

        def build_domains(groups: Groups, is_labelled: bool = True) -> list[data.Domain]:
            return [
                data.Domain(
                    name,
                    dataset.attribute_by_domain[name],
                    dataset.x[rows] if fits_in_memory else Selection(dataset.x, rows),
                    dataset.y[rows] if is_labelled else None,
                )
                for name, rows in groups.items()
            ]

        return cls(
            **dataset.get_metadata(),
            sources=build_domains(dataset.sources),
            probes=build_domains(dataset.probes, is_labelled=False),
            test_domains=build_domains(dataset.scored),
        )

    def to_dataset(self) -> Dataset:
        roles = self.sources, self.probes, self.test_domains
        domains = list(chain(*roles))
        sizes = [len(domain.inputs) for domain in domains]
        rows = iter(torch.arange(sum(sizes)).split(sizes))
        sources, probes, scored = ({domain.name: next(rows) for domain in role} for role in roles)
        values = [domain.attribute for domain in domains]  # None becomes NaN
        labels = [
            torch.full((len(d.inputs),), -1) if d.labels is None else d.labels for d in domains
        ]
        return Dataset(
            **self.get_metadata(),
            x=Concatenation([domain.inputs for domain in domains]),
            y=torch.cat(labels),
            attribute_values=torch.from_numpy(np.repeat(np.array(values, float), sizes)),
            attribute_by_domain={domain.name: domain.attribute for domain in domains},
            sources=sources,
            probes=probes,
            scored=scored,
        )


def split_sources(sources: Sequence[data.Domain]) -> tuple[list[data.Domain], list[data.Domain]]:
    """Partition `sources`, in order, into the method's S1 and S2, with about equal sample counts.

    Both groups are all of `sources` if there is only one source, or if the two halves have no
    class in common, since Shrinkage must not align such halves.
    """
    cumulative_sizes = torch.tensor([len(source.inputs) for source in sources]).cumsum(0)
    split_index = 1 + int((2 * cumulative_sizes - cumulative_sizes[-1]).abs().argmin())
    halves = list(sources[:split_index]), list(sources[split_index:])
    first_classes, second_classes = (
        {label for domain in half for label in torch.unique(domain.labels).tolist()}
        for half in halves
    )
    return halves if first_classes & second_classes else (list(sources), list(sources))
