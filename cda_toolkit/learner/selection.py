"""Choosing the rows to label: uncertain ones, spread over the inputs and the attribute.

Shapes: N and M count rows, D columns and K outputs.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .base import shuffle_indices
from .residual import normalize_spread

MAX_CLUSTER_COUNT = 500  # further rows are drawn at random
MAX_SAMPLE_SIZE = 5000  # of the rows that are clustered
MAX_WIDTH = 32  # wider inputs are projected at random
ATTRIBUTE_WEIGHT = 4.0  # relative to the inputs, and to the predictions


def select_rows(
    describe_rows: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
    attribute: Tensor,
    count: int,
    seed: int = 0,
) -> Tensor:
    """Return the indices of `count` distinct rows, from 1 to N, in ascending order.

    They are near the centres of a k-means in which uncertain rows weigh more.

    Args:
        describe_rows: row indices (M,) -> their inputs (M, D), each scaled by its relevance, their
            predictions (M, K) and their uncertainty (M,). It is called once, on a bounded sample.
        attribute: every row's value (N,), or NaN where it is unknown.
    """
    from scipy.stats import rankdata
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    def embed(z: Tensor) -> Tensor:
        if z.shape[1] > MAX_WIDTH:
            generator = torch.Generator().manual_seed(seed)
            z = z @ torch.randn(z.shape[1], MAX_WIDTH, generator=generator, dtype=z.dtype)
        return (z - z.mean(0)) * normalize_spread(z)

    order = shuffle_indices(len(attribute), seed)
    sample = order[:MAX_SAMPLE_SIZE]
    x, p, uncertainty = describe_rows(sample)
    ranks = torch.from_numpy(rankdata(attribute[sample].nan_to_num(torch.inf))).float()
    points = torch.cat([embed(x), embed(p), ATTRIBUTE_WEIGHT * embed(ranks[:, None])], 1)
    weights = uncertainty + 0.2 * uncertainty.mean() + 1e-6
    clustering = KMeans(min(count, MAX_CLUSTER_COUNT), n_init=1, max_iter=10, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated rows
        distances = clustering.fit_transform(points.numpy(), sample_weight=weights.numpy())

    selected = []
    for centre_distances in distances.T:
        selected.append(centre_distances.argmin())
        distances[selected[-1]] = np.inf
    central = sample[torch.tensor(selected)]
    others = order[~torch.isin(order, central)]
    return torch.cat([central, others[: count - len(central)]]).sort().values
