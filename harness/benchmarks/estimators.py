"""Benchmarks of the estimators on data frames, and of their ONNX files."""

import pickle
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import cda
from cda_toolkit.estimator import DriftClassifier, DriftRegressor
from cda_toolkit.model import DriftWarning
from cda_toolkit.walk_forward import walk_forward_validate

from ..cli import export_run
from . import Benchmark, Jobs, run_python

HAS_LIGHTGBM = bool(find_spec("lightgbm"))  # without it, the cases on tables have no reference
COLUMN_COUNT = 40
CLASS_COUNT = 5
YEAR_COUNT = 10
TRAINING_ROW_COUNT = 10_000


def generate_frame(row_count: int, class_count: int = 2) -> tuple[pd.DataFrame, pd.Series]:
    """Return numeric columns, a categorical one and the year; and classes that overlap."""
    y = torch.randint(class_count, (row_count,))
    x = 1.5 * torch.eye(COLUMN_COUNT)[y] + torch.randn(row_count, COLUMN_COUNT)
    frame = pd.DataFrame(x.double().numpy()).round(4).add_prefix("x")
    frame["site"] = pd.Categorical.from_codes(frame.index % 6, list("abcdef"))
    frame["year"] = YEAR_COUNT * frame.index // row_count
    return frame, pd.Series(y.numpy())


def generate_regression_frame(row_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return the same columns and a drifting number, labelled in 3 years and 100 later rows."""
    x = generate_frame(row_count)[0]
    y = x.x0 + x.x1 * x.x2 + x.year / 4 + torch.randn(row_count).numpy()
    is_labelled = x.year < 3
    late_rows = x.index[~is_labelled][:: max(1, int((~is_labelled).sum()) // 100)]
    return x, y.where(is_labelled | x.index.isin(late_rows))


def fit_classifier(x: pd.DataFrame, y: pd.Series, device: torch.device) -> DriftClassifier:
    return DriftClassifier("year", device=str(device)).fit(x, y)


def fit_lightgbm(x: pd.DataFrame, y: pd.Series, is_regression: bool = False) -> Any:
    """Fit LightGBM with its defaults to the labelled rows."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    model_type = LGBMRegressor if is_regression else LGBMClassifier
    return model_type(verbose=-1, n_jobs=torch.get_num_threads()).fit(x[y.notna()], y.dropna())


def prepare_probabilities(row_count: int, device: torch.device, class_count: int) -> Benchmark:
    x, y = generate_frame(TRAINING_ROW_COUNT, class_count)
    new_x = generate_frame(row_count, class_count)[0]
    reference: Jobs = {}
    if HAS_LIGHTGBM:
        booster = fit_lightgbm(x.drop(columns="year"), y)
        reference["LightGBM"] = partial(booster.predict_proba, new_x.drop(columns="year"))
    estimator = fit_classifier(x, y, device)
    return Benchmark({"predict_proba": partial(estimator.predict_proba, new_x)}, reference)


def prepare_regressor_fit(row_count: int, device: torch.device) -> Benchmark:
    x, y = generate_regression_frame(row_count)
    estimator = DriftRegressor("year", device=str(device))
    reference: Jobs = {"LightGBM": partial(fit_lightgbm, x, y, is_regression=True)}
    return Benchmark({"fit": partial(estimator.fit, x, y)}, reference if HAS_LIGHTGBM else {})


def prepare_regression(row_count: int, device: torch.device) -> Benchmark:
    """`predict` of the models that `prepare_regressor_fit` fits."""
    measured, reference = prepare_regressor_fit(TRAINING_ROW_COUNT, device)
    new_x = generate_frame(row_count)[0]
    return Benchmark(
        {"predict": partial(measured["fit"]().predict, new_x)},
        {name: partial(fit().predict, new_x) for name, fit in reference.items()},
    )


def prepare_walk_forward(row_count: int, device: torch.device) -> Benchmark:
    """The reference makes the same fits and predictions, on rows that are already split."""
    x, y = generate_frame(row_count)
    years = range(1, YEAR_COUNT)
    histories = [(x[x.year < year], y[x.year < year]) for year in years]
    scored = [x[x.year >= 1], *(x[x.year == year] for year in years[1:])]

    def fit_and_predict() -> None:
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            for history, rows in zip(histories, scored, strict=True):
                fit_classifier(*history, device).predict(rows)

    model = DriftClassifier("year", device=str(device))
    replay = partial(walk_forward_validate, model, x, y, YEAR_COUNT)
    return Benchmark({"walk_forward_validate": replay}, {"fits and predictions": fit_and_predict})


def prepare_comparison(row_count: int, device: torch.device) -> Benchmark:
    model, other = (fit_classifier(*generate_frame(TRAINING_ROW_COUNT), device) for _ in range(2))
    x, y = generate_frame(row_count)
    return Benchmark(
        {"evaluate": partial(model.evaluate, x, y, against=other)},
        {"predict": partial(model.predict, x), "the other's": partial(other.predict, x)},
    )


def export_classifier() -> DriftClassifier:
    """Fit a default model on the CPU, write it to model.onnx, and return it."""
    model = fit_classifier(*generate_frame(TRAINING_ROW_COUNT, CLASS_COUNT), torch.device("cpu"))
    model.save("run")
    export_run(Path("run"), Path("model.onnx"))
    return model


def prepare_onnx_loading(_: torch.device) -> Benchmark:
    """A new process that loads the model, from start to exit."""
    Path("model.pickle").write_bytes(pickle.dumps(export_classifier()))
    load_onnx = "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    load_pickle = "import sys, pickle; sys.path.append(sys.argv[1]); "
    load_pickle += "pickle.load(open('model.pickle', 'rb'))"
    return Benchmark(
        {"ONNX Runtime": partial(run_python, "-c", load_onnx)},
        {"pickle": partial(run_python, "-c", load_pickle, Path(cda.__file__).parent)},
    )


def prepare_onnx_prediction(row_count: int, _: torch.device) -> Benchmark:
    """A data frame to probabilities, in one call."""
    import onnxruntime

    estimator = export_classifier()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession("model.onnx", options)
    frame = generate_frame(row_count, CLASS_COUNT)[0]

    def run_session() -> np.ndarray:
        rows = frame.assign(site=frame.site.cat.codes).to_numpy(float)
        return session.run(None, {"input": rows})[0]

    reference: Jobs = {"predict_proba": partial(estimator.predict_proba, frame)}
    return Benchmark({"ONNX Runtime": run_session}, reference)
