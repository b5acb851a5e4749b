"""Columns that are blank or stuck in unlabelled rows, and the scaler's inputs for them."""

import numpy as np
import pandas as pd
import pytest
import torch

from cda_toolkit.scaling import Scaler
from cda_toolkit.settings import TableSettings
from cda_toolkit.table import convert_frame, encoding, preparation

ROW_COUNT = 3000
DAY = np.arange(ROW_COUNT) // 10
SENSOR, NOISE = np.random.default_rng(0).normal(size=(2, ROW_COUNT)).round(3)
LABELS = np.where(SENSOR > 0, "high", "low")
IS_LATE = DAY >= 200
IS_EARLY = ~IS_LATE
IS_WEEK = (DAY >= 230) & (DAY < 237)
HAS_LATE_LABEL = IS_LATE & (np.arange(ROW_COUNT) % 33 == 0)


def build_dataset(values, is_labelled=IS_EARLY, labels=LABELS, schema=None, **options):
    """Return the dataset of a table whose column x has `values`, and its raw rows."""
    frame = pd.DataFrame(
        {"day": DAY, "label": pd.Series(labels).where(is_labelled), "noise": NOISE, "x": values}
    )
    table = convert_frame(frame)
    settings = TableSettings(label="label", attribute="day", **options)
    training = preparation.assign_rows(table, settings)
    dataset = preparation.build_dataset(training, settings, stored_schema=schema)
    return dataset, encoding.encode_table(table, dataset.input_spec)


OUTAGES = {  # the values, the rows that lack the column, and the stuck value
    "blank": (np.where(IS_LATE, np.nan, SENSOR), IS_LATE, None),
    "blank week": (np.where(IS_WEEK, np.nan, SENSOR), IS_WEEK, None),
    "stuck": (np.where(IS_LATE, -999, SENSOR), IS_LATE, -999),
    "stuck week": (np.where(IS_WEEK, 7.5, SENSOR), IS_WEEK, 7.5),
    "blank category": (np.where(IS_LATE, None, LABELS), IS_LATE, None),
    "new category": (np.where(IS_LATE, "pending", LABELS), IS_LATE, None),
    "leaked category": (np.where(IS_LATE, "low", LABELS), IS_LATE | (SENSOR <= 0), 1),
    "leaked amount": (np.where(IS_LATE, 0, SENSOR.clip(0)), IS_LATE | (SENSOR <= 0), 0),
}
LABEL_PATTERNS = {
    "early": IS_EARLY,
    "late labels": IS_EARLY | HAS_LATE_LABEL,
    "one blank label": IS_EARLY & (np.arange(ROW_COUNT) > 0),
}


@pytest.mark.parametrize("pattern", LABEL_PATTERNS)
@pytest.mark.parametrize("name", OUTAGES)
def test_last_input_marks_rows_that_lack_outage_column(name, pattern):
    values, is_lacking, stuck_value = OUTAGES[name]
    if (name, pattern) == ("new category", "late labels"):
        stuck_value = 2  # the late sources make it a known category
    dataset, raw = build_dataset(values, LABEL_PATTERNS[pattern])
    scaler = dataset.preprocessor
    assert dataset.input_spec.types["x"]["outage"] == {"stuck_value": stuck_value}
    assert scaler(raw)[:, -1].tolist() == is_lacking.tolist()
    assert scaler.outage_inputs.tolist() == list(range(1, scaler.output_count))  # 0 is the noise
    assert "partly used" in dataset.notes[-1] and dataset.notes[-1].endswith(": x")


SEASONS = np.array(["winter", "spring", "summer", "autumn"])[DAY // 25 % 4]


@pytest.mark.parametrize(
    ("values", "is_labelled"),
    [
        (SEASONS, DAY < 275),
        (SEASONS, (DAY < 275) & (np.arange(ROW_COUNT) % 5 == 0)),
        (np.where(np.arange(ROW_COUNT) == 0, np.nan, SENSOR), np.arange(ROW_COUNT) > 0),
        (np.where(DAY % 50 < 7, np.nan, SENSOR), IS_EARLY),
        (np.where(NOISE > 2.5, SENSOR, 0), DAY < 290),
        (SENSOR > 0, IS_EARLY | HAS_LATE_LABEL),
    ],
    ids=["season", "sparse labels", "one row", "periodic blanks", "rare value", "late labels"],
)
def test_usual_run_of_values_is_no_outage(values, is_labelled):
    dataset, _ = build_dataset(values, is_labelled)
    assert "outage" not in dataset.input_spec.types["x"]
    assert dataset.preprocessor.outage_inputs.tolist() == []
    assert "outage_inputs" not in dataset.preprocessor.state_dict()


@pytest.mark.parametrize("classes", [(0, 1), (-1, 1), (-1, 0), (False, True), ("None", "unknown")])
@pytest.mark.parametrize("pattern", LABEL_PATTERNS)
def test_scattered_labels_keep_their_classes(classes, pattern):
    labels = pd.Series(np.where(SENSOR > 0, *classes), dtype=object)
    dataset, _ = build_dataset(SENSOR, LABEL_PATTERNS[pattern], labels)
    assert set(dataset.classes) == set(map(str, classes)) and not dataset.notes


def test_outage_column_is_left_out_for_method_without_second_model():
    dataset, _ = build_dataset(OUTAGES["stuck"][0], method="cda")
    assert dataset.input_spec.left_out == {"x": "blank or stuck in unlabelled rows"}
    assert dataset.preprocessor.output_count == 1
    dataset, _ = build_dataset(OUTAGES["blank week"][0], method="cda")
    assert (
        list(dataset.input_spec.columns) == ["noise", "x"] and not dataset.preprocessor.has_outages
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stuck", "leaked category"])
def test_outage_inputs_survive_state_dict_and_export(name):
    dataset, raw = build_dataset(OUTAGES[name][0])
    restored = Scaler(dataset.preprocessor.state_dict())
    assert restored.outage_inputs.equal(dataset.preprocessor.outage_inputs)
    program = torch.export.export(
        restored, (raw.new_zeros(5, 2),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    assert program.module()(raw).equal(dataset.preprocessor(raw))


def test_stored_schema_gives_same_dataset():
    dataset, _ = build_dataset(OUTAGES["leaked category"][0])
    resumed, _ = build_dataset(OUTAGES["leaked category"][0], schema=dataset.input_spec)
    assert resumed.fingerprint == dataset.fingerprint and resumed.preprocessor.has_outages
