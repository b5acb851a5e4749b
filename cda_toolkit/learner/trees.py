"""Boosted trees and extra trees: fitted by scikit-learn, stored and evaluated as tensors.

Shapes: N counts rows, D columns, K classes, T trees, L the leaves of one tree and V all nodes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .base import FittedModule, State
from .linear import MIN_PROBABILITY

MAX_LEAF_COUNT = 24  # at most 31, so that a leaf mask fits in int32
ITERATION_COUNT = 45  # an iteration adds one tree for each class
LEARNING_RATE = 0.2
MAX_TREE_COUNT = 2000  # in boosting
RARE_FRACTION = 0.01
MAX_BIN_COUNT = 255  # scikit-learn's limit
QUANTILE_COUNT = 63

MAX_DEPTH = 20  # of extra trees, for classes
MAX_REGRESSION_DEPTH = 14
MAX_TREE_ROWS = 8192  # or ten for each class, if that is more
LEAF_CLASS_COUNT = 3
MAX_SPLIT_COLUMNS = 32  # that a node of a regression tree tries


class BoostedTrees(FittedModule):
    """scikit-learn's `decision_function`: finite float32 (N, D) -> (N, len(bias)).

    Evaluation follows QuickScorer (Lucchese et al., 2015), without data-dependent control flow.
    Leaves are numbered from left to right, one bit each. A split that sends a row right eliminates
    the leaves of its left subtree, and the row's leaf is the leftmost that no split eliminates.
    """

    columns: Tensor  # (L - 1, T): the column that each split tests
    thresholds: Tensor  # (L - 1, T, 1): a row goes right if its value is greater
    left_masks: Tensor  # (L - 1, T, 1): the leaves of each split's left subtree; 0 for padding
    leaf_values: Tensor  # (T, L): tree t adds to output t % len(bias)
    bias: Tensor  # (K,); or (1,) for a number, or for two classes: the log-odds of class 1

    def forward(self, x: Tensor) -> Tensor:
        x = x.T.contiguous()
        eliminated = x.new_zeros(len(self.leaf_values), x.shape[1], dtype=torch.int32)
        for columns, thresholds, masks in zip(
            self.columns, self.thresholds, self.left_masks, strict=True
        ):
            goes_right = x.index_select(0, columns).gt_(thresholds).int()
            eliminated |= goes_right.mul_(masks)
        lowest_zero_bit = ~eliminated & (eliminated + 1)
        leaf_indices = lowest_zero_bit.float().log2_().round_().long()
        values = self.leaf_values.gather(1, leaf_indices)
        return values.unflatten(0, (-1, len(self.bias))).sum(0).T + self.bias


def get_min_leaf_size(row_count: int) -> int:
    return min(max(row_count // 30, 3), 20)


def find_splittable_columns(x: Tensor, y: Tensor) -> Tensor:
    """Return the indices of the columns of x (N, D) but the indicators that trees cannot use.

    A rare category cannot fill a leaf or, unless its labels y (N,) differ from the others', would
    only cost time. The linear model still gets it, and the trees get that model's scores.
    """
    from sklearn.feature_selection import chi2, f_regression

    test = f_regression if y.is_floating_point() else chi2
    counts = np.count_nonzero(x.numpy(), axis=0)
    is_used = counts >= min(get_min_leaf_size(len(x)), counts.max())
    rare = np.flatnonzero(is_used & (counts < min(RARE_FRACTION * len(x), counts.max())))
    values = x.numpy()[:, rare]
    is_indicator = ((values == 0) | (values == 1)).all(0)
    if is_indicator.any():
        is_used[rare[is_indicator]] = test(values[:, is_indicator], y.numpy())[1] < 0.01
    return torch.from_numpy(np.flatnonzero(is_used))


def fit_boosted_trees(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    seed: int,
    iteration_count: int = ITERATION_COUNT,
) -> Any:
    """Return scikit-learn's model for x (N, D), and y (N,): classes as integers, or floats."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    has_classes = y.dtype.kind != "f"
    model_type = HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor
    max_iteration_count = MAX_TREE_COUNT // (len(np.unique(y)) if has_classes else 1)
    model = model_type(
        max_iter=min(iteration_count, max_iteration_count),
        learning_rate=LEARNING_RATE * (ITERATION_COUNT / iteration_count) ** 0.5,
        max_leaf_nodes=MAX_LEAF_COUNT,
        min_samples_leaf=get_min_leaf_size(len(y)),
        l2_regularization=1,
        max_features=0.5,
        early_stopping=False,
        random_state=seed,
    )
    return model.fit(np.column_stack([*map(quantise_column, x.T)]), y, weights)


def fit_boosted_regressor(
    x: Tensor, y: Tensor, weights: Tensor, iteration_count: int, seed: int
) -> BoostedTrees:
    """Return the trees for inputs (N, D), numbers (N,) and row weights (N,)."""
    columns = find_splittable_columns(x, y)
    inputs = x.numpy().take(columns, 1)
    model = fit_boosted_trees(inputs, y.numpy(), weights.numpy(), seed, iteration_count)
    trees = convert_trees(model)
    trees.columns = columns[trees.columns]
    return trees


def quantise_column(values: np.ndarray) -> np.ndarray:
    """Round each value to the nearest of at most `MAX_BIN_COUNT` levels.

    scikit-learn then splits at their midpoints, and skips its weighted binning, which would take
    longer than the boosting. The levels are quantiles of the distinct values, so that a frequent
    value erases no rare one, and those next to a frequent value or in the tails.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= MAX_BIN_COUNT:
        return values
    frequent = np.flatnonzero(counts > len(values) / 40)
    tail = np.geomspace(1, len(distinct) / QUANTILE_COUNT, 8)
    quantiles = np.linspace(0, len(distinct) - 1, QUANTILE_COUNT)
    indices = np.r_[quantiles, tail, len(distinct) - 1 - tail, frequent - 1, frequent, frequent + 1]
    levels = distinct[np.unique(indices.round().astype(int).clip(0, len(distinct) - 1))]
    return levels[np.searchsorted((levels[:-1].astype(float) + levels[1:]) / 2, values)]


def convert_trees(model: Any) -> BoostedTrees:
    """Convert a `HistGradientBoosting` model that was fitted on finite numeric columns.

    scikit-learn has no public access to these trees; a test checks that predictions are equal.
    """
    trees = [tree.nodes for iteration in model._predictors for tree in iteration]
    leaf_count = max(2, *(int(nodes["is_leaf"].sum()) for nodes in trees))
    columns = np.zeros((leaf_count - 1, len(trees)), np.int64)
    thresholds = np.zeros(columns.shape)
    left_masks = np.zeros(columns.shape, np.int32)
    leaf_values = np.zeros((len(trees), leaf_count), np.float32)
    for tree_index, nodes in enumerate(trees):
        # Nodes are stored in pre-order, so a left subtree is the range from `left` to `right`.
        is_leaf = nodes["is_leaf"].astype(bool)
        splits = nodes[~is_leaf]
        first_leaf_bits = 1 << (is_leaf.cumsum() - is_leaf)
        index = slice(len(splits)), tree_index
        columns[index] = splits["feature_idx"]
        thresholds[index] = splits["num_threshold"]
        left_masks[index] = first_leaf_bits[splits["right"]] - first_leaf_bits[splits["left"]]
        leaf_values[tree_index, : is_leaf.sum()] = nodes["value"][is_leaf]
    return BoostedTrees(
        {
            "columns": torch.from_numpy(columns),
            "thresholds": torch.from_numpy(round_down_to_float32(thresholds))[..., None],
            "left_masks": torch.from_numpy(left_masks)[..., None],
            "leaf_values": torch.from_numpy(leaf_values),
            "bias": torch.tensor(model._baseline_prediction[0], dtype=torch.float32),
        }
    )


def round_down_to_float32(values: np.ndarray) -> np.ndarray:
    """Round so that `x > result` equals `x > values` for every float32 x."""
    rounded = values.astype(np.float32)
    return np.where(rounded > values, np.nextafter(rounded, np.float32(-np.inf)), rounded)


class ExtraTrees(FittedModule):
    """Extra trees (Geurts et al., 2006): (N, D) -> log-probabilities (N, K), or numbers (N, 1).

    A leaf holds a number, or its most frequent classes. So, unlike in boosting, one tree serves all
    classes, and its size does not depend on their number.
    """

    shape: Tensor  # (2,): the greatest depth, and K
    roots: Tensor  # (T,): node indices
    columns: Tensor  # (V,): the column that each node tests
    thresholds: Tensor  # (V,): a row goes right if its value is greater
    children_indices: Tensor  # (2 V,): each node's left and right child; a leaf is its own child
    leaf_values: Tensor  # (V,), for numbers
    leaf_classes: Tensor  # (V, LEAF_CLASS_COUNT), for classes
    leaf_probabilities: Tensor  # (V, LEAF_CLASS_COUNT), for classes

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.depth, self.output_count = self.shape.tolist()

    def forward(self, x: Tensor) -> Tensor:
        row_count, nodes = x.shape[0], self.find_leaves(x)
        if self.output_count == 1:
            values = self.leaf_values.index_select(0, nodes)
            return values.view(-1, len(self.roots)).mean(1, keepdim=True)
        classes = self.leaf_classes.index_select(0, nodes).view(row_count, -1)
        votes = self.leaf_probabilities.index_select(0, nodes).view(row_count, -1)
        sums = x.new_zeros(row_count, self.output_count).scatter_add(1, classes.long(), votes)
        return (sums / sums.sum(1, keepdim=True)).clamp(min=MIN_PROBABILITY).log()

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


def fit_extra_trees(
    x: Tensor, y: Tensor, output_count: int, weights: Tensor, tree_count: int, seed: int
) -> tuple[ExtraTrees, Tensor]:
    """Return the trees, and each column's importance (D,).

    `y` (N,) holds integers below `output_count`, or floats if that is 1. `weights` is (N,).
    """
    from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

    if y.is_floating_point():
        model = ExtraTreeRegressor(min_samples_leaf=3, max_depth=MAX_REGRESSION_DEPTH)
        model.set_params(max_features=min(x.shape[1], MAX_SPLIT_COLUMNS))
    else:
        model = ExtraTreeClassifier(min_samples_leaf=2, max_depth=MAX_DEPTH)
    generator = np.random.default_rng(seed)
    sample_size = min(len(y), max(MAX_TREE_ROWS, 10 * output_count))
    columns = find_splittable_columns(x, y)
    inputs = x.numpy().take(columns, 1)
    importances = torch.zeros(x.shape[1])
    parts = []
    node_count = depth = 0
    for _ in range(tree_count):
        rows = np.sort(generator.choice(len(y), sample_size, replace=False))
        model.set_params(random_state=generator.integers(2**31))
        model.fit(inputs[rows], y.numpy()[rows], weights.numpy()[rows], check_input=False)
        parts.append(convert_extra_tree(model, columns, node_count, output_count))
        importances[columns] += torch.from_numpy(model.feature_importances_) / tree_count
        node_count += model.tree_.node_count
        depth = max(depth, model.get_depth())
    state = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return ExtraTrees(state | {"shape": torch.tensor([depth, output_count])}), importances


def convert_extra_tree(model: Any, columns: Tensor, root: int, output_count: int) -> State:
    """Return the buffers of one tree that was fitted on `columns`, with nodes from `root`."""
    tree = model.tree_
    children = np.column_stack([tree.children_left, tree.children_right])
    children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
    splits = {
        "roots": torch.tensor([root], dtype=torch.int32),
        "columns": columns[tree.feature.clip(0)].int(),
        "thresholds": torch.from_numpy(round_down_to_float32(tree.threshold)),
        "children_indices": torch.from_numpy(root + children.ravel()).int(),
    }
    values = torch.tensor(tree.value[:, 0]).float()
    if output_count == 1:
        return splits | {"leaf_values": values[:, 0]}
    probabilities = torch.zeros(tree.node_count, output_count)
    probabilities[:, model.classes_] = values
    top = probabilities.topk(min(LEAF_CLASS_COUNT, output_count))
    return splits | {"leaf_classes": top.indices.short(), "leaf_probabilities": top.values}
