"""How classes are learned: the candidates, their weights before any late label, and calibration.

The candidates are the teacher, extra trees, a linear model on plain and on centred inputs, and a
student of gradual self-training. A label-free gate decides on the student (`pseudo_labels`).

Shapes: N counts rows, D columns and K classes.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Rows, shuffle_indices
from .ensemble import Ensemble, fit_ensemble, fit_rescaler
from .layout import Layout, fit_recency_weights
from .linear import MIN_PROBABILITY, LinearModel, compress_if_sparse, fit_linear_model
from .predictor import Predictor
from .pseudo_labels import GateEvidence, generate_pseudo_labels
from .self_training import Student, fit_student
from .trees import ExtraTrees, fit_extra_trees

TREE_COUNT = 32  # of the extra trees
MIN_RETAINED_FRACTION = 0.05  # of a probability, after the residual model's correction
LOG_TEMPERATURE_STD = 0.5  # of a Gaussian prior, which decides if there are few samples


class ClassPredictor(Predictor):
    """Its outputs are log-probabilities (N, K)."""

    candidate_types: ClassVar = {
        "teacher": Ensemble,
        "linear": LinearModel,
        "centred_linear": LinearModel,
        "extra_trees": ExtraTrees,
        "self_training": Student,
    }
    local_type = Ensemble
    half_strength_count = 8
    feature_length_scale = 0.7
    metric_name = "accuracy"

    temperature: Tensor  # ()

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def apply_correction(self, p: Tensor, correction: Tensor) -> Tensor:
        corrected = (p + correction).maximum(MIN_RETAINED_FRACTION * p)
        return corrected / corrected.sum(1, keepdim=True)

    def apply_calibration(self, p: Tensor) -> Tensor:
        return (self.convert_to_outputs(p) / self.temperature).softmax(1)

    def fit_calibration(self, p: Tensor, y: Tensor, weights: Tensor, strength: float) -> None:
        best = fit_temperature(p, y, float(self.temperature), weights)
        self.temperature.lerp_(self.temperature.new_tensor(best), strength)

    def convert_to_outputs(self, p: Tensor) -> Tensor:
        return p.clamp(min=MIN_PROBABILITY).log()

    def encode_labels(self, y: Tensor, output_count: int) -> Tensor:
        return F.one_hot(y, output_count).float()

    def format_score(self, p: Tensor, y: Tensor) -> str:
        return f"{(p.argmax(1) == y).float().mean():.0%}"

    def describe_outputs(self, activated: Tensor) -> tuple[Tensor, Tensor]:
        return activated, compute_uncertainty(activated)


def compute_uncertainty(probabilities: Tensor) -> Tensor:
    """Return the probability that the most probable class is wrong.   (N, K) -> (N,)"""
    return 1 - probabilities.amax(1)


def fit_temperature(
    probabilities: Tensor, y: Tensor, prior: float = 1.0, weights: Tensor | float = 1.0
) -> float:
    """Return the T (Guo et al., 2017) for which softmax(log p / T) has the highest posterior.

    probabilities: (N, K); y and weights: (N,). With no rows the result is `prior`.
    """
    from scipy.optimize import minimize_scalar

    logits = probabilities.double().clamp(min=1e-15).log()

    def compute_loss(log_temperature: float) -> float:
        penalty = ((log_temperature - math.log(prior)) / LOG_TEMPERATURE_STD) ** 2 / 2
        losses = F.cross_entropy(logits / math.exp(log_temperature), y, reduction="none")
        return float((weights * losses).sum()) + penalty

    return math.exp(minimize_scalar(compute_loss, bounds=(-2, 2), method="bounded").x)


@dataclass(frozen=True)
class ClassTarget:
    """Labels are class indices in int64, and -1 marks an unlabelled row."""

    class_count: int  # K, which includes the classes that have no labelled row
    has_aligned_cells = False

    def list_strata(self, y: Tensor) -> Tensor:
        """Return the groups (N,) that a sample of the labels must cover, or -1 if unlabelled."""
        return y

    def fit_candidates(self, layout: Layout, held_out: Rows | None) -> tuple[Predictor, str]:
        """Return a predictor with the source's candidates, and the decision on their weights."""
        source, seed = layout.rows.select(layout.is_fitted), layout.seed
        attribute = layout.attribute[layout.is_fitted]
        weights = fit_recency_weights(
            source, attribute, layout.attribute[~layout.is_fitted], compute_brier_scores, seed
        )
        weights = preserve_class_proportions(weights, source.y, attribute, seed)
        weights = source.normalize_weights(weights)

        x, y, class_count, periods = source.x, source.y, self.class_count, layout.periods
        teacher = fit_ensemble(x, y, class_count, weights, seed)
        extra_trees, importances = fit_extra_trees(x, y, class_count, weights, TREE_COUNT, seed)
        sums = x.new_zeros(int(periods.max()) + 1, x.shape[1]).index_add_(0, periods, layout.rows.x)
        period_means = sums / periods.bincount()[:, None]  # of labelled and unlabelled rows
        centred = x - period_means[periods[layout.is_fitted]]
        state = {"period_means": period_means, "importances": importances}
        predictor = ClassPredictor({**layout.grid, **state, "temperature": torch.ones(())})
        predictor.candidates["teacher"] = teacher
        predictor.candidates["linear"] = LinearModel(teacher.state_dict())
        predictor.candidates["centred_linear"] = fit_linear_model(centred, y, class_count, weights)
        predictor.candidates["extra_trees"] = extra_trees

        evidence = add_self_training(predictor, layout)
        if evidence.has_label_shift:
            rescaler = fit_rescaler(x, layout.rows.x)
            teacher = fit_ensemble(rescaler(x), y, class_count, weights, seed)
            teacher.rescaler = rescaler
            predictor.candidates["teacher"] = teacher
        shares = compute_prior_weights(class_count, evidence)
        prior = torch.tensor([shares.get(name, 0.0) for name in predictor.candidates])
        predictor.register_buffer("candidate_weights", prior)
        if held_out is not None:
            p = predictor(held_out.x, held_out.attribute).exp()
            predictor.fit_calibration(p, held_out.y, held_out.normalize_weights(), strength=1)
        return predictor, evidence.describe_decision()

    def fit_local_teacher(
        self, predictor: Predictor, rows: Rows, cells: Tensor, weights: Tensor, seed: int
    ) -> Ensemble:
        inputs = predictor.append_positions(rows.x, cells)
        return fit_ensemble(inputs, rows.y, self.class_count, weights, seed)


def preserve_class_proportions(weights: Tensor, y: Tensor, attribute: Tensor, seed: int) -> Tensor:
    """Where rows are grouped by class, their order says nothing about future class proportions."""
    order = shuffle_indices(len(y), seed)
    sorted_y = y[order[attribute[order].argsort(stable=True)]]
    chance = (y.bincount() / len(y)).square().sum()
    agreement = (sorted_y[1:] == sorted_y[:-1]).float().mean()
    kappa = ((agreement - chance) / (1 - chance)).clamp(0, 1)  # Cohen's, between adjacent labels
    class_means = y.bincount(weights) / y.bincount().clamp(min=1)
    return weights / class_means[y] ** float(kappa**6)  # the exponent is small unless runs are long


def compute_brier_scores(fitted: Rows, weights: Tensor, held_out: Rows) -> Tensor:
    """Return the loss in each row of `held_out` of a logistic regression on the rows `fitted`."""
    if len(fitted.y.unique()) < 2:
        return torch.full(held_out.y.shape, torch.nan)
    class_count = int(max(fitted.y.max(), held_out.y.max())) + 1
    model = fit_linear_model(compress_if_sparse(fitted.x), fitted.y, class_count, weights)
    return (model(held_out.x).exp() - F.one_hot(held_out.y, class_count)).square().sum(1)


def compute_prior_weights(class_count: int, evidence: GateEvidence) -> dict[str, float]:
    """Return each candidate's weight before any late label. An omitted one has none."""
    if evidence.has_label_shift:  # it misleads centring, and only the teacher is rescaled for it
        return {"teacher": 1.0}
    # Boosting divides its rows and its trees among the classes, and extra trees do not.
    tree_weight = min((class_count - 2) / (class_count + 8), 0.4)
    shares = {"teacher": 0.8 - tree_weight, "extra_trees": tree_weight, "centred_linear": 0.2}
    student_weight = 0.85 if evidence.is_accepted else 0.0
    weights = {name: (1 - student_weight) * share for name, share in shares.items()}
    return weights | {"self_training": student_weight}


def add_self_training(predictor: Predictor, layout: Layout) -> GateEvidence:
    """Add the student as a candidate, if the gate accepts it or labels can test it."""
    rows, seed = layout.rows, layout.seed
    y, teacher = rows.y.where(layout.is_source, -1), predictor.candidates["teacher"]
    has_late_labels = len(layout.late_rows) > 0
    labels = generate_pseudo_labels(
        rows.x, y, rows.domains, teacher, layout.domain_ranks, seed, has_late_labels
    )
    if labels.are_self_trained:
        source, indices = rows.select(layout.is_source), labels.row_indices
        source_x = predictor.append_positions(source.x, layout.cells[layout.is_source])
        target_x = predictor.append_positions(rows.x[indices], layout.cells[indices])
        predictor.candidates["self_training"] = fit_student(
            source_x, source.y, source.normalize_weights(), target_x, labels.probabilities, seed
        )
    return labels.evidence
