"""Label consistency among nearest neighbours: a label-free measure of class clustering."""

import torch
from torch import Tensor

NEIGHBOUR_COUNT = 5


def find_neighbours(
    x: Tensor, queries: Tensor | None = None, count: int = NEIGHBOUR_COUNT
) -> Tensor:
    """Return the indices of up to `count` rows of `x` nearest to each query, nearest first.

    If `queries` is None, each row of `x` is a query and is not its own neighbour.
    x: (N, D), queries: (M, D) -> (M, <= count)
    """
    from sklearn.neighbors import NearestNeighbors

    count = min(count, len(x) - (queries is None))
    search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(x.numpy())
    indices = search.kneighbors(None if queries is None else queries.numpy(), return_distance=False)
    return torch.from_numpy(indices)


def compute_neighbour_kappa(labels: Tensor, neighbour_indices: Tensor) -> float | None:
    """Return Cohen's kappa between the labels of rows and of their neighbours.

    A row in a class of n rows is compared with at most n - 1 neighbours, so that small classes can
    reach 1. The result is None if every class has one row, and 0 if there is only one class.
    labels: (N,), neighbour_indices: (N, k), nearest first
    """
    from sklearn.metrics import cohen_kappa_score

    is_compared = torch.arange(neighbour_indices.shape[1]) < labels.bincount()[labels, None] - 1
    if not is_compared.any():
        return None
    row_labels = labels[:, None].expand_as(neighbour_indices)[is_compared]
    neighbour_labels = labels[neighbour_indices][is_compared]
    if len(torch.cat([row_labels, neighbour_labels]).unique()) == 1:
        return 0.0
    return float(cohen_kappa_score(row_labels.numpy(), neighbour_labels.numpy()))
