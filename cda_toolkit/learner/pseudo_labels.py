"""The gate: pseudo-labels come from gradual self-training only if four tests support it.

1. The labelled classes form clusters, which self-training assumes. Most tables fail this test.
2. The pseudo-labels follow the clusters of the unlabelled rows. They split a cluster if its class
   has become much more frequent.
3. Reverse validation recovers the true labels from the pseudo-labels.
4. Drift has affected the teacher. Either it disagrees with the nearest labelled row on the
   unlabelled rows, or self-training changes far more labels than reverse validation gets wrong.

Otherwise the labels are the teacher's. Self-training runs on a bounded sample, whose domains are
ordered and grouped into steps.

Shapes: N and M count rows, D columns and K classes. `x` is (N, D), in finite float32 on the CPU.
`y` (N,) holds each row's class, or -1 if it is unlabelled, and `domains` (N,) its domain index.
A domain may have labelled and unlabelled rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import compute_group_ranks, shuffle_indices
from .ensemble import MIN_ROWS_PER_CLASS
from .self_training import compute_reverse_validation_error, run_self_training

MAX_LABELLED_ROWS = 2048
MAX_UNLABELLED_ROWS = 5000
MAX_STEP_ROWS = 400
STEP_COUNT = 20  # the approximate maximum of unlabelled steps; further domains are merged
MAX_COMPONENT_COUNT = 128

NEIGHBOUR_COUNT = 5
MIN_KAPPA = 0.85
MIN_KAPPA_WITH_LABELS = 0.6  # if late labels will test the result
MAX_CLASS_COUNT = 300  # its memory grows with the product of the rows and the classes
CONSISTENCY_MARGIN = 0.03
MIN_LABEL_SHIFT_ROWS = 100  # so that a few blank labels do not change the model
MAX_REVERSE_ERROR = 0.4
MIN_DISAGREEMENT = 0.12
REVERSE_ERROR_FACTOR = 3  # `changed` must exceed `MIN_DISAGREEMENT` by this many reverse errors


@dataclass
class GateEvidence:
    """What the gate measured. A value is None if it was not needed or does not apply."""

    unlabelled_count: int
    kappa: float | None = None  # Cohen's, between the labels of labelled rows and their neighbours
    disagreement: float | None = None  # of the teacher and the nearest labelled row, as a fraction
    changed: float | None = None  # the fraction of the teacher's labels that self-training changes
    reverse_error: float | None = None  # a balanced error, as a fraction of chance
    splits_clusters: bool = False

    @property
    def has_clusters(self) -> bool:
        return self.kappa is None or self.kappa >= MIN_KAPPA

    @property
    def has_label_shift(self) -> bool:
        has_evidence = self.unlabelled_count >= MIN_LABEL_SHIFT_ROWS
        return has_evidence and self.has_clusters and self.splits_clusters

    @property
    def has_drift(self) -> bool:
        min_changed = MIN_DISAGREEMENT + REVERSE_ERROR_FACTOR * (self.reverse_error or 0)
        has_disagreement = self.disagreement is None or self.disagreement >= MIN_DISAGREEMENT
        return has_disagreement or (self.changed or 0) >= min_changed

    @property
    def is_accepted(self) -> bool:
        error = self.reverse_error
        return error is not None and error <= MAX_REVERSE_ERROR and self.has_drift

    def describe_decision(self) -> str:
        """Return one sentence with the choice and its evidence."""
        if self.is_accepted:
            choice = "Chose gradual self-training"
        else:
            if not self.unlabelled_count:
                reason = "there are no unlabelled rows"
            elif not self.has_clusters:
                reason = "the classes overlap too much for self-training"
            elif self.changed is None:
                reason = f"self-training takes at most {MAX_CLASS_COUNT} classes"
            elif self.splits_clusters:
                reason = "self-training split clusters, as it does if class proportions change"
            elif not self.has_drift:
                reason = "self-training gave much the same labels, which no late label has checked"
            else:
                reason = "self-training failed reverse validation"
            choice = f"Chose the supervised model, because {reason}"
        measurements = {
            "neighbour kappa {:.2f}": self.kappa,
            "disagreement with the nearest labelled row {:.0%}": self.disagreement,
            "labels changed {:.0%}": self.changed,
            "reverse-validation error {:.0%} of chance": self.reverse_error,
        }
        details = [text.format(value) for text, value in measurements.items() if value is not None]
        return f"{choice} ({', '.join(details)})." if details else f"{choice}."


class PseudoLabels(NamedTuple):
    """The result of `generate_pseudo_labels`."""

    row_indices: Tensor  # (M,): a sample of about 5,000 unlabelled rows at most
    probabilities: Tensor  # (M, K)
    domain_order: list[int]  # the domains that have rows, from one end to the other
    evidence: GateEvidence
    are_self_trained: bool  # otherwise they are the teacher's


def generate_pseudo_labels(
    x: Tensor,
    y: Tensor,
    domains: Tensor,
    teacher: Callable[[Tensor], Tensor],
    attribute_values: Tensor | None = None,
    seed: int = 0,
    has_late_labels: bool = False,
) -> PseudoLabels:
    """Return soft labels for a sample of the unlabelled rows, and the evidence for their origin.

    Args:
        teacher: inputs (M, D) -> logits (M, K), fitted on the labelled rows.
        attribute_values: each domain's value. If None, the domains' order is estimated from `x`.
        has_late_labels: whether to return the self-trained labels even if the gate rejects them.
    """
    row_indices = sample_rows(y, domains, seed)
    x, y, domains = x[row_indices], y[row_indices], domains[row_indices]
    is_labelled = y >= 0
    order = order_domains(x, domains, attribute_values)
    probabilities = teacher(x).softmax(1)

    evidence = measure_assumptions(x, y, probabilities.argmax(1))
    min_kappa = MIN_KAPPA_WITH_LABELS if has_late_labels else MIN_KAPPA
    is_feasible = evidence.unlabelled_count and probabilities.shape[1] <= MAX_CLASS_COUNT
    are_self_trained = False
    if is_feasible and (evidence.kappa is None or evidence.kappa >= min_kappa):
        steps = group_domains(y, domains, order)
        features = project_pca(x, seed)
        xs = [features[rows] for rows in steps]
        source_qs = {
            index: F.one_hot(y[rows], probabilities.shape[1]).float()
            for index, rows in enumerate(steps)
            if is_labelled[rows[0]]
        }
        qs = run_self_training(xs, source_qs, seed)
        q = torch.cat(qs)[torch.cat(steps).argsort()]
        is_changed = (q.argmax(1) != probabilities.argmax(1))[~is_labelled]
        evidence.changed = float(is_changed.float().mean())
        evidence.splits_clusters = splits_clusters(x, y, steps, q.argmax(1))
        if evidence.has_clusters and evidence.has_drift and not evidence.splits_clusters:
            evidence.reverse_error = compute_reverse_validation_error(xs, source_qs, qs, seed)
        if are_self_trained := evidence.is_accepted or has_late_labels:
            probabilities = q
    return PseudoLabels(
        row_indices[~is_labelled], probabilities[~is_labelled], order, evidence, are_self_trained
    )


def measure_assumptions(x: Tensor, y: Tensor, predictions: Tensor) -> GateEvidence:
    """Measure `kappa` and `disagreement`. `predictions` are the teacher's classes."""
    is_labelled = y >= 0
    source_x, source_y = x[is_labelled], y[is_labelled]
    target_x = x[~is_labelled]
    if not len(target_x):
        return GateEvidence(0)
    kappa = compute_neighbour_kappa(source_y, find_neighbours(source_x, count=NEIGHBOUR_COUNT))
    evidence = GateEvidence(len(target_x), kappa)
    # With so few rows the teacher is almost a nearest-neighbour classifier, and would always agree.
    has_few_labels = len(source_y) < MIN_ROWS_PER_CLASS * len(source_y.unique())
    if evidence.has_clusters and not has_few_labels:
        nearest_labels = source_y[find_neighbours(source_x, target_x, count=1)[:, 0]]
        evidence.disagreement = float((nearest_labels != predictions[~is_labelled]).float().mean())
    return evidence


def splits_clusters(x: Tensor, y: Tensor, steps: list[Tensor], self_trained: Tensor) -> bool:
    """Whether near neighbours share a `self_trained` class less often than they share a label.

    Neighbours are nearer in a larger sample, so none is larger than the largest unlabelled step.
    """
    sample_size = max(len(rows) for rows in steps if y[rows[0]] < 0)
    agreements: dict[bool, list[Tensor]] = {True: [torch.zeros(0)], False: [torch.zeros(0)]}
    for step in steps:
        for rows in step.split(sample_size):
            if len(rows) > 1:
                classes = self_trained[rows]
                is_shared = classes[find_neighbours(x[rows], count=3)] == classes[:, None]
                agreements[bool(y[rows[0]] >= 0)].append(is_shared.flatten().float())
    labelled, unlabelled = (torch.cat(agreements[key]).mean() for key in (True, False))
    return bool(unlabelled < labelled - CONSISTENCY_MARGIN)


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


def order_domains(x: Tensor, domains: Tensor, attribute_values: Tensor | None) -> list[int]:
    """Sort the domains that have rows by `attribute_values`, or else along an Isomap embedding."""
    present = domains.unique()
    if attribute_values is not None:
        return present[attribute_values[present].argsort(stable=True)].tolist()
    xs = [x[domains == index][: 4096 // len(present) + 1] for index in present]
    rows, sizes = torch.cat(xs), list(map(len, xs))
    nearest = [(rows - x[find_neighbours(x, rows, count=1)[:, 0]]).norm(dim=1) for x in xs]
    distances = torch.stack([part.mean(0) for part in torch.stack(nearest, 1).split(sizes)])
    paths = (distances + distances.T).double() ** 4  # so that shortest paths prefer short edges
    for via in range(len(xs)):  # Floyd-Warshall
        paths = paths.minimum(paths[:, via, None] + paths[via])
    centring = torch.eye(len(xs)).double() - 1 / len(xs)
    positions = torch.linalg.eigh(-centring @ paths.square() @ centring).eigenvectors[:, -1]
    positions = -positions if positions[0] > 0 else positions
    return present[positions.argsort(stable=True)].tolist()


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
