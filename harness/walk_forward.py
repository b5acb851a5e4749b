"""Walk-forward validation of an estimator on a data frame, or of the command on a file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_regressor
from sklearn.pipeline import Pipeline

from . import data, frames, table
from .base_estimator import DriftEstimator, build_training_task
from .predict import Classifier
from .remedies import replace_flags_in_errors
from .replay import FitAndPredict, Fold, WalkForward, replay_history
from .run import resume
from .run.settings import Settings, format_flag, get_baseline_settings
from .selection import mark_rows
from .training.registry import BASELINE


@replace_flags_in_errors()
def walk_forward_validate(
    estimator: Any,
    X: Any,
    y: Any,
    period: str | int = "M",
    delay: int = 0,
    baselines: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
) -> WalkForward:
    """For each period, fit on what was known before it, and score it.

    Args:
        estimator: a `DriftClassifier` or `DriftRegressor`, or a pipeline that ends in one. Its
            `attribute` orders the rows. Clones of it are refitted, and the first is also frozen.
        period: a calendar period such as "W", "M" or "Q", or a number of equal-frequency periods.
        delay: the number of periods by which labels arrive late. Those periods train unlabelled.
        baselines: other scikit-learn estimators by name, which are refitted on the labelled rows.
            Only a pipeline, or an estimator that has an `attribute`, receives that column.
        n_jobs: the number of processes that fit, as in scikit-learn.
    """
    if not hasattr(get_final_step(estimator), "attribute"):
        raise ValueError(
            "estimator must be a DriftClassifier or DriftRegressor, whose attribute orders the "
            f"rows; got a {type(estimator).__name__}, which can be one of the baselines"
        )
    attribute = get_final_step(estimator).attribute
    frame, _ = frames.convert_features(X, index_name=attribute)
    labels = frames.convert_labels(y, len(frame))
    ordered, attribute_name = frames.resolve_attribute(frame, attribute)
    label_name, rows = frames.build_table(ordered, labels)

    def bind_estimator(model: Any) -> FitAndPredict:
        features = frame
        if not isinstance(get_final_step(model), DriftEstimator):  # which leaves out both itself
            takes_attribute = isinstance(model, Pipeline) or hasattr(model, "attribute")
            unused_names = [label_name] if takes_attribute else [label_name, attribute_name]
            features = frame.drop(columns=unused_names, errors="ignore")
        return partial(fit_and_predict_frame, model, features, labels)

    config = data.DataConfig(
        "table", label=label_name, attribute=attribute_name, regression=is_regressor(estimator)
    )
    others = {str(name): bind_estimator(model) for name, model in (baselines or {}).items()}
    return replay_history(config, rows, bind_estimator(estimator), others, period, delay, n_jobs)


def get_final_step(estimator: Any) -> Any:
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def fit_and_predict_frame(estimator: Any, X: pd.DataFrame, y: pd.Series, fold: Fold) -> np.ndarray:
    rows = fold.known if isinstance(get_final_step(estimator), DriftEstimator) else fold.labelled
    labels = y.iloc[fold.labelled].infer_objects().reindex(rows)
    return clone(estimator).fit(X.iloc[rows], labels).predict(X.iloc[fold.scored])


def replay_file(
    settings: Settings, period: str | int, delay: int, job_count: int | None
) -> WalkForward:
    """Run `--walk-forward`. With `--baseline`, source-only is refitted too."""
    for name in "sources", "validate", "embeddings":
        if getattr(settings, name):
            raise ValueError(f"{format_flag(name)} cannot be used with --walk-forward")
    config = settings.extract_config(data.DataConfig)
    rows = table.task.read_training_table(config)
    rows = table.task.resolve_dates(rows, str(config.attribute))
    baselines: dict[str, FitAndPredict] = {}
    if settings.baseline:
        baselines[BASELINE] = partial(fit_and_predict_table, get_baseline_settings(settings), rows)
    model = partial(fit_and_predict_table, settings, rows)
    return replay_history(config, rows, model, baselines, period, delay, job_count)


def fit_and_predict_table(settings: Settings, rows: table.Table, fold: Fold) -> np.ndarray:
    unlabelled = np.flatnonzero(~np.isin(fold.known, fold.labelled))
    known_rows = mark_rows(rows.select_rows(fold.known), str(settings.label), unlabelled, None)
    _, checkpoint = resume.train_in_memory(settings, build_training_task(settings, known_rows))
    classifier = Classifier(checkpoint, settings.device)
    inputs = classifier.reader.read_inputs(rows.select_rows(fold.scored), allows_blank_columns=True)
    return classifier.target.decode(classifier.compute_outputs(inputs))
