"""`DriftClassifier` and `DriftRegressor`: training on a table, as scikit-learn estimators."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

import cda

from . import frames, migrations, report, runs, storage, table
from .dataset import Dataset
from .evaluate import (
    Comparator,
    Evaluation,
    evaluate_table,
    tabulate_column_drift,
    wrap_estimator,
    wrap_model,
)
from .fitting import fit_checkpoint, import_bridge, isolate_torch_state
from .model import Inputs, TableModel
from .results import build_result
from .selection import select_samples
from .settings import LEARNER, TableSettings
from .table import schema
from .table.binning import ROW_NUMBER
from .table.duplicates import COPIES_NOTE
from .table.preparation import prepare_dataset

LABEL_REASON = "the label"  # why a column of `X` is left out, if `y` was taken from it
PICKLE_NAME = Path("the estimator")  # in error messages
COMMAND_LINE_SETTINGS = "table", "embeddings", "out", "baseline", "save_every"
OTHER_TABLE_SETTINGS = "bins", "sources", "validate", "backtest"  # they are entries of `settings`


class DriftEstimator(BaseEstimator):
    """`DriftRegressor` documents the parameters and the attributes."""

    _is_regression: ClassVar[bool]

    def __init__(
        self,
        attribute: str | int | None = None,
        *,
        method: str = LEARNER,
        categorical: Sequence[str | int] | None = None,
        ignore: Sequence[str | int] | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.attribute = attribute
        self.method = method
        self.categorical = categorical
        self.ignore = ignore
        self.settings = settings
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on a DataFrame or an array. A missing value in `y` marks an unlabelled row.

        `sample_weight` weights the labelled rows. One with a weight of 0 is left out.
        """
        frame, has_names = frames.convert_features(X, index_name=self.attribute)
        labels = frames.convert_labels(y, len(frame))
        column_names = list(frame.columns)
        frame, attribute_name = frames.resolve_attribute(frame, self.attribute)
        label_name, rows = frames.build_table(frame, labels)
        weights = None
        if sample_weight is not None:
            weights = frames.convert_weights(sample_weight, labels)
            rows, weights = rows.select_rows(np.flatnonzero(weights)), weights[weights > 0]

        settings = self._resolve_settings(label_name, attribute_name, column_names)
        with isolate_torch_state(torch.cuda.device_count()):
            dataset = prepare_dataset(rows, settings, weights)
            if self.verbose:
                print(*dataset.summary, f"Training {settings.method}...", sep="\n", flush=True)
            left_out = {label_name: LABEL_REASON} if label_name in frame else {}
            for note in list_warnings(dataset, left_out, self.verbose):
                warnings.warn(note, stacklevel=2)
            checkpoint = fit_checkpoint(dataset, settings, self.verbose)
            checkpoint["estimator"] = {
                "labels": frames.describe_labels(labels, dataset.classes),
                "column_names": column_names[: X.shape[1]] if hasattr(X, "iloc") else column_names,
                "has_names": has_names,
            }
            model = TableModel(checkpoint, settings.device)
            result = build_result(model.model, dataset, checkpoint, show_progress=self.verbose)
        if self.verbose:
            print(report.format_report([result], settings.title, checkpoint["findings"]))
        self._set_fitted_attributes(model, result)
        return self

    def select_rows(self, X: Any, count: int, against: Any = None) -> np.ndarray:
        """Return the positions in `X` of the `count` rows that are best to label, ascending.

        They are best to train on or, if `against` is another fitted estimator, to compare the two
        with `evaluate`. The estimator remembers them, as they are no fair sample.
        """
        model, inputs = self._get_model(), self._read_inputs(X)
        comparator = create_comparator(against, X)
        other = comparator and comparator(model.target, inputs)
        return select_samples(model, inputs, count, other=other).numpy()

    def evaluate(
        self, X: Any, y: Any = None, bins: int | str = 0, against: Any = None
    ) -> Evaluation:
        """Return the metrics and the column drift along the attribute, as `--evaluate` does.

        Args:
            y: the labels, of which any may be missing. Without them, only the drift is measured.
            bins: the number of periods, or a calendar period such as "M".
            against: any fitted estimator, to get the difference from it with a 95% interval.
        """
        model, frame = self._get_model(), self._align(X)
        if y is None:
            label_name, rows = None, table.convert_frame(frame)
        else:
            label_name, rows = frames.build_table(frame, frames.convert_labels(y, len(frame)))
        return evaluate_table(
            model, rows, label_name, bins=bins, against=create_comparator(against, X)
        )

    @property
    def schema_(self) -> pd.DataFrame:
        """Each input column's `type`, whether it is `used`, and the `reason` if not in every row.

        A column that is not used has no type.
        """
        model = self._get_model()
        columns, config = model.input_spec, model.config
        reasons = columns.left_out | schema.find_partial_use(columns)
        unlisted = {table.make_key(config["label"]): LABEL_REASON}
        unlisted[table.make_key(config["attribute"])] = "the attribute"
        names = self._column_names
        if not model.checkpoint["estimator"]:  # the command line stores only features
            names = [*names, *columns.left_out, config["attribute"]]
        records = []
        for name in map(table.normalize_text, names):
            column_type = columns.types.get(name, {}).get("type")
            default = "" if column_type else unlisted.get(table.make_key(name), schema.NO_NAME)
            reason = reasons.get(name, default)
            records.append({"type": column_type, "used": bool(column_type), "reason": reason})
        return pd.DataFrame(records, pd.Index(names, name="column"))

    @property
    def column_drift_(self) -> pd.DataFrame:
        """Each column's distance from the labelled rows in each period of `X`, largest first."""
        check_is_fitted(self)
        return tabulate_column_drift(self.result_)

    def save(self, run_directory: str | Path) -> None:
        """Write a new run directory, which `load` and the command line open."""
        from . import plots  # matplotlib is slow to import

        model, directory = self._get_model(), Path(run_directory).expanduser()
        title = TableSettings.from_dict(model.config).title
        png = plots.plot_run([self.result_], title, model.classes)
        with storage.lock_directory(directory):
            for name in storage.CHECKPOINT, storage.RESULT:
                storage.check_absent(directory / name)
            storage.save_checkpoint(directory, model.checkpoint)
            storage.save_result(directory, self.result_)
            storage.write_plot(directory / storage.PLOT, png)
            if model.selected_hashes:
                storage.save_selection(directory, model.selected_hashes)

    @classmethod
    def load(cls, run_directory: str | Path, device: str = "auto") -> Self:
        """Return the fitted estimator of a finished run on a table."""
        directory = Path(run_directory).expanduser()
        checkpoint = runs.load_finished_checkpoint(directory)
        if not checkpoint["input"].get("columns"):
            raise ValueError(f"{directory} was not trained on a table's columns; use Classifier")
        settings = TableSettings.from_dict(checkpoint["config"])
        if "trainer" in checkpoint:
            settings = import_bridge().extract_table_settings(checkpoint["config"])
        if settings.regression != cls._is_regression:
            expected = "DriftRegressor" if settings.regression else "DriftClassifier"
            raise ValueError(f"{directory} holds the model of a {expected}; use {expected}.load")
        changes = {name: value for name in OTHER_TABLE_SETTINGS if (value := vars(settings)[name])}
        estimator = cls(
            None if settings.attribute == ROW_NUMBER else settings.attribute,
            method=settings.method,
            categorical=settings.categorical,
            ignore=settings.ignore,
            settings={**changes, **settings.other_settings} or None,
            device=device,
            random_state=settings.seed,
        )
        if settings.balanced:
            estimator.set_params(balanced=True)
        model = TableModel(checkpoint, str(device))
        model.selected_hashes = storage.load_selection(directory)
        estimator._set_fitted_attributes(model, storage.load_result(directory / storage.RESULT))
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.non_deterministic = self.random_state is None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the versioned checkpoint and no module, so that later releases can load it."""
        state = dict(super().__getstate__())
        if model := state.pop("_model", None):
            state["_checkpoint_bytes"] = storage.serialize_checkpoint(model.checkpoint)
            state["_selected_hashes"] = model.selected_hashes
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoint_bytes = state.pop("_checkpoint_bytes", None)
        selected_hashes = state.pop("_selected_hashes", [])
        super().__setstate__(state)
        if checkpoint_bytes:
            try:
                device = str(cda.select_device(str(self.device)))
            except (RuntimeError, ValueError):  # it was pickled on a machine with another device
                device = "cpu"
            checkpoint = storage.parse_checkpoint(io.BytesIO(checkpoint_bytes), PICKLE_NAME)
            model = TableModel(checkpoint, device)
            model.selected_hashes = selected_hashes
            self._set_fitted_attributes(model, migrations.migrate_record(self.result_, PICKLE_NAME))

    def _resolve_settings(
        self, label: str, attribute: str, column_names: list[str]
    ) -> TableSettings:
        seed = self.random_state
        if not isinstance(seed, Integral):  # None must not advance NumPy's global generator
            generator = np.random.RandomState() if seed is None else check_random_state(seed)
            seed = generator.randint(2**31)
        parameters: dict[str, Any] = {
            "dataset": "table",
            "label": label,
            "attribute": attribute,
            "method": self.method,
            "categorical": frames.get_column_names(self.categorical, column_names),
            "ignore": frames.get_column_names(self.ignore, column_names),
            "regression": self._is_regression,
            "balanced": bool(getattr(self, "balanced", False)),
            "device": str(self.device),
            "seed": int(seed),
        }
        other_settings = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in (self.settings or {}).items()
        }
        for name in other_settings.keys() & {*parameters, *COMMAND_LINE_SETTINGS}:
            raise ValueError(
                f"settings cannot have {name}; see the parameters of {type(self).__name__}"
            )
        for name in other_settings.keys() & OTHER_TABLE_SETTINGS:
            parameters[name] = other_settings.pop(name)
        settings = TableSettings(**parameters, other_settings=other_settings)
        if other_settings or self.method != LEARNER:
            import_bridge().check_settings(settings)
        return settings

    def _set_fitted_attributes(self, model: TableModel, result: storage.Result) -> None:
        checkpoint = model.checkpoint
        self._model = model
        self.result_ = result
        self._restore_labels(checkpoint)
        metadata = checkpoint["estimator"] or {
            "column_names": list(checkpoint["input"]["columns"]),
            "has_names": True,
        }
        self._column_names = metadata["column_names"]
        self.n_features_in_ = len(self._column_names)
        self.__dict__.pop("feature_names_in_", None)
        if metadata["has_names"]:
            self.feature_names_in_ = np.array(self._column_names, object)

    def _restore_labels(self, checkpoint: storage.Checkpoint) -> None:
        """Set the fitted attributes that describe the labels, if there are any."""

    def _score_labelled_rows(
        self, compute_score: Callable[..., float], decisions: np.ndarray, y: Any, sample_weight: Any
    ) -> float:
        name, rows = frames.build_table(pd.DataFrame(), frames.convert_labels(y, len(decisions)))
        labels, is_labelled, _ = self._model.target.read_labels(rows, name)
        if not is_labelled.any():
            raise ValueError("every label in y is missing, so there is no row to score")
        if sample_weight is not None:
            sample_weight = np.asarray(sample_weight)[is_labelled]
        return compute_score(
            labels[is_labelled], decisions[is_labelled], sample_weight=sample_weight
        )

    def _read_inputs(self, X: Any) -> Inputs:
        return self._get_model().read_inputs(self._align(X))

    def _get_model(self) -> TableModel:
        check_is_fitted(self)
        return self._model

    def _align(self, X: Any) -> pd.DataFrame:
        """Return `X` with the column names of training. Unnamed columns match by position."""
        frame, has_names = frames.convert_features(X, index_name=self.attribute)
        if has_names and hasattr(self, "feature_names_in_"):
            return frame
        if frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return frame.set_axis(self._column_names, axis=1)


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
        method: str = LEARNER,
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

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`.   -> (N, K)"""
        inputs = self._read_inputs(X)
        probabilities = np.empty((len(inputs.samples), len(self.classes_)))
        start = 0
        for chunk in self._model.iterate_outputs(inputs):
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

    def _restore_labels(self, checkpoint: storage.Checkpoint) -> None:
        stored = {"values": checkpoint["classes"], "dtype": "object"}  # from the command line
        stored = (checkpoint["estimator"] or {}).get("labels", stored)
        labels = np.array(stored["values"], stored["dtype"])
        sort_keys = [(isinstance(label, str), label) for label in labels]  # text after numbers
        self._class_order = sorted(range(len(labels)), key=sort_keys.__getitem__)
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

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's value, in the unit of `y`.   -> (N,)"""
        inputs = self._read_inputs(X)
        chunks = self._model.iterate_outputs(inputs)
        return np.concatenate([np.empty(0), *map(self._model.target.decide, chunks)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows whose label is not missing."""
        return self._score_labelled_rows(r2_score, self.predict(X), y, sample_weight)


# So that a pickle names only the public module.
DriftClassifier.__module__ = DriftRegressor.__module__ = "cda"


def create_comparator(estimator: Any, X: Any) -> Comparator | None:
    if isinstance(estimator, DriftEstimator):
        return wrap_model(estimator._get_model(), "the other model", estimator._align(X))
    return None if estimator is None else wrap_estimator(estimator, X)


def list_warnings(dataset: Dataset, left_out: Mapping[str, str], verbose: bool) -> list[str]:
    """Return the notes of `dataset`, and why columns are left out, other than ignored ones."""
    left_out = {**left_out, **dataset.input_spec.left_out}
    reasons = {name: reason for name, reason in left_out.items() if reason != schema.IGNORED}
    # The note on copies concerns only the scores.
    notes = [note for note in dataset.notes if verbose or COPIES_NOTE not in note]
    return notes + schema.describe_reasons(reasons, "left out")
