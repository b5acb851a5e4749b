"""Logistic regression: fitted by scikit-learn, stored and evaluated as tensors.

Shapes: N counts rows, D columns and K classes.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .state import FittedModule

MIN_PROBABILITY = 1e-30  # in a logarithm


class LinearModel(FittedModule):
    """Finite float32 inputs (N, D) -> log-probabilities (N, K), which also serve as logits."""

    weight: Tensor  # (outputs, D): one output for two classes, and else one for each
    bias: Tensor  # (outputs,)
    class_columns: Tensor  # (K,): each class's column in the probabilities; -1 if it had no rows

    def forward(self, x: Tensor) -> Tensor:
        probabilities = F.pad(self.compute_probabilities(x), (0, 1))[:, self.class_columns]
        return probabilities.clamp(min=MIN_PROBABILITY).log()

    def compute_probabilities(self, x: Tensor) -> Tensor:
        """Return the probabilities of the classes that had rows."""
        return to_probabilities(F.linear(x, self.weight, self.bias))


def compute_scores(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return linear scores in float32. The sum is in float64, so that its order, which depends on
    the batch and the runtime, does not move a score across a tree's threshold.
    """
    return F.linear(x.double(), weight.double(), bias.double()).float()


def to_probabilities(scores: Tensor) -> Tensor:
    """Apply softmax to a `decision_function`. One column is the log-odds of the second class."""
    return (F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores).softmax(1)


def fit_linear_model(x: Any, y: Tensor, class_count: int, weights: Tensor) -> LinearModel:
    """Fit on a dense or sparse x (N, D), class indices y (N,) and row weights (N,)."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression = LogisticRegression(C=0.1, max_iter=60)
        regression.fit(x.numpy() if isinstance(x, Tensor) else x, y.numpy(), weights.numpy())
    class_columns = torch.full((class_count,), -1)
    class_columns[regression.classes_] = torch.arange(len(regression.classes_))
    return LinearModel(
        {
            "weight": torch.tensor(regression.coef_, dtype=torch.float32).contiguous(),
            "bias": torch.tensor(regression.intercept_, dtype=torch.float32),
            "class_columns": class_columns,
        }
    )


def compress_if_sparse(x: Tensor) -> Any:
    """Return a CSR matrix if under a tenth of the values are nonzero, as with one-hot columns."""
    from scipy.sparse import csr_matrix

    is_nonzero = x.numpy() != 0
    if np.count_nonzero(is_nonzero) >= x.numel() / 10:
        return x.numpy()
    return csr_matrix((x.numpy()[is_nonzero], is_nonzero.nonzero()), x.shape)
