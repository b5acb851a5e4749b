"""The loop of walk-forward validation: split a history into folds, fit each, and score them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils.parallel import Parallel, delayed

import cda

from . import data, table
from .evaluate import Report, describe_input
from .evaluation.intervals import Estimate
from .evaluation.targets import Target, create_target
from .predict import DriftWarning
from .run import report
from .training.progress import create_progress_bar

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
        return report.format_walk_forward(self.record)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each model and period, or "overall". `difference` is refitted minus model."""
        tables = {name: report.tabulate_metrics(run) for name, run in self.record["models"].items()}
        return pd.concat(tables, names=["model", "period"])

    def plot(self) -> "Figure":
        from .run import plots  # matplotlib is slow to import

        return plots.plot_walk_forward(self.record)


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
