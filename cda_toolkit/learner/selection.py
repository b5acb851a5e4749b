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
    """Return the indices of `count` distinct rows, in ascending order.

    Args:
        describe_rows: row indices (M,) -> their inputs (M, D), each scaled by its relevance, their
            predictions (M, K) and their uncertainty (M,). It is called once, on a bounded sample.
        attribute: every row's value (N,), or NaN where it is unknown.
        count: from 1 to N.
        seed: seeds the sample, the projection and k-means.
    """
    order = shuffle_indices(len(attribute), seed)
    sample = order[:MAX_SAMPLE_SIZE]
    cluster_count = min(count, MAX_CLUSTER_COUNT)
    x, p, uncertainty = describe_rows(sample)
    central = sample[find_central_rows(x, p, uncertainty, attribute[sample], cluster_count, seed)]
    others = order[~torch.isin(order, central)]
    return torch.cat([central, others[: count - cluster_count]]).sort().values


def find_central_rows(
    x: Tensor, p: Tensor, uncertainty: Tensor, attribute: Tensor, count: int, seed: int
) -> Tensor:
    """Return a distinct row near each centre of a k-means in which uncertain rows weigh more."""
    from scipy.stats import rankdata
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    def embed(z: Tensor) -> Tensor:
        if z.shape[1] > MAX_WIDTH:
            generator = torch.Generator().manual_seed(seed)
            z = z @ torch.randn(z.shape[1], MAX_WIDTH, generator=generator, dtype=z.dtype)
        return (z - z.mean(0)) * normalize_spread(z)

    ranks = torch.from_numpy(rankdata(attribute.nan_to_num(torch.inf))).float()
    points = torch.cat([embed(x), embed(p), ATTRIBUTE_WEIGHT * embed(ranks[:, None])], 1)
    weights = uncertainty + 0.2 * uncertainty.mean() + 1e-6
    clustering = KMeans(count, n_init=1, max_iter=10, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated rows
        distances = clustering.fit_transform(points.numpy(), sample_weight=weights.numpy())

    selected = []
    for centre_distances in distances.T:
        selected.append(centre_distances.argmin())
        distances[selected[-1]] = np.inf
    return torch.tensor(selected)
