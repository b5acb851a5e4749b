"""The learner for vectors with a numeric target and with sample weights, on synthetic arrays."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.tree import ExtraTreeRegressor

from cda_toolkit import scaling
from cda_toolkit.dataset import Columns
from cda_toolkit.learner import (
    ClassTarget,
    NumberTarget,
    Rows,
    fit_predictor,
    linear,
    restore_predictor,
)
from cda_toolkit.learner.trees import fit_boosted_regressor, fit_extra_trees

ROW_COUNT = 1000
TIME = torch.arange(ROW_COUNT).double() / ROW_COUNT
IS_LATER = TIME >= 0.3
LATE_ROWS = 300 + torch.randperm(700, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_rows(column_count=3):
    """Return rows that do not drift, with a signal of standard deviation 2 and noise of 0.2."""
    x = torch.randn(ROW_COUNT, 1 + column_count, generator=torch.Generator().manual_seed(0))
    y = 2 * x[:, 1] + x[:, 2].abs() + 0.2 * x[:, 0]
    return Rows(x[:, 1:].clone(), y.double(), (10 * TIME).long(), TIME)


def hide_labels(rows, late_count, marker=torch.nan):
    """Keep the labels of the first 30% of the rows, and of `late_count` random later rows."""
    is_labelled = (~IS_LATER).index_fill(0, LATE_ROWS[:late_count], True)
    return replace(rows, y=rows.y.where(is_labelled, marker))


def predict(rows, **options):
    return fit_predictor(rows, NumberTarget(), **options).predictor(rows.x, rows.attribute)[:, 0]


def compute_later_rmse(predictions, rows):
    return float((predictions - rows.y)[IS_LATER].square().mean().sqrt())


@pytest.mark.slow
def test_error_falls_with_late_labels_under_drift_of_offset_and_gain():
    rows = make_rows()
    rows = replace(rows, y=rows.y * (1 + TIME) + 4 * TIME)
    errors = [
        compute_later_rmse(predict(hide_labels(rows, count)), rows)
        for count in (0, 3, 30, 100, 700)
    ]
    assert errors[0] > 2.5 and errors[2] < 0.7 and errors[-1] < 0.5
    assert errors == sorted(errors, reverse=True)


@pytest.mark.slow
@settings(max_examples=6)
@example(1.0, 1e9, 30)
@example(1e-9, 0.0, 30)
@example(-1.0, 0.0, 700)
@example(-1e200, 0.0, 0)
@given(st.floats(0.01, 1e6) | st.floats(-1e6, -0.01), st.floats(-1e4, 1e4), st.integers(0, 700))
def test_predictions_follow_an_affine_map_of_the_target(factor, offset, late_count):
    rows = make_rows()
    rows = hide_labels(replace(rows, y=rows.y + TIME), late_count)
    predictions = predict(replace(rows, y=factor * rows.y + offset))
    torch.testing.assert_close((predictions - offset) / factor, predict(rows), atol=1e-6, rtol=0)


@pytest.mark.parametrize("outlier", [-9999, 40, 1e30])
@pytest.mark.parametrize(
    ("index", "late_count"), [(LATE_ROWS[0], 1), (LATE_ROWS[0], 30), (LATE_ROWS[0], 700), (299, 0)]
)
def test_one_outlier_among_the_labels_is_ignored(index, late_count, outlier):
    truth = make_rows()
    rows = hide_labels(truth, late_count)
    rows.y[index] = outlier
    fit = fit_predictor(rows, NumberTarget())
    assert compute_later_rmse(fit.predictor(rows.x, TIME)[:, 0], truth) < 0.4
    assert fit.decision.endswith("Labels ignored as outliers: 1.")


@pytest.mark.parametrize("has_outlier", [False, True])
@pytest.mark.parametrize("late_count", [5, 30, 100])
def test_large_shift_of_all_late_labels_is_followed(late_count, has_outlier):
    truth = make_rows()
    truth = replace(truth, y=truth.y + 1000 * IS_LATER)
    rows = hide_labels(truth, late_count)
    if has_outlier:
        rows.y[LATE_ROWS[0]] = -9999
    predictions = predict(rows)
    assert (predictions - truth.y).square().mean().sqrt() < 0.5


def test_heavy_tail_is_followed():
    rows = make_rows()
    rows = replace(rows, y=(0.6 * rows.y).exp())
    fit = fit_predictor(hide_labels(rows, 30), NumberTarget())
    predictions = fit.predictor(rows.x, TIME)[:, 0]
    is_in_tail = IS_LATER & (rows.y > rows.y.quantile(0.95))
    assert predictions[is_in_tail].mean() > 0.7 * rows.y[is_in_tail].mean()


def test_late_labels_are_followed_if_the_source_is_constant():
    rows = make_rows()
    rows = replace(rows, y=rows.y.where(IS_LATER, 0.1))
    assert (predict(hide_labels(rows, 0)) == 0.1).all()
    assert compute_later_rmse(predict(hide_labels(rows, 60)), rows) < 0.4 * rows.y[IS_LATER].std()


@pytest.mark.parametrize("column_count", [1, 20])
def test_linear_target_is_recovered_beyond_the_source(column_count):
    x = torch.randn(ROW_COUNT, column_count) + 8 * TIME[:, None].float()
    rows = replace(make_rows(), x=x, y=x.double().mean(1))
    assert compute_later_rmse(predict(hide_labels(rows, 0)), rows) < 1e-3


def test_weak_trend_in_a_counter_is_not_extrapolated():
    rows = make_rows()
    counter = (10 * TIME).exp().float()
    y = rows.x[:, 0].abs().double() + TIME.clamp(max=0.3)
    rows = replace(rows, x=torch.cat([rows.x, counter[:, None]], 1), y=y)
    assert compute_later_rmse(predict(hide_labels(rows, 0)), rows) < 0.3


@pytest.mark.slow
def test_thousands_of_collinear_columns_are_learned():
    factors = torch.randn(ROW_COUNT, 5)
    x = factors @ torch.randn(5, 2000) + 0.1 * torch.randn(ROW_COUNT, 2000)
    rows = replace(make_rows(), x=x, y=factors[:, 0].double()).select(torch.arange(0, ROW_COUNT, 8))
    predictor = fit_predictor(rows, NumberTarget()).predictor
    assert (predictor(x)[:, 0] - factors[:, 0]).std() < 0.05


def test_rare_categories_are_learned():
    categories, effects = torch.randint(300, (3 * ROW_COUNT,)), torch.randn(300).double()
    rows = Rows(torch.eye(300)[categories], effects[categories], torch.zeros_like(categories))
    predictor = fit_predictor(rows, NumberTarget()).predictor
    assert (predictor(torch.eye(300))[:, 0] - effects).std() < 0.3


def test_rows_in_an_outage_get_a_regressor_that_never_saw_the_column():
    y = torch.randn(ROW_COUNT)
    x = torch.stack([y + 0.3 * torch.randn(ROW_COUNT), y * ~IS_LATER, IS_LATER.float()], 1)
    rows = replace(make_rows(), x=x, y=y.double())
    predictions = predict(hide_labels(rows, 10), outage_inputs=torch.tensor([1, 2]))
    assert compute_later_rmse(predictions, rows) < 0.36  # at best 0.29
    assert (predictions - y)[~IS_LATER].std() < 0.15


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.floats(-9, 9) | st.just(torch.nan), st.integers(0, 5)), max_size=20),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_small_pattern_of_labels_gives_finite_numbers(pairs, column_count, has_attribute):
    y, attribute = torch.tensor([(1, 0), *pairs], dtype=torch.float64).T
    x = torch.randn(len(y), column_count, generator=torch.Generator().manual_seed(0))
    rows = Rows(x, y, attribute.long(), attribute if has_attribute else None)
    fit = fit_predictor(rows, NumberTarget())
    predictions = fit.predictor(x, rows.attribute)
    assert predictions.shape == (len(y), 1) and (predictions.abs() < 100).all()
    assert fit.decision.startswith("Chose ") and "nan" not in fit.decision


@pytest.mark.slow
def test_regressor_restores_exports_and_holds_no_row():
    rows = hide_labels(make_rows(), 30)
    random_state = torch.get_rng_state()
    predictor = fit_predictor(rows, NumberTarget()).predictor
    assert torch.get_rng_state().equal(random_state) and predictor.local and predictor.residual
    expected = predictor(rows.x, TIME)
    torch.save(predictor.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert restore_predictor(state)(rows.x, TIME).equal(expected)
    stored_values = torch.cat([tensor.flatten().float() for tensor in state.values()])
    assert not torch.isin(rows.x, stored_values).all(1).any()

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(predictor, (rows.x, TIME), dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(rows.x[-1:], TIME[-1:]), expected[-1:], atol=1e-5, rtol=0)


TARGETS = pytest.mark.parametrize(
    ("target", "convert_labels", "marker"),
    [(NumberTarget(), torch.Tensor.double, torch.nan), (ClassTarget(2), torch.Tensor.long, -1)],
    ids=["numbers", "classes"],
)


@TARGETS
def test_equal_weights_give_the_unweighted_model(target, convert_labels, marker):
    rows = make_rows()
    rows = hide_labels(replace(rows, y=convert_labels(rows.y > 4 * TIME - 1)), 30, marker)
    weights = torch.full((ROW_COUNT,), 0.37).where(target.list_strata(rows.y) >= 0, torch.nan)
    expected, actual = (
        fit_predictor(replace(rows, weights=w), target).predictor(rows.x, TIME)
        for w in (None, weights)
    )
    assert actual.equal(expected)


@TARGETS
@pytest.mark.parametrize("late_count", [0, pytest.param(100, marks=pytest.mark.slow), 700])
def test_weights_decide_between_conflicting_labels(target, convert_labels, marker, late_count):
    """Half of the labels are inverted: of the late rows if there are any, and else of all rows."""
    rows = make_rows()
    expected = rows.x[:, 0] > 0
    is_inverted = (torch.arange(ROW_COUNT) % 2 == 0) & (IS_LATER | (late_count == 0))
    rows = hide_labels(replace(rows, y=convert_labels(expected ^ is_inverted)), late_count, marker)
    agreements = []
    for inverted_weight in 1e-3, 1e3:
        weights = torch.where(is_inverted, inverted_weight, 1.0)
        predictor = fit_predictor(replace(rows, weights=weights), target).predictor
        predictions = predictor.apply_activation(predictor(rows.x, TIME))[:, -1] > 0.5
        agreements.append((predictions == expected)[IS_LATER].float().mean())
    assert agreements[0] > 0.9 and agreements[1] < 0.2


@pytest.mark.parametrize("column_count", [5, linear.MAX_EXACT_WIDTH + 1])
def test_ridge_path_equals_scikit_learn(column_count):
    rows, weights = make_rows(column_count), torch.rand(ROW_COUNT).double()
    coefficients, intercepts = linear.solve_ridge(rows.x, rows.y, weights)
    for index in 0, -3:
        reference = Ridge(float(linear.PENALTIES[index] * weights.sum()))
        reference.fit(rows.x.double().numpy(), rows.y.numpy(), weights.numpy())
        np.testing.assert_allclose(coefficients[index], reference.coef_, atol=1e-7)
        assert float(intercepts[index]) == pytest.approx(reference.intercept_, abs=1e-7)


def test_regression_tree_equals_scikit_learn():
    rows = make_rows()
    trees, _ = fit_extra_trees(rows.x, rows.y, 1, torch.ones(ROW_COUNT), tree_count=1, seed=0)
    generator = np.random.default_rng(0)
    generator.choice(ROW_COUNT, ROW_COUNT, replace=False)  # the tree's sample of rows
    reference = ExtraTreeRegressor(
        min_samples_leaf=3, max_depth=14, random_state=generator.integers(2**31)
    ).fit(rows.x.numpy(), rows.y.numpy())
    x = torch.randn(100, 3)
    np.testing.assert_allclose(trees(x)[:, 0], reference.predict(x.numpy()), atol=1e-5)


def test_boosted_trees_skip_an_empty_column():
    rows = make_rows()
    x = torch.cat([torch.zeros(ROW_COUNT, 1), rows.x], 1)
    trees = fit_boosted_regressor(x, rows.y, torch.ones(ROW_COUNT), iteration_count=45, seed=0)
    assert (trees(x)[:, 0] - rows.y).std() < 0.3


def scale_linearly(values):
    raw, all_rows = values[:, None], torch.arange(len(values))
    schema = Columns(1, {"x": None})
    return scaling.fit_column_scaler(
        raw, schema, all_rows, all_rows, scaling.compute_standard_scores
    )


def test_standard_scores_are_precise_and_extrapolate():
    values = 1e6 + torch.randn(500).double()
    queries = 1e6 + torch.linspace(-6, 6, 99, dtype=torch.float64)
    sample = torch.cat([values, torch.stack(values.aminmax())])  # the source's range is added
    expected = (queries - sample.mean()) / sample.std(correction=0)
    actual = scale_linearly(values)(queries[:, None])[:, 0]
    torch.testing.assert_close(actual.double(), expected, atol=2e-6, rtol=0)


def test_standard_scores_survive_an_outlier():
    values = torch.randn(500).double().index_fill(0, torch.tensor(0), 1e30)
    scores = scale_linearly(values)(values[:, None])[:, 0]
    assert scores[0] < 12 and scores[1:].std() > 0.85
