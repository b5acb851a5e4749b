"""The residual model: Gaussian-process regression of the stack's errors on the late rows.

The kernel is k(position) * (c + (1 - c) * k(features)). The first factor is exponential. The second
is Gaussian, approximated by random Fourier features (Rahimi and Recht, 2007), so the model stores
weights and no rows. A grid of hyperparameters is averaged by marginal likelihood.

Shapes: N and M count rows, D columns, K outputs, C cells of the attribute and R random features.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import FittedModule

FEATURE_COUNT = 256  # for each of the two metrics
POSITION_LENGTH_SCALES = 0.01, 0.05, 0.25, 2.0  # relative to the attribute's range of ranks
CONSTANT_SHARES = 0.0, 0.3, 0.8  # c
SIGNAL_TO_NOISE_RATIOS = 0.3, 1.0, 4.0, 20.0
SHRINKAGES = 0.0, 0.4  # the fraction of the stack's prediction that the process may replace
MAX_KNOT_COUNT = 32
MAX_WEIGHT_COUNT = 2**20


class ResidualModel(FittedModule):
    """Inputs (N, D), the stack's predictions (N, K) and cells (N,) -> corrections (N, K)."""

    frequencies: Tensor  # (D + K, R)
    phases: Tensor  # (R,)
    weights: Tensor  # (R, knots, K): of the random features, at evenly spaced positions
    knot_indices: Tensor  # (C,): the nearest knot of each cell
    offsets: Tensor  # (C, K): the term of the constant c
    shrinkage: Tensor  # ()

    def forward(self, x: Tensor, predictions: Tensor, cells: Tensor) -> Tensor:
        features = torch.addmm(self.phases, torch.cat([x, predictions], 1), self.frequencies).cos_()
        at_knots = (features @ self.weights.flatten(1)).unflatten(1, self.weights.shape[1:])
        indices = self.knot_indices[cells, None, None].expand(-1, 1, at_knots.shape[2])
        shrinkage = self.shrinkage * centre_predictions(predictions)
        return at_knots.gather(1, indices)[:, 0] + self.offsets[cells] - shrinkage


def centre_predictions(predictions: Tensor) -> Tensor:
    return predictions - predictions.mean(1, keepdim=True)


def normalize_spread(z: Tensor) -> Tensor:
    """Return the factor that gives the rows of z a root mean square distance of 1."""
    return (2 * z.var(0, correction=0).sum()).clamp(min=1e-12).rsqrt()


def draw_frequencies(
    x: Tensor, predictions: Tensor, importances: Tensor, length_scale: float, seed: int
) -> Tensor:
    """Return the frequencies (D + K, R) of two metrics, scaled for a sample of the target rows.

    The first treats all inputs alike. The second weights them by `importances` (D,), and adds the
    stack's predictions, so that it can learn which classes the stack confuses, or a sensor's gain.
    `length_scale` is relative to the root mean square distance between rows.
    """
    output_count = predictions.shape[1]
    plain = F.pad(normalize_spread(x).expand(x.shape[1]), (0, output_count))
    input_scales = importances.sqrt() * normalize_spread(x * importances.sqrt())
    weighted = torch.cat([input_scales, normalize_spread(predictions).expand(output_count)])
    scales = torch.stack([plain, weighted / math.sqrt(2)], 1).repeat_interleave(FEATURE_COUNT, 1)
    noise = torch.randn(scales.shape, generator=torch.Generator().manual_seed(seed))
    return noise * scales / length_scale


def fit_residual_model(
    x: Tensor,
    predictions: Tensor,
    targets: Tensor,
    row_weights: Tensor,
    cells: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    strength: float,
    error_unit: float = 1.0,
) -> tuple[ResidualModel, Tensor]:
    """Return the model, and each row's leave-one-out correction (M, K).

    Args:
        x: the inputs (M, D) of the late rows.
        predictions: the stack's (M, K).
        targets: (M, K); one-hot for classes.
        row_weights: (M,), with a mean of 1. The noise variance is inversely proportional to them.
        cells: (M,), indices into `positions`.
        positions: (C,), from 0 to 1.
        frequencies: the result of `draw_frequencies`.
        strength: a factor of every correction, from 0 to 1.
        error_unit: the unit of squared errors, of which a small fraction always counts as noise.
    """
    row_count, output_count = targets.shape
    phases = torch.arange(frequencies.shape[1]) * math.tau / FEATURE_COUNT
    features = torch.addmm(phases, torch.cat([x, predictions], 1), frequencies).cos().double()
    features_by_metric = features.split(FEATURE_COUNT, 1)
    feature_kernels = [part @ part.T for part in features_by_metric]
    ratios = torch.tensor(SIGNAL_TO_NOISE_RATIOS).double()
    shrinkages = torch.tensor(SHRINKAGES).double()
    centred = centre_predictions(predictions)
    residuals = targets - predictions + shrinkages[:, None, None] * centred  # (shrinkages, M, K)
    factors = row_weights.double().sqrt()[:, None]  # they make the noise equal in all rows
    residuals *= factors

    def compute_position_kernel(values: Tensor, length_scale: float) -> Tensor:
        return (-(values[:, None] - positions[cells]).abs().double() / length_scale).exp()

    # One eigendecomposition serves every signal-to-noise ratio and every shrinkage.
    grid = list(product(POSITION_LENGTH_SCALES, range(2), CONSTANT_SHARES))
    decompositions, log_likelihoods = [], []
    for length_scale, metric, constant in grid:
        kernel = constant + (1 - constant) * feature_kernels[metric] * 2 / FEATURE_COUNT
        kernel *= compute_position_kernel(positions[cells], length_scale) * factors * factors.T
        eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
        precisions = 1 / (1 + ratios[:, None] * eigenvalues.clamp(min=0))  # (ratios, M)
        noise = (eigenvectors.T @ residuals).square().sum(2) @ precisions.T / row_count
        noise += 1e-3 * error_unit
        log_likelihoods.append((precisions.log().sum(1) - row_count * noise.log()) / 2)
        decompositions.append((eigenvectors, precisions))
    stacked = torch.stack(log_likelihoods)  # (grid, shrinkages, ratios)
    posterior = strength * stacked.flatten().softmax(0).view_as(stacked)

    knot_count = min(MAX_KNOT_COUNT, 2 + MAX_WEIGHT_COUNT // (len(phases) * output_count))
    knots = torch.linspace(0, 1, knot_count)
    row_coefficients = features.new_zeros(2, row_count, knot_count, output_count)  # by metric
    offsets = features.new_zeros(len(positions), output_count)
    leave_one_out = strength * (targets - predictions).double()
    for (length_scale, metric, constant), (eigenvectors, precisions), shares in zip(
        grid, decompositions, posterior, strict=True
    ):
        # alpha = (I + ratio * kernel)^-1 residuals, times each ratio's posterior probability
        weighted = eigenvectors.T @ torch.einsum("sr,smk->rmk", shares, residuals)
        alphas = eigenvectors @ (precisions[..., None] * weighted)
        inverse_diagonals = precisions @ eigenvectors.square().T
        leave_one_out -= (alphas / inverse_diagonals[..., None]).sum(0) / factors
        alpha = torch.einsum("r,rmk->mk", ratios, alphas) * factors
        offsets += constant * compute_position_kernel(positions, length_scale) @ alpha
        at_knots = compute_position_kernel(knots, length_scale).T[..., None] * alpha[:, None]
        row_coefficients[metric] += (1 - constant) * 2 / FEATURE_COUNT * at_knots
    weights = torch.einsum("imr,imtk->irtk", torch.stack(features_by_metric), row_coefficients)

    state = {
        "frequencies": frequencies,
        "phases": phases,
        "weights": weights.flatten(0, 1).float().contiguous(),
        "knot_indices": (positions * (knot_count - 1)).round().long(),
        "offsets": offsets.float(),
        "shrinkage": (posterior.sum((0, 2)) @ shrinkages).float(),
    }
    return ResidualModel(state), leave_one_out.float()
