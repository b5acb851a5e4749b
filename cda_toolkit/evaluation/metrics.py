"""Classification metrics. Rates are in percent, and are None if there are no samples.

Only `compute_all_metrics` imports scikit-learn, which takes a second and also imports pandas.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .intervals import estimate_accuracy

MIN_PROBABILITY = 1e-15  # in a logarithm
CALIBRATION_BIN_COUNT = 10  # of equal width, over the confidence
UNKNOWN_CLASS = "(unknown)"  # the name of all classes that the model lacks


class Predictions(NamedTuple):
    outputs: Tensor  # probabilities (N, K), or values (N, 1) for a numeric target
    labels: Tensor  # (N,); a class that the model does not know is negative, and always an error


def compute_percentage(mask: Tensor) -> float:
    return 100 * int(mask.sum()) / len(mask)


def compute_recalls(predictions: Predictions) -> dict[int, float]:
    """Return the recall of each class that occurs in the labels."""
    probabilities, labels = predictions
    is_correct = probabilities.argmax(1) == labels
    return {k: compute_percentage(is_correct[labels == k]) for k in labels.unique().tolist()}


def compute_accuracies(predictions: Predictions) -> dict[str, Any]:
    """The "majority_rate" is the accuracy of always predicting the most frequent label."""
    probabilities, labels = predictions
    if not len(labels):
        return {"count": 0, "accuracy": None, "balanced_accuracy": None, "majority_rate": None}
    return {
        "count": len(labels),
        "accuracy": compute_percentage(probabilities.argmax(1) == labels),
        "balanced_accuracy": fmean(compute_recalls(predictions).values()),
        "majority_rate": 100 * int(labels.unique(return_counts=True)[1].max()) / len(labels),
    }


def score_ranking(is_positive: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return one class's ROC AUC and average precision, from one sort of the N samples."""
    from sklearn.metrics import auc, roc_curve

    false_rates, recalls, _ = roc_curve(is_positive, probabilities, drop_intermediate=False)
    true_counts = recalls[1:] * is_positive.sum()
    precisions = true_counts / (true_counts + false_rates[1:] * (~is_positive).sum())
    return 100 * auc(false_rates, recalls), 100 * float(np.diff(recalls) @ precisions)


def score_classes(predictions: Predictions, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the one-vs-rest scores of each class that occurs or is predicted, by its name."""
    probabilities, decisions = predictions.outputs.numpy(), predictions.outputs.argmax(1).numpy()
    labels = predictions.labels.where(predictions.labels >= 0, len(classes)).numpy()
    names, scores = [*classes, UNKNOWN_CLASS], {}
    for k in np.union1d(labels, decisions):
        is_positive, is_predicted = labels == k, decisions == k
        count = int(is_positive.sum())
        is_ranked = k < len(classes) and 0 < count < len(labels)
        areas = score_ranking(is_positive, probabilities[:, k]) if is_ranked else (None, None)
        scores[names[k]] = {
            "count": count,
            "precision": 100 * is_positive[is_predicted].mean().item() if k in decisions else None,
            "recall": 100 * is_predicted[is_positive].mean().item() if count else None,
            **dict(zip(["auc", "average_precision"], areas, strict=True)),
        }
    return scores


def compute_all_metrics(predictions: Predictions, classes: Sequence[str]) -> dict[str, Any]:
    """Return the accuracies, with an interval, the probabilities' metrics and each class's."""
    probabilities, labels = predictions
    confidences, decisions = probabilities.double().max(1)
    scores = compute_accuracies(predictions) | estimate_accuracy(decisions.numpy(), labels.numpy())
    scores |= dict.fromkeys(["auc", "average_precision", "log_loss", "calibration_error"])
    if not len(labels):
        return scores | {"classes": {}}

    class_scores = score_classes(predictions, classes)
    aucs = [auc for each in class_scores.values() if (auc := each.pop("auc")) is not None]
    ranked = [each for each in class_scores.values() if each["average_precision"] is not None]
    if len(classes) == 2:  # the frequent class's average precision is high for any model
        ranked = sorted(ranked, key=lambda each: each["count"])[:1]
    likelihoods = probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)
    bins = (confidences * CALIBRATION_BIN_COUNT).long().clamp(max=CALIBRATION_BIN_COUNT - 1)
    overconfidence_by_bin = bins.bincount(confidences - (decisions == labels).double())
    return scores | {
        "auc": fmean(aucs) if aucs else None,
        "average_precision": fmean(each["average_precision"] for each in ranked) if aucs else None,
        "log_loss": -float(likelihoods.double().clamp(min=MIN_PROBABILITY).log().mean()),
        "calibration_error": 100 * float(overconfidence_by_bin.abs().sum()) / len(labels),
        "classes": class_scores,
    }
