"""Rescaling the inputs by the quantiles of the labelled rows, for a teacher under label shift.

A table's inputs are normal scores over all rows, which usually helps. But if one class dominates
the unlabelled rows, that stretches its range and moves the boundaries. This undoes that.

Shapes: N counts rows, D columns and C the continuous columns.
"""

import numpy as np
import torch
from torch import Tensor

from .base import FittedModule

KNOT_COUNT = 33
STRENGTH = 0.9  # below 1, so that distinct values stay distinct
MAX_SAMPLE_SIZE = 4096
MAX_TIED_FRACTION = 0.5  # a column with more rows at one value, such as an indicator, is unchanged


class Rescaler(FittedModule):
    """(N, D) -> (N, D). Between evenly spaced knots it is linear, and beyond them of slope 1."""

    columns: Tensor  # (C,)
    lows: Tensor  # (C, 1): the first knot
    spacings: Tensor  # (C, 1)
    shifts: Tensor  # (C, KNOT_COUNT + 1): what is added at each knot; the last is repeated

    def forward(self, x: Tensor) -> Tensor:
        positions = ((x.T[self.columns] - self.lows) / self.spacings).clamp_(0, KNOT_COUNT - 1)
        indices = positions.long()
        left, right = self.shifts.gather(1, indices), self.shifts[:, 1:].gather(1, indices)
        return x.index_add(1, self.columns, left.lerp_(right, positions.frac_()).T)


def fit_rescaler(labelled_x: Tensor, all_x: Tensor) -> Rescaler:
    """Return the map that gives each column of `labelled_x` its distribution in `all_x`."""
    labelled, reference = (
        np.sort(x.numpy()[:: 1 + len(x) // MAX_SAMPLE_SIZE].T) for x in (labelled_x, all_x)
    )
    tied_count = int(MAX_TIED_FRACTION * labelled.shape[1])
    has_ties = (labelled[:, tied_count:] == labelled[:, : labelled.shape[1] - tied_count]).any(1)
    columns = np.flatnonzero(~has_ties & ((np.diff(labelled) > 0).sum(1) >= KNOT_COUNT))
    knots = np.linspace(labelled[columns, 0], labelled[columns, -1], KNOT_COUNT, axis=1)
    shifts = np.zeros((len(columns), KNOT_COUNT + 1))
    for index, column in enumerate(columns):
        low, high = (np.searchsorted(labelled[column], knots[index], s) for s in ("left", "right"))
        targets = np.quantile(reference[column], (low + high) / (2 * labelled.shape[1]))
        shifts[index] = STRENGTH * np.pad(targets - knots[index], (0, 1), "edge")
    state = {"lows": knots[:, :1], "spacings": np.diff(knots[:, :2]), "shifts": shifts}
    tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in state.items()}
    return Rescaler(tensors | {"columns": torch.from_numpy(columns)})
