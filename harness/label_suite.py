"""Measure what a few late labels gain on tables: `python -m harness.label_suite DIR`.

DIR is as for `harness.table_suite`, and the results go to the same file. It needs lightgbm.
With --regression, the column `label` holds numbers.
"""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from cda_toolkit.estimator import DriftClassifier, DriftRegressor

from . import cli
from .arguments import Parser
from .experiments.results import Record
from .experiments.suite import LABEL_PROTOCOLS, RANDOM, RIDGE, SELECTED, WEIGHTED
from .table_suite import run_suite, score_baseline, score_model, split_table

MAX_ROW_COUNT = 15_000
LABEL_COUNTS = 30, 100
BASELINE_LABEL_COUNTS = 0, 30, 100, 300


def score_table(table: pd.DataFrame, protocol: str, options: Namespace) -> Iterator[Record]:
    """Yield the scores of the weighted baselines, and ours with random and with selected labels.

    "spread" is the table suite's "backtest", but labels may come from a random half of the later
    rows, and only the other half is scored. "future" is its "unseen".
    """
    table = table.astype({"label": float if options.regression else str})
    table = table.sample(min(len(table), MAX_ROW_COUNT), random_state=0).sort_index()
    train, test = split_table(table, "backtest" if protocol == "spread" else "unseen")
    source = train.index[train.label.notna()]
    baselines = [WEIGHTED, RIDGE] if options.regression else [WEIGHTED]
    estimator_type = DriftRegressor if options.regression else DriftClassifier

    def fit_estimator(late: np.ndarray, seed: int, test: pd.DataFrame) -> tuple[Any, Record]:
        start_time = time.process_time()
        y = table.label.where(table.index.isin([*source, *late]))[train.index]
        model = estimator_type("attribute", device="cpu", random_state=seed)
        model.fit(train.drop(columns="label"), y)
        return model, {"seed": seed} | score_model(model, test, test.label, start_time)

    for seed in options.seeds:
        pool = np.random.default_rng(seed).permutation(train.index[train.label.isna()])  # to label
        if protocol == "spread":
            pool, scored = np.array_split(pool, 2)
            test = table.loc[scored]
        for method, count in product(baselines, BASELINE_LABEL_COUNTS):
            labelled = table.loc[[*source, *pool[:count]]]
            weights, features = np.ones(len(labelled)), {}
            if late_count := len(pool[:count]):  # together, they weigh as much as the source
                weights[len(source) :] = max(1, len(source) / late_count)
                features["attribute"] = table.attribute.rank()
            scores = score_baseline(method, labelled, test, weights, **features)
            yield scores | {"label_count": count, "seed": seed}
        first_model, record = fit_estimator(pool[:0], seed, test)
        yield from ({"method": method} | record for method in (RANDOM, SELECTED))
        for count in LABEL_COUNTS:
            selected = pool[first_model.select_rows(table.loc[pool], min(count, len(pool)))]
            for method, late in (RANDOM, pool[:count]), (SELECTED, selected):
                yield {"method": method, "label_count": count} | fit_estimator(late, seed, test)[1]


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--regression", action="store_true", help="the labels are numbers")
    run_suite(parser, argv, LABEL_PROTOCOLS, score_table)


if __name__ == "__main__":
    main()
