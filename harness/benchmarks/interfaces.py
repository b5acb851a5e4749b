"""Benchmarks of what users call: the command, `Classifier`, the estimators and `cda.fit`."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

import cda

from .. import cli, data, images
from ..arguments import parse_overrides, parse_settings
from ..estimator import DriftClassifier, DriftRegressor
from ..predict import Classifier
from ..run.features import extract_features
from ..training.backbones import Backbone
from ..training.models import MLP
from . import Benchmark, Case, Jobs

RESNET18 = "timm:resnet18"
COLUMN_COUNT = 40
CLASS_COUNT = 5
TRAINING_ROW_COUNT = 10_000


# ---------------------------------------------------------------------------------- inputs


def write_images(image_count: int, directory: Path) -> list[str]:
    """Write smooth 224-pixel JPEGs, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [str(directory / f"{index}.jpg") for index in range(image_count)]
    for path in paths:
        pixels = torch.randint(256, (14, 14, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).resize((224, 224)).save(path)
    return paths


def write_table(row_count: int, path: Path) -> Path:
    """Write a CSV whose columns drift over ten years. Only the first year has labels."""
    y = torch.randint(CLASS_COUNT, (row_count,))
    year = 10 * torch.arange(row_count) // row_count
    x = torch.eye(COLUMN_COUNT)[y] * 3 + year[:, None] / 4 + torch.randn(row_count, COLUMN_COUNT)
    labels = y.float().where(year == 0, torch.nan)
    frame = pd.DataFrame(x.numpy()).add_prefix("x").assign(year=year.numpy(), label=labels.numpy())
    frame.to_csv(path, index=False, float_format="%.4f")
    return path


def generate_frame(row_count: int, class_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return numeric columns, a categorical one and the year; and classes that overlap."""
    y = torch.randint(class_count, (row_count,))
    x = 1.5 * torch.eye(COLUMN_COUNT)[y] + torch.randn(row_count, COLUMN_COUNT)
    frame = pd.DataFrame(x.double().numpy()).round(4).add_prefix("x")
    frame["site"] = pd.Categorical.from_codes(frame.index % 6, list("abcdef"))
    frame["year"] = 10 * frame.index // row_count
    return frame, pd.Series(y.numpy())


def generate_regression_frame(row_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return the same columns and a drifting number, labelled in 3 years and 100 later rows."""
    x = generate_frame(row_count, 2)[0]
    y = x.x0 + x.x1 * x.x2 + x.year / 4 + torch.randn(row_count).numpy()
    is_labelled = x.year < 3
    late_rows = x.index[~is_labelled][:: max(1, int((~is_labelled).sum()) // 100)]
    return x, y.where(is_labelled | x.index.isin(late_rows))


def fit_estimator(x: pd.DataFrame, y: pd.Series, device: torch.device) -> DriftClassifier:
    return DriftClassifier("year", device=str(device)).fit(x, y)


def create_table_dataset(row_count: int, directory: Path) -> list[object]:
    """Write `directory`/train.csv, and return the arguments that train on it."""
    path = write_table(row_count, directory / "train.csv")
    return ["--table", path, "--label", "label", "--attribute", "year"]


def create_image_dataset(image_count: int, directory: Path) -> list[object]:
    """Write two sources of two classes, and return the arguments that train on them."""
    root = directory / "images"
    for domain, label in product("ab", "xy"):
        write_images(image_count // 4, root / domain / label)
    return ["--dataset", "folder", "--data-dir", root, "--sources", "a", "b"]


def create_finished_run(dataset_arguments: list[object], directory: Path) -> Path:
    run_directory = directory / "run"
    run_silently(
        *dataset_arguments, "--method", "source-only", "--steps", 2, "--out", run_directory
    )
    return run_directory


# ---------------------------------------------------------------------------------- jobs


def run_silently(*arguments: object) -> None:
    """Run the command line in this process, and discard its output."""
    with open(os.devnull, "w") as null, redirect_stdout(null), redirect_stderr(null):
        cli.run_command(parse_overrides(list(map(str, arguments))))


def run_python(*arguments: object, expected_status: int = 0) -> None:
    argv = [sys.executable, *map(str, arguments)]
    process = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if process.returncode != expected_status:
        raise RuntimeError(process.stderr.decode())


def make_forward_job(model: nn.Module, x: Tensor, batch_size: int) -> Callable[[], object]:
    """Return a job that only applies `model` to `x`, which is already on its device."""
    model.eval()
    x = x.to(next(model.parameters()).device)
    return torch.no_grad()(lambda: [model(batch) for batch in x.split(batch_size)])


def run_lightgbm(path: Path) -> None:
    """Read a table of `write_table`, fit LightGBM to its labelled rows, and predict every row."""
    from lightgbm import LGBMClassifier

    frame = pd.read_csv(path)
    x = frame.drop(columns=["year", "label"])
    is_labelled = frame.label.notna()
    model = LGBMClassifier(verbose=-1, n_jobs=torch.get_num_threads())
    model.fit(x[is_labelled], frame.label[is_labelled]).predict_proba(x)


def fit_lightgbm_regressor(x: pd.DataFrame, y: pd.Series) -> Any:
    """Fit LightGBM with its defaults to the labelled rows."""
    from lightgbm import LGBMRegressor

    return LGBMRegressor(verbose=-1, n_jobs=torch.get_num_threads()).fit(x[y.notna()], y.dropna())


# ---------------------------------------------------------------------------------- cases


def prepare_command(*arguments: object, expected_status: int = 0) -> Benchmark:
    """cda.py in a new process, from start to exit."""
    run_command = partial(run_python, cda.__file__, *arguments, expected_status=expected_status)
    import_torch = partial(run_python, "-c", "import torch")
    return Benchmark({"start to exit": run_command}, {"import torch": import_torch})


def prepare_image_command(device: torch.device, directory: Path) -> Benchmark:
    run_directory = create_finished_run(create_image_dataset(8, directory), directory)
    [path] = write_images(1, directory)
    return prepare_command("--out", run_directory, "--device", device, "--predict", path)


def prepare_row_command(device: torch.device, directory: Path) -> Benchmark:
    run_directory = create_finished_run(create_table_dataset(1000, directory), directory)
    path = write_table(1, directory / "new.csv")
    return prepare_command("--out", run_directory, "--device", device, "--predict", path)


def prepare_image_prediction(image_count: int, device: torch.device, directory: Path) -> Benchmark:
    run_directory = create_finished_run(create_image_dataset(8, directory), directory)
    classifier = Classifier(run_directory, str(device))
    files = images.ImageFiles(write_images(image_count, directory / "new"), classifier.input_spec)
    return Benchmark(
        {"predict": lambda: list(classifier.predict(directory / "new"))},
        {
            "decoding": lambda: files[torch.arange(image_count)],
            "model": make_forward_job(classifier.model, torch.rand(image_count, 3, 32, 32), 128),
        },
    )


def prepare_row_prediction(row_count: int, device: torch.device, directory: Path) -> Benchmark:
    """`--predict` with a default model. Its lower bound reads both files, and runs the model."""
    run_directory = directory / "run"
    fit_estimator(*generate_frame(TRAINING_ROW_COUNT, 2), device).save(run_directory)
    path = directory / "new.csv"
    generate_frame(row_count, 2)[0].to_csv(path, index=False)
    classifier = Classifier(run_directory, str(device))
    raw_rows = classifier.reader.read_inputs(pd.read_csv(path)).samples
    arguments = "--out", run_directory, "--device", device, "--predict", path
    return Benchmark(
        {"--predict, after imports": partial(run_silently, *arguments)},
        {
            "read_csv": partial(pd.read_csv, path),
            "loading": partial(Classifier, run_directory, str(device)),
            "model": lambda: list(classifier.iterate_outputs(raw_rows)),
        },
    )


def prepare_estimator_prediction(
    row_count: int, class_count: int, device: torch.device, _: Path
) -> Benchmark:
    """`predict_proba`. Its reference is LightGBM with its defaults, if that is installed."""
    x, y = generate_frame(TRAINING_ROW_COUNT, class_count)
    new_x = generate_frame(row_count, class_count)[0]
    reference: Jobs = {}
    if find_spec("lightgbm"):
        from lightgbm import LGBMClassifier

        booster = LGBMClassifier(verbose=-1, n_jobs=torch.get_num_threads())
        booster.fit(x.drop(columns="year"), y)
        reference["LightGBM"] = partial(booster.predict_proba, new_x.drop(columns="year"))
    estimator = fit_estimator(x, y, device)
    return Benchmark({"predict_proba": partial(estimator.predict_proba, new_x)}, reference)


def prepare_regressor_fit(row_count: int, device: torch.device, _: Path) -> Benchmark:
    """`DriftRegressor.fit`. Its reference is LightGBM, if that is installed."""
    x, y = generate_regression_frame(row_count)
    reference: Jobs = {}
    if find_spec("lightgbm"):
        reference["LightGBM"] = partial(fit_lightgbm_regressor, x, y)
    estimator = DriftRegressor("year", device=str(device))
    return Benchmark({"fit": partial(estimator.fit, x, y)}, reference)


def prepare_regressor_prediction(row_count: int, device: torch.device, _: Path) -> Benchmark:
    """`DriftRegressor.predict`. Its reference is LightGBM, if that is installed."""
    x, y = generate_regression_frame(TRAINING_ROW_COUNT)
    new_x = generate_frame(row_count, 2)[0]
    reference: Jobs = {}
    if find_spec("lightgbm"):
        reference["LightGBM"] = partial(fit_lightgbm_regressor(x, y).predict, new_x)
    estimator = DriftRegressor("year", device=str(device)).fit(x, y)
    return Benchmark({"predict": partial(estimator.predict, new_x)}, reference)


def prepare_feature_extraction(
    image_count: int, device: torch.device, directory: Path
) -> Benchmark:
    """A frozen backbone's features of image files, with an empty cache."""
    backbone = Backbone(RESNET18, 224)
    arguments = [*create_image_dataset(image_count, directory), "--encoder", RESNET18]
    data_config = parse_settings(list(map(str, arguments))).extract_config(data.DataConfig)

    def extract_uncached() -> None:
        os.environ["XDG_CACHE_HOME"] = mkdtemp(dir=directory)
        extract_features(data.load_task(data_config), backbone.to(device))

    network = Backbone(RESNET18, 224).net.to(device)
    run_network = make_forward_job(network, torch.rand(image_count, 3, 224, 224), 20)
    return Benchmark({"features": extract_uncached}, {"model": run_network})


def prepare_fit(row_count: int, device: torch.device, _: Path) -> Benchmark:
    """100 steps on tensors. Its lower bound is the same updates on one batch."""
    config = cda.Config(steps=100, device=device)
    x = torch.randn(row_count, COLUMN_COUNT)
    y = torch.randint(CLASS_COUNT, (row_count,))
    source_batch = {"x": x[:64].to(device), "y": y[:64].to(device)}
    probe_batch = {"x": x[:128].to(device)}

    def create_trainer() -> cda.CDA:
        return cda.CDA(cda.Model(MLP(COLUMN_COUNT), 128, CLASS_COUNT), config)

    def run_updates() -> None:
        trainer = create_trainer()
        for _ in range(config.steps):
            trainer.update(source_batch, source_batch, probe_batch)

    return Benchmark(
        {"fit": lambda: cda.fit(create_trainer(), (x, y), (x, y), x)}, {"updates": run_updates}
    )


def prepare_table_run(row_count: int, device: torch.device, directory: Path) -> Benchmark:
    """A whole run on a CSV. Its reference is LightGBM, if that is installed."""
    arguments = [*create_table_dataset(row_count, directory), "--method", "trajectory"]

    def train_table() -> None:
        run_silently(*arguments, "--device", device, "--out", mkdtemp(dir=directory))

    reference: Jobs = {}
    if find_spec("lightgbm"):
        reference["LightGBM"] = partial(run_lightgbm, directory / "train.csv")
    return Benchmark({"a run, after imports": train_table}, reference)


CASES: dict[str, Case] = {
    "command, --help": lambda *_: prepare_command("--help"),
    "command, a mistyped flag": lambda *_: prepare_command("--stepz", expected_status=1),
    "command, --predict on one image": prepare_image_command,
    "command, --predict on one row": prepare_row_command,
    "predict, 100 JPEGs": partial(prepare_image_prediction, 100),
    "predict, 3,000 JPEGs": partial(prepare_image_prediction, 3_000),
    "predict, 1,000 rows": partial(prepare_row_prediction, 1_000),
    "predict, 1,000,000 rows": partial(prepare_row_prediction, 1_000_000),
    **{
        f"predict_proba, {row_count:,} rows of {class_count} classes": partial(
            prepare_estimator_prediction, row_count, class_count
        )
        for class_count, row_count in product((2, CLASS_COUNT), (1_000, 1_000_000))
    },
    "regressor, fit, 10,000 rows": partial(prepare_regressor_fit, 10_000),
    "regressor, fit, 1,000,000 rows": partial(prepare_regressor_fit, 1_000_000),
    "regressor, predict, 1,000 rows": partial(prepare_regressor_prediction, 1_000),
    "regressor, predict, 1,000,000 rows": partial(prepare_regressor_prediction, 1_000_000),
    "frozen ResNet-18, 40 JPEGs": partial(prepare_feature_extraction, 40),
    "frozen ResNet-18, 400 JPEGs": partial(prepare_feature_extraction, 400),
    "cda.fit, 1,000 rows": partial(prepare_fit, 1_000),
    "cda.fit, 1,000,000 rows": partial(prepare_fit, 1_000_000),
    "trajectory, a table of 3,000 rows": partial(prepare_table_run, 3_000),
    "trajectory, a table of 300,000 rows": partial(prepare_table_run, 300_000),
}
