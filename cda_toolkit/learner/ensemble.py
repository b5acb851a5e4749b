"""The teacher: logistic regression, and boosted trees that get its scores as extra columns.

Trees alone are constant outside the labelled range, and follow an oblique boundary poorly. Stacked
on the linear scores, they use the linear model as far as its out-of-fold accuracy justifies.

Shapes: N counts rows, D columns and K classes. A label of -1 marks an unlabelled row.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .base import FittedModule, State, compute_group_ranks, select_state, shuffle_indices
from .linear import (
    LinearModel,
    compress_if_sparse,
    compute_scores,
    fit_linear_model,
    to_probabilities,
)
from .trees import BoostedTrees, convert_trees, find_splittable_columns, fit_boosted_trees

LINEAR_WEIGHT = 1 / 3  # in the mean of the two models' probabilities
FOLD_COUNT = 3
MIN_ROWS_PER_CLASS = 5  # for boosting; with fewer, extra trees do better
MAX_BOOSTED_CLASS_COUNT = 200  # each then gets ten of `trees.MAX_TREE_COUNT`

KNOT_COUNT = 33  # of the rescaler
RESCALING_STRENGTH = 0.9  # below 1, so that distinct values stay distinct
MAX_SAMPLE_SIZE = 4096
MAX_TIED_FRACTION = 0.5  # a column with more rows at one value, such as an indicator, is unchanged


class Ensemble(LinearModel):
    """The linear model, averaged with the trees if there are any."""

    tree_columns: Tensor  # the input columns that the trees get, before the linear scores

    def __init__(self, state: State) -> None:
        super().__init__(state)
        rescaler_state, tree_state = select_state(state, "rescaler"), select_state(state, "trees")
        self.rescaler = Rescaler(rescaler_state) if rescaler_state else None
        self.trees = BoostedTrees(tree_state) if tree_state else None

    def compute_probabilities(self, x: Tensor) -> Tensor:
        if self.rescaler is not None:
            x = self.rescaler(x)
        scores = compute_scores(x, self.weight, self.bias)
        if self.trees is None:
            return to_probabilities(scores)
        tree_scores = self.trees(torch.cat([x[:, self.tree_columns], scores], 1))
        return to_probabilities(tree_scores).lerp(to_probabilities(scores), LINEAR_WEIGHT)


def fit_ensemble(
    x: Tensor, y: Tensor, class_count: int, weights: Tensor | None = None, seed: int = 0
) -> Ensemble:
    """Return the teacher, fitted on the labelled rows of x (N, D), in float32 on the CPU.

    `class_count` includes the classes with no row. `weights` (N,) have a mean of about 1.
    """
    if weights is None:
        weights = torch.ones(len(y))
    if (y < 0).any():
        x, weights, y = x[y >= 0], weights[y >= 0], y[y >= 0]
    classes = y.unique()
    if len(classes) < 2:
        raise ValueError(f"y must have at least two labelled classes; got {classes.tolist()}")

    matrix = compress_if_sparse(x)
    linear = fit_linear_model(matrix, y, class_count, weights)
    state = linear.state_dict()
    if len(classes) <= min(len(y) / MIN_ROWS_PER_CLASS, MAX_BOOSTED_CLASS_COUNT):
        scores = F.linear(x, linear.weight, linear.bias)
        order = shuffle_indices(len(y), seed)
        folds = compute_group_ranks(y[order])[order.argsort()] % FOLD_COUNT  # stratified
        can_hold_out = y.bincount()[y] > 1  # a one-row class has no out-of-fold score
        for fold in range(FOLD_COUNT):
            is_held_out = (folds == fold) & can_hold_out
            is_fitted = ~is_held_out
            # With the same total weight, the penalty shrinks the scores as it does in `linear`.
            fold_weights = weights[is_fitted] / is_fitted.float().mean()
            fold_x = matrix[is_fitted.numpy()]
            model = fit_linear_model(fold_x, y[is_fitted], class_count, fold_weights)
            scores[is_held_out] = F.linear(x[is_held_out], model.weight, model.bias)
        weights = weights * can_hold_out
        columns = find_splittable_columns(x, y)
        stacked = torch.cat([x[:, columns], scores], 1)
        trees = convert_trees(fit_boosted_trees(stacked.numpy(), y.numpy(), weights.numpy(), seed))
        state |= trees.state_dict(prefix="trees.") | {"tree_columns": columns}
    return Ensemble(state)


class Rescaler(FittedModule):
    """(N, D) -> (N, D). Between evenly spaced knots it is linear, and beyond them of slope 1.

    A table's inputs are normal scores over all rows. If one class dominates the unlabelled rows,
    that stretches its range and moves the boundaries. This undoes that, in C continuous columns.
    """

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
        shifts[index] = RESCALING_STRENGTH * np.pad(targets - knots[index], (0, 1), "edge")
    state = {"lows": knots[:, :1], "spacings": np.diff(knots[:, :2]), "shifts": shifts}
    tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in state.items()}
    return Rescaler(tensors | {"columns": torch.from_numpy(columns)})
