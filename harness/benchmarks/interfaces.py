"""Benchmarks of a user's interfaces: the command line, `Classifier`, the estimators and ONNX."""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

import cda
from cda_toolkit.estimator import DriftClassifier, DriftRegressor
from cda_toolkit.model import DriftWarning
from cda_toolkit.walk_forward import walk_forward_validate

from .. import cli
from ..arguments import parse_overrides, parse_settings
from ..datasets import load_dataset
from ..images.backbones import Backbone
from ..images.decoding import ImageFiles
from ..images.features import extract_features
from ..predict import Classifier, load_model

HAS_LIGHTGBM = bool(find_spec("lightgbm"))  # without it, the cases on tables have no reference
COLUMN_COUNT = 40
CLASS_COUNT = 5
YEAR_COUNT = 10
TRAINING_ROW_COUNT = 10_000
RESNET18 = "timm:resnet18"
TABLE_FLAGS = "--table train.csv --label label --attribute year"
SHORT_RUN_FLAGS = "--method source-only --steps 2 --out run"
IMAGE_FLAGS = "--dataset folder --data-dir images --sources a b"

Jobs = dict[str, Callable[[], Any]]  # by name


class Benchmark(NamedTuple):
    """Its ratio is the total time of `measured`, divided by that of `reference`."""

    measured: Jobs
    reference: Jobs  # the lower bound: the work that is unavoidable. On tables, also LightGBM.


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


def write_images(image_count: int, directory: Path) -> list[str]:
    """Write smooth 224-pixel JPEGs, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [str(directory / f"{index}.jpg") for index in range(image_count)]
    for path in paths:
        pixels = torch.randint(256, (14, 14, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).resize((224, 224)).save(path)
    return paths


def write_table(row_count: int, path: str) -> None:
    """Write a CSV whose columns drift over ten years. Only the first year has labels."""
    y = torch.randint(CLASS_COUNT, (row_count,))
    year = 10 * torch.arange(row_count) // row_count
    x = torch.eye(COLUMN_COUNT)[y] * 3 + year[:, None] / 4 + torch.randn(row_count, COLUMN_COUNT)
    labels = y.float().where(year == 0, torch.nan)
    frame = pd.DataFrame(x.numpy()).add_prefix("x").assign(year=year.numpy(), label=labels.numpy())
    frame.to_csv(path, index=False, float_format="%.4f")


def write_image_dataset(image_count: int) -> None:
    """Write the two sources of `IMAGE_FLAGS`, each with two classes."""
    for domain, label in product("ab", "xy"):
        write_images(image_count // 4, Path("images", domain, label))


def run_python(*arguments: object) -> None:
    """Run a new interpreter. If it fails, raise RuntimeError with its stderr."""
    argv = [sys.executable, *map(str, arguments)]
    process = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if process.returncode:
        raise RuntimeError(process.stderr.decode())


def run_silently(flags: str) -> None:
    """Run the command line in this process, and discard its output."""
    with open(os.devnull, "w") as null, redirect_stdout(null), redirect_stderr(null):
        cli.run_command(parse_overrides(flags.split()))


def make_forward_job(model: nn.Module, x: Tensor, batch_size: int) -> Callable[[], object]:
    """Return a job that only applies `model` to `x`, which is already on its device."""
    model.eval()
    x = x.to(next(model.parameters()).device)
    return torch.no_grad()(lambda: [model(batch) for batch in x.split(batch_size)])


def prepare_command(flags: str) -> Benchmark:
    """cda.py in a new process, from start to exit."""
    run_command = partial(run_python, cda.__file__, *flags.split())
    import_torch = partial(run_python, "-c", "import torch")
    return Benchmark({"start to exit": run_command}, {"import torch": import_torch})


def prepare_image_command(device: torch.device) -> Benchmark:
    write_image_dataset(8)
    run_silently(f"{IMAGE_FLAGS} {SHORT_RUN_FLAGS}")
    return prepare_command(f"--out run --device {device} --predict images/a/x/0.jpg")


def prepare_row_command(device: torch.device) -> Benchmark:
    write_table(1000, "train.csv")
    run_silently(f"{TABLE_FLAGS} {SHORT_RUN_FLAGS}")
    write_table(1, "new.csv")
    return prepare_command(f"--out run --device {device} --predict new.csv")


def prepare_image_prediction(image_count: int, device: torch.device) -> Benchmark:
    write_image_dataset(8)
    run_silently(f"{IMAGE_FLAGS} {SHORT_RUN_FLAGS}")
    classifier = Classifier("run", str(device))
    files = ImageFiles(write_images(image_count, Path("new")), classifier.fitted.input_spec)
    run_model = make_forward_job(classifier.model, torch.rand(image_count, 3, 32, 32), 128)
    return Benchmark(
        {"predict": lambda: list(classifier.predict("new"))},
        {"decoding": lambda: files[torch.arange(image_count)], "model": run_model},
    )


def prepare_row_prediction(row_count: int, device: torch.device) -> Benchmark:
    """`--predict` with a default model. Its lower bound reads both files, and runs the model."""
    fit_classifier(*generate_frame(TRAINING_ROW_COUNT), device).save("run")
    generate_frame(row_count)[0].to_csv("new.csv", index=False)
    model = load_model("run", str(device))
    inputs = model.read_inputs(pd.read_csv("new.csv").drop(columns="year"))
    flags = f"--out run --device {device} --predict new.csv"
    return Benchmark(
        {"--predict, after imports": partial(run_silently, flags)},
        {
            "read_csv": partial(pd.read_csv, "new.csv"),
            "loading": partial(Classifier, "run", str(device)),
            "model": lambda: list(model.iterate_outputs(inputs)),
        },
    )


def prepare_feature_extraction(image_count: int, device: torch.device) -> Benchmark:
    """A frozen backbone's features of image files, with an empty cache."""
    backbone = Backbone(RESNET18, 224)
    write_image_dataset(image_count)
    settings = parse_settings(f"{IMAGE_FLAGS} --encoder {RESNET18}".split())

    def extract_uncached() -> None:
        os.environ["XDG_CACHE_HOME"] = mkdtemp(dir=Path.cwd())
        task: Any = load_dataset(settings)
        extract_features(task, backbone.to(device))

    network = Backbone(RESNET18, 224).net.to(device)
    run_network = make_forward_job(network, torch.rand(image_count, 3, 224, 224), 20)
    return Benchmark({"features": extract_uncached}, {"model": run_network})


def prepare_table_run(row_count: int, device: torch.device) -> Benchmark:
    """A whole run on a CSV. LightGBM also reads the file, fits, and predicts every row."""
    write_table(row_count, "train.csv")

    def train_table() -> None:
        directory = Path(mkdtemp(dir=".")).name
        run_silently(f"{TABLE_FLAGS} --method trajectory --device {device} --out {directory}")

    def run_lightgbm() -> None:
        frame = pd.read_csv("train.csv")
        x = frame.drop(columns=["year", "label"])
        fit_lightgbm(x, frame.label).predict_proba(x)

    reference: Jobs = {"LightGBM": run_lightgbm} if HAS_LIGHTGBM else {}
    return Benchmark({"a run, after imports": train_table}, reference)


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
    cli.export_run(Path("run"), Path("model.onnx"))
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
