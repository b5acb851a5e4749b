"""Estimates with 95% confidence intervals. Each assumes that its rows are independent.

The arguments are arrays (N,): a model's `decisions`, any other model's `others`, and the `labels`.
"""

from itertools import zip_longest

import numpy as np

Z = 1.959964  # the 97.5th percentile of the normal distribution

Estimate = dict[str, float | None]  # None stands for what the rows are too few to give


def create_estimate(name: str, *values: float | None) -> Estimate:
    """Return the first of `values` as `name`, and the limits of its interval, if they follow."""
    return dict(zip_longest([name, f"{name}_low", f"{name}_high"], values))


def estimate_accuracy(decisions: np.ndarray, labels: np.ndarray) -> Estimate:
    """Return the accuracy in percent, with Wilson's score interval."""
    if not len(labels):
        return create_estimate("accuracy")
    from scipy.stats import binomtest

    test = binomtest(int((decisions == labels).sum()), len(labels))
    low, high = test.proportion_ci(method="wilson")
    return create_estimate("accuracy", 100 * test.statistic, 100 * float(low), 100 * float(high))


def estimate_accuracy_difference(
    decisions: np.ndarray, others: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
) -> Estimate:
    """Return one classifier's accuracy minus another's, in points, over all N rows.

    It is their disagreement rate times the mean outcome (1, -1 or 0) where they disagree, so only a
    uniform sample of those rows needs labels. With no outcomes, that rate bounds it. Z^2 / 2 is
    added to the count of each outcome (Agresti and Coull, 1998).
    """
    if not len(labels):
        return create_estimate("difference")
    is_discordant = decisions != others
    outcomes = ((decisions == labels).astype(int) - (others == labels))[is_discordant & is_labelled]
    rate = float(is_discordant.mean())
    if rate and not len(outcomes):
        return create_estimate("difference", None, -100 * rate, 100 * rate)
    count, row_count = len(outcomes) + Z**2, len(is_discordant) + Z**2
    mean = outcomes.sum() / count
    mean_variance = ((np.count_nonzero(outcomes) + Z**2) / count - mean**2) / count
    adjusted_rate = (is_discordant.sum() + Z**2) / row_count
    rate_variance = adjusted_rate * (1 - adjusted_rate) / row_count
    margin = Z * np.sqrt(adjusted_rate**2 * mean_variance + mean**2 * rate_variance)
    difference = rate * float(outcomes.mean()) if rate else 0.0
    low = 100 * float(np.clip(adjusted_rate * mean - margin, -1, difference))
    high = 100 * float(np.clip(adjusted_rate * mean + margin, difference, 1))
    return create_estimate("difference", 100 * difference if is_labelled.any() else None, low, high)


def compute_rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def estimate_rmse(decisions: np.ndarray, labels: np.ndarray) -> Estimate:
    if not len(labels):
        return create_estimate("rmse")
    rmse = compute_rmse(decisions - labels)
    bounds = rmse**2 + compute_mean_margins(np.square(decisions - labels))
    return create_estimate("rmse", rmse, *np.sqrt(bounds.clip(min=0)).tolist())


def estimate_rmse_difference(
    decisions: np.ndarray, others: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
) -> Estimate:
    """Return one model's RMSE minus another's on the labelled rows, by the delta method."""
    if not is_labelled.any():
        return create_estimate("difference")
    errors, other_errors = (decisions - labels)[is_labelled], (others - labels)[is_labelled]
    rmse, other_rmse = compute_rmse(errors), compute_rmse(other_errors)
    influences = errors**2 / (2 * rmse or 1) - other_errors**2 / (2 * other_rmse or 1)
    bounds = rmse - other_rmse + compute_mean_margins(influences)
    return create_estimate("difference", rmse - other_rmse, *bounds.tolist())


def compute_mean_margins(values: np.ndarray) -> np.ndarray:
    """Return the lower and upper confidence limit of the mean of `values`, minus that mean.

    Squared errors are skewed, so the interval is the union of Student's and of Hall's (1992)
    correction for skewness. Either alone is too narrow where a few errors dominate.
    """
    from scipy.special import stdtrit

    if len(values) < 2:
        return np.zeros(0)  # no limits
    count, deviation = len(values), values.std(ddof=1)
    if not deviation:
        return np.zeros(2)
    skewness = (((values - values.mean()) / deviation) ** 3).mean()
    quantiles = stdtrit(count - 1, [0.025, 0.975]) / count**0.5
    shifted = quantiles + skewness / (6 * count)
    roots = np.cbrt(1 - skewness * shifted)
    corrected = 3 * shifted / (roots**2 + roots + 1)
    return deviation * np.array([min(quantiles[0], corrected[0]), max(quantiles[1], corrected[1])])
