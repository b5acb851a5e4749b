"""All rows of a task on vectors at once, for a learner that takes no batches."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import data
from .scoring import concatenate_labels, subsample_domain

MAX_TABLE_CELLS = 2**27  # of the labelled rows, and of the unlabelled rows
MIN_SAMPLE_SIZE = 100  # of a domain, so that a few late labels are never dropped


def limit_size(domains: Sequence[data.Domain]) -> list[data.Domain]:
    """Subsample `domains` uniformly if they have more than `MAX_TABLE_CELLS` values."""
    cell_count = sum(
        len(domain.inputs) * domain.inputs[torch.arange(1)].numel() for domain in domains
    )
    if cell_count <= MAX_TABLE_CELLS:
        return list(domains)
    fraction = MAX_TABLE_CELLS / cell_count
    return [
        subsample_domain(domain, max(MIN_SAMPLE_SIZE, int(fraction * len(domain.inputs))))
        for domain in domains
    ]


def list_training_domains(
    labelled: Sequence[data.Domain], unlabelled: Sequence[data.Domain], blank_label: float = -1
) -> list[data.Domain]:
    """Return both, limited in size. A benchmark's `unlabelled` has labels, which become blank."""
    return limit_size(labelled) + [
        replace(domain, labels=torch.full((len(domain.inputs),), blank_label))
        for domain in limit_size(unlabelled)
    ]


def concatenate_rows(domains: Sequence[data.Domain]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the inputs (N, D), and each row's label, index into `domains` and attribute value."""
    inputs = [
        d.inputs if isinstance(d.inputs, Tensor) else d.inputs[torch.arange(len(d.inputs))]
        for d in domains
    ]
    indices = torch.repeat_interleave(torch.tensor([len(part) for part in inputs]))
    values = torch.cat([domain.get_attribute_values() for domain in domains])
    return torch.cat(inputs), concatenate_labels(domains), indices, values


def concatenate_weights(domains: Sequence[data.Domain]) -> Tensor | None:
    weights = [domain.weights for domain in domains if domain.weights is not None]
    return torch.cat(weights) if weights else None


def collect_table(task: data.Task) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the arguments of the hook `fit_table`."""
    domains = list_training_domains(task.sources, task.probes)
    x, y, indices, _ = concatenate_rows(domains)
    values = [domain.attribute for domain in domains]
    return x, y, indices, torch.tensor(values, dtype=torch.float64) if task.is_ordered else None
