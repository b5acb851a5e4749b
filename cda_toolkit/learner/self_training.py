"""Gradual self-training (Kumar et al., 2020) with linear discriminants, and its student.

Labels propagate outwards from the labelled steps, one step at a time. A step is a domain, or a few
adjacent ones. Thousands of discriminants are fitted on soft labels, which scikit-learn's cannot
take, so they are computed from additive moments, batched over leading dimensions.

Shapes: N and M count rows, D columns, K classes and C candidate labellings. Labels q are weights
(N, K); a row of zeros is ignored.
"""

import random
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import FittedModule

HYPERPARAMETER_GRID = (  # each candidate draws one value from each line
    (1e-4, 3e-4, 1e-3, 0.03),  # the ridge
    (0.2, 0.35, 0.5, 0.6),  # the fraction of rows in the first refit
    (0, 1, 1),  # whether rows are ranked by confidence within their class, or overall
    (0, 1),  # whether the shift of the mean since the previous step is subtracted
    (0, 0.5, 1),  # the exponent of the correction towards the source's class proportions
)
CANDIDATE_COUNT = 24
TOP_K = 3  # a step's labels are the mean of this many best candidates
REFIT_COUNT = 4
FINAL_FRACTION = 0.95  # of rows, in the last refit
DECAY_RATES = 0.4, 0.6, 0.8  # one pass for each; an earlier step's weight falls by it per step
MAX_SOURCE_AGE = 3  # a labelled step's weight stops decaying after this many steps

HIDDEN_WIDTHS = 256, 128  # of the student
STUDENT_STEP_COUNT = 250
BATCH_SIZE = 128  # of the labelled rows, and of the pseudo-labelled rows
LEARNING_RATE = 1e-2
NOISE_STD = 0.3  # added to the inputs in training
POSITION_SCALE = 3.0
# A row with no attribute value is predicted at position 1, so some other rows train there too.
LATEST_FRACTION = 0.1


def run_self_training(xs: list[Tensor], source_qs: dict[int, Tensor], seed: int) -> list[Tensor]:
    """Return soft labels for each step: the mean of one pass for each of `DECAY_RATES`.

    `xs` has each step's rows (N, D), in attribute order and with a mean variance of about 1, and
    `source_qs` the labels (N, K) of the labelled steps, by their index in `xs`.
    """
    rng = random.Random(seed)
    passes = [propagate_labels(xs, source_qs, decay_rate, rng) for decay_rate in DECAY_RATES]
    return [torch.stack(qs).mean(0) for qs in zip(*passes, strict=True)]


def compute_reverse_validation_error(
    xs: list[Tensor], source_qs: dict[int, Tensor], qs: list[Tensor], seed: int
) -> float:
    """Self-train from the furthest step's pseudo-labels `qs` back to the nearest labelled step.

    Return the balanced error there as a fraction of chance, which is 1 - 1/K. `qs` is the result
    of `run_self_training`, and the other arguments are the same as for that call.
    """
    start = max(range(len(xs)), key=lambda i: min(abs(i - j) for j in source_qs))
    end = min(source_qs, key=lambda j: abs(start - j))
    direction = 1 if end > start else -1
    path = [xs[i] for i in range(start, end + direction, direction)]
    predicted = to_one_hot(run_self_training(path, {0: qs[start]}, seed)[-1])
    class_count = max(2, int(source_qs[end].any(0).sum()))
    return float(compute_balanced_error(predicted, source_qs[end])) / (1 - 1 / class_count)


def propagate_labels(
    xs: list[Tensor], source_qs: dict[int, Tensor], decay_rate: float, rng: random.Random
) -> list[Tensor]:
    """Make one pass over the unlabelled steps, nearest to a labelled step first."""
    qs = dict(source_qs)
    moments = {i: compute_moments(xs[i], q, balanced=True) for i, q in source_qs.items()}
    proportions = F.normalize(torch.cat(list(source_qs.values())).sum(0), p=1, dim=0)
    unlabelled_indices = set(range(len(xs))) - set(source_qs)
    for i in sorted(unlabelled_indices, key=lambda i: min(abs(i - j) for j in source_qs)):
        x = xs[i]
        previous = min(qs, key=lambda j: abs(i - j))
        ages = {j: abs(i - j) - 1 for j in moments}
        for j in source_qs:
            ages[j] = min(ages[j], MAX_SOURCE_AGE)
        history = torch.stack([decay_rate**age * moments[j] for j, age in ages.items()]).sum(0)
        mean_shift = x.mean(0) - xs[previous].mean(0)
        candidates = generate_candidates(x, history, mean_shift, proportions, rng)
        ranking = rank_candidates(x, candidates, xs[previous], qs[previous], history)
        qs[i] = candidates[ranking[:TOP_K]].mean(0)
        moments[i] = compute_moments(x, qs[i] * (qs[i] == 1), balanced=True)  # unanimous rows only
    return [qs[i] for i in range(len(xs))]


def generate_candidates(
    x: Tensor, history: Tensor, mean_shift: Tensor, proportions: Tensor, rng: random.Random
) -> Tensor:
    """Label x from the moments in `history`, and refit on a growing set of its most confident rows.

    Each candidate has random hyperparameters.   (N, D) -> one-hot labels (C, N, K)
    """
    draws = [[rng.choice(values) for values in HYPERPARAMETER_GRID] for _ in range(CANDIDATE_COUNT)]
    ridge, first_fraction, per_class, centred, exponent = torch.tensor(draws).T[..., None, None]
    logits = compute_logits(history, x - centred * mean_shift, ridge)
    for progress in torch.linspace(0, 1, REFIT_COUNT):
        # The logits' scale depends on the ridge, so the median margin sets the temperature.
        margin = -logits.topk(2).values.diff().median(1, keepdim=True).values
        p = (6 * logits / margin.clamp(min=1e-6)).softmax(2)
        p = F.normalize(p * (proportions / (p.mean(1, keepdim=True) + 1e-9)) ** exponent, 1, 2)
        fraction = first_fraction + progress * (FINAL_FRACTION - first_fraction)
        q = select_confident_rows(p, fraction, per_class > 0)
        logits = compute_logits(history + compute_moments(x, q, balanced=True), x, ridge)
    return to_one_hot(logits)


def select_confident_rows(p: Tensor, fraction: Tensor, per_class: Tensor) -> Tensor:
    """Return one-hot labels for the most confident `fraction` of rows, and zeros for the rest."""
    order = p.amax(2, keepdim=True).argsort(dim=1, descending=True, stable=True).expand_as(p)
    q = to_one_hot(p).gather(1, order)
    group = q.where(per_class, 1)
    is_selected = group.cumsum(1) - 1 < fraction * group.sum(1, keepdim=True)
    return q.scatter(1, order, q * is_selected)


def rank_candidates(
    x: Tensor, candidates: Tensor, previous_x: Tensor, previous_q: Tensor, history: Tensor
) -> Tensor:
    """Return the candidates' indices, best first, by the sum of their ranks on two criteria.

    Correct labels give a small within-class covariance when pooled with the earlier steps. That
    alone can favour dropping a class that moved far, so they must also predict the previous step.
    """
    pooled = compute_moments(x, candidates) + compute_moments(previous_x, previous_q)
    log_determinants = estimate_gaussians(pooled + 0.3 * history, 2e-4)[1].slogdet()[1]
    logits = compute_logits(compute_moments(x, candidates, balanced=True), previous_x, 1e-3)
    errors = compute_balanced_error(to_one_hot(logits), previous_q)
    ranks = sum((scores[:, None] > scores).sum(1) for scores in (log_determinants, errors))
    return torch.as_tensor(ranks).argsort(stable=True)


def compute_balanced_error(predicted: Tensor, q: Tensor) -> Tensor:
    """Return 1 - the mean recall over the classes present in q.   (..., N, K), (N, K) -> (...)"""
    return 1 - ((predicted * q).sum(-2) / q.sum(0)).nanmean(-1)


def compute_moments(x: Tensor, q: Tensor, balanced: bool = False) -> Tensor:
    """Return the sufficient statistics of (x, q). Those of several domains can be added.

    If `balanced`, each class has about the same weight.   (N, D), (N, K) -> (D + 1 + K, D + 1)
    """
    q = q / (q.sum(-2, keepdim=True) + 1) if balanced else q
    q = q / q.sum((-2, -1), keepdim=True).clamp(min=1e-9)
    x = F.pad(x, (0, 1), value=1)
    return torch.cat([(x.T.contiguous() * q.sum(-1)[..., None, :]) @ x, q.mT @ x], -2)


def estimate_gaussians(moments: Tensor, ridge: float | Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means (K, D) and the pooled within-class covariance (D, D).

    `moments` is a sum of results of `compute_moments`. `ridge` is added to each variance.
    """
    width = moments.shape[-1] - 1
    moments = moments / moments[..., width, width, None, None].clamp(min=1e-30)
    sums, class_weights = moments[..., width + 1 :, :].split(width, -1)
    means = sums / class_weights.clamp(min=1e-30)
    return means, moments[..., :width, :width] - means.mT @ sums + ridge * torch.eye(width)


def compute_logits(moments: Tensor, x: Tensor, ridge: float | Tensor) -> Tensor:
    """Return the logits (N, K) of x (N, D) under a uniform prior; -1e9 for a class with no rows."""
    means, covariance = estimate_gaussians(moments, ridge)
    weights = torch.cholesky_solve(means.mT, torch.linalg.cholesky_ex(covariance).L)
    is_absent = moments[..., None, moments.shape[-1] :, -1] == 0
    logits = x @ weights - (means.mT * weights).sum(-2, keepdim=True) / 2
    return logits.masked_fill(is_absent, -1e9)


def to_one_hot(scores: Tensor) -> Tensor:
    """Put all weight on each row's highest score.   (N, K) -> (N, K)"""
    return torch.zeros_like(scores).scatter(-1, scores.max(-1, keepdim=True).indices, 1)


class Student(FittedModule):
    """An MLP that generalises the pseudo-labels: finite float32 inputs (N, D) -> logits (N, K).

    Its last input is the attribute's position, from 0 to 1. Layer i has weight_i and bias_i.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([x[:, :-1], POSITION_SCALE * x[:, -1:]], 1)
        for layer in range(len(HIDDEN_WIDTHS) + 1):
            weight, bias = getattr(self, f"weight_{layer}"), getattr(self, f"bias_{layer}")
            x = F.linear(x.relu() if layer else x, weight, bias)
        return x


@torch.enable_grad()
def fit_student(
    x: Tensor, y: Tensor, weights: Tensor, target_x: Tensor, target_q: Tensor, seed: int
) -> Student:
    """Train equally on x (N, D) with classes and weights (N,), and on soft labels (M, K)."""
    generator = torch.Generator().manual_seed(seed)
    class_count = target_q.shape[1]
    state = {}
    widths = x.shape[1], *HIDDEN_WIDTHS, class_count
    for layer, (in_width, out_width) in enumerate(pairwise(widths)):
        weight = torch.randn(out_width, in_width, generator=generator) / (3 * in_width) ** 0.5
        state[f"weight_{layer}"] = weight.requires_grad_()
        state[f"bias_{layer}"] = torch.zeros(out_width, requires_grad=True)
    student = Student(state)

    optimizer = torch.optim.AdamW(state.values(), weight_decay=0.1, fused=True)
    for step in range(STUDENT_STEP_COUNT):
        schedule = min((step + 1) / 10, 1 - step / STUDENT_STEP_COUNT)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        rows = torch.randint(len(x), (BATCH_SIZE,), generator=generator)
        target_rows = torch.randint(len(target_x), (BATCH_SIZE,), generator=generator)
        batch = torch.cat([x[rows], target_x[target_rows]])
        batch[:, :-1] += NOISE_STD * torch.randn(len(batch), x.shape[1] - 1, generator=generator)
        batch[torch.rand(len(batch), generator=generator) < LATEST_FRACTION, -1] = 1
        q = torch.cat([F.one_hot(y[rows], class_count), target_q[target_rows]])
        optimizer.zero_grad()
        losses = F.cross_entropy(student(batch), q, label_smoothing=0.05, reduction="none")
        (losses * F.pad(weights[rows], (0, BATCH_SIZE), value=1)).mean().backward()
        optimizer.step()
    return Student(student.state_dict())
