"""Classification metrics. Rates are in percent.

Only `compute_all_metrics` imports scikit-learn, which takes a second and also imports pandas.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .intervals import Estimate, estimate_accuracy

MIN_PROBABILITY = 1e-15  # in a logarithm
UNKNOWN_CLASS = "(unknown)"  # the name of all classes that the model lacks


class Predictions(NamedTuple):
    outputs: Tensor  # probabilities (N, K), or values (N, 1) for a numeric target
    labels: Tensor  # (N,); a class that the model does not know is negative, and always an error


def compute_percentage(mask: Tensor) -> float:
    return 100 * int(mask.sum()) / len(mask)


def compute_accuracy(predictions: Predictions) -> float:
    return compute_percentage(predictions.outputs.argmax(1) == predictions.labels)


def compute_recalls(predictions: Predictions) -> dict[int, float]:
    """Return the recall of each class that occurs in the labels."""
    probabilities, labels = predictions
    is_correct = probabilities.argmax(1) == labels
    return {
        label: compute_percentage(is_correct[labels == label]) for label in labels.unique().tolist()
    }


def compute_majority_rate(labels: Tensor) -> float:
    """Return the accuracy of always predicting the most frequent of `labels`."""
    _, counts = labels.unique(return_counts=True)
    return 100 * int(counts.max()) / len(labels)


def compute_class_proportions(probabilities: Tensor) -> Tensor:
    """Return the fraction of the samples that is predicted as each class.   (N, K) -> (K,)"""
    sample_count, class_count = probabilities.shape
    return probabilities.argmax(1).bincount(minlength=class_count) / sample_count


def score_domain(predictions: Predictions | None) -> dict[str, Any]:
    """Return one domain's metrics. They are None for a domain with no test samples."""
    if predictions is None:
        return {"count": 0, "accuracy": None, "balanced_accuracy": None, "majority_rate": None}
    return {
        "count": len(predictions.labels),
        "accuracy": compute_accuracy(predictions),
        "balanced_accuracy": fmean(compute_recalls(predictions).values()),
        "majority_rate": compute_majority_rate(predictions.labels),
    }


def score_targets(targets: Sequence[Predictions]) -> dict[str, float | None]:
    """Return the means over the target domains, and the worst accuracy.

    "class_mean" is the balanced accuracy: each class's recall, averaged over the domains that have
    the class, and then over the classes.
    """
    if not targets:
        return dict.fromkeys(["accuracy", "worst", "class_mean", "majority_rate"])
    accuracies = list(map(compute_accuracy, targets))
    recalls_by_class = defaultdict(list)
    for predictions in targets:
        for label, recall in compute_recalls(predictions).items():
            recalls_by_class[label].append(recall)
    return {
        "accuracy": fmean(accuracies),
        "worst": min(accuracies),
        "class_mean": fmean(map(fmean, recalls_by_class.values())),
        "majority_rate": fmean(compute_majority_rate(labels) for _, labels in targets),
    }


def score_rankings(predictions: Predictions) -> dict[int, tuple[float, float]]:
    """Return the one-vs-rest ROC AUC and average precision of each class that some samples have."""
    from sklearn.metrics import auc, roc_curve  # one sort for both metrics

    probabilities, labels = predictions
    scores = {}
    for label in labels[labels >= 0].unique().tolist():
        is_positive = (labels == label).numpy()
        if not is_positive.all():
            curve = roc_curve(is_positive, probabilities[:, label].numpy(), drop_intermediate=False)
            false_rates, recalls, _ = curve
            true_counts = recalls[1:] * is_positive.sum()
            precisions = true_counts / (true_counts + false_rates[1:] * (~is_positive).sum())
            scores[label] = (
                100 * auc(false_rates, recalls),
                100 * float(np.diff(recalls) @ precisions),
            )
    return scores


def compute_log_loss(predictions: Predictions) -> float:
    """Return the mean negative log-likelihood, in nats. An unknown class has probability 0."""
    probabilities, labels = predictions
    likelihoods = probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)
    return -float(likelihoods.double().clamp(min=MIN_PROBABILITY).log().mean())


def compute_calibration_error(predictions: Predictions, bin_count: int = 10) -> float:
    """Return the expected calibration error of the confidence, over equal-width bins."""
    confidences, predicted = predictions.outputs.double().max(1)
    bin_indices = (confidences * bin_count).long().clamp(max=bin_count - 1)
    overconfidence = confidences - (predicted == predictions.labels).double()
    return 100 * float(bin_indices.bincount(overconfidence).abs().sum()) / len(confidences)


def score_classes(predictions: Predictions, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the "count", "precision" and "recall" of each class that occurs or is predicted."""
    from sklearn.metrics import precision_recall_fscore_support

    names = [*classes, UNKNOWN_CLASS]
    labels = predictions.labels.where(predictions.labels >= 0, len(classes)).numpy()
    predicted = predictions.outputs.argmax(1).numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # with few rows of each
        precisions, recalls, _, counts = precision_recall_fscore_support(
            labels, predicted, labels=range(len(names)), zero_division=math.nan
        )
    return {
        name: {
            "count": int(count),
            "precision": None if math.isnan(precision) else 100 * float(precision),
            "recall": 100 * float(recall) if count else None,
        }
        for name, count, precision, recall in zip(names, counts, precisions, recalls, strict=True)
        if count or not math.isnan(precision)
    }


def compute_all_metrics(predictions: Predictions | None, classes: Sequence[str]) -> dict[str, Any]:
    """Return `score_domain`, with an interval, the probabilities' metrics and each class's."""
    if predictions is None:
        unscored = dict.fromkeys(["auc", "average_precision", "log_loss", "calibration_error"])
        return {**score_domain(None), **Estimate().to_record("accuracy"), **unscored, "classes": {}}
    is_correct = predictions.outputs.argmax(1) == predictions.labels
    rankings = score_rankings(predictions)
    precisions = {classes[label]: precision for label, (_, precision) in rankings.items()}
    class_scores = score_classes(predictions, classes)
    averaged = sorted(precisions, key=lambda name: class_scores[name]["count"])
    if len(classes) == 2:  # the frequent class's average precision is high for any model
        averaged = averaged[:1]
    return {
        **score_domain(predictions),
        **estimate_accuracy(is_correct.numpy()).to_record("accuracy"),
        "auc": fmean(auc for auc, _ in rankings.values()) if rankings else None,
        "average_precision": fmean(precisions[name] for name in averaged) if rankings else None,
        "log_loss": compute_log_loss(predictions),
        "calibration_error": compute_calibration_error(predictions),
        "classes": {
            name: scores | {"average_precision": precisions.get(name)}
            for name, scores in class_scores.items()
        },
    }


def concatenate_predictions(parts: Sequence[Predictions]) -> Predictions | None:
    return Predictions(*map(torch.cat, zip(*parts, strict=True))) if parts else None
