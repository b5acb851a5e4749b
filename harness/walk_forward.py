"""Walk-forward validation: replaying a labelled history, to measure what refitting is worth."""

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

from . import data, frames, table
from .base_estimator import DriftEstimator, build_training_task
from .evaluate import Report, describe_input
from .evaluation.intervals import Estimate
from .evaluation.targets import Target, create_target
from .predict import Classifier, DriftWarning
from .remedies import replace_flags_in_errors
from .run import report, resume
from .run.settings import Settings, format_flag, get_baseline_settings
from .selection import mark_rows
from .training.progress import create_progress_bar
from .training.registry import BASELINE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REFITTED, FROZEN = "refitted", "frozen"


@dataclass(frozen=True)
class Fold:
    """The row indices of one period's fit and prediction."""

    name: str  # of the period
    known: np.ndarray  # the rows of all earlier periods
    labelled: np.ndarray  # those of them whose labels have arrived
    scored: np.ndarray


FitAndPredict = Callable[[Fold], np.ndarray]  # it returns the labels that it predicts


class WalkForward(Report):
    """Each model's score in each period, and its difference from the refitted model."""

    def __repr__(self) -> str:
        return report.format_walk_forward(self.record)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each model and period, or "overall". `difference` is refitted minus model."""
        tables = {name: report.tabulate_metrics(run) for name, run in self.record["models"].items()}
        return pd.concat(tables, names=["model", "period"])

    def plot(self) -> "Figure":
        from .run import plots  # matplotlib is slow to import

        return plots.plot_walk_forward(self.record)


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


def replay_history(
    config: data.DataConfig,
    rows: table.Table,
    model: FitAndPredict,
    baselines: Mapping[str, FitAndPredict],
    period: str | int,
    delay: int,
    job_count: int | None,
) -> WalkForward:
    """Score `model`, refitted and frozen, and the `baselines`. `config` names the columns."""
    cda.check_setting("the label delay", delay, int)
    for name in baselines.keys() & {REFITTED, FROZEN}:
        raise ValueError(f"a baseline cannot be named {name}, as the estimator's results are")
    periods = data.evaluation.read_periods(rows, config.attribute, period)
    parsed = table.task.parse_target(config, rows, periods.indices, [])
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
    periods: data.evaluation.Periods, labels: np.ndarray, is_labelled: np.ndarray, delay: int
) -> list[Fold]:
    """Return a fold for each period, once two distinct labels have arrived.

    A period is scored only if half of its rows have labels, as fewer may have been selected.
    """
    names, indices = list(periods.attribute_by_domain), periods.indices
    folds = []
    if len(names) > delay + 1:
        # One more, empty period, because the splitter refuses to make a single split.
        splitter = TimeSeriesSplit(len(names) - delay, test_size=1, gap=delay)
        for labelled_periods, (index,) in splitter.split(range(len(names) + 1)):
            labelled = np.flatnonzero(is_labelled & (indices <= labelled_periods[-1]))
            scored = np.flatnonzero(is_labelled & (indices == index))
            is_fair = len(scored) >= max(1, (indices == index).sum() / 2)
            if is_fair and (labels[labelled] != labels[labelled[:1]]).any():
                known = np.flatnonzero((indices >= 0) & (indices < index))
                folds.append(Fold(names[index], known, labelled, scored))
    if not folds:
        raise ValueError(
            f"no period can be scored: {periods.attribute_name} spans {len(names)} period(s), and "
            f"with a delay of {delay}, one in which half of the rows have labels must come "
            f"{delay + 1} or more after those that give two distinct labels to train on; give a "
            "shorter period or delay"
        )
    return folds


def describe_skipped_periods(periods: data.evaluation.Periods, folds: list[Fold]) -> list[str]:
    names = list(periods.group_rows())
    scored_names = {fold.name for fold in folds}
    skipped = [name for name in names[names.index(folds[0].name) :] if name not in scored_names]
    note = f"most rows are unlabelled, so these are not scored: {data.format_name_list(skipped)}"
    return [note] if skipped else []


def run_job(name: str, model: FitAndPredict, fold: Fold) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            return np.asarray(model(fold))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the {name} model of the period {fold.name} failed, with {len(fold.labelled):,} "
            f"labelled rows to train on: {error}"
        ) from error


def score_decisions(
    target: Target,
    decisions: np.ndarray,
    refitted: np.ndarray,
    labels: np.ndarray,
    periods: data.evaluation.Periods,
) -> dict[str, Any]:
    """Return one model's "overall" scores, and those of its "domains". The arrays are (N,)."""

    def score_rows(rows: np.ndarray) -> dict[str, Any]:
        is_labelled = np.ones(len(rows), bool)
        difference = target.estimate_difference(
            refitted[rows], decisions[rows], labels[rows], is_labelled
        )
        return {
            "count": len(rows),
            **target.estimate_headline(decisions[rows], labels[rows]).to_record(target.headline),
            **(Estimate() if decisions is refitted else difference).to_record("difference"),
        }

    return {
        "overall": score_rows(np.arange(len(labels))),
        "domains": [
            {"name": name, "attribute": periods.attribute_by_domain[name], **score_rows(rows)}
            for name, rows in periods.group_rows().items()
        ],
    }
