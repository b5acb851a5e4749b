"""`DriftClassifier`, on synthetic tables."""

import json
import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import WEIGHT_CHECK_FAILURE, load_result, needs_package
from table_support import make_sensor_frame

from cda_toolkit.estimator import DriftClassifier
from cda_toolkit.messages import format_message
from harness import registry
from harness.predict import Classifier, DriftWarning

SHORT = {"steps": 40}
EXPECTED_FAILURES = {
    "check_methods_sample_order_invariance": (
        "the models compute in float32, whose rounding depends on a row's position in its batch; "
        "the check allows a relative error of 1e-7"
    )
}


X, Y, LABELS = make_sensor_frame()


def fit_estimator(x=X, y=Y, attribute="date", **parameters):
    return DriftClassifier(attribute, **{"settings": SHORT, "device": "cpu", **parameters}).fit(
        x, y
    )


@parametrize_with_checks(
    [DriftClassifier(settings={"steps": 80}, device="cpu")],
    expected_failed_checks=lambda _: EXPECTED_FAILURES | WEIGHT_CHECK_FAILURE,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_sample_weights_decide_between_conflicting_labels():
    x, labels = pd.concat([X, X]), pd.concat([LABELS, LABELS[::-1]])
    for weights, expected in ((9, 1), LABELS), ((1, 9), LABELS[::-1]):
        model = DriftClassifier("date", device="cpu").fit(x, labels, np.repeat(weights, len(X)))
        assert model.score(X, expected) > 0.8


def test_zero_weight_removes_row_and_unlabelled_row_needs_no_weight():
    is_kept = (X.index % 5 > 0) | Y.isna()
    weights = pd.Series(3.0 * is_kept).where(Y.notna())
    actual = DriftClassifier("date", device="cpu").fit(X, Y, sample_weight=weights)
    expected = fit_estimator(X[is_kept], Y[is_kept])
    np.testing.assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize(
    ("weights", "method", "message"),
    [
        ([1, 2], "trajectory", "one weight for each of the 300 rows"),
        (1 - X.index, "trajectory", "is -1.0 at the index 2"),
        (X.flow.abs(), "trajectory", "is nan at the index"),
        (Y.isna(), "trajectory", "zero in every labelled row"),
        (X.index, "cda", "method='cda' takes no sample_weight"),
    ],
)
def test_unusable_sample_weight_is_named(weights, method, message):
    with pytest.raises(ValueError, match=message):
        DriftClassifier("date", method=method).fit(X, Y, sample_weight=weights)


def test_fit_is_silent_and_leaves_files_and_random_state_unchanged(capfd):
    def get_random_states():
        return pickle.dumps([random.getstate(), np.random.get_state()]), torch.get_rng_state()

    before = get_random_states()
    with warnings.catch_warnings(action="error"), torch.no_grad():
        model = fit_estimator(method="cda", random_state=None)
        pickle.loads(pickle.dumps(model)).predict(X)
    after = get_random_states()
    assert before[0] == after[0] and torch.equal(before[1], after[1])
    assert capfd.readouterr() == ("", "") and os.listdir() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["N/A", "NA", "?", "nan", "unknown", "#REF!"])
def test_only_missing_value_is_missing_label(name):
    labels = LABELS.mask(X.wear > 4.5, name)
    model = fit_estimator(y=labels)
    assert model.classes_.tolist() == sorted(["ammonia", "ethanol", name])
    assert model.score(X, labels) == pytest.approx((model.predict(X) == labels).mean())
    assert fit_estimator().evaluate(X, labels).record["overall"]["count"] == len(X)


def test_fit_warns_of_merged_labels():
    with pytest.warns(UserWarning, match="in column gas are treated as one class"):
        model = fit_estimator(y=Y.mask(Y.index == 0, "AMMONIA"))
    assert model.classes_.tolist() == ["ammonia", "ethanol"]


@pytest.mark.parametrize("sentinel", [-1, -1.0, -999])
def test_negative_sentinel_among_classes_raises_with_working_remedy(sentinel):
    labels = np.where(X.index % 3, LABELS == "ethanol", sentinel)
    with pytest.raises(ValueError, match=r"has '-\d.*add categorical=\['y'\]"):
        fit_estimator(y=labels)
    assert fit_estimator(y=labels, categorical=["y"]).classes_.tolist() == [sentinel, 0, 1]
    assert len(fit_estimator(y=pd.Categorical(labels)).classes_) == 3


def make_polars_series(values):
    import polars

    return polars.Series("gas", values)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pa.array,
        lambda values: np.ma.masked_equal([value or 0 for value in values], 0),
        pytest.param(make_polars_series, marks=needs_package("polars")),
    ],
)
def test_integer_labels_with_nulls_stay_integers(convert):
    values = [{"ammonia": 3, "ethanol": 2**60 + 1}.get(label) for label in Y]
    classes = fit_estimator(y=convert(values)).classes_
    assert classes.dtype == np.int64 and classes.tolist() == [3, 2**60 + 1]


def test_schema_lists_every_column_and_fit_warns_of_unused_ones():
    remarks = [f"remark {index}" for index in X.index]
    frame = X.assign(row=X.index, same=1, remark=remarks, gas=LABELS, **{"Unnamed: 3": X.temp})
    with pytest.warns(UserWarning) as records:
        model = fit_estimator(frame, ignore=["flow"])
    warned_names = {str(record.message).rpartition(": ")[2] for record in records}
    assert warned_names == {"row", "same", "remark", "gas"}
    assert {record.filename for record in records} == {__file__}
    schema = model.schema_
    assert list(schema.index) == list(frame)
    assert schema.type[schema.used].to_dict() == {
        "site": "category",
        **dict.fromkeys(["temp", "wear", "Unnamed: 3"], "number"),
    }
    assert schema.reason[~schema.used].to_dict() == {
        "date": "the attribute",
        "flow": "ignored",
        "row": "row identifier",
        "same": "constant in the sources",
        "remark": "no value repeats, as in an id or free text",
        "gas": "the label",
    }
    model.save("run")
    for restored in DriftClassifier.load("run"), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_frame_equal(restored.schema_, schema)


def test_schema_of_command_line_run_lists_unused_columns(run_command):
    X.assign(gas=Y, same=1).to_csv("t.csv", index=False)
    run_command("--table t.csv --label gas --attribute date --steps 4 --out run")
    used = DriftClassifier.load("run").schema_.used
    assert used.to_dict() == {name: name not in ("date", "same") for name in [*X, "same"]}


def test_free_text_with_few_repeats_is_reported():
    remarks = ["fine" if index % 20 == 0 else f"remark {index}" for index in X.index]
    with pytest.warns(UserWarning, match="free text.*: remark"):
        model = fit_estimator(X.assign(remark=remarks))
    assert "free text" in model.schema_.reason["remark"]


def test_feature_that_sorts_rows_is_used_and_row_counter_is_not():
    rng = np.random.default_rng(0)
    income = np.sort(rng.integers(10_000, 200_000, 300))
    frame = pd.DataFrame({"income": income, "rank": rng.permutation(300), "row": np.arange(300)})
    with pytest.warns(UserWarning, match="row identifier.: row"):
        model = fit_estimator(frame, income > 90_000, None)
    assert model.schema_.used.tolist() == [True, True, False]


@pytest.mark.parametrize("placeholder", ["?", "n/a", "500"])
def test_integers_stored_as_text_are_numbers(placeholder):
    scores = [placeholder, *np.random.default_rng(0).integers(300, 380, 299).astype(str)]
    assert fit_estimator(X.assign(score=scores)).schema_.type["score"] == "number"


@pytest.mark.parametrize("name", ["price", "unit price", "owner's price", "größe"])
def test_remedy_in_error_is_valid_parameter(name):
    frame = X.assign(**{name: [*map(str, X.temp[1:]), "about 3"]})
    with pytest.raises(ValueError, match="about 3") as raised:
        fit_estimator(frame)
    assert str(raised.value).endswith(f"add categorical={[name]}")
    fit_estimator(frame, categorical=[name])


def test_rescaled_column_draws_warning():
    with pytest.warns(DriftWarning, match="outside the training range: wear"):
        fit_estimator().predict(X.assign(wear=100 * X.wear))


@pytest.mark.parametrize("changes", [{"temp": np.nan}, {"temp": None}, {"site": "east"}])
def test_lost_column_is_predicted_and_has_full_drift(changes):
    model, [name] = fit_estimator(X.fillna({"site": "west"})), changes
    with pytest.warns(DriftWarning, match=rf"{name} \(100%\)"):
        assert len(model.predict(X.assign(**changes))) == len(X)
    assert model.evaluate(X.assign(**changes), LABELS).column_drift.distance[name] == 1


def test_new_category_in_place_of_blanks_is_drift():
    frame = X.assign(site=np.where(X.index % 4 < 2, "north", None))
    drift = fit_estimator(frame).evaluate(frame.fillna({"site": "east"}), bins=1).column_drift
    assert drift.distance["site"] == pytest.approx(0.5**0.5, abs=0.03)


def test_rows_of_only_new_class_are_scored():
    model = fit_estimator()
    assert model.score(X, ["argon"] * len(X)) == 0
    assert model.evaluate(X, ["argon"] * len(X)).metrics.accuracy["overall"] == 0


@pytest.mark.parametrize("device", ["cuda:99", torch.device("cuda:99")])
def test_pickle_from_unavailable_device_predicts_on_cpu(device):
    model = fit_estimator()
    expected = model.predict_proba(X)
    restored = pickle.loads(pickle.dumps(model.set_params(device=device)))
    np.testing.assert_array_equal(restored.predict_proba(X), expected)


def test_verbose_fit_prints_schema_and_scores(capsys):
    fit_estimator(verbose=True)
    output = capsys.readouterr().out
    assert "Categorical: site (2)" in output and "Columns that drifted most" in output


@pytest.mark.parametrize("method", ["trajectory", "cda"])
def test_estimator_and_command_line_train_same_model(run_command, method):
    X.assign(gas=Y).to_csv("t.csv", index=False)
    flags = f"--table t.csv --label gas --attribute date --steps 40 --seed 3 --method {method}"
    assert run_command(f"{flags} --out run").status == 0
    model, loaded = fit_estimator(method=method, random_state=3), DriftClassifier.load("run", "cpu")
    np.testing.assert_array_equal(model.predict_proba(X), loaded.predict_proba(X))
    assert loaded.get_params() == model.get_params()
    assert model.result_["domains"] == load_result()["domains"]

    model.save("saved")
    assert "already trained" in run_command(f"{flags} --out saved").err


@pytest.mark.slow
def test_saved_run_predicts_exports_and_is_never_overwritten(run_command):
    model = fit_estimator(X.drop(columns="site"), Y.map({"ammonia": 10, "ethanol": 9}))
    model.save("run")
    X.to_csv("new.csv", index=False)
    lines = map(json.loads, run_command("--out run --predict new.csv").out.splitlines())
    assert [int(line["class"]) for line in lines] == model.predict(X).tolist()

    assert run_command("--out run --export model.pt2").status == 0
    program = torch.export.load("model.pt2").module()
    rows = X[["temp", "flow", "wear"]].assign(date=(X.date - pd.Timestamp(0)).dt.days)
    for names in list(rows), list(rows)[:-1]:  # with the attribute, and without
        exported = program(torch.tensor(rows[names].to_numpy())).numpy()
        np.testing.assert_allclose(exported[:, ::-1], model.predict_proba(X[names]), atol=1e-5)

    loaded = DriftClassifier.load("run")
    assert loaded.classes_.tolist() == [9, 10] and loaded.n_features_in_ == 4
    stored_bytes = Path("run/checkpoint.pt").read_bytes()
    with pytest.raises(FileExistsError, match=r"checkpoint\.pt exists"):
        fit_estimator().save("run")
    assert Path("run/checkpoint.pt").read_bytes() == stored_bytes


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([10, 2], "Int64"),
        ([1, -1], "Int64"),
        ([2.5, 0.5], float),
        ([True, False], "boolean"),
        ([True, False], object),
        (["b", "007"], "category"),
        (["b", "A"], "string"),
        (list(pd.to_datetime(["2021-01-01", "2020-01-01"])), "datetime64[ns]"),
    ],
)
def test_labels_keep_their_type(values, dtype):
    labels = LABELS.map(dict(zip(["ammonia", "ethanol"], values, strict=True))).astype(dtype)
    model = fit_estimator(y=labels.where(Y.notna()))
    classes = pd.Series(model.classes_).tolist()
    assert classes == sorted(values) and type(classes[0]) is type(values[0])
    accuracy = (pd.Series(model.predict(X)).astype(object) == labels.astype(object)).mean()
    assert accuracy > 0.85 and model.score(X, labels) == pytest.approx(accuracy)


def test_array_with_attribute_index_matches_data_frame():
    numeric = X.drop(columns="site").assign(date=np.arange(len(X)))
    expected = fit_estimator(numeric).predict_proba(numeric)
    model = fit_estimator(
        numeric.set_axis(["a", "c", "b", "d"], axis=1).iloc[:, [0, 2, 1, 3]].to_numpy(),
        Y.tolist(),
        0,
    )
    actual = model.predict_proba(numeric.iloc[:, [0, 2, 1, 3]].to_numpy())
    np.testing.assert_array_equal(actual, expected)
    assert not hasattr(model, "feature_names_in_")


def test_columns_match_by_name_and_index_is_not_a_feature():
    model = fit_estimator()
    expected = model.predict_proba(X)
    assert model.feature_names_in_.tolist() == list(X)
    np.testing.assert_array_equal(model.predict_proba(X[X.columns[::-1]]), expected)
    leaking_index = X.set_index(LABELS.rename("id"))
    np.testing.assert_array_equal(fit_estimator(leaking_index).predict_proba(X), expected)
    np.testing.assert_array_equal(fit_estimator(X.set_index("date")).predict_proba(X), expected)


def test_label_column_left_in_features_is_not_a_feature():
    actual = fit_estimator(X.assign(gas=LABELS)).predict_proba(X)
    np.testing.assert_array_equal(actual, fit_estimator().predict_proba(X))


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(set(registry.discover_methods()) - {"oracle"}))
def test_every_method_fits(method):
    model = fit_estimator(method=method, settings={"steps": 4})
    assert model.result_["config"]["method"] == method
    np.testing.assert_allclose(model.predict_proba(X[:3]).sum(1), 1)


def test_estimator_works_in_pipeline_and_model_selection():
    scaler = make_column_transformer(
        (StandardScaler(), ["temp"]), remainder="passthrough", verbose_feature_names_out=False
    )
    model = DriftClassifier("date", settings=SHORT, device="cpu")
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), model)
    partly_labelled = LABELS.where(LABELS.index % 5 > 0)
    scores = cross_val_score(pipeline, X, partly_labelled, cv=TimeSeriesSplit(2))
    assert (scores > 0.8).all()
    grid = {"ignore": [["temp"], None]}
    search = GridSearchCV(clone(model), grid, cv=TimeSeriesSplit(2), scoring="roc_auc")
    assert search.fit(X, LABELS).best_params_ == {"ignore": None}


@pytest.mark.parametrize("method", ["trajectory", "source-only"])
def test_balanced_raises_recall_of_rare_class(method):
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.05).astype(int)
    x = rng.normal(size=(3000, 2)) + 1.1 * y[:, None]
    recalls = {}
    for balanced in False, True:
        model = fit_estimator(x[:2000], y[:2000], None, method=method, balanced=balanced)
        overall = model.evaluate(x[2000:], y[2000:]).record["overall"]
        recalls[balanced] = [overall["classes"][name]["recall"] for name in "01"]
    assert recalls[False][1] < 30 and min(recalls[True]) > 55


def test_calibration_removes_underconfidence_of_label_smoothing():
    x, _, labels = make_sensor_frame(3000)
    x = x.assign(temp=x.temp + 3 * (labels == "ethanol"))
    model = fit_estimator(x[:2000], labels[:2000], method="source-only", ignore="wear")
    assert model.evaluate(x[2000:], labels[2000:]).record["overall"]["calibration_error"] < 1.5


def test_column_drift_ranks_moving_column_first():
    model = fit_estimator()
    assert model.column_drift_.index[0] == "wear"
    drift = model.evaluate(X[:200].assign(site="süd"), bins=1).column_drift
    assert drift.index[0] == "site" and drift.statistic["site"] == "Jensen-Shannon"
    assert drift.distance.iloc[1] < 0.05


@pytest.mark.parametrize(
    ("x", "y", "attribute"),
    [
        (X, Y, "when"),
        (X, Y.where(Y == "ammonia"), "date"),
        (X, X.temp.rename("gas") + 0.001, "date"),
        (X.assign(date="soon"), Y, "date"),
        (X.assign(temp=[*map(str, X.temp[1:]), "about 3"]), Y, "date"),
    ],
)
def test_bad_input_gets_message_of_command_line(run_failing_command, x, y, attribute):
    x.assign(gas=y).to_parquet("t.parquet")
    expected = run_failing_command(f"--table t.parquet --label gas --attribute {attribute}")
    with pytest.raises(ValueError) as raised:
        fit_estimator(x, y, attribute)
    actual = f"cda: error: {format_message(raised.value)}\n"
    assert actual == expected.replace("t.parquet", "the data frame")
    assert "--" not in str(raised.value)


def test_missing_column_gets_message_of_classifier():
    model = fit_estimator()
    model.save("run")
    for predict in model.predict, lambda x: list(Classifier("run").predict(x)):
        with pytest.raises(ValueError, match="the data frame has no column temp"):
            predict(X.drop(columns="temp"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"attribute": 9}, "no column index 9"),
        ({"method": "nothing"}, "no method nothing"),
        ({"settings": {"seed": 1}}, "settings cannot have seed"),
        ({"settings": {"stepz": 1}}, "there is no setting stepz"),
        ({"y": Y[1:]}, "X has 300 rows and y has 299"),
    ],
)
def test_bad_parameter_is_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        fit_estimator(**parameters)
