"""Trajectory on vectors: the part of the toolkit's learner that labels the probes."""

from typing import Any

import torch
from torch import Tensor

from cda_toolkit.learner import ensemble, fit_predictor, pseudo_labels

__all__ = ["ensemble", "fit_predictor", "label_rows", "pseudo_labels"]


def label_rows(
    x: Tensor, source_y: Tensor, domains: Tensor, values: Tensor | None, class_count: int
) -> dict[str, Any]:
    """Return a sample "x" of the probes' rows, their soft labels "q", an "order" and a "decision".

    x: (N, D); domains: (N,), where 0 and 1 are the sources, whose rows have the labels `source_y`;
    values: each domain's attribute, if it is known.
    """
    y = torch.full_like(domains, -1).masked_scatter(domains < 2, source_y)
    rows = torch.cat([x, y[:, None], domains[:, None]], 1)[(y >= 0) | (domains >= 2)]
    rows = rows.unique(dim=0)  # a row that was drawn twice would be its own nearest neighbour
    x, y, domains = rows[:, :-2], rows[:, -2].long(), rows[:, -1].long()
    seed = torch.initial_seed() % 2**32
    teacher = ensemble.fit_ensemble(x, y, class_count, seed=seed)
    labels = pseudo_labels.generate_pseudo_labels(x, y, domains, teacher, values, seed)
    return {
        "x": x[labels.row_indices],
        "q": labels.probabilities,
        "order": labels.domain_order,
        "decision": labels.evidence.describe_decision(),
    }
