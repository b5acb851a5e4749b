"""Benchmarks on files: the command line, `Classifier` and a frozen backbone."""

import os
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

import cda

from .. import cli
from ..arguments import parse_overrides, parse_settings
from ..datasets import load_dataset
from ..images.backbones import Backbone
from ..images.decoding import ImageFiles
from ..images.features import extract_features
from ..predict import Classifier, load_model
from . import Benchmark, Jobs, estimators, run_python
from .estimators import CLASS_COUNT, COLUMN_COUNT, HAS_LIGHTGBM, generate_frame

RESNET18 = "timm:resnet18"
TABLE_FLAGS = "--table train.csv --label label --attribute year"
SHORT_RUN_FLAGS = "--method source-only --steps 2 --out run"
IMAGE_FLAGS = "--dataset folder --data-dir images --sources a b"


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
    estimators.fit_classifier(*generate_frame(estimators.TRAINING_ROW_COUNT), device).save("run")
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
        estimators.fit_lightgbm(x, frame.label).predict_proba(x)

    reference: Jobs = {"LightGBM": run_lightgbm} if HAS_LIGHTGBM else {}
    return Benchmark({"a run, after imports": train_table}, reference)
