"""Ridge regression, whose penalty and extrapolation are validated along the attribute.

Shapes: N counts rows, D columns and P penalties. Rows are in the order of the attribute.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import compute_scores
from .state import FittedModule

PENALTIES = torch.logspace(-9, 1, 21, dtype=torch.float64)  # relative to the mean squared error
BLOCK_COUNT = 3
MAX_EXACT_WIDTH = 256  # wider inputs are solved in a Krylov subspace
KRYLOV_DIMENSION = 48
MARGIN_FACTOR = 0.25  # of an input's range, at a signal-to-noise ratio of 1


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

    Beyond the range of x (N, D), the model extrapolates by a margin that is proportional to its
    validated signal-to-noise ratio. A weak trend in a counter or a date thus does little harm.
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
