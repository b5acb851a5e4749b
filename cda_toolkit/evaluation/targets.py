"""The target types: all that a run or an evaluation does differently for classes and for numbers.

Shapes: N counts rows. A model's `outputs` are class probabilities (N, K) or values (N, 1). Its
`decisions` (N,) are class indices or values, and so have the same form as the `labels`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ..messages import InputError, Option
from . import intervals, metrics
from .intervals import Estimate
from .metrics import Predictions

if TYPE_CHECKING:  # a run on images never imports the table reader
    from ..table import Table
    from ..table.scoring import LabelColumn

Record = dict[str, Any]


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

    @staticmethod
    def format_score(value: float) -> str:
        return f"{value:.1f}"

    def create_activation(self) -> nn.Module:
        return nn.Softmax(1)

    def describe_outputs(self) -> Record:
        return {"classes": list(self.classes)}

    def read_labels(self, rows: "Table", name: str) -> "LabelColumn":
        from ..table.scoring import read_classes

        return read_classes(rows, name, list(self.classes))

    def decide(self, outputs: Tensor) -> np.ndarray:
        return outputs.argmax(1).numpy()

    def decode(self, outputs: Tensor) -> np.ndarray:
        """Return each row's prediction as a user sees it."""
        return np.array(self.classes, object)[self.decide(outputs)]

    def encode(self, predictions: Any) -> np.ndarray:
        """Return the decisions of any model whose `predictions` (N,) are labels."""
        from ..table.scoring import encode_predicted_classes

        return encode_predicted_classes(predictions, list(self.classes))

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
        columns = {
            "prediction": [line["class"] for line in lines],
            "confidence": [line["confidence"] for line in lines],
        }
        for name in self.classes if with_probabilities else ():
            columns[f"probability_{name}"] = [line["probabilities"][name] for line in lines]
        return columns

    def summarize_outputs(self, outputs: Tensor) -> Record:
        proportions = metrics.compute_class_proportions(outputs).tolist()
        return {"shares": [round(proportion, 3) for proportion in proportions]}

    def score_domain(self, predictions: Predictions | None) -> Record:
        return metrics.compute_all_metrics(predictions, self.classes)

    def score_targets(self, targets: Sequence[Predictions]) -> Record:
        return metrics.score_targets(targets)

    def find_disagreements(self, decisions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return a mask (N,) of the rows whose labels `estimate_difference` needs a sample of."""
        return decisions != others

    def estimate_primary_metric(self, decisions: np.ndarray, labels: np.ndarray) -> Estimate:
        return intervals.estimate_accuracy(decisions == labels)

    def estimate_difference(
        self, decisions: np.ndarray, others: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
    ) -> Estimate:
        """Return the primary metric of `decisions` minus that of `others`, over all N rows."""
        outcomes = (decisions == labels).astype(int) - (others == labels)
        is_discordant = self.find_disagreements(decisions, others)
        return intervals.estimate_accuracy_difference(
            outcomes[is_discordant & is_labelled], is_discordant
        )


@dataclass(frozen=True)
class Regression:
    """It has the members of `Classification`. `label_format` is that of a `Dataset`."""

    label_format: Mapping[str, Any]

    name: ClassVar = "numbers"
    blank_label: ClassVar = math.nan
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

    @staticmethod
    def format_score(value: float) -> str:
        return np.format_float_positional(value, precision=4, fractional=False, trim="-")

    def create_activation(self) -> nn.Module:
        return nn.Identity()

    def describe_outputs(self) -> Record:
        return {"output": "values (N, 1) in the target's unit", "unit": self.label_format["unit"]}

    def read_labels(self, rows: "Table", name: str) -> "LabelColumn":
        from ..table.scoring import read_numbers

        return read_numbers(rows, name, self.label_format)

    def decide(self, outputs: Tensor) -> np.ndarray:
        return outputs[:, 0].numpy()

    def decode(self, outputs: Tensor) -> np.ndarray:
        return self.decide(outputs)

    def encode(self, predictions: Any) -> np.ndarray:
        values = np.asarray(predictions).ravel()
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise ValueError("the other model must predict finite numbers, as this is a regression")
        return values.astype(float)

    def describe_predictions(self, outputs: Tensor, with_probabilities: bool) -> list[Record]:
        if with_probabilities:
            raise InputError(
                Option("probabilities"), " needs a classifier; this model predicts a number"
            )
        return [{"prediction": value} for value in self.decide(outputs).tolist()]

    def tabulate_predictions(self, lines: list[Record], with_probabilities: bool) -> Record:
        return {"prediction": [line["prediction"] for line in lines]}

    def summarize_outputs(self, outputs: Tensor) -> Record:
        return {"mean_prediction": float(outputs.mean())}

    def score_domain(self, predictions: Predictions | None) -> Record:
        """Return the metrics that `legend` explains. "r2" is None if the labels are equal."""
        if predictions is None:
            return {"count": 0, **Estimate().to_record("rmse"), **dict.fromkeys(self.metric_titles)}
        labels = predictions.labels.numpy()
        errors = self.decide(predictions.outputs) - labels
        return {
            "count": len(labels),
            **intervals.estimate_rmse(errors).to_record("rmse"),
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

    def estimate_primary_metric(self, decisions: np.ndarray, labels: np.ndarray) -> Estimate:
        return intervals.estimate_rmse(decisions - labels)

    def estimate_difference(
        self, decisions: np.ndarray, others: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
    ) -> Estimate:
        return intervals.estimate_rmse_difference(
            (decisions - labels)[is_labelled], (others - labels)[is_labelled]
        )


Target = Classification | Regression
TARGET_TYPES: dict[str, type[Target]] = {"classes": Classification, "numbers": Regression}


def create_target(classes: Sequence[str], label_format: Mapping[str, Any] | None) -> Target:
    """Return the target of the dataset or the checkpoint that has these two entries."""
    return Regression(label_format) if label_format else Classification(classes)


def get_target_type(record: Record) -> type[Target]:
    """Return the target type of a result or an evaluation."""
    return TARGET_TYPES[record["data"]["target"]]
