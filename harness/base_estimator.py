"""What `DriftClassifier` and `DriftRegressor` share: fitting, evaluating, saving and loading."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

import cda

from . import comparators, data, frames, selection, table, vectors
from .evaluate import Evaluation, evaluate_table
from .predict import Classifier
from .remedies import replace_flags, replace_flags_in_errors
from .run import checkpoints, migrations, report, results, resume, storage
from .run.inputs import Inputs
from .run.settings import Settings, resolve_settings
from .torch_state import isolate_torch_state
from .training import late_labels, registry, tabular
from .training.models import ModelConfig

LABEL_REASON = "the label"  # why a column of `X` is left out, if `y` was taken from it
PICKLE_NAME = Path("the estimator")  # in error messages
COMMAND_LINE_SETTINGS = "table", "embeddings", "out", "baseline", "save_every"


class DriftEstimator(BaseEstimator):
    """`DriftRegressor` documents the parameters and the attributes."""

    _is_regression: ClassVar[bool]

    def __init__(
        self,
        attribute: str | int | None = None,
        *,
        method: str = registry.VECTOR_DEFAULT,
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

    @replace_flags_in_errors()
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
            task = build_training_task(settings, rows, weights)
            self._print(*map(replace_flags, task.summary))
            left_out = {label_name: LABEL_REASON} if label_name in frame else {}
            for note in list_warnings(task, left_out, self.verbose):
                warnings.warn(note, stacklevel=3)
            checkpoint, result = self._train(settings, task)

        checkpoint["estimator"] = {
            "labels": self._describe_labels(labels, task),
            "column_names": column_names[: X.shape[1]] if hasattr(X, "iloc") else column_names,
            "has_names": has_names,
        }
        self._selected_hashes: list[int] = []
        self._restore(storage.serialize_checkpoint(checkpoint), result, str(self.device))
        return self

    @replace_flags_in_errors()
    def select_rows(self, X: Any, count: int, against: Any = None) -> np.ndarray:
        """Return the positions in `X` of the `count` rows that are best to label, ascending.

        They are best to train on or, if `against` is another fitted estimator, to compare the two
        with `evaluate`. The estimator remembers them, as they are no fair sample.
        """
        classifier, inputs = self._get_classifier(), self._read_inputs(X)
        comparator = create_comparator(against, X)
        other = comparator and comparator(classifier.target, inputs)
        return selection.select_rows(classifier, inputs, count, other=other).numpy()

    @replace_flags_in_errors()
    def evaluate(
        self, X: Any, y: Any = None, bins: int | str = 0, against: Any = None
    ) -> Evaluation:
        """Return the metrics and the column drift along the attribute, as `--evaluate` does.

        Args:
            y: the labels, of which any may be missing. Without them, only the drift is measured.
            bins: the number of periods, or a calendar period such as "M".
            against: any fitted estimator, to get the difference from it with a 95% interval.
        """
        classifier, frame = self._get_classifier(), self._align(X)
        if y is None:
            label_name, rows = None, table.convert_frame(frame)
        else:
            label_name, rows = frames.build_table(frame, frames.convert_labels(y, len(frame)))
        return evaluate_table(
            classifier, rows, label_name, bins=bins, against=create_comparator(against, X)
        )

    @property
    def schema_(self) -> pd.DataFrame:
        """Each input column's `type`, whether it is `used`, and the `reason` if not in every row.

        A column that is not used has no type.
        """
        classifier = self._get_classifier()
        schema, config = classifier.input_spec, classifier.config
        reasons = schema.left_out | table.schema.find_partial_use(schema)
        unlisted = {table.make_key(config["label"]): LABEL_REASON}
        unlisted[table.make_key(config["attribute"])] = "the attribute"
        names = self._column_names
        if not self._has_all_names:
            names = [*names, *schema.left_out, config["attribute"]]
        records = []
        for name in map(table.normalize_text, names):
            column_type = schema.types.get(name, {}).get("type")
            default_reason = (
                "" if column_type else unlisted.get(table.make_key(name), table.schema.NO_NAME)
            )
            reason = replace_flags(reasons.get(name, default_reason))
            records.append({"type": column_type, "used": bool(column_type), "reason": reason})
        return pd.DataFrame(records, pd.Index(names, name="column"))

    @property
    def column_drift_(self) -> pd.DataFrame:
        """Each column's distance from the labelled rows in each period of `X`, largest first."""
        check_is_fitted(self)
        return report.tabulate_column_drift(self.result_)

    def save(self, run_directory: str | Path) -> None:
        """Write a new run directory, which `load` and the command line open."""
        from .run import plots  # matplotlib is slow to import

        directory = Path(run_directory).expanduser()
        png = plots.plot_run([self.result_], self._get_classifier().classes)
        with storage.lock_directory(directory):
            for name in storage.CHECKPOINT, storage.RESULT:
                storage.check_absent(directory / name)
            storage.write_atomically(directory / storage.CHECKPOINT, self._checkpoint_bytes)
            storage.save_result(directory, self.result_)
            storage.write_plot(directory / storage.PLOT, png)
            if self._selected_hashes:
                storage.save_selection(directory, self._selected_hashes)

    @classmethod
    def load(cls, run_directory: str | Path, device: str = "auto") -> Self:
        """Return the fitted estimator of a finished run on a table."""
        directory = Path(run_directory).expanduser()
        checkpoint = storage.load_checkpoint(directory)
        if not checkpoint["input"].get("columns"):
            raise ValueError(f"{directory} was not trained on a table's columns; use Classifier")
        checkpoints.check_finished(checkpoint, directory)
        settings = Settings.from_dict(checkpoint["config"])
        if settings.regression != cls._is_regression:
            expected = "DriftRegressor" if settings.regression else "DriftClassifier"
            raise ValueError(f"{directory} holds the model of a {expected}; use {expected}.load")
        estimator = cls(device=device)
        parameters = extract_parameters(settings)
        estimator.set_params(
            **{name: parameters[name] for name in estimator.get_params().keys() & parameters}
        )
        estimator._selected_hashes = storage.load_selection(directory)
        result = storage.load_result(directory / storage.RESULT)
        estimator._restore(storage.serialize_checkpoint(checkpoint), result, str(device))
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.non_deterministic = self.random_state is None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the versioned checkpoint and no module, so that later releases can load it."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_classifier"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_checkpoint_bytes" in state:
            try:
                device = str(cda.select_device(str(self.device)))
            except (RuntimeError, ValueError):  # it was pickled on a machine with another device
                device = "cpu"
            self._selected_hashes = state.get("_selected_hashes", [])
            result = migrations.migrate_record(self.result_, PICKLE_NAME)
            self._restore(self._checkpoint_bytes, result, device)

    def _resolve_settings(self, label: str, attribute: str, column_names: list[str]) -> Settings:
        seed = self.random_state
        if not isinstance(seed, Integral):  # None must not advance NumPy's global generator
            generator = np.random.RandomState() if seed is None else check_random_state(seed)
            seed = generator.randint(2**31)
        parameters = {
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
        return resolve_settings(**parameters, **other_settings)

    def _train(
        self, settings: Settings, task: data.Task
    ) -> tuple[storage.Checkpoint, storage.Result]:
        self._print(f"Training {settings.method}...")
        trainer, checkpoint = resume.train_in_memory(settings, task, self.verbose)
        result = results.build_result(settings, task, trainer, checkpoint, self.verbose)
        self._print(report.format_report([result], results.get_findings(trainer, task)))
        return checkpoint, result

    def _restore(self, checkpoint_bytes: bytes, result: storage.Result, device: str) -> None:
        """Set every fitted attribute from a serialised checkpoint."""
        checkpoint = storage.parse_checkpoint(io.BytesIO(checkpoint_bytes), PICKLE_NAME)
        self._classifier = Classifier(checkpoint, device)
        self._classifier.selected_hashes = self._selected_hashes
        self._checkpoint_bytes = checkpoint_bytes
        self.result_ = result

        self._restore_labels(checkpoint)
        metadata = checkpoint["estimator"] or {
            "column_names": list(checkpoint["input"]["columns"]),
            "has_names": True,
        }
        self._column_names = metadata["column_names"]
        self._has_all_names = bool(checkpoint["estimator"])  # the command line stores only features
        self.n_features_in_ = len(self._column_names)
        self.__dict__.pop("feature_names_in_", None)
        if metadata["has_names"]:
            self.feature_names_in_ = np.array(self._column_names, object)

    def _describe_labels(self, labels: pd.Series, task: data.Task) -> dict[str, Any] | None:
        """Return what `_restore_labels` needs to give predictions the type of `labels`."""
        return None

    def _restore_labels(self, checkpoint: storage.Checkpoint) -> None:
        """Set the fitted attributes that describe the labels, if there are any."""

    def _score_labelled_rows(
        self, compute_score: Callable[..., float], decisions: np.ndarray, y: Any, sample_weight: Any
    ) -> float:
        name, rows = frames.build_table(pd.DataFrame(), frames.convert_labels(y, len(decisions)))
        labels, is_labelled, _ = self._classifier.target.read_labels(rows, name)
        if not is_labelled.any():
            raise ValueError("every label in y is missing, so there is no row to score")
        if sample_weight is not None:
            sample_weight = np.asarray(sample_weight)[is_labelled]
        return compute_score(
            labels[is_labelled], decisions[is_labelled], sample_weight=sample_weight
        )

    def _read_inputs(self, X: Any) -> Inputs:
        return self._get_classifier().reader.read_inputs(self._align(X))

    def _get_classifier(self) -> Classifier:
        check_is_fitted(self)
        return self._classifier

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

    def _print(self, *lines: str) -> None:
        if self.verbose:
            print(*lines, sep="\n", flush=True)


def build_training_task(
    settings: Settings, rows: table.Table, weights: np.ndarray | None = None
) -> data.Task:
    """Return the task of a table in memory, for `resume.train_in_memory`."""
    task = table.build_task(settings.extract_config(data.DataConfig), rows, weights)
    if not isinstance(task.input_spec, vectors.Columns):
        raise ValueError(
            f"{rows.name} has a column of image paths; train on images with the command line, "
            "without walk-forward validation"
        )
    settings.extract_config(ModelConfig).check_encoder(task)
    if weights is not None and not settings.uses_tabular_learner:
        raise ValueError(
            f"--method {settings.method} takes no sample_weight; use --method "
            f"{registry.VECTOR_DEFAULT}"
        )
    return late_labels.exclude_from_scoring(task, tabular.is_tabular(settings, task))


def create_comparator(estimator: Any, X: Any) -> comparators.Comparator | None:
    if isinstance(estimator, DriftEstimator):
        return comparators.wrap_run(
            estimator._get_classifier(), "the other model", estimator._align(X)
        )
    return None if estimator is None else comparators.wrap_estimator(estimator, X)


def extract_parameters(settings: Settings) -> dict[str, Any]:
    """Return the estimator's parameters that give `settings`."""
    defaults = resolve_settings(dataset="table", method=settings.method).identity
    parameter_names = {
        "dataset",
        "label",
        "attribute",
        "categorical",
        "ignore",
        "balanced",
        "regression",
        "seed",
    }
    other_settings = {
        name: value
        for name, value in settings.identity.items()
        if name not in parameter_names and value != defaults.get(name)
    }
    return {
        "attribute": None if settings.attribute == table.task.ROW_NUMBER else settings.attribute,
        "method": settings.method,
        "categorical": settings.categorical,
        "ignore": settings.ignore,
        "balanced": settings.balanced,
        "settings": other_settings or None,
        "random_state": settings.seed,
    }


def list_warnings(task: data.Task, left_out: Mapping[str, str], verbose: bool) -> list[str]:
    """Return the notes of `task`, and why its columns and those `left_out` are, unless ignored."""
    assert isinstance(task.input_spec, vectors.Columns)
    left_out = {**left_out, **task.input_spec.left_out}
    reasons = {name: reason for name, reason in left_out.items() if reason != table.schema.IGNORED}
    # The note on copies concerns only the scores.
    notes = [note for note in task.notes if verbose or table.task.COPIES_NOTE not in note]
    return notes + table.schema.describe_reasons(reasons, "left out")
