"""Compare table runs with LightGBM and logistic regression: `python -m harness.table_suite DIR`.

DIR holds Parquet files with the columns `attribute` and `label`. It needs lightgbm. Times are CPU
seconds, so set OMP_NUM_THREADS=1.
"""

import io
import json
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn import compose, impute, linear_model, pipeline, preprocessing

from cda_toolkit import provenance, storage
from cda_toolkit.dataset import encode_unknown_classes
from cda_toolkit.evaluation import metrics
from cda_toolkit.evaluation.intervals import compute_rmse
from cda_toolkit.learner.recency import MAX_WEIGHT_RATIO
from cda_toolkit.settings import LEARNER

from . import cli
from .arguments import Parser
from .experiments import suite
from .experiments.results import Record
from .experiments.suite import FILE_NAME, LIGHTGBM, LOGISTIC, PROTOCOLS, RECENCY_BASELINE
from .predict import Classifier
from .registry import discover_methods

MAX_BASELINE_CATEGORIES = 250


def list_tables(directory: Path) -> list[Path]:
    paths = sorted(directory.glob("*.parquet"))
    if not paths:
        raise FileNotFoundError(f"{directory} has no .parquet files")
    return paths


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


def create_linear_encoder(x: pd.DataFrame) -> Any:
    """Return a transformer that one-hot encodes, imputes and standardises the features `x`."""
    imputer = impute.SimpleImputer(strategy="median", add_indicator=True)
    return compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), list(x.select_dtypes("category"))),
        remainder=pipeline.make_pipeline(imputer, preprocessing.StandardScaler()),
    )


def score_baselines(train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Record]:
    """Yield the scores of the baselines, with their default settings, on all labelled rows."""
    from lightgbm import LGBMClassifier

    is_fully_labelled = train.label.notna().all()
    train = train.dropna(subset="label")
    x, test_x = encode_features(train, test)
    trees = LGBMClassifier(verbose=-1, n_jobs=1)
    logistic = linear_model.LogisticRegression(max_iter=200)
    linear = pipeline.make_pipeline(create_linear_encoder(x), logistic)
    baselines: list[tuple[str, Any, Record]] = [(LIGHTGBM, trees, {}), (LOGISTIC, linear, {})]
    if is_fully_labelled:  # the strongest weights that our own learner can give
        weights = MAX_WEIGHT_RATIO ** train.attribute.rank(pct=True)
        baselines.append((RECENCY_BASELINE, trees, {"sample_weight": weights / weights.mean()}))
    for name, model, fit_options in baselines:
        start_time = time.process_time()
        model.fit(x, train.label, **fit_options)
        yield {"method": name, "seed": 0, **score_model(model, test_x, test.label, start_time)}


def score_method(train: pd.DataFrame, test: pd.DataFrame, method: str, seed: int) -> Record:
    """Run the table command, from a file to a run directory, and score it on `test`."""
    log = io.StringIO()
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(log), redirect_stderr(log):
        table_path, run_directory = Path(directory, "train.parquet"), Path(directory, "run")
        train.to_parquet(table_path, index=False)
        record: Record = {"method": method, "seed": seed}
        flags = {"table": str(table_path), "label": "label", "attribute": "attribute", **record}
        start_time = time.process_time()
        cli.run_command(flags | {"device": "cpu", "out": str(run_directory)})
        record["seconds"] = round(time.process_time() - start_time, 2)
        predictions = Classifier(run_directory, "cpu").predict(test, probabilities=True)
        probabilities = pd.DataFrame([prediction["probabilities"] for prediction in predictions])
        decision = storage.load_result(run_directory / storage.RESULT).get("curve")
    return record | compute_scores(probabilities, test.label) | {"decision": decision}


def create_parser(description: str | None, protocols: Sequence[str]) -> Parser:
    """Return a parser of the arguments that this command shares with `harness.label_suite`."""
    parser = Parser(description=description)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs"), help=f"receives {FILE_NAME}")
    parser.add_argument("--protocols", nargs="+", choices=protocols, default=list(protocols))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    return parser


def store_scores(directory: Path, path: Path, protocol: str, scores: Iterable[Record]) -> None:
    """Print the `scores` of the table at `path`, and add them to the results in `directory`."""
    commit = provenance.describe_revision()["commit"]
    hardware = provenance.get_hardware_name(torch.device("cpu"))
    records = {suite.get_record_key(record): record for record in suite.load_records([directory])}
    for score in scores:
        record = {"table": path.stem, "protocol": protocol, "label_count": 0, **score}
        key = suite.get_record_key(record)
        records[key] = record | {"commit": commit, "hardware": hardware}
        print(*key, record.get("accuracy", record.get("rmse")), flush=True)
    lines = [json.dumps(records[key]) + "\n" for key in sorted(records)]
    storage.write_atomically(directory / FILE_NAME, "".join(lines).encode())


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__, PROTOCOLS)
    parser.add_argument("--methods", nargs="+", choices=discover_methods(), default=[LEARNER])
    options = parser.parse_args(argv)
    with warnings.catch_warnings(action="ignore"):
        for protocol, path in product(options.protocols, list_tables(options.directory)):
            train, test = split_table(pd.read_parquet(path).astype({"label": str}), protocol)
            scores = list(score_baselines(train, test))
            for method, seed in product(options.methods, options.seeds):
                scores.append(score_method(train, test, method, seed))
            store_scores(options.out, path, protocol, scores)


if __name__ == "__main__":
    main()
