"""Paired comparison, and labels that are no fair sample. Data is synthetic unless it is named."""

import copy
import json
import pickle
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import IMAGE_FLAGS, TABLE_FLAGS, load_result, needs_package

from cda import DriftClassifier, DriftRegressor
from cda_toolkit.evaluation import intervals
from harness import table_suite

ROW_COUNT = 3000
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 3)).round(4), columns=["a", "b", "c"])
X["date"] = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="2h")
VALUES = X.a + X.b + 0.5 * RNG.normal(size=ROW_COUNT)
LABELS = pd.Series(np.where(VALUES > 0, "high", "low"), name="level")
IS_EARLY = X.index < 600
LATER_X, LATER_LABELS = X[~IS_EARLY], LABELS[~IS_EARLY]
WEAKER = LogisticRegression().fit(X.loc[IS_EARLY, ["a"]], LABELS[IS_EARLY])
FLAGS = "--label level --attribute date"


@pytest.fixture(scope="module")
def fitted_model():
    return DriftClassifier("date", device="cpu").fit(X, LABELS.where(IS_EARLY))


@pytest.fixture
def model(fitted_model):
    return copy.deepcopy(fitted_model)


def keep_labels(labels, positions):
    return labels.where(np.isin(np.arange(len(labels)), positions))


def compute_true_difference(model):
    other_accuracy = WEAKER.score(LATER_X[["a"]], LATER_LABELS)
    return 100 * (model.score(LATER_X, LATER_LABELS) - other_accuracy)


def test_difference_on_all_labels_is_that_of_the_accuracies(model):
    evaluation = model.evaluate(LATER_X, LATER_LABELS, bins="M", against=WEAKER)
    overall = evaluation.metrics.loc["overall"]
    assert overall.difference == pytest.approx(compute_true_difference(model))
    assert 0 < overall.difference_low < overall.difference < overall.difference_high
    assert overall.accuracy_low < overall.accuracy < overall.accuracy_high
    assert "this model is better than LogisticRegression" in str(evaluation)
    march = LATER_X.date.dt.month == 3
    expected = (model.predict(LATER_X[march]) != WEAKER.predict(LATER_X[march][["a"]])).mean()
    assert evaluation.metrics.disagreement["2024-03"] == pytest.approx(100 * expected)
    assert evaluation.save("evaluations").with_suffix(".png").exists()


def test_model_does_not_differ_from_itself(model):
    evaluation = model.evaluate(LATER_X, LATER_LABELS, against=copy.deepcopy(model))
    overall = evaluation.record["overall"]
    assert overall["difference_low"] < overall["difference"] == 0 < overall["difference_high"] < 0.5
    assert "do not differ significantly" in str(evaluation)
    with pytest.raises(ValueError, match="agree on every unlabelled row"):
        model.select_rows(LATER_X, 5, against=model)


@pytest.mark.parametrize("remembers", [True, False])
def test_discordant_rows_estimate_difference_and_no_accuracy(model, fitted_model, remembers):
    positions = model.select_rows(LATER_X, 50, against=WEAKER)
    rows = LATER_X.iloc[positions]
    assert len(set(positions)) == 50 and (model.predict(rows) != WEAKER.predict(rows[["a"]])).all()
    evaluator = model if remembers else fitted_model
    evaluation = evaluator.evaluate(LATER_X, keep_labels(LATER_LABELS, positions), against=WEAKER)
    overall = evaluation.record["overall"]
    assert (
        0 < overall["difference_low"] < compute_true_difference(model) < overall["difference_high"]
    )
    assert (overall["compared_count"], overall["count"], overall["accuracy"]) == (50, 0, None)
    assert "50 labelled rows are no fair sample" in str(evaluation)


def test_discordant_rows_alone_give_no_difference(model):
    positions = model.select_rows(LATER_X, 50, against=WEAKER)
    rows, labels = LATER_X.iloc[positions], LATER_LABELS.iloc[positions]
    evaluation = model.evaluate(rows, labels, against=WEAKER)
    assert evaluation.record["overall"]["difference"] is None
    assert "with the unlabelled rows" in str(evaluation)


def test_random_labels_are_scored_and_compared(model):
    labels = keep_labels(LATER_LABELS, np.arange(0, len(LATER_X), 12))
    overall = model.evaluate(LATER_X, labels, against=WEAKER).record["overall"]
    assert overall["count"] == overall["compared_count"] == 200
    assert overall["accuracy"] == pytest.approx(100 * model.score(LATER_X, labels))


def test_without_labels_disagreement_bounds_difference(model):
    evaluation = model.evaluate(LATER_X, against=WEAKER)
    overall = evaluation.record["overall"]
    assert overall["difference"] is None
    assert overall["difference_high"] == pytest.approx(overall["disagreement"])
    assert f"disagree on {overall['disagreement']:.1f}%" in str(evaluation)


@pytest.mark.parametrize(
    "restore", [pytest.param("same", marks=pytest.mark.slow), "pickle", "directory"]
)
def test_rows_selected_for_training_are_not_scored_until_all_are_labelled(model, restore):
    positions = model.select_rows(LATER_X, 40)
    model.save("run")
    if restore != "same":
        is_pickled = restore == "pickle"
        model = pickle.loads(pickle.dumps(model)) if is_pickled else DriftClassifier.load("run")
    for rows, labels in [
        (LATER_X, keep_labels(LATER_LABELS, positions)),
        (LATER_X.iloc[positions], LATER_LABELS.iloc[positions]),
    ]:
        overall = model.evaluate(rows, labels, against=WEAKER).record["overall"]
        assert (overall["count"], overall["accuracy"], overall["difference"]) == (0, None, None)
    assert model.evaluate(LATER_X, LATER_LABELS).record["overall"]["count"] == len(LATER_X)


@pytest.mark.parametrize("count", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_late_labels_are_scored_neither_in_training_nor_afterwards(model, count):
    selected = LATER_X.index[model.select_rows(LATER_X, count)]
    labels = LABELS.where(IS_EARLY | X.index.isin(selected))
    refitted = DriftClassifier("date", device="cpu", settings={"bins": 5}).fit(X, labels)
    assert [domain["count"] > 0 for domain in refitted.result_["domains"]] == [True, *[False] * 4]
    for first, second in (refitted, None), (model, refitted):
        overall = first.evaluate(LATER_X, LATER_LABELS, against=second).record["overall"]
        # A label that adjoins the source is part of it.
        assert len(LATER_X) - overall["count"] in (count - 1, count)


def test_rows_that_equal_a_late_row_by_chance_are_scored():
    discrete = (X[["a", "b"]] > 0).astype(int)
    model = DriftClassifier(device="cpu").fit(
        discrete, LABELS.where(IS_EARLY | (X.index % 70 == 0))
    )
    model.select_rows(discrete, 10)
    assert model.evaluate(discrete, LABELS).record["overall"]["count"] == ROW_COUNT


def test_class_that_only_other_model_knows_counts_for_it(model):
    labels = LATER_LABELS.mask(LATER_X.a > 1, "new")
    other = LogisticRegression().fit(LATER_X[["a", "b"]], labels)
    expected = model.score(LATER_X, labels) - other.score(LATER_X[["a", "b"]], labels)
    evaluation = model.evaluate(LATER_X, labels, against=other)
    assert evaluation.record["overall"]["difference"] == pytest.approx(100 * expected)
    assert "this model is worse" in str(evaluation)


@needs_package("lightgbm")
def test_lightgbm_gets_its_own_columns(model):
    from lightgbm import LGBMClassifier

    rows = X.assign(**{"two words": X.a})
    other = LGBMClassifier(verbose=-1).fit(rows[["two words"]], LABELS)
    expected = model.score(rows, LABELS) - other.score(rows[["two words"]], LABELS)
    overall = model.evaluate(rows, LABELS, against=other).record["overall"]
    assert overall["difference"] == pytest.approx(100 * expected)


def test_other_model_must_predict_the_same_kind_of_label(model):
    with pytest.raises(ValueError, match="predicts 0; expected the classes high, low"):
        model.evaluate(LATER_X, LATER_LABELS, against=DummyClassifier().fit(X, [0] * ROW_COUNT))
    with pytest.raises(ValueError, match="fitted estimator"):
        model.evaluate(LATER_X, LATER_LABELS, against="runs/other")
    regressor = DriftRegressor("date", device="cpu").fit(X[IS_EARLY], VALUES[IS_EARLY])
    with pytest.raises(ValueError, match="predicts numbers, and this model predicts classes"):
        model.evaluate(LATER_X, LATER_LABELS, against=regressor)
    with pytest.raises(ValueError, match="must predict finite numbers"):
        regressor.evaluate(LATER_X, VALUES[~IS_EARLY], against=WEAKER)


def test_regressors_are_compared_by_rmse_on_a_fair_sample():
    model = DriftRegressor("date", device="cpu").fit(X, VALUES.where(IS_EARLY))
    other = LinearRegression().fit(X.loc[IS_EARLY, ["a"]], VALUES[IS_EARLY])
    positions = model.select_rows(LATER_X, 80, against=other)
    rows, values = LATER_X.iloc[positions], VALUES[~IS_EARLY].iloc[positions]
    evaluation = model.evaluate(LATER_X, keep_labels(VALUES[~IS_EARLY], positions), against=other)
    rmse, other_rmse = (
        np.sqrt(np.mean((predictions - values) ** 2))
        for predictions in (model.predict(rows), other.predict(rows[["a"]]))
    )
    overall = evaluation.record["overall"]
    assert (overall["rmse"], overall["difference"]) == pytest.approx((rmse, rmse - other_rmse))
    assert overall["difference_high"] < 0 and "this model is better" in str(evaluation)
    constant = DummyRegressor().fit(X, VALUES)
    assert "No label compares" in str(model.evaluate(LATER_X, against=constant))


def test_verdict_without_labels_names_commands_that_settle_it(run_command):
    X.assign(level=LABELS.where(IS_EARLY)).to_csv("my table.csv", index=False)
    output = run_command(f"{FLAGS} --baseline --steps 1 --lr 0 --out run --table", "my table.csv")
    verdict = load_result()["verdict"]
    assert verdict["says"] == "cannot tell" and verdict["why"] in output.out
    assert f"disagree on {verdict['evidence']['changed']:.1%}" in verdict["why"]
    select, evaluate = (shlex.split(line)[2:] for line in verdict["why"].splitlines()[-2:])

    assert len(run_command("", *select).out.splitlines()) == 50
    table = pd.read_csv("to-label.csv")
    table.assign(level=table.level.mask(table.level == "?", LABELS)).to_csv(
        "to-label.csv", index=False
    )
    assert "On 50 labelled samples, this model is better than" in run_command("", *evaluate).out
    (path,) = Path("run/evaluations").glob("*.json")
    overall = json.loads(path.read_text())["overall"]
    own, other = (
        DriftClassifier.load(directory).score(LATER_X, LATER_LABELS)
        for directory in ("run", "run/source-only")
    )
    assert overall["difference_low"] < 100 * (own - other) < overall["difference_high"]


def test_verdict_uses_labelled_target_rows(run_command):
    X.assign(level=LABELS).to_csv("t.csv", index=False)
    flags = f"--table t.csv {FLAGS} --sources ..2024-02 --backtest --baseline --out run"
    flags += " --steps 1 --lr 0"
    assert "Did adaptation help? Probably helped." in run_command(flags).out
    own, other = (load_result(directory)["overall"] for directory in ("run", "run/source-only"))
    evidence = load_result()["verdict"]["evidence"]
    assert evidence["compared_count"] == own["count"] == (X.date >= "2024-03").sum()
    assert evidence["difference"] == pytest.approx(own["accuracy"] - other["accuracy"])


@pytest.mark.parametrize("method", ["trajectory", pytest.param("cda", marks=pytest.mark.slow)])
def test_verdict_does_not_use_late_labels(run_command, method):
    X.assign(level=LABELS.where(IS_EARLY | (X.index % 12 == 0))).to_csv("t.csv", index=False)
    run_command(f"--table t.csv {FLAGS} --method {method} --baseline --steps 3 --out run")
    result = load_result()
    assert result["verdict"]["says"] == "cannot tell"
    assert result["overall"]["count"] < IS_EARLY.sum() / 9


def test_verdict_keeps_its_keys_and_run_has_plot(run_command, table_file):
    run_command(f"{TABLE_FLAGS} --baseline --steps 40 --out run")
    result = load_result()
    assert list(result["verdict"]) == ["says", "why", "evidence"]
    keys = "probes changed compared_count disagreement difference difference_low difference_high"
    assert result["verdict"]["evidence"].keys() == set(keys.split())
    for domain in result["domains"]:
        assert domain["drift"] > 0 and domain["shares"] == pytest.approx([0.5, 0.5], abs=0.15)
    with Image.open("run/accuracy.png") as plot:
        assert plot.height > 400


@pytest.mark.slow
def test_image_runs_are_compared(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 30 --out run")
    run_command(f"{IMAGE_FLAGS} --steps 1 --lr 0 --out untrained")
    output = run_command("--out run --evaluate photos/z --against untrained")
    assert "On 10 labelled samples" in output.out, output.err
    output = run_command("--out run --predict photos/p --select 2 --against untrained")
    assert len(output.out.splitlines()) == 2, output.err


def test_against_needs_a_command(run_failing_command):
    assert "--against needs --evaluate" in run_failing_command(
        "--out a --predict t.csv --against b"
    )


@pytest.mark.slow
def test_50_labels_find_better_model_on_real_tables(real_data):
    """Pairs of our model, boosted trees and logistic regression, on 4,000 rows of each table."""
    conclusions = []
    for path in sorted(real_data.glob("tables/*.parquet")):
        table = pd.read_parquet(path).astype({"label": str})
        table = table.sample(min(len(table), 4000), random_state=0).sort_index()
        train, test = table_suite.split_table(table, "backtest")
        source = train.dropna(subset="label")
        x, test_x = map(pd.get_dummies, table_suite.encode_features(source, test))
        linear = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
        trees = HistGradientBoostingClassifier(max_iter=20, learning_rate=0.2, l2_regularization=1)
        ours = DriftClassifier("attribute", device="cpu").fit(
            train.drop(columns="label"), train.label
        )
        predictions = [
            m.fit(x.to_numpy(float), source.label).predict(test_x.to_numpy(float))
            for m in (linear, trees)
        ]
        predictions.append(ours.predict(test))
        for first, second in zip(predictions, [*predictions[1:], predictions[0]], strict=True):
            outcomes = (first == test.label).to_numpy(int) - (second == test.label).to_numpy(int)
            if abs(outcomes.mean()) >= 0.03:
                discordant = np.flatnonzero(first != second)
                for seed in range(100):
                    rows = np.random.default_rng(seed).permutation(discordant)[:50]
                    is_labelled = np.isin(np.arange(len(test)), rows)
                    _, low, high = intervals.estimate_accuracy_difference(
                        first, second, test.label.to_numpy(), is_labelled
                    ).values()
                    sign = (low > 0) - (high < 0)
                    conclusions.append(sign * np.sign(outcomes.mean()))
    right, wrong = (np.mean(np.equal(conclusions, sign)) for sign in (1, -1))
    print(f"{len(conclusions) // 100} pairs: right in {right:.1%} of draws, wrong in {wrong:.2%}")
    assert right >= 0.75 and wrong < 0.01
