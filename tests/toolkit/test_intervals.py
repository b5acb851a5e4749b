"""The 95% intervals cover the truth in seeded simulations, and equal SciPy's where it has one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from cda_toolkit.evaluation import intervals

TRIAL_COUNT = 2000
NOISES = {  # each has a variance of 1
    "normal": lambda rng, shape: rng.normal(size=shape),
    "Laplace": lambda rng, shape: rng.laplace(size=shape) / 2**0.5,
}


def estimate_accuracy(is_correct):
    """Like the three functions below, return the value and its lower and upper limit."""
    return tuple(intervals.estimate_accuracy(is_correct, np.ones_like(is_correct)).values())


def estimate_accuracy_difference(outcomes, is_discordant):
    """Label the first discordant rows, so that model 1, model -1 or neither (0) is correct."""
    labels, is_labelled = np.zeros(len(is_discordant)), np.zeros_like(is_discordant)
    rows = np.flatnonzero(is_discordant)[: len(outcomes)]
    labels[rows], is_labelled[rows] = outcomes, True
    decisions = np.ones(len(labels)), np.where(is_discordant, -1, 1)
    return tuple(intervals.estimate_accuracy_difference(*decisions, labels, is_labelled).values())


def estimate_rmse(errors):
    return tuple(intervals.estimate_rmse(errors, np.zeros_like(errors)).values())


def estimate_rmse_difference(errors, other_errors):
    labels = np.zeros_like(errors)
    estimate = intervals.estimate_rmse_difference(errors, other_errors, labels, labels == 0)
    return tuple(estimate.values())


def compute_coverage(estimates, truth):
    coverage = np.mean([low <= truth <= high for _, low, high in estimates])
    print(f"coverage {coverage:.1%}")
    return coverage


@given(st.integers(1, 300), st.floats(0, 1))
def test_accuracy_interval_is_wilson(count, fraction):
    is_correct = np.arange(count) < round(fraction * count)
    expected = binomtest(int(is_correct.sum()), count).proportion_ci(method="wilson")
    actual = estimate_accuracy(is_correct)
    assert actual == pytest.approx(100 * np.array([is_correct.mean(), *expected]), abs=1e-4)


@pytest.mark.parametrize(("count", "accuracy"), [(50, 0.8), (300, 0.97), (1000, 0.6)])
def test_accuracy_interval_covers_truth(count, accuracy):
    samples = np.random.default_rng(0).random((TRIAL_COUNT, count)) < accuracy
    correct_counts = samples.sum(1)  # trials with equal counts have equal intervals
    estimates = {k: estimate_accuracy(np.arange(count) < k) for k in set(correct_counts)}
    assert 0.93 < compute_coverage(map(estimates.get, correct_counts), 100 * accuracy) < 0.97


@pytest.mark.parametrize("label_count", [50, None], ids=["50 discordant rows", "all rows"])
@pytest.mark.parametrize(
    "rates", [(0.1, 0.1, 0), (0.15, 0.05, 0), (0.2, 0.1, 0.2), (0.3, 0.03, 0.02)]
)
def test_accuracy_difference_interval_covers_truth(rates, label_count):
    """`rates`: only the first model is correct, only the second, and neither of two classes."""
    kinds = np.random.default_rng(0).choice(4, (TRIAL_COUNT, 1000), p=[*rates, 1 - sum(rates)])
    estimates = [
        estimate_accuracy_difference(np.array([1, -1, 0])[row[row < 3]][:label_count], row < 3)
        for row in kinds
    ]
    assert 0.93 < compute_coverage(estimates, 100 * (rates[0] - rates[1])) < 0.98


@pytest.mark.parametrize("count", [50, 500])
@pytest.mark.parametrize("noise", NOISES)
def test_rmse_intervals_cover_truth(noise, count):
    shared, own, other = NOISES[noise](np.random.default_rng(0), (3, TRIAL_COUNT, count))
    errors, other_errors = shared + 0.3 * own, shared + 0.6 * other + 0.2
    rmse, other_rmse = 1.09**0.5, 1.4**0.5
    assert 0.92 < compute_coverage(map(estimate_rmse, errors), rmse) < 0.97
    differences = map(estimate_rmse_difference, errors, other_errors)
    assert 0.92 < compute_coverage(differences, rmse - other_rmse) < 0.97


@given(st.lists(st.sampled_from([1, -1, 0]), min_size=1, max_size=40), st.integers(0, 500))
def test_accuracy_difference_is_antisymmetric_and_inside_its_interval(outcomes, agreed_count):
    outcomes = np.array(outcomes)
    is_discordant = np.arange(len(outcomes) + agreed_count) < len(outcomes)
    value, low, high = estimate_accuracy_difference(outcomes, is_discordant)
    assert -100 <= low <= value <= high <= 100
    assert value == pytest.approx(100 * outcomes.sum() / len(is_discordant))
    reverse = estimate_accuracy_difference(-outcomes, is_discordant)
    assert reverse == pytest.approx((-value, -high, -low))


def test_four_wins_are_not_significant_and_six_are():
    is_discordant = np.arange(1000) < 200
    assert estimate_accuracy_difference(np.ones(4), is_discordant)[1] < 0
    assert estimate_accuracy_difference(np.ones(6), is_discordant)[1] > 0


def test_disagreement_rate_bounds_difference_without_labels():
    estimate = estimate_accuracy_difference(np.zeros(0), np.arange(200) < 30)
    assert estimate == (None, -15, 15)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_rmse_intervals_keep_the_unit(scale):
    errors, other_errors = np.random.default_rng(0).normal(size=(2, 40))
    expected = scale * np.array(estimate_rmse_difference(errors, other_errors))
    actual = estimate_rmse_difference(scale * errors, scale * other_errors)
    np.testing.assert_allclose(actual, expected)


def test_degenerate_errors_give_finite_estimates():
    assert estimate_rmse(np.zeros(5)) == (0, 0, 0)
    assert estimate_rmse(np.array([-2.0])) == (2, None, None)
    assert estimate_rmse_difference(np.zeros(5), np.ones(5)) == (-1, -1, -1)
