"""The supervised models: their trees, their row weights, and their behaviour on extreme tables."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import ExtraTreeClassifier

from cda_toolkit.learner import Rows
from cda_toolkit.learner.classification import compute_brier_scores, preserve_class_proportions
from cda_toolkit.learner.ensemble import Ensemble, fit_ensemble
from cda_toolkit.learner.layout import (
    MAX_WEIGHT_RATIO,
    compute_proximity,
    fit_recency_weights,
)
from cda_toolkit.learner.trees import (
    MAX_BIN_COUNT,
    ExtraTrees,
    convert_extra_tree,
    convert_trees,
    fit_boosted_trees,
    quantise_column,
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_clusters(row_count=90, column_count=4, class_count=3):
    y = torch.arange(row_count) % class_count
    centres = 4 * torch.randn(class_count, column_count)
    return centres[y] + 0.3 * torch.randn(row_count, column_count), y


def compute_accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.integers(4, 300), st.integers(1, 5), st.integers(2, 4), st.sampled_from([0, 1, 7]))
def test_trees_equal_scikit_learn(row_count, column_count, class_count, decimals):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, column_count)).round(decimals).astype(np.float32)
    classifier = fit_boosted_trees(x, np.arange(row_count) % class_count, None, 0)
    trees = convert_trees(classifier)
    thresholds = rng.choice(trees.thresholds.flatten().numpy(), (200, column_count))
    queries = np.concatenate([x, 9 * x, thresholds, np.nextafter(thresholds, np.float32(9))])
    expected = classifier.decision_function(queries).reshape(len(queries), -1)
    np.testing.assert_allclose(trees(torch.from_numpy(queries)), expected, atol=1e-5)


@pytest.mark.parametrize(("row_count", "class_count"), [(90, 2), (90, 3), (3, 3)])
def test_ensemble_loads_with_weights_only_and_exports(row_count, class_count):
    x, y = make_clusters(row_count, class_count=class_count)
    model, file = fit_ensemble(x, y, class_count), io.BytesIO()
    torch.save(model.state_dict(), file)
    restored = Ensemble(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batch_size = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(restored, (torch.zeros(5, 4),), dynamic_shapes=(batch_size,))
    torch.export.save(program, file := io.BytesIO())
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    for rows in x, x[:1]:
        torch.testing.assert_close(exported(rows), model(rows))


def test_ensemble_is_deterministic_and_preserves_rng_state():
    x, y = make_clusters()
    state = torch.get_rng_state()
    first, second = (fit_ensemble(x, y, 3, seed=1).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)


def test_ensemble_learns_nonlinear_boundary():
    x = torch.randn(1200, 2)
    y = (x.prod(1) > 0).long()
    assert compute_accuracy(fit_ensemble(x[:600], y[:600], 2), x[600:], y[600:]) > 0.93


def test_ensemble_extrapolates_oblique_boundary():
    x = torch.randn(1200, 2)
    y = (x[:, 0] > x[:, 1]).long()
    assert compute_accuracy(fit_ensemble(x[:600], y[:600], 2), x[600:] + 4, y[600:]) > 0.85


def test_ensemble_handles_one_row_classes_absent_classes_and_unlabelled_rows():
    x, y = make_clusters(class_count=2)
    y = 2 * y
    y[0], y[1:5] = 4, -1
    model = fit_ensemble(x, y, 5)
    probabilities = model(x).exp()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(x)))
    assert probabilities[:, [1, 3]].max() < 1e-20
    assert compute_accuracy(model, x[5:], y[5:]) == 1


def test_trees_get_every_column_that_can_fill_a_leaf():
    x = (torch.rand(600, 400) < 0.2).float()
    x[:, 0] = torch.randn(600)
    x[:, 1] = torch.arange(600) == 0
    y = (x[:, 0].abs() > 0.675).long()  # no linear statistic finds this column
    model = fit_ensemble(x[:400], y[:400], 2)
    assert model.tree_columns.tolist() == [0, *range(2, 400)]
    assert compute_accuracy(model, x[400:], y[400:]) > 0.95


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 99), st.floats(0.002, 0.9), st.integers(1, 30))
def test_quantisation_keeps_order_and_isolates_frequent_values(seed, rare_fraction, tie_count):
    rng = np.random.default_rng(seed)
    ties = rng.normal(size=tie_count)
    is_rare = rng.random(200_000) < rare_fraction
    values = np.where(is_rare, rng.normal(size=200_000), rng.choice(ties, 200_000))
    values = np.sort(values.astype(np.float32))
    levels = quantise_column(values)
    assert (np.diff(levels) >= 0).all() and len(np.unique(levels)) <= MAX_BIN_COUNT
    for tie in ties.astype(np.float32):
        if (values == tie).mean() > 0.03:
            assert np.array_equal(levels == tie, values == tie)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.integers(4, 300), st.integers(1, 5), st.integers(2, 3))
def test_extra_trees_equal_scikit_learn(row_count, column_count, class_count):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, column_count)).round(1).astype(np.float32)
    classifier = ExtraTreeClassifier(min_samples_leaf=2, random_state=0)
    classifier.fit(x, np.arange(row_count) % class_count)
    state = convert_extra_tree(classifier, torch.arange(column_count), 0, class_count)
    trees = ExtraTrees({**state, "shape": torch.tensor([classifier.get_depth(), class_count])})
    queries = np.concatenate([x, 9 * x, rng.choice(state["thresholds"], (99, column_count))])
    expected = classifier.predict_proba(queries)
    np.testing.assert_allclose(trees(torch.from_numpy(queries)).exp(), expected, atol=1e-6)


def test_ensemble_is_linear_with_hundreds_of_classes():
    x, y = make_clusters(1500, 32, 300)
    model = fit_ensemble(x, y, 300)
    assert model.trees is None
    assert compute_accuracy(model, x, y) == 1


def test_ensemble_rejects_one_class():
    with pytest.raises(ValueError, match=r"two labelled classes; got \[1\]"):
        fit_ensemble(torch.randn(3, 2), torch.tensor([1, 1, -1]), 2)


@pytest.mark.parametrize(
    ("target", "exponents"), [([], [0, 1, 2]), ([9], [0, 1, 2]), ([-9], [2, 1, 0])]
)
def test_proximity_is_highest_near_target(target, exponents):
    proximity = compute_proximity(torch.tensor([0.0, 1, 5]), torch.tensor(target).repeat(10**5))
    expected = MAX_WEIGHT_RATIO ** (torch.tensor(exponents).double() / 3)
    torch.testing.assert_close(
        proximity / proximity.mean(), expected / expected.mean(), atol=0, rtol=0.05
    )


@given(st.integers(0, 999))
def test_one_unlabelled_row_hardly_changes_proximity(index):
    attribute = torch.arange(1000.0)
    expected = compute_proximity(attribute, attribute[:0])
    difference = compute_proximity(attribute, attribute[index, None]) - expected
    assert difference.sum() < 0.02 * expected.sum()


def fit_weights(x, y):
    attribute = torch.arange(len(y)).double()
    rows = Rows(x, y, torch.zeros_like(y))
    weights = fit_recency_weights(rows, attribute, attribute[:0], compute_brier_scores, seed=0)
    weights = preserve_class_proportions(weights, y, attribute, seed=0)
    return (weights / weights.mean()).float()


def test_recency_weights_follow_latest_concept():
    x = torch.randn(600, 1)
    latest = (x[:, 0] > 0).long()
    y = latest.where(torch.arange(600) >= 380, 1 - latest)
    assert compute_accuracy(fit_ensemble(x, y, 2, fit_weights(x, y)), x, latest) > 0.9


def test_recency_weights_are_dropped_if_labels_contradict_them():
    x = torch.randn(1000, 1)
    is_anomaly = (torch.arange(1000) >= 650) & (torch.arange(1000) < 800)
    weights = fit_weights(x, ((x[:, 0] > 0) ^ is_anomaly).long())
    assert weights.max() < 1.1 * weights.min()


def test_recency_weights_keep_class_proportions_of_grouped_rows():
    y = torch.arange(900) // 300
    weights = fit_weights(torch.randn(900, 2) + y[:, None], y)
    assert y.bincount(weights).tolist() == pytest.approx([300] * 3, rel=0.05)
