"""Measure what a few late labels gain on tables: `python -m harness.label_suite DIR`.

DIR is as for `harness.table_suite`, and the results go to the same file. It needs lightgbm.
With --regression, the column `label` holds numbers.
"""

import time
import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline

from cda_toolkit.estimator import DriftClassifier, DriftRegressor

from . import cli, table_suite
from .experiments.results import Record
from .experiments.suite import LABEL_PROTOCOLS, RANDOM, RIDGE, SELECTED, WEIGHTED
from .table_suite import score_model

MAX_ROW_COUNT = 15_000
LABEL_COUNTS = 30, 100
BASELINE_LABEL_COUNTS = 0, 30, 100, 300
RIDGE_PENALTIES = np.logspace(-6, 4, 21)


def fit_baseline(method: str, x: pd.DataFrame, labels: pd.Series, weights: np.ndarray) -> Any:
    """Fit LightGBM, or ridge regression with the penalty of the lowest leave-one-out error."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    if method == RIDGE:
        encoder = table_suite.create_linear_encoder(x).set_params(sparse_threshold=0)
        model = make_pipeline(encoder, RidgeCV(RIDGE_PENALTIES))
        return model.fit(x, labels, ridgecv__sample_weight=weights)
    model_type = LGBMRegressor if labels.dtype == float else LGBMClassifier
    return model_type(verbose=-1, n_jobs=1).fit(x, labels, sample_weight=weights)


def score_table(path: Path, is_regression: bool, protocol: str, seed: int) -> Iterator[Record]:
    """Yield the scores of the weighted baselines, and ours with random and with selected labels.

    "spread" is the table suite's "backtest", but labels may come from a random half of the later
    rows, and only the other half is scored. "future" is its "unseen".
    """
    table = pd.read_parquet(path).astype({"label": float if is_regression else str})
    table = table.sample(min(len(table), MAX_ROW_COUNT), random_state=0).sort_index()
    train, test = table_suite.split_table(table, "backtest" if protocol == "spread" else "unseen")
    source = train.index[train.label.notna()]
    pool = np.random.default_rng(seed).permutation(train.index[train.label.isna()])  # to label
    if protocol == "spread":
        pool, scored = np.array_split(pool, 2)
        test = table.loc[scored]

    def score_baseline(method: str, late: np.ndarray) -> Record:
        """With late labels, the attribute is a feature, and they weigh as much as the source."""
        start_time = time.process_time()
        labelled = table.loc[[*source, *late]]
        x, test_x = table_suite.encode_features(labelled, test)
        weights = np.ones(len(labelled))
        if len(late):
            x, test_x = (part.assign(attribute=table.attribute.rank()) for part in (x, test_x))
            weights[len(source) :] = max(1, len(source) / len(late))
        model = fit_baseline(method, x, labelled.label, weights)
        return score_model(model, test_x, test.label, start_time)

    def fit_estimator(late: np.ndarray) -> tuple[Any, Record]:
        start_time = time.process_time()
        y = table.label.where(table.index.isin([*source, *late]))[train.index]
        estimator_type = DriftRegressor if is_regression else DriftClassifier
        model = estimator_type("attribute", device="cpu", random_state=seed)
        model.fit(train.drop(columns="label"), y)
        return model, score_model(model, test, test.label, start_time)

    def name_record(record: Record, method: str, label_count: int) -> Record:
        return {"method": method, "label_count": label_count, "seed": seed, **record}

    baselines = [WEIGHTED, RIDGE] if is_regression else [WEIGHTED]
    for method, count in product(baselines, BASELINE_LABEL_COUNTS):
        yield name_record(score_baseline(method, pool[:count]), method, count)
    first_model, record = fit_estimator(pool[:0])
    yield from (name_record(record, method, 0) for method in (RANDOM, SELECTED))
    for count in LABEL_COUNTS:
        selected = pool[first_model.select_rows(table.loc[pool], min(count, len(pool)))]
        for method, late in (RANDOM, pool[:count]), (SELECTED, selected):
            yield name_record(fit_estimator(late)[1], method, count)


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = table_suite.create_parser(__doc__, LABEL_PROTOCOLS)
    parser.add_argument("--regression", action="store_true", help="the labels are numbers")
    options = parser.parse_args(argv)
    paths = table_suite.list_tables(options.directory)
    with warnings.catch_warnings(action="ignore"):
        for seed, protocol, path in product(options.seeds, options.protocols, paths):
            scores = score_table(path, options.regression, protocol, seed)
            table_suite.store_scores(options.out, path, protocol, scores)


if __name__ == "__main__":
    main()
