"""`DriftRegressor` and `--regression`, on a synthetic sensor whose offset drifts."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import WEIGHT_CHECK_FAILURE, load_result, needs_cuda

from cda import Classifier, DriftClassifier, DriftRegressor

ROW_COUNT = 900
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "date": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="8h"),
        "signal": RNG.normal(size=ROW_COUNT).round(3),
        "humidity": np.where(RNG.random(ROW_COUNT) < 0.05, np.nan, RNG.random(ROW_COUNT).round(3)),
        "site": RNG.choice(["north", "süd"], ROW_COUNT),
    }
)
OFFSET = np.linspace(-4, 12, ROW_COUNT).clip(min=0)
VALUES = (
    40 + 5 * X.signal + 2 * (X.site == "north") + OFFSET + RNG.normal(size=ROW_COUNT) / 2
).round(2)
VALUES.name = "ppm"
IS_EARLY = X.index < 250
Y = VALUES.where(IS_EARLY)
LATE_Y = VALUES.where(IS_EARLY | (X.index % 22 == 0))
FLAGS = "--label ppm --attribute date --regression"


def fit_regressor(y=Y, x=X, **parameters):
    return DriftRegressor("date", device="cpu", **parameters).fit(x, y)


def compute_later_rmse(predictions):
    return metrics.root_mean_squared_error(VALUES[LATE_Y.isna()], predictions[LATE_Y.isna()])


def predict_file(run_command, path="t.csv", directory="run"):
    output = run_command(f"--out {directory} --predict {path}")
    assert output.status == 0, output.err
    return np.array([json.loads(line)["prediction"] for line in output.out.splitlines()])


@parametrize_with_checks(
    [DriftRegressor(device="cpu")], expected_failed_checks=lambda _: WEIGHT_CHECK_FAILURE
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_selected_labels_recalibrate_drifting_sensor():
    model = fit_regressor()
    selected = X.index[~IS_EARLY][model.select_rows(X[~IS_EARLY], 30)]
    refitted = fit_regressor(VALUES.where(IS_EARLY | X.index.isin(selected)))
    assert (
        compute_later_rmse(refitted.predict(X)) < 1.2 and compute_later_rmse(model.predict(X)) > 4
    )


@settings(max_examples=8)
@given(
    scale=st.sampled_from([1e-9, -1, 0.37, 1e12]),
    shift=st.floats(-1e6, 1e6),
    y=st.sampled_from([Y, LATE_Y, VALUES]),
)
def test_shifting_and_rescaling_target_does_so_to_predictions(scale, shift, y):
    actual = fit_regressor(scale * (y + shift)).predict(X) / scale - shift
    np.testing.assert_allclose(actual, fit_regressor(y).predict(X), atol=1e-3 * VALUES.std())


@pytest.mark.parametrize("wild_value", [-9999, 4e5, 1e30])
def test_one_wild_late_label_does_not_ruin_model(wild_value):
    clean, wild = (
        fit_regressor(y).predict(X) for y in (LATE_Y, LATE_Y.mask(X.index == 660, wild_value))
    )
    assert compute_later_rmse(wild) < 1.5 * compute_later_rmse(clean)


def test_metrics_equal_those_of_scikit_learn():
    model = fit_regressor()
    evaluation = model.evaluate(X, VALUES, bins="M")
    is_june = X.date.dt.month == 6
    actual, predicted = VALUES[is_june], model.predict(X[is_june])
    expected = {
        "count": 90,
        "rmse": metrics.root_mean_squared_error(actual, predicted),
        "mae": metrics.mean_absolute_error(actual, predicted),
        "r2": metrics.r2_score(actual, predicted),
        "bias": (predicted - actual).mean(),
    }
    june = evaluation.metrics.loc["2024-06"]
    assert june[list(expected)].to_dict() == pytest.approx(expected)
    assert june.baseline_rmse == pytest.approx(np.sqrt(np.mean((actual - Y.mean()) ** 2)), rel=0.02)
    assert model.score(X, VALUES.where(is_june)) == pytest.approx(expected["r2"])
    assert "R²" in str(evaluation) and len(evaluation.plot().axes) == 4


def test_estimator_command_line_pickle_and_directory_agree(run_command):
    model = fit_regressor(LATE_Y)
    expected = model.predict(X)
    model.save("saved")
    X.assign(ppm=LATE_Y).to_csv("t.csv", index=False)
    assert "RMSE" in run_command(f"--table t.csv {FLAGS} --out run").out
    assert "already trained" in run_command(f"--table t.csv {FLAGS} --out run").err
    for actual in [
        pickle.loads(pickle.dumps(model)).predict(X),
        DriftRegressor.load("run").predict(X),
        predict_file(run_command),
        predict_file(run_command, directory="saved"),
        [line["prediction"] for line in Classifier("run").predict(X)],
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert DriftRegressor.load("saved", "cpu").get_params() == model.get_params()
    assert model.predict(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"use DriftRegressor\.load"):
        DriftClassifier.load("run")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_select_label_retrain_write_and_evaluate(run_command, name):
    read, write = (pd.read_csv, "to_csv") if name == "t.csv" else (pd.read_parquet, "to_parquet")
    getattr(X.assign(ppm=Y), write)(name, index=False)
    run_command(f"--table {name} {FLAGS} --out first")
    lines = run_command(f"--out first --predict {name} --select 30 --write to-label-{name}").out
    rows = [json.loads(line)["row"] - 1 for line in lines.splitlines()]
    marked = read(f"to-label-{name}")
    assert np.flatnonzero(marked.ppm == "?").tolist() == rows and not IS_EARLY[rows].any()
    marked.loc[rows[1:], "ppm"] = VALUES[rows[1:]].astype(str)
    marked.to_csv("labelled.csv", index=False)
    assert "on 29 late labels" in run_command(f"--table labelled.csv {FLAGS} --out run").out

    run_command(f"--out run --predict {name} --write predicted.csv")
    assert compute_later_rmse(pd.read_csv("predicted.csv").prediction) < 1.2
    X.assign(ppm=VALUES)[~IS_EARLY].to_csv("later.csv", index=False)
    output = run_command("--out run --evaluate later.csv --against first")
    assert "On 621 labelled samples, this model is better than first" in output.out
    assert len(list(Path("run/evaluations").glob("later-*"))) == 2


def test_backtest_scores_each_period_and_detects_changed_labels(run_command, run_failing_command):
    X.assign(ppm=VALUES).to_csv("t.csv", index=False)
    flags = f"--table t.csv {FLAGS} --sources ..2024-03 --backtest --out run"
    assert "RMSE in a back-test" in run_command(flags).out
    result = load_result()
    rmses = [domain["rmse"] for domain in result["domains"] if domain["in_mean"]]
    assert (result["rmse"], result["worst"]) == pytest.approx((np.mean(rmses), max(rmses)))
    assert result["data"]["target"] == "numbers" and Path("run/accuracy.png").exists()
    X.assign(ppm=VALUES + 1).to_csv("t.csv", index=False)
    assert "the data differs" in run_command(flags).err


@pytest.mark.parametrize("template", ["{:.2f}%", "${:,.2f}", "{:.2f} kg"])
def test_target_keeps_the_unit_that_it_is_written_in(run_command, template):
    X.assign(ppm=Y.map(template.format, "ignore")).to_csv("t.csv", index=False)
    run_command(f"--table t.csv {FLAGS} --out run")
    np.testing.assert_allclose(predict_file(run_command), fit_regressor().predict(X), atol=0.01)
    run_command("--out run --evaluate t.csv")
    (path,) = Path("run/evaluations").glob("*.json")
    assert json.loads(path.read_text())["overall"]["rmse"] < 1


def test_percentages_are_not_scored_against_plain_numbers(run_failing_command):
    fit_regressor().save("run")
    X.assign(ppm=VALUES.map("{}%".format)).to_csv("t.csv", index=False)
    assert "the training labels had no %" in run_failing_command("--out run --evaluate t.csv")


@needs_cuda
def test_cuda_predicts_and_selects_as_cpu_does():
    on_gpu, on_cpu = (
        DriftRegressor("date", device=name).fit(X, LATE_Y) for name in ("cuda", "cpu")
    )
    assert np.median(np.abs(on_gpu.predict(X) - on_cpu.predict(X))) < 1e-4
    assert len(on_gpu.select_rows(X, 5)) == 5


def test_embeddings_are_regressed(run_command):
    np.save("e.npy", np.c_[X.signal, X.site == "north", RNG.normal(size=(ROW_COUNT, 20))])
    X[["date"]].assign(ppm=LATE_Y).to_csv("t.csv", index=False)
    run_command(f"--table t.csv {FLAGS} --embeddings e.npy --out run")
    assert compute_later_rmse(predict_file(run_command, "t.csv --embeddings e.npy")) < 1.5


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (X.site, "row 2 has '.*' in column ppm, but --regression needs a column of numbers"),
        (X.site.map({"north": "yes", "süd": "no"}), "needs a column of numbers"),
        (X.date, "needs a column of numbers"),
        (Y.astype(object).mask(X.index == 7, "<0.1 or so"), "row 9 has '<0.1 or so' in column ppm"),
        (
            Y.mask(X.index == 7, np.inf),
            "row 9 has 'inf' in column ppm, but a target must be finite",
        ),
        (Y * 0 + 3, "two values or more in column ppm, and have the constant 3"),
        (Y * np.nan, "two values or more in column ppm, and have none"),
        (Y.fillna(-200), "has '-200.0' in column ppm, as 650 rows do"),
    ],
)
def test_unusable_target_is_named(run_failing_command, y, message):
    X.assign(ppm=y).to_csv("t.csv", index=False)
    assert re.search(message, run_failing_command(f"--table t.csv {FLAGS}"))
    with pytest.raises(ValueError, match="in column ppm"):
        fit_regressor(y.rename("ppm"))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method cda", "--method cda is a classifier, and cannot predict a number"),
        ("--pull 0.5", "--method cda is a classifier"),
        ("--baseline", "--baseline needs classes"),
        ("--balanced", "--balanced needs a --table with classes"),
        ("--no-regression", "use --regression to predict a number"),
    ],
)
def test_flags_that_need_the_other_target_type_are_named(run_failing_command, flags, message):
    X.assign(ppm=Y).to_csv("t.csv", index=False)
    assert message in run_failing_command(f"--table t.csv {FLAGS} {flags}")


def test_other_misuse_is_named(run_failing_command):
    assert "--regression needs a --table" in run_failing_command("--regression")
    with pytest.raises(ValueError, match="use DriftRegressor to predict a number"):
        DriftClassifier("date").fit(X, Y)
    with pytest.raises(ValueError, match="method='cda' is a classifier"):
        fit_regressor(method="cda")
    fit_regressor().save("run")
    X.to_csv("t.csv", index=False)
    assert "needs a classifier" in run_failing_command("--out run --predict t.csv --probabilities")
