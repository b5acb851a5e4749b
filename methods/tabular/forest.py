"""Extra trees (Geurts et al., 2006): fitted by scikit-learn, stored and evaluated as tensors.

A leaf holds a number, or its most frequent classes. So, unlike in boosting, one tree serves all
classes, and its size does not depend on their number.

Shapes: N counts rows, D columns, K classes, T trees and V the nodes of all trees.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .linear import MIN_PROBABILITY
from .state import FittedModule, State
from .trees import find_splittable_columns, round_down_to_float32

TREE_COUNT = 32  # for classes
MAX_DEPTH = 20
MAX_REGRESSION_DEPTH = 14
MAX_TREE_ROWS = 8192  # or ten for each class, if that is more
LEAF_CLASS_COUNT = 3
MAX_SPLIT_COLUMNS = 32  # that a node of a regression tree tries


class Forest(FittedModule):
    """The splits of the trees. A subclass adds the values of the leaves."""

    shape: Tensor  # (2,): the greatest depth, and K
    roots: Tensor  # (T,): node indices
    columns: Tensor  # (V,): the column that each node tests
    thresholds: Tensor  # (V,): a row goes right if its value is greater
    children_indices: Tensor  # (2 V,): each node's left and right child; a leaf is its own child

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.depth, self.output_count = self.shape.tolist()

    def find_leaves(self, x: Tensor) -> Tensor:
        """Return the leaf of each row in each tree.   Finite float32 (N, D) -> (N T,)"""
        row_count, column_count = x.shape
        tree_count = len(self.roots)
        values = x.flatten()
        row_starts = torch.arange(row_count, dtype=torch.int32, device=x.device) * column_count
        row_starts = row_starts.repeat_interleave(tree_count)
        nodes = self.roots.repeat(row_count)
        for _ in range(self.depth):
            tested = values.index_select(0, self.columns.index_select(0, nodes).add_(row_starts))
            goes_right = tested.gt_(self.thresholds.index_select(0, nodes)).int()
            nodes = self.children_indices.index_select(0, goes_right.add_(nodes, alpha=2))
        return nodes


class RegressionTrees(Forest):
    """Inputs (N, D) -> numbers (N, 1)."""

    leaf_values: Tensor  # (V,)

    def forward(self, x: Tensor) -> Tensor:
        values = self.leaf_values.index_select(0, self.find_leaves(x))
        return values.view(-1, len(self.roots)).mean(1, keepdim=True)


class ExtraTrees(Forest):
    """Inputs (N, D) -> log-probabilities (N, K)."""

    leaf_classes: Tensor  # (V, LEAF_CLASS_COUNT)
    leaf_probabilities: Tensor  # (V, LEAF_CLASS_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        row_count, nodes = x.shape[0], self.find_leaves(x)
        classes = self.leaf_classes.index_select(0, nodes).view(row_count, -1)
        votes = self.leaf_probabilities.index_select(0, nodes).view(row_count, -1)
        sums = x.new_zeros(row_count, self.output_count).scatter_add(1, classes.long(), votes)
        return (sums / sums.sum(1, keepdim=True)).clamp(min=MIN_PROBABILITY).log()


def fit_extra_trees(
    x: Tensor, y: Tensor, class_count: int, weights: Tensor, seed: int
) -> tuple[ExtraTrees, Tensor]:
    """Return the trees, and each column's importance (D,). `y` and `weights` are (N,)."""
    from sklearn.feature_selection import chi2
    from sklearn.tree import ExtraTreeClassifier

    convert_leaves = partial(convert_class_leaves, class_count=class_count)
    columns = find_splittable_columns(x, y, chi2)
    estimator = ExtraTreeClassifier(min_samples_leaf=2, max_depth=MAX_DEPTH)
    state, importances = fit_forest(
        estimator, convert_leaves, x, columns, y, class_count, weights, TREE_COUNT, seed
    )
    return ExtraTrees(state), importances


def convert_class_leaves(classifier: Any, class_count: int) -> State:
    probabilities = torch.zeros(classifier.tree_.node_count, class_count)
    probabilities[:, classifier.classes_] = torch.tensor(classifier.tree_.value[:, 0]).float()
    top = probabilities.topk(min(LEAF_CLASS_COUNT, class_count))
    return {"leaf_classes": top.indices.short(), "leaf_probabilities": top.values}


def fit_regression_trees(
    x: Tensor, y: Tensor, weights: Tensor, tree_count: int, seed: int
) -> tuple[RegressionTrees, Tensor]:
    """Return the trees, and each column's importance (D,). `y` and `weights` are (N,)."""
    from sklearn.feature_selection import f_regression
    from sklearn.tree import ExtraTreeRegressor

    def convert_leaves(regressor: Any) -> State:
        return {"leaf_values": torch.tensor(regressor.tree_.value[:, 0, 0]).float()}

    columns = find_splittable_columns(x, y, f_regression)
    estimator = ExtraTreeRegressor(
        min_samples_leaf=3,
        max_depth=MAX_REGRESSION_DEPTH,
        max_features=min(x.shape[1], MAX_SPLIT_COLUMNS),
    )
    state, importances = fit_forest(
        estimator, convert_leaves, x, columns, y, 1, weights, tree_count, seed
    )
    return RegressionTrees(state), importances


def fit_forest(
    estimator: Any,
    convert_leaves: Callable[[Any], State],
    x: Tensor,
    columns: Tensor,
    y: Tensor,
    output_count: int,
    weights: Tensor,
    tree_count: int,
    seed: int,
) -> tuple[State, Tensor]:
    """Fit scikit-learn's tree `estimator` repeatedly. Return the buffers and the importances."""
    generator = np.random.default_rng(seed)
    sample_size = min(len(y), max(MAX_TREE_ROWS, 10 * output_count))
    inputs = x.numpy().take(columns, 1)
    importances = torch.zeros(x.shape[1])
    parts = []
    node_count = depth = 0
    for _ in range(tree_count):
        rows = np.sort(generator.choice(len(y), sample_size, replace=False))
        estimator.set_params(random_state=generator.integers(2**31))
        estimator.fit(inputs[rows], y.numpy()[rows], weights.numpy()[rows], check_input=False)
        parts.append(
            {**convert_splits(estimator.tree_, columns, node_count), **convert_leaves(estimator)}
        )
        importances[columns] += torch.from_numpy(estimator.feature_importances_) / tree_count
        node_count += estimator.tree_.node_count
        depth = max(depth, estimator.get_depth())
    state = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return state | {"shape": torch.tensor([depth, output_count])}, importances


def convert_splits(tree: Any, columns: Tensor, root: int) -> State:
    """Return the buffers of one tree that was fitted on `columns`, with nodes from `root`."""
    children = np.column_stack([tree.children_left, tree.children_right])
    children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
    return {
        "roots": torch.tensor([root], dtype=torch.int32),
        "columns": columns[tree.feature.clip(0)].int(),
        "thresholds": torch.from_numpy(round_down_to_float32(tree.threshold)),
        "children_indices": torch.from_numpy(root + children.ravel()).int(),
    }
