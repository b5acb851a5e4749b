"""From a table to the steps of gradual self-training: a bounded sample, ordered and grouped.

Shapes: N counts rows and D columns. `x` is (N, D). `y` (N,) holds each row's class, or -1 if it is
unlabelled, and `domains` (N,) holds its domain index.
"""

import torch
from torch import Tensor

from .base import shuffle_indices

MAX_LABELLED_ROWS = 2048
MAX_UNLABELLED_ROWS = 5000
MAX_STEP_ROWS = 400
STEP_COUNT = 20  # the approximate maximum of unlabelled steps; further domains are merged
MAX_COMPONENT_COUNT = 128


def sample_rows(y: Tensor, domains: Tensor, seed: int) -> Tensor:
    """Return shuffled row indices that cover every class and every unlabelled domain."""
    order = shuffle_indices(len(y), seed)
    labelled, unlabelled = order[y[order] >= 0], order[y[order] < 0]
    is_sampled = torch.arange(len(labelled)) < MAX_LABELLED_ROWS
    is_sampled |= compute_group_ranks(y[labelled]) < 2
    domain_count = max(1, len(domains[unlabelled].unique()))
    row_limit = min(MAX_STEP_ROWS, max(1, MAX_UNLABELLED_ROWS // domain_count))
    unlabelled = unlabelled[compute_group_ranks(domains[unlabelled]) < row_limit]
    return torch.cat([labelled[is_sampled], unlabelled])


def compute_group_ranks(groups: Tensor) -> Tensor:
    """Return, for each element, how many earlier elements have the same value.   (N,) -> (N,)"""
    values, order = groups.sort(stable=True)
    return (torch.arange(len(groups)) - torch.searchsorted(values, values))[order.argsort()]


def rank_domains(
    x: Tensor, y: Tensor, domains: Tensor, attribute: Tensor | None, seed: int
) -> Tensor:
    """Return each domain's rank by its rows' `attribute` (N,), or else by estimated position."""
    if attribute is None:
        rows = sample_rows(y, domains, seed)
        order = order_domains(x[rows], domains[rows], None)
    else:
        order = order_domains(x, domains, domains.bincount(attribute) / domains.bincount())
    ranks = torch.full((int(domains.max()) + 1,), len(order), dtype=torch.float64)
    ranks[order] = torch.arange(len(order), dtype=torch.float64)
    return ranks


def order_domains(x: Tensor, domains: Tensor, attribute_values: Tensor | None) -> list[int]:
    """Sort the domains that have rows by `attribute_values`, or else by estimated position."""
    present = domains.unique()
    if attribute_values is None:
        row_limit = 4096 // len(present) + 1
        positions = estimate_positions([x[domains == index][:row_limit] for index in present])
    else:
        positions = attribute_values[present]
    return present[positions.argsort(stable=True)].tolist()


def estimate_positions(xs: list[Tensor]) -> Tensor:
    """Embed the domains on a line by Isomap, with the first at a negative position."""
    rows = torch.cat(xs)
    sizes = [len(x) for x in xs]
    nearest = [(rows - x[find_neighbours(x, rows, count=1)[:, 0]]).norm(dim=1) for x in xs]
    distances = torch.stack([part.mean(0) for part in torch.stack(nearest, 1).split(sizes)])
    paths = (distances + distances.T).double() ** 4  # so that shortest paths prefer short edges
    for via in range(len(xs)):  # Floyd-Warshall
        paths = paths.minimum(paths[:, via, None] + paths[via])
    centring = torch.eye(len(xs)).double() - 1 / len(xs)
    positions = torch.linalg.eigh(-centring @ paths.square() @ centring).eigenvectors[:, -1]
    return -positions if positions[0] > 0 else positions


def group_domains(y: Tensor, domains: Tensor, order: list[int]) -> list[Tensor]:
    """Return each step's row indices. A step is either all labelled or all unlabelled.

    `order` is the result of `order_domains`. Adjacent labelled domains are merged. Adjacent
    unlabelled domains are merged until they have as many rows as there are classes, 16 rows, and
    1 / `STEP_COUNT` of the unlabelled rows.
    """
    is_labelled = y >= 0
    min_row_count = max(16, len(y[is_labelled].unique()), int((~is_labelled).sum()) // STEP_COUNT)
    steps: list[Tensor] = []
    for index in order:
        for labelled in True, False:
            rows = ((domains == index) & (is_labelled == labelled)).nonzero()[:, 0]
            if not len(rows):
                continue
            is_same_role = bool(steps) and bool(is_labelled[steps[-1][0]]) == labelled
            if is_same_role and (labelled or len(steps[-1]) < min_row_count):
                rows = torch.cat([steps.pop(), rows])
            steps.append(rows)
    return steps


def project_pca(x: Tensor, seed: int) -> Tensor:
    """Return at most `MAX_COMPONENT_COUNT` centred components, with a mean variance of 1."""
    from sklearn.utils.extmath import randomized_svd

    x = x - x.mean(0)
    if x.shape[1] > MAX_COMPONENT_COUNT:
        axes = randomized_svd(x.numpy(), MAX_COMPONENT_COUNT, n_iter=2, random_state=seed)[2]
        x = x @ torch.from_numpy(axes).T
    return x / x.square().mean().sqrt().clamp(min=1e-30)


def find_neighbours(x: Tensor, queries: Tensor | None = None, *, count: int) -> Tensor:
    """Return the indices of up to `count` rows of `x` nearest to each query, nearest first.

    If `queries` is None, each row of `x` is a query and is not its own neighbour.
    x: (N, D), queries: (M, D) -> (M, <= count)
    """
    from sklearn.neighbors import NearestNeighbors

    count = min(count, len(x) - (queries is None))
    search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(x.numpy())
    indices = search.kneighbors(None if queries is None else queries.numpy(), return_distance=False)
    return torch.from_numpy(indices)
