"""A result depends on the data, and not on its order, container or dtype. Data is synthetic."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs_package
from table_support import save_frame

from cda import DriftClassifier
from harness.predict import Classifier

ROW_COUNT = 500


def make_features(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "day": np.arange(ROW_COUNT) // 10,
            "signal": rng.uniform(2, 3000, ROW_COUNT).round(3),
            "count": rng.integers(300, 700, ROW_COUNT),
            "gappy": np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.random(ROW_COUNT).round(3)),
            "age": rng.choice(["≥65", "18-64", "Å"], ROW_COUNT),
            "barcode": 40_063_813_339 + rng.integers(4, size=ROW_COUNT),
            "paid": rng.random(ROW_COUNT) < 0.5,
        }
    )


def make_labels(frame):
    score = frame.signal + 900 * (frame.age == "≥65") + 600 * (frame.barcode % 2)
    return np.where(score > 2100, "high", "low")


X, X_NEW = make_features(0), make_features(1)
Y = make_labels(X)


def fit_model(x=X, y=Y, **parameters):
    defaults = {"categorical": ["barcode"], "settings": {"steps": 20}, "device": "cpu"}
    return DriftClassifier("day", **defaults | parameters).fit(x, y)


@pytest.fixture(scope="module")
def model():
    return fit_model()


def convert_to_polars(frame):
    import polars

    return polars.from_pandas(frame)


def convert_to_nullable(frame):
    return frame.convert_dtypes()


CONVERSIONS = [
    pytest.param(pa.Table.from_pandas, id="arrow"),
    pytest.param(pa.RecordBatch.from_pandas, id="record batch"),
    pytest.param(convert_to_polars, id="polars", marks=needs_package("polars")),
    pytest.param(lambda frame: frame.to_records(index=False), id="structured array"),
    pytest.param(convert_to_nullable, id="nullable"),
    pytest.param(lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"), id="arrow dtypes"),
    pytest.param(lambda frame: frame.astype(object), id="object"),
    pytest.param(lambda frame: frame.astype(str), id="text"),
    pytest.param(lambda frame: frame.astype({"barcode": float, "count": float}), id="floats"),
    pytest.param(lambda frame: frame.astype({"age": "category"}), id="category"),
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_container_dtype_and_column_order_do_not_change_prediction(model, convert):
    expected = model.predict_proba(X_NEW)
    columns = np.random.default_rng(0).permutation(X.columns)
    np.testing.assert_array_equal(model.predict_proba(convert(X_NEW[columns])), expected)


@pytest.mark.slow
@pytest.mark.parametrize("convert", CONVERSIONS)
def test_container_dtype_and_column_order_do_not_change_fit(model, convert):
    columns = np.random.default_rng(0).permutation(X.columns)
    actual = fit_model(convert(X[columns])).predict_proba(X_NEW)
    np.testing.assert_array_equal(actual, model.predict_proba(X_NEW))


def test_unnamed_columns_match_by_position(model):
    expected = model.predict_proba(X_NEW)
    labelled_by_position = pd.DataFrame(X_NEW.to_numpy())
    for rows in X_NEW.to_numpy(), X_NEW.to_numpy().tolist(), labelled_by_position.iloc[:, ::-1]:
        np.testing.assert_array_equal(model.predict_proba(rows), expected)


@pytest.mark.parametrize("names", [{"count": 2020}, {"signal": 2021, "count": 2020, "gappy": 7.5}])
def test_columns_with_numeric_names_match_by_name(names):
    model, frame = fit_model(X.rename(columns=names)), X_NEW.rename(columns=names)
    expected = model.predict_proba(frame)
    np.testing.assert_array_equal(model.predict_proba(frame.iloc[:, ::-1]), expected)


def test_float32_gives_nearly_equal_predictions(model):
    actual = model.predict(X_NEW.astype({"signal": "float32", "gappy": "float32"}))
    assert (actual == model.predict(X_NEW)).mean() > 0.99


@pytest.mark.parametrize("name", ["t.csv", pytest.param("t.parquet", marks=pytest.mark.slow)])
def test_file_trains_same_model_as_data_frame(run_command, model, name):
    save_frame(X.assign(y=Y), name)
    flags = "--label y --attribute day --categorical barcode --steps 20 --out run"
    assert run_command(f"--table {name} {flags}").status == 0
    loaded = DriftClassifier.load("run", "cpu")
    np.testing.assert_array_equal(loaded.predict_proba(X_NEW), model.predict_proba(X_NEW))


@pytest.mark.parametrize("seed", range(2))
def test_permuting_training_rows_gives_nearly_equal_predictions(model, seed):
    order = np.random.default_rng(seed).permutation(ROW_COUNT)
    permuted = fit_model(X.iloc[order], Y[order])
    pd.testing.assert_frame_equal(permuted.schema_, model.schema_)
    assert (permuted.predict(X_NEW) == model.predict(X_NEW)).mean() > 0.95


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=30),
    st.sampled_from([{}, {"signal": np.nan}, {"age": "new"}, {"age": None}, {"count": 10**6}]),
)
def test_prediction_of_row_does_not_depend_on_other_rows(model, indices, changes):
    frame = X_NEW.assign(**changes)
    expected = model.predict_proba(frame)[indices]
    np.testing.assert_allclose(model.predict_proba(frame.iloc[indices]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("t.csv", {}), ("t.csv", {"encoding": "utf-16"}), ("t.parquet", {})],
)
def test_row_alone_in_file_is_read_as_in_data_frame(model, name, options):
    model.save("run")
    classifier = Classifier("run", "cpu")
    frame = X_NEW[:6].assign(signal=[1.875, 2.5, 2.125, 1875, 2999.125, 12.345], gappy=np.nan)
    for index in range(len(frame)):
        row = frame[index : index + 1]
        expected = list(classifier.predict(row, probabilities=True))
        path = save_frame(row, name, **options)
        assert list(classifier.predict(path, probabilities=True)) == expected


@pytest.mark.slow
def test_seeded_fits_in_threads_equal_serial_fit():
    def compute_probabilities(_):
        labels = pd.Series(Y).where(X.day < 40)
        return fit_model(y=labels, method="cda", settings={"steps": 2}).predict_proba(X_NEW)

    expected, random_state = compute_probabilities(0), torch.get_rng_state()
    with ThreadPoolExecutor(3) as executor:
        for actual in executor.map(compute_probabilities, range(9)):
            np.testing.assert_array_equal(actual, expected)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"method": "source-only"}], ids=["default", "network"])
def test_default_dtype_does_not_change_fit_or_prediction(parameters):
    model = fit_model(**parameters)
    expected = model.predict_proba(X_NEW)
    torch.set_default_dtype(torch.float64)
    try:
        for other in model, pickle.loads(pickle.dumps(model)), fit_model(**parameters):
            np.testing.assert_array_equal(other.predict_proba(X_NEW), expected)
            assert other.evaluate(X_NEW, make_labels(X_NEW)).record["overall"]["count"] == ROW_COUNT
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
