"""The candidates for numbers: ridge regression, and trees that get its prediction as a column.

Shapes: N counts rows and D columns. Labels are standardised.
"""

import torch
from torch import Tensor

from .forest import RegressionTrees, fit_regression_trees
from .linear import compute_scores
from .state import FittedModule, State, select_state
from .trees import BoostedTrees, convert_trees, find_splittable_columns, fit_boosted_trees


class Regressor(FittedModule):
    """Finite float32 inputs (N, D) -> standardised numbers (N, 1)."""

    weight: Tensor  # (1, D)
    bias: Tensor  # (1,)
    tree_columns: Tensor  # the input columns that the trees get, before the linear score

    def __init__(self, state: State) -> None:
        super().__init__(state)
        tree_state, forest_state = select_state(state, "trees"), select_state(state, "forest")
        self.trees = BoostedTrees(tree_state) if tree_state else None
        self.forest = RegressionTrees(forest_state) if forest_state else None

    def forward(self, x: Tensor) -> Tensor:
        scores = compute_scores(x, self.weight, self.bias)
        if self.trees is not None:
            return scores + self.trees(torch.cat([x[:, self.tree_columns], scores], 1))
        if self.forest is not None:
            return self.forest(torch.cat([x[:, self.tree_columns], scores], 1))
        return scores


def fit_ridge(x: Tensor, y: Tensor, weights: Tensor) -> Regressor:
    from sklearn.linear_model import Ridge

    ridge = Ridge().fit(x.double().numpy(), y.double().numpy(), weights.double().numpy())
    return Regressor(
        {"weight": torch.tensor(ridge.coef_)[None], "bias": torch.tensor([ridge.intercept_])}
    )


def add_boosted_trees(
    linear: Regressor, x: Tensor, y: Tensor, weights: Tensor, seed: int
) -> Regressor:
    scores, columns = linear(x), find_splittable_columns(x, y)
    inputs = torch.cat([x[:, columns], scores], 1)
    trees = convert_trees(
        fit_boosted_trees(inputs.numpy(), (y - scores[:, 0]).numpy(), weights.numpy(), seed)
    )
    state = linear.state_dict() | trees.state_dict(prefix="trees.")
    return Regressor(state | {"tree_columns": columns})


def add_extra_trees(
    linear: Regressor, x: Tensor, y: Tensor, weights: Tensor, seed: int
) -> tuple[Regressor, Tensor]:
    forest, importances = fit_regression_trees(torch.cat([x, linear(x)], 1), y, weights, seed)
    state = linear.state_dict() | forest.state_dict(prefix="forest.")
    return Regressor(state | {"tree_columns": torch.arange(x.shape[1])}), importances[:-1]
