"""Tables on which a default of the learner could lose a column or hurt, through the estimator."""

import numpy as np
import pandas as pd
import pytest

from cda import DriftClassifier

pytestmark = pytest.mark.filterwarnings("ignore:partly used")


def make_frame(row_count):
    values = np.random.default_rng(0).normal(size=(row_count, 2)).round(3)
    return pd.DataFrame(values, columns=["signal", "noise"]).assign(day=np.arange(row_count) // 10)


def fit_model(X, y, attribute="day"):
    return DriftClassifier(attribute, device="cpu").fit(X, y)


def test_u_shaped_feature_is_learned_beside_many_categories():
    X = make_frame(4000)
    X["store"] = [f"store {index}" for index in np.random.default_rng(1).integers(500, size=4000)]
    y = X.signal.abs() > 0.675
    assert fit_model(X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.97


def test_separating_float32_column_is_used_among_many():
    X = np.random.default_rng(0).normal(size=(600, 200)).astype(np.float32)
    y = np.arange(600) % 2
    X[:, 77] = 1000.1 + y
    assert fit_model(X[:400], y[:400], None).score(X[400:], y[400:]) == 1


@pytest.mark.parametrize("class_count", [2, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sign", [1, -1])
def test_rarely_nonzero_column_decides_its_class(class_count, sign):
    X, rng = make_frame(12_000), np.random.default_rng(1)
    X["refund"] = np.where(rng.random(12_000) < 0.008, sign * rng.lognormal(4, 1.5, 12_000), 0)
    y = np.where(X.refund != 0, 0, 1 + (10 * X.signal.abs()).astype(int) % (class_count - 1))
    positives = X[9000:].query("refund != 0")
    assert (fit_model(X[:9000], y[:9000]).predict(positives) == 0).mean() > 0.9


@pytest.mark.parametrize("index", [0, 900, 1749])
def test_one_blank_label_does_not_reverse_recency_weights(index):
    X = make_frame(2000)
    y = (X.signal > X.day / 50 - 3.5).astype(float)
    expected = fit_model(X[:1750], y[:1750]).score(X[1750:], y[1750:])
    model = fit_model(X[:1750], y[:1750].mask(X.index[:1750] == index))
    assert model.score(X[1750:], y[1750:]) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("attribute", [None, "day"])
def test_rows_grouped_by_class_predict_as_well_as_shuffled_rows(attribute):
    y = pd.Series(np.random.default_rng(1).integers(2, size=4000))
    X = make_frame(4000).drop(columns="day")
    X["signal"] += 1.2 * y
    order = y[:2000].sort_values().index
    train = X.loc[order].assign(day=np.arange(2000) // 10) if attribute else X.loc[order]
    assert fit_model(train, y[order], attribute).score(X[2000:], y[2000:]) > 0.69  # at best 0.73


@pytest.mark.slow
def test_sensor_is_used_after_an_outage_and_a_leak_is_not_relied_on():
    X = make_frame(2000)
    y = (X.signal + X.noise > 0).astype(float)
    is_labelled = X.day < 140
    with_outage = X.assign(signal=X.signal.where(is_labelled))
    model = fit_model(with_outage[:1500], y[:1500].where(is_labelled))
    assert model.score(X[1500:], y[1500:]) > 0.95
    assert model.score(with_outage[1500:], y[1500:]) > 0.7  # at best 0.75

    with_leak = X.assign(refund=(y * (1 + X.noise.abs())).where(is_labelled, 0))
    model = fit_model(with_leak, y.where(is_labelled))
    assert model.score(with_leak[1500:], y[1500:]) > 0.95


def test_only_column_in_an_outage_gives_class_proportions():
    X = make_frame(1000).drop(columns="noise")
    y = (X.signal > 0.5).astype(float)
    X["signal"] = X.signal.where(X.day < 90)
    probabilities = fit_model(X, y.where(X.day < 90)).predict_proba(X[900:])
    np.testing.assert_allclose(probabilities[:, 1], y.mean(), atol=0.07)


def test_decision_does_not_claim_that_a_large_offset_is_harmless():
    y = np.arange(1200) % 4
    X = make_frame(1200).assign(day=np.arange(1200) // 400)
    X["signal"] += 8 * y + 100 * (X.day > 0)
    model = fit_model(X, pd.Series(y).where(X.day == 0))
    assert (
        model.score(X[400:], y[400:]) > 0.9 or "no late label has checked" in model.result_["curve"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dominant_class", ["k0", "k1", "k2", "k3"])
def test_dominant_class_in_unlabelled_rows_costs_little(real_data, dominant_class):
    table = pd.read_parquet(real_data / "tables/keystroke.parquet")
    is_early = table.attribute <= table.attribute.quantile(0.25)
    is_sampled = np.random.default_rng(0).random(len(table)) < 0.1
    table = table[is_early | (table.label == dominant_class) | is_sampled]
    X, y, is_early = table.drop(columns="label"), table.label, is_early[table.index]
    expected = fit_model(X[is_early], y[is_early], "attribute").score(X[~is_early], y[~is_early])
    model = fit_model(X, y.where(is_early), "attribute")
    assert model.score(X[~is_early], y[~is_early]) > expected - 0.03
