"""Small synthetic files in each data set's format, and a small trainer."""

import gzip
import itertools
import json
import struct
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image

import cda
import data
from cda_toolkit import storage
from cda_toolkit.table.column import Column
from harness import registry
from harness.settings import resolve_settings
from harness.training import batches

REPOSITORY = Path(__file__).parent.parent
IMAGE_FLAGS = "--dataset folder --data-dir photos --sources a b --size 8 --batch-size 4"
TABLE_FLAGS = "--table t.csv --label gas --attribute date --ignore id --batch-size 16"

WEIGHT_CHECK_FAILURE = {  # of scikit-learn's checks; its own tree ensembles fail this one too
    "check_sample_weight_equivalence_on_dense_data": (
        "the check shuffles the weighted rows, whose order is the attribute, and trees sample rows"
    )
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
EVERY_METHOD = [  # as parameters, of which only the paper's method and the baseline are not slow
    pytest.param(name, marks=() if name in ("cda", "source-only") else pytest.mark.slow)
    for name in registry.discover_methods()
]


def needs_package(name):
    """Return the mark of a test that needs an optional package, and is skipped without it."""
    return pytest.mark.optional(name)


def load_result(directory="run"):
    return json.loads(Path(directory, "result.json").read_text(encoding="utf-8"))


def read_files(directory="run"):
    """Return the contents of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def interrupt_after_checkpoint(monkeypatch, steps=(1,)):
    """Make a run raise KeyboardInterrupt once it has saved a checkpoint at one of `steps`."""
    save_checkpoint = storage.save_checkpoint

    def save_and_interrupt(directory, checkpoint):
        save_checkpoint(directory, checkpoint)
        if checkpoint["step"] in steps:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "save_checkpoint", save_and_interrupt)


def write_file(path, contents):
    """Write bytes to `path`, compressed if it ends in .gz, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return path


def encode_norb_matrix(values):
    """Return a uint8 or int32 array in smallNORB's binary matrix format."""
    magic = 0x1E3D4C55 if values.dtype == np.uint8 else 0x1E3D4C54
    header = [magic, values.ndim, *values.shape, *[1] * (3 - values.ndim)]
    return struct.pack(f"<{len(header)}i", *header) + values.tobytes()


def write_smallnorb(directory, suffix=".gz", cameras=1, side=32):
    """Write one random image of each object at each elevation. Return {part: {kind: values}}."""
    rng = np.random.default_rng(0)
    written = {}
    for part, instances in ("train", [4, 6, 7, 8, 9]), ("test", [0, 1, 2, 3, 5]):
        rows = np.array(list(itertools.product(range(5), instances, range(9), [0], [0])), "<i4")
        images = rng.integers(256, size=(len(rows), cameras, side, side), dtype=np.uint8)
        written[part] = {"dat": images, "cat": rows[:, 0], "info": rows[:, 1:]}
        for kind, values in written[part].items():
            path = directory / f"{data.NORB_STEMS[part]}-{kind}.mat{suffix}"
            write_file(path, encode_norb_matrix(values))
    return written


def encode_idx(values):
    """Return a uint8 array in the IDX format of MNIST and EMNIST."""
    header = struct.pack(f">{1 + values.ndim}i", 0x800 + values.ndim, *values.shape)
    return header + values.tobytes()


def write_emnist(directory, suffix=""):
    """Write random images as EMNIST. Return {part: (images as stored, labels)}."""
    rng = np.random.default_rng(0)
    written = {}
    for part, count in ("train", 240), ("test", 47):
        images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = (np.arange(count) % 47).astype(np.uint8)
        stem = f"emnist-balanced-{part}"
        write_file(directory / f"{stem}-images-idx3-ubyte{suffix}", encode_idx(images))
        write_file(directory / f"{stem}-labels-idx1-ubyte{suffix}", encode_idx(labels))
        written[part] = images, labels
    return written


def write_image(path, side, rng):
    """Write 12 x 12 pixels of noise, with a bright left half (`side` 0) or right half (1)."""
    pixels = rng.integers(90, size=(12, 12, 3), dtype=np.uint8)
    pixels[:, 6 * side : 6 * side + 6] += 150
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_domains(root, labelled, unlabelled=(), classes=("left", "right"), count=5):
    """Write `count` images of each class to each domain below `root`, and return `root`.

    `labelled` and `unlabelled` are the names of the domains with and without class directories.
    """
    rng = np.random.default_rng(0)
    for (label, name), index in itertools.product(enumerate(classes), range(count)):
        for domain in labelled:
            write_image(root / domain / name / f"{index}.png", label % 2, rng)
        for domain in unlabelled:
            write_image(root / domain / f"{label}{index}.png", label % 2, rng)
    return root


def make_sensor_rows():
    """Return a header and 240 daily rows, the first 80 labelled. Only temp predicts the gas."""
    rng = np.random.default_rng(0)
    rows = [["id", "date", "site", "temp", "flow", "gas"]]
    for index in range(240):
        temperature = 4 * (index % 2) - 2 + rng.normal() / 3 + index / 400
        flow = rng.uniform(500, 3000)
        site = ["north", "süd"][rng.integers(2)]
        gas = ["ammonia", "ethanol"][index % 2] if index < 80 else ""
        day = date(2024, 1, 1) + timedelta(index)
        rows.append([str(index), str(day), site, f"{temperature:.2f}", f"{flow:.2f}", gas])
    return rows


def make_column(cells, **options):
    """Return a column named c, whose first cell is on line 2."""
    return Column("c", pa.array(cells), np.arange(len(cells)) + 2, **options)


def save_timm_weights(name, path="w.pth", seed=0, **options):
    """Save random weights of the timm model `name` to `path`, and return the model."""
    torch.manual_seed(seed)
    network = timm.create_model(name, num_classes=0, **options).eval()
    torch.save(network.state_dict(), path)
    return network


def write_fgnet(directory):
    """Write two images of five people at nine ages, with FG-NET's file names."""
    rng = np.random.default_rng(0)
    for person, age in itertools.product(range(1, 6), [2, 3, 8, 9, 14, 15, 22, 23, 69]):
        for letter in "", "b":
            write_image(directory / f"{person:03}A{age:02}{letter}.JPG", person % 2, rng)


def make_tiny_trainer(method, **overrides):
    """Return a seeded trainer for 8 x 8 noise of three classes, and its three batch iterators."""
    torch.manual_seed(0)
    defaults = {"method": method, "batch_size": 4, "device": "cpu", "bf16": False}
    settings = resolve_settings(**defaults | overrides)
    domains = [
        data.Domain(str(value), value, torch.randint(256, (9, 1, 8, 8)).byte(), torch.arange(9) % 3)
        for value in (1.0, 3.0, 0.0, 2.0)
    ]
    sources, probes = domains[:2], domains[2:]
    model = cda.Model(cda.Encoder(1, 8, (4,), 6), 6, 3, hidden=5)
    trainer = registry.build_trainer(
        method,
        model,
        settings.to_config(),
        settings.other_settings,
        sources,
        probes,
        augment=partial(batches.augment_images, max_amount=settings.augment),
    )
    return trainer, batches.create_batch_iterators(sources, probes, trainer, settings.augment, 0)
