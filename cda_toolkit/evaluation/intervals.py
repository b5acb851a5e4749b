"""Estimates with 95% confidence intervals. Each assumes that its rows are independent."""

from typing import NamedTuple

import numpy as np

Z = 1.959964  # the 97.5th percentile of the normal distribution


class Estimate(NamedTuple):
    """None stands for what the rows are too few to give."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def to_record(self, name: str) -> dict[str, float | None]:
        return dict(zip([name, f"{name}_low", f"{name}_high"], self, strict=True))


def estimate_accuracy(is_correct: np.ndarray) -> Estimate:
    """Return the accuracy in percent, with Wilson's score interval."""
    from scipy.stats import binomtest

    if not len(is_correct):
        return Estimate()
    test = binomtest(int(is_correct.sum()), len(is_correct))
    low, high = test.proportion_ci(method="wilson")
    return Estimate(100 * test.statistic, 100 * float(low), 100 * float(high))


def estimate_accuracy_difference(outcomes: np.ndarray, is_discordant: np.ndarray) -> Estimate:
    """Return one classifier's accuracy minus another's, in points.

    They differ only where they disagree, so the difference is the disagreement rate times the mean
    outcome there. With no outcomes, that rate bounds it. Z^2 / 2 is added to the count of each
    outcome (Agresti and Coull, 1998).

    Args:
        outcomes: for a uniform sample of the discordant rows, or for all of them: 1 where only the
            first classifier is correct, -1 where only the second is, and 0 where neither is.
        is_discordant: whether they disagree on each row, labelled or not.
    """
    if not len(is_discordant):
        return Estimate()
    rate = float(is_discordant.mean())
    if rate and not len(outcomes):
        return Estimate(None, -100 * rate, 100 * rate)
    count, row_count = len(outcomes) + Z**2, len(is_discordant) + Z**2
    mean = outcomes.sum() / count
    mean_variance = ((np.count_nonzero(outcomes) + Z**2) / count - mean**2) / count
    adjusted_rate = (is_discordant.sum() + Z**2) / row_count
    rate_variance = adjusted_rate * (1 - adjusted_rate) / row_count
    margin = Z * np.sqrt(adjusted_rate**2 * mean_variance + mean**2 * rate_variance)
    difference = rate * float(outcomes.mean()) if rate else 0.0
    low, high = adjusted_rate * mean - margin, adjusted_rate * mean + margin
    return Estimate(
        100 * difference,
        100 * float(np.clip(low, -1, difference)),
        100 * float(np.clip(high, difference, 1)),
    )


def compute_rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def estimate_rmse(errors: np.ndarray) -> Estimate:
    if len(errors) < 2:
        return Estimate(compute_rmse(errors) if len(errors) else None)
    rmse = compute_rmse(errors)
    bounds = rmse**2 + compute_mean_margins(np.square(errors))
    return Estimate(rmse, *np.sqrt(bounds.clip(min=0)).tolist())


def estimate_rmse_difference(errors: np.ndarray, other_errors: np.ndarray) -> Estimate:
    """Return one model's RMSE minus another's on the same rows, by the delta method."""
    if not len(errors):
        return Estimate()
    rmse, other_rmse = compute_rmse(errors), compute_rmse(other_errors)
    if len(errors) < 2:
        return Estimate(rmse - other_rmse)
    influences = errors**2 / (2 * rmse or 1) - other_errors**2 / (2 * other_rmse or 1)
    return Estimate(
        rmse - other_rmse, *(rmse - other_rmse + compute_mean_margins(influences)).tolist()
    )


def compute_mean_margins(values: np.ndarray) -> np.ndarray:
    """Return the lower and upper confidence limit of the mean of `values`, minus that mean.

    Squared errors are skewed, so the interval is the union of Student's and of Hall's (1992)
    correction for skewness. Either alone is too narrow where a few errors dominate.
    """
    from scipy.special import stdtrit

    count, deviation = len(values), values.std(ddof=1)
    if not deviation:
        return np.zeros(2)
    skewness = (((values - values.mean()) / deviation) ** 3).mean()
    quantiles = stdtrit(count - 1, [0.025, 0.975]) / count**0.5
    shifted = quantiles + skewness / (6 * count)
    roots = np.cbrt(1 - skewness * shifted)
    corrected = 3 * shifted / (roots**2 + roots + 1)
    return deviation * np.array([min(quantiles[0], corrected[0]), max(quantiles[1], corrected[1])])
