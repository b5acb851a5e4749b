"""Fitting the candidates' weights to out-of-sample predictions.

Shapes: N counts rows, K outputs and J candidates.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 2.0  # towards the prior weights, in units of squared error
MIN_WEIGHT = 0.02  # a candidate with less is not worth its time in prediction


def fit_stacking_weights(
    predictions: Tensor, targets: Tensor, prior: Tensor, row_weights: Tensor
) -> Tensor:
    """Non-negative least squares with a ridge towards `prior`.

    predictions: (N, K, J), targets: (N, K), prior: (J,), row_weights: (N,).   -> (J,)
    """
    from scipy.optimize import nnls

    factors = row_weights.sqrt()[:, None]
    predictions, targets = predictions * factors[..., None], targets * factors
    matrix = np.vstack([predictions.flatten(0, 1), math.sqrt(RIDGE) * np.eye(len(prior))])
    weights = nnls(matrix, np.concatenate([targets.flatten(), math.sqrt(RIDGE) * prior]))[0]
    return F.normalize(torch.from_numpy(weights).float(), p=1, dim=0)


def drop_small_weights(weights: Tensor) -> Tensor:
    return F.normalize(weights.where(weights >= MIN_WEIGHT * weights.sum(), 0), p=1, dim=0)
