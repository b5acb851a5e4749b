"""Measure what a few late labels gain on tables: `python -m harness.label_suite DIR`.

DIR is as for `harness.table_suite`, and the results go to the same file. It needs lightgbm.
With --regression, the column `label` holds numbers.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import cli, table_suite
from .estimator import DriftClassifier, DriftRegressor
from .evaluation.intervals import compute_rmse
from .experiments.suite_results import LABEL_PROTOCOLS, RANDOM, RIDGE, SELECTED, WEIGHTED, Record

MAX_ROW_COUNT = 15_000
LABEL_COUNTS = 30, 100
BASELINE_LABEL_COUNTS = 0, 30, 100, 300
RIDGE_PENALTIES = np.logspace(-6, 4, 21)

BaselineFitter = Callable[[pd.DataFrame, pd.Series, np.ndarray], Any]  # x, labels, weights -> model


@dataclass(frozen=True)
class Problem:
    """What differs between the suite for classes and the suite for numbers."""

    label_type: type
    estimator_type: type[DriftClassifier | DriftRegressor]
    baselines: Mapping[str, BaselineFitter]
    score_model: Callable[[Any, pd.DataFrame, pd.Series, float], Record]


def fit_lightgbm_classifier(x: pd.DataFrame, labels: pd.Series, weights: np.ndarray) -> Any:
    from lightgbm import LGBMClassifier

    return LGBMClassifier(verbose=-1, n_jobs=1).fit(x, labels, sample_weight=weights)


def fit_lightgbm_regressor(x: pd.DataFrame, labels: pd.Series, weights: np.ndarray) -> Any:
    from lightgbm import LGBMRegressor

    return LGBMRegressor(verbose=-1, n_jobs=1).fit(x, labels, sample_weight=weights)


def fit_ridge(x: pd.DataFrame, labels: pd.Series, weights: np.ndarray) -> Any:
    """Fit ridge regression, with the penalty that has the lowest leave-one-out error."""
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline

    encoder = table_suite.create_linear_encoder(x).set_params(sparse_threshold=0)
    model = make_pipeline(encoder, RidgeCV(RIDGE_PENALTIES))
    return model.fit(x, labels, ridgecv__sample_weight=weights)


def score_regressor(model: Any, x: pd.DataFrame, labels: pd.Series, start_time: float) -> Record:
    """Return the RMSE of a fitted regressor, and the CPU seconds since `start_time`."""
    rmse = compute_rmse(model.predict(x) - labels.to_numpy())
    return {"seconds": round(time.process_time() - start_time, 2), "rmse": float(f"{rmse:.5g}")}


CLASSIFICATION = Problem(
    str, DriftClassifier, {WEIGHTED: fit_lightgbm_classifier}, table_suite.score_model
)
REGRESSION = Problem(
    float, DriftRegressor, {WEIGHTED: fit_lightgbm_regressor, RIDGE: fit_ridge}, score_regressor
)


def split_table(
    table: pd.DataFrame, protocol: str, seed: int
) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
    """Return the training rows, the shuffled index of those to label from, and the test rows.

    "spread" is the table suite's "backtest", but labels may come from a random half of the later
    rows, and only the other half is scored. "future" is its "unseen".
    """
    train, test = table_suite.split_table(table, "backtest" if protocol == "spread" else "unseen")
    pool = np.random.default_rng(seed).permutation(train.index[train.label.isna()])
    if protocol == "spread":
        pool, scored = np.array_split(pool, 2)
        test = table.loc[scored]
    return train, pool, test


def score_table(path: Path, problem: Problem, protocol: str, seed: int) -> Iterator[Record]:
    """Yield the scores of the weighted baselines, and ours with random and with selected labels."""
    table = pd.read_parquet(path).astype({"label": problem.label_type})
    table = table.sample(min(len(table), MAX_ROW_COUNT), random_state=0).sort_index()
    train, pool, test = split_table(table, protocol, seed)
    source = train.index[train.label.notna()]

    def score_baseline(fit_baseline: BaselineFitter, late: np.ndarray) -> Record:
        """With late labels, the attribute is a feature, and they weigh as much as the source."""
        start_time = time.process_time()
        labelled = table.loc[[*source, *late]]
        x, test_x = table_suite.encode_features(labelled, test)
        weights = np.ones(len(labelled))
        if len(late):
            x, test_x = (part.assign(attribute=table.attribute.rank()) for part in (x, test_x))
            weights[len(source) :] = max(1, len(source) / len(late))
        model = fit_baseline(x, labelled.label, weights)
        return problem.score_model(model, test_x, test.label, start_time)

    def fit_estimator(late: np.ndarray) -> tuple[Any, Record]:
        start_time = time.process_time()
        y = table.label.where(table.index.isin([*source, *late]))[train.index]
        model = problem.estimator_type("attribute", device="cpu", random_state=seed)
        model.fit(train.drop(columns="label"), y)
        return model, problem.score_model(model, test, test.label, start_time)

    def name_record(record: Record, method: str, label_count: int) -> Record:
        return {"method": method, "label_count": label_count, "seed": seed, **record}

    for (method, fit_baseline), count in product(problem.baselines.items(), BASELINE_LABEL_COUNTS):
        yield name_record(score_baseline(fit_baseline, pool[:count]), method, count)
    first_model, record = fit_estimator(pool[:0])
    yield from (name_record(record, method, 0) for method in (RANDOM, SELECTED))
    for count in LABEL_COUNTS:
        selected = pool[first_model.select_rows(table.loc[pool], min(count, len(pool)))]
        for method, late in (RANDOM, pool[:count]), (SELECTED, selected):
            yield name_record(fit_estimator(late)[1], method, count)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.exit_on_error(), warnings.catch_warnings(action="ignore"):
        parser = table_suite.create_parser(__doc__, LABEL_PROTOCOLS)
        parser.add_argument("--regression", action="store_true", help="the labels are numbers")
        options = parser.parse_args(argv)
        problem = REGRESSION if options.regression else CLASSIFICATION
        paths = table_suite.list_tables(options.directory)
        for seed, protocol, path in product(options.seeds, options.protocols, paths):
            scores = score_table(path, problem, protocol, seed)
            table_suite.store_scores(options.out, path, protocol, scores)


if __name__ == "__main__":
    main()
