"""Linear models, stored and evaluated as tensors: logistic regression and ridge regression.

Shapes: N counts rows, D columns, K classes and P penalties.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .base import FittedModule

MIN_PROBABILITY = 1e-30  # in a logarithm

PENALTIES = torch.logspace(-9, 1, 21, dtype=torch.float64)  # relative to the mean squared error
BLOCK_COUNT = 3
MAX_EXACT_WIDTH = 256  # wider inputs are solved in a Krylov subspace
KRYLOV_DIMENSION = 48
MARGIN_FACTOR = 0.25  # of an input's range, at a signal-to-noise ratio of 1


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
    weight = torch.tensor(regression.coef_, dtype=torch.float32).contiguous()
    bias = torch.tensor(regression.intercept_, dtype=torch.float32)
    return LinearModel({"weight": weight, "bias": bias, "class_columns": class_columns})


def compress_if_sparse(x: Tensor) -> Any:
    """Return a CSR matrix if under a tenth of the values are nonzero, as with one-hot columns."""
    from scipy.sparse import csr_matrix

    is_nonzero = x.numpy() != 0
    if np.count_nonzero(is_nonzero) >= x.numel() / 10:
        return x.numpy()
    return csr_matrix((x.numpy()[is_nonzero], is_nonzero.nonzero()), x.shape)


class RidgeModel(FittedModule):
    """Finite float32 inputs (N, D) -> numbers (N, 1)."""

    weight: Tensor  # (1, D), in float64
    bias: Tensor  # (1,), in float64
    lows: Tensor  # (D,): each input is clamped to the interval from this to `highs`
    highs: Tensor  # (D,)

    def forward(self, x: Tensor) -> Tensor:
        return compute_scores(x.maximum(self.lows).minimum(self.highs), self.weight, self.bias)


def fit_ridge(x: Tensor, y: Tensor, weights: Tensor) -> RidgeModel:
    """Fit with the penalty that best predicts each block of consecutive rows from the others.

    The rows x (N, D) are in attribute order. Beyond their range, the model extrapolates in
    proportion to its validated signal-to-noise ratio, so a weak trend in a date does little harm.
    """
    blocks = torch.arange(len(y)) * BLOCK_COUNT // len(y)
    errors = torch.zeros(len(PENALTIES), dtype=torch.float64)
    for block in blocks.unique() if len(y) > 1 else ():
        is_held_out = blocks == block
        path = solve_ridge(x[~is_held_out], y[~is_held_out], weights[~is_held_out])
        residuals = F.linear(x[is_held_out].double(), *path) - y[is_held_out, None]
        errors += weights[is_held_out].double() @ residuals.square()
    best = int(errors.argmin())
    signal_to_noise = ((errors[-1] - errors[best]) / (errors[best] + 1e-12)).sqrt()
    lows, highs = x.amin(0), x.amax(0)
    margins = MARGIN_FACTOR * float(signal_to_noise) * (highs - lows)
    weight, bias = (tensor[best, None].clone() for tensor in solve_ridge(x, y, weights))
    return RidgeModel(
        {"weight": weight, "bias": bias, "lows": lows - margins, "highs": highs + margins}
    )


def solve_ridge(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coefficients (P, D) and the intercepts (P,) for all of `PENALTIES`."""
    fractions = weights.double() / weights.double().sum()
    z = x.to(torch.float64, copy=True)
    x_mean, y_mean = fractions @ z, fractions @ y.double()
    z.sub_(x_mean).mul_(fractions.sqrt()[:, None])
    covariances = (fractions.sqrt() * (y - y_mean)) @ z
    if x.shape[1] > MAX_EXACT_WIDTH:
        basis = compute_krylov_basis(z, covariances)
        z = z @ basis.T
    else:
        basis = torch.eye(x.shape[1], dtype=torch.float64)
    eigenvalues, eigenvectors = torch.linalg.eigh(z.T @ z)
    axes = eigenvectors.T @ basis
    coefficients = (axes @ covariances / (eigenvalues.clamp(min=0) + PENALTIES[:, None])) @ axes
    return coefficients, y_mean - coefficients @ x_mean


def compute_krylov_basis(z: Tensor, start: Tensor) -> Tensor:
    """Return orthonormal rows that span `start` (D,) times the first powers of z.T @ z (Lanczos).

    That subspace nearly contains the ridge solution of every penalty, at a cost linear in D.
    """
    basis = F.normalize(start, dim=0)[None]
    for _ in range(KRYLOV_DIMENSION - 1):
        product = (z @ basis[-1]) @ z
        direction = product - (basis @ product) @ basis
        direction -= (basis @ direction) @ basis  # removes the rounding error of the first pass
        if direction.norm() <= 1e-10 * product.norm():
            break
        basis = torch.cat([basis, F.normalize(direction, dim=0)[None]])
    return basis
