"""How far inputs have drifted from the sources, together or by column. It needs no labels."""

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dataset import Columns

MAX_COMPARED_CATEGORIES = 20  # rarer ones are pooled, as their sampling noise would look like drift


class DriftReference:
    """A sample of source vectors (N, D) that other domains are compared with."""

    def __init__(self, source_vectors: Tensor) -> None:
        self.vectors = source_vectors.unique(dim=0)
        self.source_distance = self.compute_mean_distance(self.vectors) or 1

    def compute_mean_distance(self, x: Tensor) -> float:
        """Return the mean distance from a row of x (M, D) to the nearest other source vector."""
        nearest = torch.cdist(x, self.vectors).topk(min(2, len(self.vectors)), largest=False)
        is_same_row = (x == self.vectors[nearest.indices[:, 0]]).all(1)
        return nearest.values[:, -1].where(is_same_row, nearest.values[:, 0]).mean().item()

    def compute_drift(self, x: Tensor) -> float:
        """Return the mean distance of x (M, D), as a multiple of that within the sources.

        Only the nearest neighbour counts, so a change of class proportions leaves it near 1.
        """
        return round(self.compute_mean_distance(x) / self.source_distance, 2)


def compute_ks_statistics(a: Tensor, b: Tensor) -> Tensor:
    """`scipy.stats.ks_2samp(a, b).statistic` for all columns at once.   (N, C), (M, C) -> (C,)

    A missing value counts as lower than any other, so a change in its rate is drift too.
    """
    # NumPy sorts several times as fast as torch.
    a, b = (
        torch.from_numpy(np.sort(x.T.where(~x.T.isnan(), -torch.inf).contiguous())) for x in (a, b)
    )
    points = torch.cat([a, b], 1)
    cdf_a, cdf_b = (torch.searchsorted(x, points, right=True) / x.shape[1] for x in (a, b))
    return (cdf_a - cdf_b).abs().amax(1)


def compute_js_distance(a: Tensor, b: Tensor) -> float:
    """The Jensen-Shannon distance between two samples of category codes, which start at -2."""
    from scipy.spatial.distance import jensenshannon

    code_count = int(max(a.max(), b.max())) + 3
    counts = torch.stack([(x.long() + 2).bincount(minlength=code_count) for x in (a, b)])
    proportions = counts / counts.sum(1, keepdim=True).double()
    order = proportions.sum(0).argsort(descending=True, stable=True)
    frequent, rare = proportions[:, order].tensor_split([MAX_COMPARED_CATEGORIES], 1)
    pooled = torch.cat([frequent, rare.sum(1, keepdim=True)], 1)
    return float(jensenshannon(*pooled.numpy(), base=2))


def rank_columns(
    schema: Columns, reference: Tensor, samples: Mapping[str, Tensor], sources: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Return each column's distance from the sources, with the largest first.

    Both statistics run from 0, for equal distributions, to 1, for disjoint ones. `reference` and
    each domain's `samples` are raw rows (n, width). The mean "distance" excludes the `sources`,
    unless there is no other domain.
    """
    ranked_domains = [domain for domain in samples if domain not in sources] or samples
    ks = {domain: compute_ks_statistics(reference, x).tolist() for domain, x in samples.items()}
    records: list[dict[str, Any]] = []
    for i, (name, categories) in enumerate(schema.columns.items()):
        by_domain = {}
        for domain, x in samples.items():
            value = compute_js_distance(reference[:, i], x[:, i]) if categories else ks[domain][i]
            by_domain[domain] = round(value, 4)
        statistic = "Jensen-Shannon" if categories else "Kolmogorov-Smirnov"
        mean = round(fmean(by_domain[domain] for domain in ranked_domains), 4)
        records.append(dict(column=name, statistic=statistic, distance=mean, by_domain=by_domain))
    return sorted(records, key=lambda record: -record["distance"])


def sample_raw_rows(raw: Tensor, indices: Tensor) -> Tensor:
    """Return a fixed random sample of `raw[indices]`, of the size used to measure column drift."""
    max_count = min(max(2**19 // raw.shape[1], 200), 2000)
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return raw[indices[order[:max_count]]]
