"""How far each column of a table has moved from its distribution in the sources.

Both statistics run from 0, for equal distributions, to 1, for disjoint ones.
"""

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import vectors

MAX_COMPARED_CATEGORIES = 20  # rarer ones are pooled, as their sampling noise would look like drift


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
    schema: vectors.Columns,
    reference: Tensor,
    samples: Mapping[str, Tensor],
    ranked_domains: Collection[str],
) -> list[dict[str, Any]]:
    """Return each column's distance from the sources, with the largest first.

    Args:
        reference: raw rows (N, width) of the sources. Only each column's distribution matters.
        samples: raw rows (M, width) of each domain, by its name.
        ranked_domains: the domains over which "distance" is the mean.
    """
    distances = {
        domain: compute_ks_statistics(reference, rows).tolist() for domain, rows in samples.items()
    }
    records = []
    for index, (name, categories) in enumerate(schema.columns.items()):
        if categories:
            for domain, rows in samples.items():
                distances[domain][index] = compute_js_distance(reference[:, index], rows[:, index])
        by_domain = {domain: round(distances[domain][index], 4) for domain in samples}
        records.append(
            {
                "column": name,
                "statistic": "Jensen-Shannon" if categories else "Kolmogorov-Smirnov",
                "distance": round(fmean(by_domain[domain] for domain in ranked_domains), 4),
                "by_domain": by_domain,
            }
        )
    return sorted(records, key=lambda record: -record["distance"])
