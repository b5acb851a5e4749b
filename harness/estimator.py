"""`DriftClassifier` and `DriftRegressor`: training on a table, as scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from . import data, frames
from .base_estimator import DriftEstimator
from .remedies import replace_flags_in_errors
from .run import storage
from .training import registry


class DriftClassifier(ClassifierMixin, DriftEstimator):
    """A classifier for a table whose distribution drifts along one column.

    With the same data and seed, it trains the same model as `python cda.py --table`. It has the
    parameters and attributes of `DriftRegressor`, and these.

    Args:
        balanced: whether to weight the classes equally, which raises the recall of rare ones.

    Attributes:
        classes_: the labels, sorted, in the type that `y` had.
    """

    _is_regression = False

    def __init__(
        self,
        attribute: str | int | None = None,
        *,
        method: str = registry.VECTOR_DEFAULT,
        categorical: Sequence[str | int] | None = None,
        ignore: Sequence[str | int] | None = None,
        balanced: bool = False,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            attribute,
            method=method,
            categorical=categorical,
            ignore=ignore,
            settings=settings,
            device=device,
            random_state=random_state,
            verbose=verbose,
        )
        self.balanced = balanced

    @replace_flags_in_errors()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`.   -> (N, K)"""
        inputs = self._read_inputs(X)
        probabilities = np.empty((len(inputs.samples), len(self.classes_)))
        start = 0
        for chunk in self._classifier.iterate_outputs(*inputs):
            chunk = chunk[:, self._class_order].double()
            probabilities[start : start + len(chunk)] = chunk / chunk.sum(1, keepdim=True)
            start += len(chunk)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each row.   -> (N,)"""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, from 0 to 1, on the rows whose label is not missing."""
        indices = self.predict_proba(X).argmax(1)
        decisions = np.array(self._class_order)[indices]
        return self._score_labelled_rows(accuracy_score, decisions, y, sample_weight)

    def _describe_labels(self, labels: pd.Series, task: data.Task) -> dict[str, Any]:
        return frames.describe_labels(labels, task.classes)

    def _restore_labels(self, checkpoint: storage.Checkpoint) -> None:
        description = {"values": checkpoint["classes"], "dtype": "object"}  # from the command line
        labels = frames.restore_labels((checkpoint["estimator"] or {}).get("labels", description))
        self._class_order = frames.sort_labels(labels)
        self.classes_ = labels[self._class_order]


class DriftRegressor(RegressorMixin, DriftEstimator):
    """A regressor for a table whose distribution drifts along one column.

    With the same data and seed, it trains the same model as `python cda.py --table --regression`.

    Args:
        attribute: the name or index of the column of dates or numbers along which the data
            drifts. Prediction uses it if a row has it, and else predicts for its latest value.
            None means that the rows are in order.
        method: the `--method`. Only the default can predict a number.
        categorical: names or indices of columns that hold codes, even if they are numbers.
        ignore: names or indices of columns to leave out.
        settings: any other flag of the command line by name, such as `{"bins": 5}`.
        device: "auto" selects CUDA if it is available.
        random_state: the seed; None draws a new one for each fit.
        verbose: whether `fit` prints the schema, its progress and the scores.

    Attributes:
        feature_names_in_: the column names of `X`, if it has names.
        n_features_in_: the number of columns of `X`.
        result_: the contents of `result.json`.
    """

    _is_regression = True

    @replace_flags_in_errors()
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's value, in the unit of `y`.   -> (N,)"""
        inputs = self._read_inputs(X)
        chunks = self._classifier.iterate_outputs(*inputs)
        return np.concatenate([np.empty(0), *map(self._classifier.target.decide, chunks)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows whose label is not missing."""
        return self._score_labelled_rows(r2_score, self.predict(X), y, sample_weight)


# So that a pickle loads both in a checkout and once installed.
DriftClassifier.__module__ = DriftRegressor.__module__ = "cda"
