"""The paired comparison of two models on the same rows."""

from typing import Any, NamedTuple

import numpy as np

from .targets import Target


class Decisions(NamedTuple):
    """One model's decisions for N rows, and how it has biased their labels. All are (N,)."""

    name: str
    values: np.ndarray
    is_late: np.ndarray | bool = False  # it trained on the row's late label
    is_selected: np.ndarray | bool = False  # it proposed the row for labelling


def compare_decisions(
    target: Target, own: np.ndarray, other: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
) -> dict[str, Any]:
    """Return the "difference" of the primary metric, `own` minus `other`, with its interval."""
    return {
        "compared_count": int(is_labelled.sum()),
        "disagreement": 100 * float((own != other).mean()) if len(own) else None,
        **target.estimate_difference(own, other, labels, is_labelled),
    }
