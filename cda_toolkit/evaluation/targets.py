"""The target types: all that a run or an evaluation does differently for classes and for numbers.

Shapes: N counts rows. A model's `outputs` are class probabilities (N, K) or values (N, 1). Its
`decisions` (N,) are class indices or values, and so have the same form as the `labels`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ..messages import InputError, Option, format_name_list
from . import intervals, metrics
from .metrics import Predictions

if TYPE_CHECKING:  # a run on images never imports the table reader
    from ..table import Table
    from ..table.labels import LabelColumn

Record = dict[str, Any]

format_significant = partial(np.format_float_positional, precision=4, fractional=False, trim="-")


@dataclass(frozen=True)
class Classification:
    classes: Sequence[str]

    name: ClassVar = "classes"  # stored in results
    blank_label: ClassVar = -1
    primary_metric: ClassVar = "accuracy"  # it has intervals and comparisons
    is_higher_better: ClassVar = True
    title: ClassVar = "Accuracy (%)"
    metric_titles: ClassVar = {
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced",
        "auc": "AUC",
        "average_precision": "AP",
        "log_loss": "log loss",
        "calibration_error": "ECE",
        "majority_rate": "majority",
    }
    legend: ClassVar = (
        "All but log loss are in percent. AP is average precision, of the rarer class if there are "
        "two. ECE is the expected calibration error."
    )
    # The primary metric, a second metric and a constant model's, each with the name of its mean.
    summary_names: ClassVar = {
        "accuracy": "accuracy",
        "balanced_accuracy": "class_mean",
        "majority_rate": "majority_rate",
    }
    summary_legend: ClassVar = (
        "Balanced accuracy is the mean recall; majority is the largest class's rate."
    )
    activation: ClassVar = nn.Softmax(1)
    estimate_primary_metric = staticmethod(intervals.estimate_accuracy)
    estimate_difference = staticmethod(intervals.estimate_accuracy_difference)
    format_score = staticmethod("{:.1f}".format)

    def describe_outputs(self) -> Record:
        return {"classes": list(self.classes)}

    def read_labels(self, rows: "Table", name: str) -> "LabelColumn":
        from ..table.labels import read_classes

        return read_classes(rows, name, list(self.classes))

    def decide(self, outputs: Tensor) -> np.ndarray:
        return outputs.argmax(1).numpy()

    def decode(self, outputs: Tensor) -> np.ndarray:
        """Return each row's prediction as a user sees it."""
        return np.array(self.classes, object)[self.decide(outputs)]

    def encode(self, predictions: Any) -> np.ndarray:
        """Return the decisions of any model whose `predictions` (N,) are labels."""
        import pandas as pd

        from ..table import convert_frame

        rows = convert_frame(pd.DataFrame({"prediction": np.asarray(predictions).ravel()}))
        labels = self.read_labels(rows, "prediction").labels
        if not (labels >= 0).any():
            actual = format_name_list(rows.get_column("prediction").distinct.texts[:-1])
            expected = format_name_list(self.classes)
            raise ValueError(f"the other model predicts {actual}; expected the classes {expected}")
        return labels

    def describe_predictions(self, outputs: Tensor, with_probabilities: bool) -> list[Record]:
        """Return each row's line of `--predict`."""
        probabilities = outputs.double()
        confidences = probabilities.amax(1).round(decimals=4).tolist()
        pairs = zip(self.decode(outputs), confidences, strict=True)
        lines: list[Record] = [{"class": name, "confidence": value} for name, value in pairs]
        if with_probabilities:
            for line, values in zip(lines, probabilities.round(decimals=8).tolist(), strict=True):
                line["probabilities"] = dict(zip(self.classes, values, strict=True))
        return lines

    def tabulate_predictions(self, lines: list[Record], with_probabilities: bool) -> Record:
        """Return the columns that `--write` adds, from the result of `describe_predictions`."""
        columns = {"prediction": [line["class"] for line in lines]}
        columns["confidence"] = [line["confidence"] for line in lines]
        for name in self.classes if with_probabilities else ():
            columns[f"probability_{name}"] = [line["probabilities"][name] for line in lines]
        return columns

    def summarize_outputs(self, outputs: Tensor) -> Record:
        proportions = outputs.argmax(1).bincount(minlength=len(self.classes)) / len(outputs)
        return {"shares": [round(proportion, 3) for proportion in proportions.tolist()]}

    def score_domain(self, predictions: Predictions) -> Record:
        return metrics.compute_all_metrics(predictions, self.classes)

    def score_targets(self, targets: Sequence[Predictions]) -> Record:
        """Return the means over the target domains, and the worst accuracy.

        "class_mean" is each class's recall, averaged over its domains, and then over the classes.
        """
        if not targets:
            return dict.fromkeys(["accuracy", "worst", "class_mean", "majority_rate"])
        scores = list(map(metrics.compute_accuracies, targets))
        recalls = list(map(metrics.compute_recalls, targets))
        labels = set().union(*recalls)
        return {
            "accuracy": fmean(score["accuracy"] for score in scores),
            "worst": min(score["accuracy"] for score in scores),
            "class_mean": fmean(fmean(r[k] for r in recalls if k in r) for k in labels),
            "majority_rate": fmean(score["majority_rate"] for score in scores),
        }

    def find_disagreements(self, decisions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return a mask (N,) of the rows whose labels `estimate_difference` needs a sample of."""
        return decisions != others


@dataclass(frozen=True)
class Regression:
    """It has the members of `Classification`. `label_format` is that of a `Dataset`."""

    label_format: Mapping[str, Any]

    name: ClassVar = "numbers"
    blank_label: ClassVar = np.nan
    primary_metric: ClassVar = "rmse"
    is_higher_better: ClassVar = False
    title: ClassVar = "RMSE"
    metric_titles: ClassVar = {
        "rmse": "RMSE",
        "mae": "MAE",
        "r2": "R²",
        "bias": "bias",
        "baseline_rmse": "mean's RMSE",
    }
    summary_names: ClassVar = {"rmse": "rmse", "mae": "mae", "baseline_rmse": "baseline_rmse"}
    summary_legend: ClassVar = "The mean's RMSE is that of always predicting the training mean."
    legend: ClassVar = f"Bias is the mean of prediction minus label. {summary_legend}"
    activation: ClassVar = nn.Identity()
    estimate_primary_metric = staticmethod(intervals.estimate_rmse)
    estimate_difference = staticmethod(intervals.estimate_rmse_difference)
    format_score = staticmethod(format_significant)

    def describe_outputs(self) -> Record:
        return {"output": "values (N, 1) in the target's unit", "unit": self.label_format["unit"]}

    def read_labels(self, rows: "Table", name: str) -> "LabelColumn":
        from ..table.labels import read_numbers

        return read_numbers(rows, name, self.label_format)

    def decide(self, outputs: Tensor) -> np.ndarray:
        return outputs[:, 0].numpy()

    decode = decide

    def encode(self, predictions: Any) -> np.ndarray:
        values = np.asarray(predictions).ravel()
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise ValueError("the other model must predict finite numbers, as this is a regression")
        return values.astype(float)

    def describe_predictions(self, outputs: Tensor, with_probabilities: bool) -> list[Record]:
        if with_probabilities:
            requirement = " needs a classifier; this model predicts a number"
            raise InputError(Option("probabilities"), requirement)
        return [{"prediction": value} for value in self.decide(outputs).tolist()]

    def tabulate_predictions(self, lines: list[Record], with_probabilities: bool) -> Record:
        return {"prediction": [line["prediction"] for line in lines]}

    def summarize_outputs(self, outputs: Tensor) -> Record:
        return {"mean_prediction": float(outputs.mean())}

    def score_domain(self, predictions: Predictions) -> Record:
        """Return the metrics that `legend` explains. "r2" is None if the labels are equal."""
        values, labels = self.decide(predictions.outputs), predictions.labels.numpy()
        scores = {"count": len(labels), **intervals.estimate_rmse(values, labels)}
        if not len(labels):
            return scores | dict.fromkeys(self.metric_titles)
        errors = values - labels
        return scores | {
            "mae": float(np.abs(errors).mean()),
            "r2": float(1 - np.square(errors).mean() / labels.var()) if np.ptp(labels) else None,
            "bias": float(errors.mean()),
            "baseline_rmse": intervals.compute_rmse(labels - self.label_format["mean"]),
        }

    def score_targets(self, targets: Sequence[Predictions]) -> Record:
        """Return the means over the target domains, and the worst RMSE."""
        if not targets:
            return dict.fromkeys([*self.summary_names, "worst"])
        scores = list(map(self.score_domain, targets))
        means = {name: fmean(score[name] for score in scores) for name in self.summary_names}
        return means | {"worst": max(score["rmse"] for score in scores)}

    def find_disagreements(self, decisions: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.ones(len(decisions), bool)  # equal errors count towards both RMSEs


Target = Classification | Regression


def create_target(classes: Sequence[str], label_format: Mapping[str, Any] | None) -> Target:
    """Return the target of the dataset or the checkpoint that has these two entries."""
    return Regression(label_format) if label_format else Classification(classes)


def get_target_type(record: Record) -> type[Target]:
    """Return the target type of a result or an evaluation."""
    return Regression if record["data"]["target"] == Regression.name else Classification


def compare_decisions(
    target: Target, own: np.ndarray, other: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
) -> dict[str, Any]:
    """Return the "difference" of the primary metric, `own` minus `other`, with its interval."""
    return {
        "compared_count": int(is_labelled.sum()),
        "disagreement": 100 * float((own != other).mean()) if len(own) else None,
        **target.estimate_difference(own, other, labels, is_labelled),
    }
