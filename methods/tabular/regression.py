"""The candidates for numbers: ridge regression, boosted trees, and trees on top of the ridge.

Shapes: N counts rows and D columns. Labels are standardised, and rows are in attribute order.
"""

from typing import ClassVar

import torch
from torch import Tensor

from .forest import RegressionTrees, fit_regression_trees
from .ridge import RidgeModel, fit_ridge
from .state import FittedModule, State, select_state
from .trees import BoostedTrees, fit_boosted_regressor

ITERATIONS_PER_TREE = 3  # of boosting, for each tree in one of the two forests


class RidgeForest(RidgeModel):
    """Extra trees that get the ridge model's prediction as their last column."""

    tree_type: ClassVar[type[FittedModule]] = RegressionTrees
    linear_share: Tensor  # (): 1 if the trees predict that model's residuals, and 0 if the labels

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.trees = self.tree_type(select_state(state, "trees"))

    def forward(self, x: Tensor) -> Tensor:
        scores = super().forward(x)
        return self.linear_share * scores + self.trees(torch.cat([x, scores], 1))


class BoostedRidge(RidgeForest):
    """The same with boosted trees."""

    tree_type = BoostedTrees


def combine_states(linear: RidgeModel, linear_share: float, trees: FittedModule) -> State:
    state = linear.state_dict() | trees.state_dict(prefix="trees.")
    return state | {"linear_share": torch.tensor(linear_share)}


def fit_boosted_ridge(
    x: Tensor, y: Tensor, weights: Tensor, iteration_count: int, seed: int
) -> BoostedRidge:
    linear = fit_ridge(x, y, weights)
    scores = linear(x)
    trees = fit_boosted_regressor(
        torch.cat([x, scores], 1), y - scores[:, 0], weights, iteration_count, seed
    )
    return BoostedRidge(combine_states(linear, 1.0, trees))


def fit_regressors(
    x: Tensor, y: Tensor, weights: Tensor, tree_count: int, seed: int
) -> tuple[dict[str, FittedModule], Tensor]:
    """Return the candidates by name, and each column's importance (D,)."""
    linear = fit_ridge(x, y, weights)
    scores = linear(x)
    inputs = torch.cat([x, scores], 1)
    residual_trees, _ = fit_regression_trees(inputs, y - scores[:, 0], weights, tree_count, seed)
    label_trees, importances = fit_regression_trees(inputs, y, weights, tree_count, seed + 1)
    candidates = {
        "boosted_trees": fit_boosted_regressor(
            x, y, weights, ITERATIONS_PER_TREE * tree_count, seed
        ),
        "linear": linear,
        "linear_with_trees": RidgeForest(combine_states(linear, 1.0, residual_trees)),
        "extra_trees": RidgeForest(combine_states(linear, 0.0, label_trees)),
    }
    return candidates, importances[:-1]
