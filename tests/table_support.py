"""Synthetic tables of four periods, of which the first two are labelled."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from harness import arguments, datasets

ROW_COUNT = 400
CLASS_INDEX = np.random.default_rng(0).integers(0, 2, ROW_COUNT)
LABELS = np.array(["ok", "bad"])[CLASS_INDEX]
PERIOD = np.arange(ROW_COUNT) * 4 // ROW_COUNT
NOISE = np.random.default_rng(1).normal(size=(3, ROW_COUNT)).round(3)
SIGNAL = (NOISE[0] + 6 * CLASS_INDEX).round(3)
COLUMN_FLAGS = "--label label --attribute period"


def make_frame(**columns):
    """Return a table with a period, a label and noise. Only `columns` can predict the class."""
    labels = np.where(PERIOD < 2, LABELS, None)
    return pd.DataFrame({"period": PERIOD + 1, "label": labels, "noise": NOISE[1], **columns})


def save_frame(frame, name="t.csv", **options):
    writers = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    write_file = writers.get(Path(name).suffix, frame.to_csv)
    write_file(name, **{"index": False, **options})
    return name


def load_table_dataset(path, flags=""):
    settings = arguments.parse_settings(f"--table {path} {COLUMN_FLAGS} {flags}".split())
    return datasets.load_dataset(settings)


def load_frame_dataset(frame, flags="", name="t.csv"):
    return load_table_dataset(save_frame(frame, name), flags)


def train_table(run_command, path, flags=""):
    output = run_command(
        f"--table {path} {COLUMN_FLAGS} --method source-only --steps 80 --out run {flags}"
    )
    assert output.status == 0, output.err
    return output


def predict_lines(run_command, path, flags=""):
    output = run_command(f"--out run --predict {path} {flags}")
    assert output.status == 0, output.err
    return [json.loads(line) for line in output.out.splitlines()]


def compute_later_accuracy(run_command, path):
    """Return the accuracy of the model in `run` on the two unlabelled periods of `path`."""
    classes = np.array([line["class"] for line in predict_lines(run_command, path)])
    return (classes == LABELS)[PERIOD >= 2].mean()


def make_sensor_frame(row_count=300, labelled_count=200):
    """Text, dates, missing values and a column that drifts. Returns X, y and the full labels."""
    rng = np.random.default_rng(0)
    is_warm = np.arange(row_count) % 2 == 1
    X = pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=row_count),
            "site": rng.choice(["north", "süd", None], row_count),
            "temp": (3 * is_warm + rng.normal(size=row_count)).round(2),
            "flow": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "wear": (np.linspace(0, 6, row_count) + rng.normal(size=row_count)).round(2),
        }
    ).round({"flow": 2})
    labels = pd.Series(np.where(is_warm, "ethanol", "ammonia"), name="gas")
    return X, labels.where(labels.index < labelled_count), labels


def make_domains(sample, probe_count=6, row_count=90, class_count=3):
    """Return x, y, domains and attribute values: two sources at 0, and shuffled probes up to 1."""
    values = torch.cat([torch.zeros(2), (torch.randperm(probe_count) + 1) / probe_count])
    domains = torch.arange(2 + probe_count).repeat_interleave(row_count)
    y = torch.arange(len(domains)) % class_count
    return sample(y, values[domains]), y, domains, values


def make_rotation_sampler(radius, radians):
    """Three clusters on a circle, which rotates by `radians` over the attribute's range."""

    def sample(y, u):
        angle = y * math.tau / 3 + radians * u
        centres = radius * torch.stack([angle.cos(), angle.sin(), 0 * u, 0 * u], 1)
        return centres + torch.randn(len(y), 4)

    return sample
