"""The teacher: logistic regression, and boosted trees that get its scores as extra columns.

Trees alone are constant outside the labelled range, and follow an oblique boundary poorly. Stacked
on the linear scores, they use the linear model as far as its out-of-fold accuracy justifies.

Shapes: N counts rows, D columns and K classes. A label of -1 marks an unlabelled row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import State, compute_group_ranks, select_state, shuffle_indices
from .linear import (
    LinearModel,
    compress_if_sparse,
    compute_scores,
    fit_linear_model,
    to_probabilities,
)
from .rescaling import Rescaler
from .trees import BoostedTrees, convert_trees, find_splittable_columns, fit_boosted_trees

LINEAR_WEIGHT = 1 / 3  # in the mean of the two models' probabilities
FOLD_COUNT = 3
MIN_ROWS_PER_CLASS = 5  # for boosting; with fewer, extra trees do better
MAX_BOOSTED_CLASS_COUNT = 200  # each then gets ten of `trees.MAX_TREE_COUNT`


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
