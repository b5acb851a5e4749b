"""Walk-forward validation and calendar periods, on synthetic tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from cda import DriftClassifier, DriftRegressor, walk_forward_validate

RNG = np.random.default_rng(0)
DATES = pd.date_range("2024-01-01", "2024-06-30 23:00", freq="6h")
X = pd.DataFrame({"date": DATES, "a": RNG.normal(size=len(DATES)).round(3)})
X["b"] = RNG.normal(size=len(X)).round(3)
MONTH = X.date.dt.month
LABELS = pd.Series(np.where(X.a > 0, "up", "down"), name="trend")
REVERSED = LABELS.map({"up": "down", "down": "up"})
MONTHS = [f"2024-{month:02}" for month in range(1, 7)]
CLASSIFIER = DriftClassifier("date", device="cpu")
FLAGS = "--table t.csv --label trend --attribute date"


class RecordingClassifier(DriftClassifier):
    """It records the months of each fit, and predicts a constant."""

    fits = None

    def fit(self, X, y):
        months = X.date.dt.month
        self.fits.append((set(months[y.notna()]), set(months[y.isna()])))
        return self

    def predict(self, X):
        return np.full(len(X), "up")


@pytest.fixture
def recorded_fits(monkeypatch):
    monkeypatch.setattr(RecordingClassifier, "fits", [])
    return RecordingClassifier.fits


@pytest.mark.parametrize("interface", ["python", "command line"])
@pytest.mark.parametrize("delay", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_no_label_reaches_model_before_its_time(run_command, interface, delay):
    """From April the labels are reversed, and April alone has enough rows to outweigh the rest."""
    april = pd.concat([X[MONTH == 4].assign(b=RNG.normal(size=120).round(3)) for _ in range(9)])
    rows = pd.concat([X[MONTH != 4], april]).sample(frac=1, random_state=0)
    labels = LABELS.mask(MONTH >= 4, REVERSED)[rows.index]
    if interface == "python":
        baselines = {"linear": LogisticRegression()}
        record = walk_forward_validate(CLASSIFIER, rows, labels, "M", delay, baselines).record
    else:
        rows.assign(trend=labels).to_csv("t.csv", index=False)
        output = run_command(f"{FLAGS} --walk-forward M --label-delay {delay}")
        assert output.status == 0, output.err
        record = json.loads(next(Path("runs/walk-forward").glob("*.json")).read_text())
    for name, run in record["models"].items():
        accuracies = {domain["name"]: domain["accuracy"] for domain in run["domains"]}
        assert list(accuracies) == MONTHS[1 + delay :]
        is_informed = [
            month <= "2024-03" or (name != "frozen" and month >= MONTHS[4 + delay])
            for month in accuracies
        ]
        assert [accuracy > 80 for accuracy in accuracies.values()] == is_informed
        assert accuracies["2024-04"] < 10


def test_delayed_periods_train_unlabelled_and_gaps_count(recorded_fits):
    is_kept = MONTH != 3
    result = walk_forward_validate(
        RecordingClassifier("date"), X[is_kept], LABELS[is_kept], delay=1
    )
    assert recorded_fits == [({1, 2}, set()), ({1, 2}, {4}), ({1, 2, 4}, {5})]
    assert result.metrics.loc["frozen"].index.tolist() == [*MONTHS[3:], "overall"]


def test_scoring_starts_once_two_labels_are_known_and_skips_scarce_labels(recorded_fits):
    labels = (
        LABELS.mask(MONTH == 1, "up").mask((MONTH == 4) & (X.a > -1)).mask(X.date >= "2024-06-21")
    )
    result = walk_forward_validate(RecordingClassifier("date"), X, labels)
    expected = {"2024-03": 124, "2024-05": 124, "2024-06": 80, "overall": 328}
    assert result.metrics.loc["refitted"]["count"].to_dict() == expected
    assert "these are not scored: 2024-04" in str(result)


def test_scores_equal_those_of_a_plain_loop():
    values = X.a * MONTH + X.b
    regressor = DriftRegressor("date", device="cpu")
    result = walk_forward_validate(
        regressor, X, values, "Q", baselines={"line": LinearRegression()}
    )
    assert not hasattr(regressor, "result_")
    is_early = MONTH <= 3
    regressor.fit(X[is_early], values[is_early])
    line = LinearRegression().fit(X.loc[is_early, ["a", "b"]], values[is_early])
    expected = regressor.evaluate(X[~is_early], values[~is_early], against=line).metrics.loc[
        "overall"
    ]
    columns = ["rmse", "rmse_low", "rmse_high"]
    for name in "refitted", "frozen":
        np.testing.assert_allclose(result.metrics.loc[name, "2024Q2"][columns], expected[columns])
    columns = ["difference", "difference_low", "difference_high"]
    np.testing.assert_allclose(result.metrics.loc["line", "overall"][columns], expected[columns])


@pytest.mark.slow
def test_refitting_is_better_under_drift_and_is_plotted():
    values = X.a + MONTH
    result = walk_forward_validate(DriftRegressor("date", device="cpu"), X, values)
    assert result.metrics.difference_high["frozen", "overall"] < 0
    assert "refitted is better than frozen" in str(result)
    assert [len(axes.lines) for axes in result.plot().axes] == [2, 2]


@pytest.mark.slow
def test_processes_give_the_serial_result():
    serial, parallel = (
        walk_forward_validate(CLASSIFIER, X, LABELS, "2M", n_jobs=count) for count in (1, 2)
    )
    assert serial.record == parallel.record
    assert serial.metrics.loc["frozen"].index[0] == "2024-03..2024-04"


@pytest.mark.parametrize(
    "dtype",
    [
        int,
        pytest.param(bool, marks=pytest.mark.slow),
        pytest.param("category", marks=pytest.mark.slow),
    ],
)
def test_arrays_in_row_order_and_other_label_types(dtype):
    labels = (LABELS == "up").astype(dtype)
    result = walk_forward_validate(
        DriftClassifier(device="cpu"),
        X[["a", "b"]].to_numpy(),
        labels,
        4,
        1,
        {"line": LogisticRegression()},
    )
    assert (result.metrics.accuracy > 90).all() and len(result.metrics) == 3 * 3


def test_pipeline_gets_attribute_and_no_model_gets_label_column():
    seen_columns = set()

    def record_columns(frame):
        seen_columns.update(frame)
        return frame

    baseline = make_pipeline(FunctionTransformer(record_columns), DummyClassifier())
    rows = X.assign(trend=LABELS)
    estimator = make_pipeline(FunctionTransformer(), CLASSIFIER)
    with pytest.warns(UserWarning, match="the label"):
        walk_forward_validate(estimator, rows, rows.trend, "Q", baselines={"constant": baseline})
    assert seen_columns == {"date", "a", "b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": "Y"}, "no period can be scored: date spans 1 period"),
        ({"delay": 5}, "with a delay of 5"),
        ({"delay": -1}, "label delay must be a whole number"),
        ({"delay": 0.5}, "label delay must be a whole number"),
        ({"period": "monthly"}, "'monthly' is not a calendar period"),
        ({"period": "0M"}, "'0M' is not a calendar period"),
        ({"period": "h"}, "the limit is 1,000"),
        ({"y": LABELS.where(MONTH == 1)}, "no period can be scored"),
        ({"y": LABELS.where(MONTH == 0)}, "two classes or more"),
        ({"X": X.assign(date=MONTH)}, "needs dates, and column date has none"),
        ({"estimator": LogisticRegression()}, "can be one of the baselines"),
        ({"baselines": {"frozen": DummyClassifier()}}, "cannot be named frozen"),
        (
            {"period": "Q", "baselines": {"line": LinearRegression()}},
            "line model of the period 2024Q2",
        ),
    ],
)
def test_unusable_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        walk_forward_validate(**{"estimator": CLASSIFIER, "X": X, "y": LABELS, **options})


def test_command_line_equals_python_and_adds_source_only(run_command):
    X.assign(trend=LABELS).to_csv("t.csv", index=False, sep=";", decimal=",")
    output = run_command(f"{FLAGS} --walk-forward 3 --label-delay 1 --baseline --steps 5 --out out")
    (path,) = Path("out/walk-forward").glob("*.json")
    models = json.loads(path.read_text())["models"]
    assert (
        models.pop("source-only") and path.with_suffix(".png").exists() and str(path) in output.out
    )
    assert models == walk_forward_validate(CLASSIFIER, X, LABELS, 3, 1).record["models"]


def test_dates_are_read_in_the_order_that_the_whole_file_shows(run_command):
    rows = X.assign(trend=LABELS)[: 4 * 20]
    rows.date = rows.date.dt.strftime("%d/%m/%Y %H:%M").where(rows.index != 9)
    rows.to_csv("t.csv", index=False)
    output = run_command(f"{FLAGS} --walk-forward W")
    assert "2024-01-08/2024-01-14      28" in output.out, output.err
    assert "1 rows have no date" in output.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--walk-forward M", "a table needs --table"),
        (f"{FLAGS} --label-delay 1", "--label-delay needs --walk-forward"),
        (f"{FLAGS} --walk-forward M --sources 2024", "--sources cannot be used"),
        (f"{FLAGS} --walk-forward M --export m.onnx", "stores no model"),
        (f"{FLAGS} --bins M", "bins must be a whole number"),
    ],
)
def test_conflicting_flags_are_named(run_failing_command, flags, message):
    assert message in run_failing_command(flags)


@pytest.mark.parametrize(
    "frequency",
    ["W", pytest.param("M", marks=pytest.mark.slow), pytest.param("Q", marks=pytest.mark.slow)],
)
def test_calendar_bins_are_those_of_pandas_in_local_time(run_command, frequency):
    rows = X.assign(date=X.date.dt.tz_localize("Asia/Tokyo"))
    model = DriftClassifier("date", device="cpu").fit(rows[:100], LABELS[:100])
    expected = X.date.dt.to_period(frequency).astype(str).value_counts().sort_index().to_dict()
    counts = model.evaluate(rows, LABELS, bins=frequency).metrics["count"]
    assert counts.drop("overall").to_dict() == expected
    model.save("run")
    rows.assign(trend=LABELS).to_csv("t.csv", index=False)
    output = run_command(f"--out run --evaluate t.csv --bins {frequency}")
    assert all(name in output.out for name in expected), output.err
