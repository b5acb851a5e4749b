"""Regression metrics. All but R² are in the target's unit."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from .intervals import compute_rmse, estimate_rmse
from .metrics import Predictions

METRIC_NAMES = "rmse", "rmse_low", "rmse_high", "mae", "r2", "bias", "baseline_rmse"


def score_domain(predictions: Predictions | None, training_mean: float) -> dict[str, Any]:
    """Return one domain's metrics. They are None for a domain with no test samples.

    "bias" is the mean of prediction minus label, and "baseline_rmse" is the RMSE of always
    predicting `training_mean`. "r2" is None if the labels are equal.
    """
    if predictions is None:
        return {"count": 0, **dict.fromkeys(METRIC_NAMES)}
    labels = predictions.labels.numpy()
    errors = predictions.outputs[:, 0].numpy() - labels
    return {
        "count": len(labels),
        **estimate_rmse(errors).to_record("rmse"),
        "mae": float(np.abs(errors).mean()),
        "r2": float(1 - np.square(errors).mean() / labels.var()) if np.ptp(labels) else None,
        "bias": float(errors.mean()),
        "baseline_rmse": compute_rmse(labels - training_mean),
    }


def score_targets(targets: Sequence[Predictions], training_mean: float) -> dict[str, float | None]:
    """Return the means over the target domains, and the worst RMSE."""
    names = "rmse", "mae", "baseline_rmse"
    if not targets:
        return dict.fromkeys([*names, "worst"])
    scores = [score_domain(predictions, training_mean) for predictions in targets]
    means = {name: fmean(score[name] for score in scores) for name in names}
    return {**means, "worst": max(score["rmse"] for score in scores)}
