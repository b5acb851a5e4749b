"""Benchmarks of paired comparison and walk-forward validation."""

import warnings
from functools import partial
from pathlib import Path

import torch

from ..estimator import DriftClassifier
from ..predict import DriftWarning
from ..walk_forward import walk_forward_validate
from . import Benchmark, Case
from .interfaces import TRAINING_ROW_COUNT, fit_estimator, generate_frame

PERIOD_COUNT = 10  # the years of `generate_frame`


def prepare_walk_forward(row_count: int, device: torch.device, _: Path) -> Benchmark:
    """The reference makes the same fits and predictions, on rows that are already split."""
    x, y = generate_frame(row_count, 2)
    years = range(1, PERIOD_COUNT)
    histories = [(x[x.year < year], y[x.year < year]) for year in years]
    scored = [x[x.year >= 1], *(x[x.year == year] for year in years[1:])]

    def fit_and_predict() -> None:
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            for history, rows in zip(histories, scored, strict=True):
                fit_estimator(*history, device).predict(rows)

    model = DriftClassifier("year", device=str(device))
    replay = partial(walk_forward_validate, model, x, y, PERIOD_COUNT)
    return Benchmark({"walk_forward_validate": replay}, {"fits and predictions": fit_and_predict})


def prepare_comparison(row_count: int, device: torch.device, _: Path) -> Benchmark:
    model, other = (fit_estimator(*generate_frame(TRAINING_ROW_COUNT, 2), device) for _ in range(2))
    x, y = generate_frame(row_count, 2)
    return Benchmark(
        {"evaluate": partial(model.evaluate, x, y, against=other)},
        {"predict": partial(model.predict, x), "the other's": partial(other.predict, x)},
    )


CASES: dict[str, Case] = {
    **{
        f"walk-forward, {count:,} rows": partial(prepare_walk_forward, count)
        for count in (1000, 100_000)
    },
    **{
        f"evaluate against, {count:,} rows": partial(prepare_comparison, count)
        for count in (1000, 1_000_000)
    },
}
