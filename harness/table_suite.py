"""Compare table runs with LightGBM and logistic regression: `python -m harness.table_suite DIR`.

DIR holds Parquet files with the columns `attribute` and `label`. It needs lightgbm. Times are CPU
seconds, so set OMP_NUM_THREADS=1.
"""

import io
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import compose, impute, preprocessing
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline

from cda_toolkit import provenance, storage
from cda_toolkit.dataset import encode_unknown_classes
from cda_toolkit.evaluation import metrics
from cda_toolkit.evaluation.intervals import compute_rmse
from cda_toolkit.learner.layout import MAX_WEIGHT_RATIO
from cda_toolkit.settings import LEARNER

from . import cli
from .arguments import Parser
from .experiments import suite
from .experiments.results import Record
from .experiments.suite import FILE_NAME, LOGISTIC, PROTOCOLS, RECENCY_BASELINE
from .predict import Classifier
from .registry import discover_methods

MAX_BASELINE_CATEGORIES = 250
RIDGE_PENALTIES = np.logspace(-6, 4, 21)


def split_table(table: pd.DataFrame, protocol: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows, with blank labels where they are hidden, and the scored rows.

    The attribute divides the rows into early, middle and final ones. "backtest" labels the early
    rows, and scores all the others, which it also trains on. "unseen" labels the early rows, and
    holds the final ones out to score. "labelled" labels the middle rows too. "source" is
    "backtest", but holds out a random quarter of the early rows, and scores those.
    """
    values = table.attribute
    is_early = values <= (values.min() if values.nunique() <= 10 else values.quantile(0.3))
    later = values[~is_early]
    penultimate = later[later < later.max()].max()
    is_final = values > min(later.quantile(4 / 7, interpolation="lower"), penultimate)
    if protocol == "labelled":
        return table[~is_final], table[is_final]
    partly_labelled = table.assign(label=table.label.where(is_early))
    if protocol == "source":
        held_out = table[is_early].sample(frac=0.25, random_state=0)
        return partly_labelled.drop(held_out.index), held_out
    if protocol == "backtest":
        return partly_labelled, table[~is_early]
    return partly_labelled[~is_final], table[is_final]


def compute_scores(probabilities: pd.DataFrame, labels: pd.Series) -> Record:
    """Return accuracy, balanced accuracy, the mean one-vs-rest AUC and the ECE, in percent."""
    indices = probabilities.columns.get_indexer(labels)
    is_unknown = indices < 0
    indices[is_unknown] = encode_unknown_classes(labels[is_unknown].to_numpy())
    predictions = metrics.Predictions(torch.tensor(probabilities.values), torch.tensor(indices))
    scores = metrics.compute_all_metrics(predictions, list(probabilities))
    names = "accuracy", "balanced_accuracy", "auc", "calibration_error"
    return {name: round(scores[name], 2) for name in names}


def score_model(model: Any, x: pd.DataFrame, labels: pd.Series, start_time: float) -> Record:
    """Return the scores of a fitted model, and the CPU seconds since `start_time`."""
    is_regression = labels.dtype == float
    outputs = model.predict(x) if is_regression else model.predict_proba(x)
    record = {"seconds": round(time.process_time() - start_time, 2)}
    if is_regression:
        return record | {"rmse": float(f"{compute_rmse(outputs - labels.to_numpy()):.5g}")}
    return record | compute_scores(pd.DataFrame(outputs, columns=model.classes_), labels)


def encode_features(train: pd.DataFrame, test: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the features of both as floats, and as the most frequent categories of `train`."""
    x = train.drop(columns=["attribute", "label"]).dropna(axis=1, how="all")
    dtypes: dict[str, Any] = dict.fromkeys(x, float)
    for name in x.select_dtypes(exclude=["number", "bool"]):
        dtypes[name] = pd.CategoricalDtype(x[name].value_counts().index[:MAX_BASELINE_CATEGORIES])
    return x.astype(dtypes), test[list(x)].astype(dtypes)


def score_baseline(
    method: str, train: pd.DataFrame, test: pd.DataFrame, weights: Any = None, **features: pd.Series
) -> Record:
    """Fit a baseline to the labelled rows `train`, with its default settings, and score it.

    `features` are further columns. Ridge takes the penalty of the lowest leave-one-out error.
    """
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, test_x = (part.assign(**features) for part in encode_features(train, test))
    imputer = impute.SimpleImputer(strategy="median", add_indicator=True)
    encoder = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), list(x.select_dtypes("category"))),
        remainder=make_pipeline(imputer, preprocessing.StandardScaler()),
    )
    start_time = time.process_time()
    if method == LOGISTIC:
        model = make_pipeline(encoder, LogisticRegression(max_iter=200)).fit(x, train.label)
    elif method == suite.RIDGE:
        model = make_pipeline(encoder.set_params(sparse_threshold=0), RidgeCV(RIDGE_PENALTIES))
        model.fit(x, train.label, ridgecv__sample_weight=weights)
    else:
        model_type = LGBMRegressor if train.label.dtype == float else LGBMClassifier
        model = model_type(verbose=-1, n_jobs=1).fit(x, train.label, sample_weight=weights)
    return {"method": method, "seed": 0} | score_model(model, test_x, test.label, start_time)


def score_method(train: pd.DataFrame, test: pd.DataFrame, method: str, seed: int) -> Record:
    """Run the table command, from a file to a run directory, and score it on `test`."""
    log = io.StringIO()
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(log), redirect_stderr(log):
        table_path, run_directory = Path(directory, "train.parquet"), Path(directory, "run")
        train.to_parquet(table_path, index=False)
        flags = {"table": str(table_path), "label": "label", "attribute": "attribute", "seed": seed}
        start_time = time.process_time()
        cli.run_command(flags | {"method": method, "device": "cpu", "out": str(run_directory)})
        record = {"seconds": round(time.process_time() - start_time, 2)}
        predictions = Classifier(run_directory, "cpu").predict(test, probabilities=True)
        probabilities = pd.DataFrame([prediction["probabilities"] for prediction in predictions])
        decision = storage.load_result(run_directory / storage.RESULT).get("curve")
    return record | compute_scores(probabilities, test.label) | {"decision": decision}


def score_table(table: pd.DataFrame, protocol: str, options: Namespace) -> Iterator[Record]:
    train, test = split_table(table.astype({"label": str}), protocol)
    for method in suite.BASELINES:
        yield score_baseline(method, train.dropna(subset="label"), test)
    if train.label.notna().all():  # the strongest weights that our own learner can give
        weights = MAX_WEIGHT_RATIO ** train.attribute.rank(pct=True)
        yield score_baseline(RECENCY_BASELINE, train, test, weights / weights.mean())
    for method, seed in product(options.methods, options.seeds):
        yield {"method": method, "seed": seed} | score_method(train, test, method, seed)


def run_suite(
    parser: Parser,
    argv: Sequence[str] | None,
    protocols: Sequence[str],
    score: Callable[[pd.DataFrame, str, Namespace], Iterator[Record]],
) -> None:
    """Run a suite's command: `score` each table under each protocol, and store every record."""
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs"), help=f"receives {FILE_NAME}")
    parser.add_argument("--protocols", nargs="+", choices=protocols, default=list(protocols))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    options = parser.parse_args(argv)
    if not (paths := sorted(options.directory.glob("*.parquet"))):
        raise FileNotFoundError(f"{options.directory} has no .parquet files")
    hardware = provenance.get_hardware_name(torch.device("cpu"))
    origin = {"commit": provenance.describe_revision()["commit"], "hardware": hardware}
    with warnings.catch_warnings(action="ignore"):
        for protocol, path in product(options.protocols, paths):
            names = {"table": path.stem, "protocol": protocol, "label_count": 0}
            records = []
            for scores in score(pd.read_parquet(path), protocol, options):
                records.append(record := names | scores | origin)
                value = record.get("accuracy", record.get("rmse"))
                print(*suite.get_record_key(record), value, flush=True)
            suite.store_records(options.out, records)


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=discover_methods(), default=[LEARNER])
    run_suite(parser, argv, PROTOCOLS, score_table)


if __name__ == "__main__":
    main()
