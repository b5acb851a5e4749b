"""Walk-forward validation: split a history into folds, fit each, and score them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

import cda

from . import frames, report
from .estimator import DriftEstimator
from .evaluate import Report, tabulate_metrics
from .evaluation.targets import Record, create_target, get_target_type
from .messages import InputError, create_progress_bar, format_name_list
from .model import DriftWarning
from .settings import TableSettings
from .table import Table
from .table.periods import Periods, read_periods
from .table.preparation import parse_target

REFITTED, FROZEN = "refitted", "frozen"


@dataclass(frozen=True)
class Fold:
    """One period's fit and prediction. Folds share their arrays (N,), to bound the memory."""

    name: str  # of the period
    index: int
    last_labelled_index: int
    period_indices: np.ndarray  # each row's, or -1
    is_labelled: np.ndarray
    scored: np.ndarray  # the indices of the rows to predict

    @property
    def known(self) -> np.ndarray:
        """The indices of the rows of all earlier periods."""
        return np.flatnonzero((self.period_indices >= 0) & (self.period_indices < self.index))

    @property
    def labelled(self) -> np.ndarray:
        """The indices of the rows whose labels have arrived."""
        return np.flatnonzero(self.is_labelled & (self.period_indices <= self.last_labelled_index))


FitAndPredict = Callable[[Fold], np.ndarray]  # it returns the labels that it predicts


class WalkForward(Report):
    """Each model's score in each period, and its difference from the refitted model."""

    def __repr__(self) -> str:
        record, target_type = self.record, get_target_type(self.record)
        primary, runs = target_type.primary_metric, record["models"]
        headings = {name: {primary: name, **report.DIFFERENCE_HEADINGS} for name in runs}
        headings[REFITTED] = {"name": "period", "count": "scored", primary: REFITTED}
        blocks = [(report.list_rows(run), headings[name]) for name, run in runs.items()]
        lines = [f"note: {note}" for note in record["notes"]]
        delay = f"with labels {record['delay']} period(s) late"
        lines += [f"{target_type.title} on {record['input']}, {delay}", ""]
        lines += report.format_table(target_type, *blocks)
        lines += ["", f"A difference is {REFITTED} minus the model before it."]
        for name in list(runs)[1:]:
            scores = runs[name]["overall"] | {"compared_count": runs[name]["overall"]["count"]}
            lines.append(report.describe_comparison(target_type, scores, name, REFITTED)[1])
        return "\n".join(lines)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each model and period, or "overall". `difference` is refitted minus model."""
        tables = {name: tabulate_metrics(run) for name, run in self.record["models"].items()}
        return pd.concat(tables, names=["model", "period"])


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
    settings = TableSettings(
        label=label_name, attribute=attribute_name, regression=is_regressor(estimator)
    )
    fit = partial(fit_and_predict_frame, frame, labels, settings)
    others = {str(name): partial(fit, model) for name, model in (baselines or {}).items()}
    return replay_history(settings, rows, partial(fit, estimator), others, period, delay, n_jobs)


def get_final_step(estimator: Any) -> Any:
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def fit_and_predict_frame(
    X: pd.DataFrame, y: pd.Series, settings: TableSettings, estimator: Any, fold: Fold
) -> np.ndarray:
    rows = fold.known
    if not isinstance(get_final_step(estimator), DriftEstimator):  # which excludes both itself
        takes_attribute = isinstance(estimator, Pipeline) or hasattr(estimator, "attribute")
        unused = [settings.label] if takes_attribute else [settings.label, settings.attribute]
        X, rows = X.drop(columns=unused, errors="ignore"), fold.labelled
    labels = y.iloc[fold.labelled].infer_objects().reindex(rows)
    return clone(estimator).fit(X.iloc[rows], labels).predict(X.iloc[fold.scored])


def replay_history(
    settings: TableSettings,
    rows: Table,
    model: FitAndPredict,
    baselines: Mapping[str, FitAndPredict],
    period: str | int,
    delay: int,
    job_count: int | None,
) -> WalkForward:
    """Score `model`, refitted and frozen, and the `baselines`. `settings` names the columns."""
    cda.check_setting("the label delay", delay, int)
    for name in baselines.keys() & {REFITTED, FROZEN}:
        raise ValueError(f"a baseline cannot be named {name}, as the estimator's results are")
    periods = read_periods(rows, settings.attribute, period)
    parsed = parse_target(rows, settings, periods.indices, [])
    is_labelled = (parsed.y >= 0) & (periods.indices >= 0)
    parsed.check_sources(is_labelled)
    labels, classes, label_format, _ = parsed.encode(is_labelled, is_labelled)
    target = create_target(classes, label_format)

    folds, notes = split_history(periods, labels, is_labelled, int(delay))
    scored = np.concatenate([fold.scored for fold in folds])
    # The frozen model is the first refitted one, so that fit predicts every period.
    jobs = [(FROZEN, model, replace(folds[0], scored=scored))]
    jobs += [(REFITTED, model, fold) for fold in folds[1:]]
    jobs += [(name, baseline, fold) for name, baseline in baselines.items() for fold in folds]
    results = Parallel(job_count, return_as="generator")(delayed(run_job)(*job) for job in jobs)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in (REFITTED, FROZEN, *baselines)}
    with create_progress_bar("walk-forward", len(jobs)) as bar:
        for (name, _, _), predictions in zip(jobs, results, strict=True):
            parts[name].append(predictions)
            bar.update()
    parts[REFITTED].insert(0, parts[FROZEN][0][: len(folds[0].scored)])

    decisions = {name: target.encode(np.concatenate(part)) for name, part in parts.items()}
    labels = labels[scored]

    def score_rows(name: str, indices: np.ndarray) -> Record:
        own, refitted, y = decisions[name][indices], decisions[REFITTED][indices], labels[indices]
        difference = target.estimate_difference(refitted, own, y, np.ones(len(y), bool))
        scores = {"count": len(y), **target.estimate_primary_metric(own, y)}
        return scores | (dict.fromkeys(difference) if name == REFITTED else difference)

    score_domains = replace(periods, indices=periods.indices[scored]).score_domains
    entries = {
        "period": period if isinstance(period, str) else int(period),
        "delay": int(delay),
        "models": {name: score_domains(partial(score_rows, name)) for name in decisions},
        "notes": notes,
    }
    return WalkForward.create(Path(rows.name).name, periods, target, entries)


def split_history(
    periods: Periods, labels: np.ndarray, is_labelled: np.ndarray, delay: int
) -> tuple[list[Fold], list[str]]:
    """Return a fold for each period, once two distinct labels have arrived, and notes.

    A period is scored only if half of its rows have labels, as fewer may have been selected.
    """
    names, indices = list(periods.attribute_by_domain), periods.indices
    folds: list[Fold] = []
    skipped = []
    for index in range(delay + 1, len(names)):
        scored = np.flatnonzero(is_labelled & (indices == index))
        fold = Fold(names[index], index, index - delay - 1, indices, is_labelled, scored)
        if len(scored) >= max(1, (indices == index).sum() / 2):
            if folds or len(np.unique(labels[fold.labelled])) > 1:
                folds.append(fold)
        elif folds and index in indices:
            skipped.append(fold.name)
    if not folds:
        raise ValueError(
            f"no period can be scored: {periods.attribute_name} spans {len(names)} period(s), and "
            f"with a delay of {delay}, one in which half of the rows have labels must come "
            f"{delay + 1} or more after those that give two distinct labels to train on; give a "
            "shorter period or delay"
        )
    note = f"most rows are unlabelled, so these are not scored: {format_name_list(skipped)}"
    return folds, [*periods.notes, note] if skipped else [*periods.notes]


def run_job(name: str, model: FitAndPredict, fold: Fold) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            return np.asarray(model(fold))
    except (TypeError, ValueError) as error:
        failure = f"the {name} model of the period {fold.name} failed"
        training = f"with {len(fold.labelled):,} labelled rows to train on"
        raise InputError(f"{failure}, {training}: ", error) from error
