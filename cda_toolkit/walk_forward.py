"""Walk-forward validation: split a history into folds, fit each, and score them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_regressor
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

import cda

from . import frames, report
from .estimator import DriftEstimator
from .evaluate import Report, describe_input, tabulate_metrics
from .evaluation.intervals import Estimate
from .evaluation.targets import Target, create_target, get_target_type
from .messages import InputError, create_progress_bar, format_name_list
from .model import DriftWarning
from .settings import TableSettings
from .table import Table
from .table.periods import Periods, read_periods
from .table.preparation import parse_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
        return format_walk_forward(self.record)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each model and period, or "overall". `difference` is refitted minus model."""
        tables = {name: tabulate_metrics(run) for name, run in self.record["models"].items()}
        return pd.concat(tables, names=["model", "period"])

    def plot(self) -> "Figure":
        from . import plots  # matplotlib is slow to import

        return plots.plot_walk_forward(self.record)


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

    settings = TableSettings(
        label=label_name, attribute=attribute_name, regression=is_regressor(estimator)
    )
    others = {str(name): bind_estimator(model) for name, model in (baselines or {}).items()}
    return replay_history(settings, rows, bind_estimator(estimator), others, period, delay, n_jobs)


def get_final_step(estimator: Any) -> Any:
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def fit_and_predict_frame(estimator: Any, X: pd.DataFrame, y: pd.Series, fold: Fold) -> np.ndarray:
    rows = fold.known if isinstance(get_final_step(estimator), DriftEstimator) else fold.labelled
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

    folds = split_history(periods, labels, is_labelled, int(delay))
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
    scored_periods = replace(periods, indices=periods.indices[scored])
    return WalkForward(
        {
            **describe_input(Path(rows.name).name, periods, target),
            "period": period if isinstance(period, str) else int(period),
            "delay": int(delay),
            "models": {
                name: score_decisions(
                    target, values, decisions[REFITTED], labels[scored], scored_periods
                )
                for name, values in decisions.items()
            },
            "notes": [*periods.notes, *describe_skipped_periods(periods, folds)],
        }
    )


def split_history(
    periods: Periods, labels: np.ndarray, is_labelled: np.ndarray, delay: int
) -> list[Fold]:
    """Return a fold for each period, once two distinct labels have arrived.

    A period is scored only if half of its rows have labels, as fewer may have been selected.
    """
    names, indices = list(periods.attribute_by_domain), periods.indices
    folds: list[Fold] = []
    if len(names) > delay + 1:
        # One more, empty period, because the splitter refuses to make a single split.
        splitter = TimeSeriesSplit(len(names) - delay, test_size=1, gap=delay)
        for labelled_periods, (index,) in splitter.split(range(len(names) + 1)):
            scored = np.flatnonzero(is_labelled & (indices == index))
            if len(scored) >= max(1, (indices == index).sum() / 2):
                fold = Fold(names[index], index, labelled_periods[-1], indices, is_labelled, scored)
                if folds or len(np.unique(labels[fold.labelled])) > 1:
                    folds.append(fold)
    if not folds:
        raise ValueError(
            f"no period can be scored: {periods.attribute_name} spans {len(names)} period(s), and "
            f"with a delay of {delay}, one in which half of the rows have labels must come "
            f"{delay + 1} or more after those that give two distinct labels to train on; give a "
            "shorter period or delay"
        )
    return folds


def describe_skipped_periods(periods: Periods, folds: list[Fold]) -> list[str]:
    names = list(periods.group_rows())
    scored_names = {fold.name for fold in folds}
    skipped = [name for name in names[names.index(folds[0].name) :] if name not in scored_names]
    note = f"most rows are unlabelled, so these are not scored: {format_name_list(skipped)}"
    return [note] if skipped else []


def run_job(name: str, model: FitAndPredict, fold: Fold) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            return np.asarray(model(fold))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the {name} model of the period {fold.name} failed, with {len(fold.labelled):,} "
            "labelled rows to train on: ",
            error,
        ) from error


def score_decisions(
    target: Target,
    decisions: np.ndarray,
    refitted: np.ndarray,
    labels: np.ndarray,
    periods: Periods,
) -> dict[str, Any]:
    """Return one model's "overall" scores, and those of its "domains". The arrays are (N,)."""

    def score_rows(rows: np.ndarray) -> dict[str, Any]:
        is_labelled = np.ones(len(rows), bool)
        difference = target.estimate_difference(
            refitted[rows], decisions[rows], labels[rows], is_labelled
        )
        return {
            "count": len(rows),
            **target.estimate_primary_metric(decisions[rows], labels[rows]).to_record(
                target.primary_metric
            ),
            **(Estimate() if decisions is refitted else difference).to_record("difference"),
        }

    return {
        "overall": score_rows(np.arange(len(labels))),
        "domains": [
            {"name": name, "attribute": periods.attribute_by_domain[name], **score_rows(rows)}
            for name, rows in periods.group_rows().items()
        ],
    }


def format_walk_forward(record: dict[str, Any]) -> str:
    """Return the text of `--walk-forward`: the scores, and each comparison's conclusion."""
    target_type = get_target_type(record)
    runs = record["models"]
    reference, *others = runs
    headings = [text for name in others for text in (name, "difference", "95% interval")]
    rows = [["period", "scored", reference, *headings]]
    scores_by_model = [
        [*run["domains"], run["overall"] | {"name": "overall"}] for run in runs.values()
    ]
    for first, *other_scores in zip(*scores_by_model, strict=True):
        cells = [report.format_metric(target_type, first, target_type.primary_metric)]
        for scores in other_scores:
            cells += [
                report.format_metric(target_type, scores, name)
                for name in (target_type.primary_metric, "difference")
            ]
            cells.append(report.format_interval(target_type, scores, "difference"))
        rows.append([first["name"], str(first["count"]), *cells])
    lines = [f"note: {note}" for note in record["notes"]]
    lines += [
        f"{target_type.title} on {record['input']}, with labels {record['delay']} period(s) late",
        "",
    ]
    lines += [
        *report.align_columns(rows),
        "",
        f"A difference is {reference} minus the model before it.",
    ]
    for name in others:
        scores = runs[name]["overall"]
        scores = scores | {"compared_count": scores["count"]}
        lines.append(report.describe_comparison(target_type, scores, name, reference))
    return "\n".join(lines)
