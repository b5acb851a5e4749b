"""A table's schema, classes and hold-out, as training infers them. All data is synthetic."""

import re
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import load_result, needs_package
from table_support import (
    CLASS_INDEX,
    LABELS,
    NOISE,
    PERIOD,
    ROW_COUNT,
    SIGNAL,
    compute_later_accuracy,
    load_frame_dataset,
    load_table_dataset,
    make_frame,
    save_frame,
    train_table,
)

from cda_toolkit.dataset import concatenate_groups
from cda_toolkit.table import reading, schema

ROW_INDEX = np.arange(ROW_COUNT)
CODE_INDEX = 2 * (ROW_INDEX % 30) + CLASS_INDEX
DURATIONS = pd.to_timedelta((1000 * (SIGNAL + 10)).astype(int), unit="s")
TIMES = pd.Timestamp("2020-01-01") + 1000 * DURATIONS


def get_column_type(dataset, name):
    return (
        dataset.input_spec.types[name]["type"] if name in dataset.input_spec.types else "left out"
    )


# ---------------------------------------------------------------------------------- columns


for_each_column_type = pytest.mark.parametrize(
    ("cells", "name", "expected_type"),
    [
        ([f"{2100 + index:05d}" for index in CODE_INDEX], "t.csv", "category"),
        (
            np.where(ROW_INDEX % 150, (250 + CODE_INDEX // 3 * 2 + CLASS_INDEX).astype(str), "V57"),
            "t.parquet",
            "category",
        ),
        (DURATIONS, "t.parquet", "duration"),
        (DURATIONS, "t.csv", "duration"),
        (
            [f"{time.seconds // 3600}h {time.seconds // 60 % 60}m" for time in DURATIONS],
            "t.csv",
            "duration",
        ),
        (1234567890123456000 + CODE_INDEX, "t.csv", "category"),
        ([f"1.{index}.0" for index in CODE_INDEX], "t.csv", "category"),
        (pd.Categorical(CLASS_INDEX), "t.parquet", "category"),
        ((pd.Timestamp(0) + 3 * DURATIONS).strftime("%I:%M %p"), "t.csv", "duration"),
        (TIMES, "t.parquet", "date"),
        (TIMES.strftime("%d/%m/%Y"), "t.csv", "date"),
        pytest.param(TIMES.date, "t.xlsx", "date", marks=needs_package("openpyxl")),
        ([Decimal(str(value)) for value in SIGNAL], "t.parquet", "number"),
        ((10 * SIGNAL).round(), "t.csv", "number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)


@for_each_column_type
def test_column_type_is_inferred(cells, name, expected_type):
    assert get_column_type(load_frame_dataset(make_frame(x=cells), name=name), "x") == expected_type


@pytest.mark.slow
@for_each_column_type
def test_column_type_is_learned(run_command, cells, name, expected_type):
    path = save_frame(make_frame(x=cells), name)
    train_table(run_command, path)
    assert compute_later_accuracy(run_command, path) > 0.88


def test_integer_codes_are_numbers_unless_declared(run_command):
    path = save_frame(make_frame(x=np.random.default_rng(0).permutation(60)[CODE_INDEX]))
    assert get_column_type(load_table_dataset(path), "x") == "number"
    train_table(run_command, path, "--categorical x")
    assert compute_later_accuracy(run_command, path) > 0.88


def test_csv_codes_require_categorical_flag():
    frame = make_frame(code=np.where(ROW_INDEX % 150, (250 + CODE_INDEX).astype(str), "V57"))
    with pytest.raises(ValueError, match=r"row 2 has 'V57'.* categorical=\['code'\]"):
        load_frame_dataset(frame)
    assert "v57" in load_frame_dataset(frame, "--categorical code").input_spec.columns["code"]


@pytest.mark.parametrize("separator", ",\t")
def test_ambiguous_thousands_separator_raises(separator):
    cells = [f"{amount:,}".replace(",", ".") for amount in 930 + 709 * CLASS_INDEX]
    amounts = [cell if cell == "930" else f"1.{600 + row}" for row, cell in enumerate(cells)]
    with pytest.raises(ValueError, match=r"column amount, which could be 1\.6 or 1600"):
        load_table_dataset(save_frame(make_frame(amount=amounts), sep=separator))


@needs_package("openpyxl")
def test_typed_numbers_are_not_parsed_as_text():
    cells = [930 if label else 1.639 for label in CLASS_INDEX]
    dataset = load_frame_dataset(make_frame(amount=[*cells[1:], "n/a"]), name="t.xlsx")
    assert dataset.input_spec.types["amount"]["range"] == [1.639, 930]


@needs_package("openpyxl")
def test_text_in_numeric_excel_column_raises():
    frame = make_frame(count=[*(ROW_INDEX[1:] % 30).tolist(), "about 3"])
    with pytest.raises(ValueError, match="row 401 has 'about 3' in column count"):
        load_frame_dataset(frame, name="t.xlsx")


def test_mixed_units_raise():
    cells = [f"{value:.1f} {'kg' if row < 300 else 'lb'}" for row, value in enumerate(SIGNAL)]
    with pytest.raises(ValueError, match=r"row 302 .* other cells are in kg"):
        load_frame_dataset(make_frame(weight=cells))


def test_arrow_backed_parquet_is_read():
    frame = make_frame(reading=SIGNAL, count=ROW_INDEX % 7)
    arrow_frame = frame.convert_dtypes(dtype_backend="pyarrow")
    expected = load_frame_dataset(frame).fingerprint
    assert load_frame_dataset(arrow_frame, name="t.parquet").fingerprint == expected


@pytest.mark.parametrize("max_step", [5, 1000, 10**9])
def test_increasing_id_is_excluded(max_step):
    ids = np.empty(ROW_COUNT, int)
    order = np.argsort(np.where(PERIOD < 2, CLASS_INDEX, PERIOD), kind="stable")
    ids[order] = np.random.default_rng(2).integers(1, max_step, ROW_COUNT).cumsum()
    income = (1e6 * (SIGNAL + NOISE[2] / 1000)).astype(int)  # distinct too, but a measurement
    shifted = income + 10**8 * (PERIOD >= 2)
    dataset = load_frame_dataset(make_frame(ticket=ids, income=income, shifted=shifted))
    assert list(dataset.input_spec.columns) == ["noise", "income", "shifted"]


@pytest.mark.parametrize(
    ("labelled_values", "placeholder"),
    [
        (CLASS_INDEX * abs(SIGNAL), 0),
        (SIGNAL, -999),
        (np.where(CLASS_INDEX, "paid", "open"), "open"),
    ],
)
def test_label_leak_constant_in_unlabelled_rows_is_an_outage(labelled_values, placeholder):
    dataset = load_frame_dataset(
        make_frame(refund=np.where(PERIOD < 2, labelled_values, placeholder))
    )
    assert "outage" in dataset.input_spec.types["refund"]
    assert dataset.x[concatenate_groups(dataset.probes)][:, -1].all()


def test_saved_index_and_unnamed_column_are_reported():
    frame = make_frame(**{"": NOISE[2], "Unnamed: 0": NOISE[0]})
    left_out = load_frame_dataset(frame).input_spec.left_out
    assert left_out == {"column 4": "no name", "Unnamed: 0": "row identifier"}


def test_text_placeholder_among_typed_integers_raises_as_in_csv():
    frame = make_frame(score=np.where(ROW_INDEX % 150, (250 + CODE_INDEX).astype(str), "absent"))
    for name in "t.csv", "t.parquet":
        with pytest.raises(ValueError, match="'absent' in column score"):
            load_frame_dataset(frame, name=name)


def test_run_prints_classes_and_schema(run_command):
    frame = make_frame(
        weight=[f"{value:.1f} kg" for value in SIGNAL],
        site=LABELS,
        due=TIMES,
        row=ROW_INDEX,
        same=1,
        note="a",
    )
    assert train_table(run_command, save_frame(frame), "--ignore note").out.splitlines()[:7] == [
        f"Classes: bad ({CLASS_INDEX[:200].sum()}), ok ({200 - CLASS_INDEX[:200].sum()})",
        "Numeric: noise, weight (kg)",
        "Categorical: site (2)",
        "Dates: due",
        "Left out (row identifier): row",
        "Left out (constant in the sources): same",
        "Left out (ignored): note",
    ]


def generate_cells(column_type, generator):
    values = {
        "float": generator.normal(size=ROW_COUNT) * 10.0 ** generator.integers(-8, 9),
        "integer": pd.array(generator.integers(-5, 40, ROW_COUNT), "Int64"),
        "boolean": pd.array(generator.random(ROW_COUNT) < 0.5, "boolean"),
        "text": generator.choice(["a, b", 'x "y"', "Köln", "two\nlines"], ROW_COUNT),
        "date": pd.Timestamp("2001")
        + pd.to_timedelta(generator.integers(999, size=ROW_COUNT), "D"),
        "time": pd.Timestamp("2001", tz="CET")
        + pd.to_timedelta(generator.integers(10**8, size=ROW_COUNT), "s"),
        "duration": pd.to_timedelta(generator.integers(10**6, size=ROW_COUNT), "s"),
    }
    return pd.Series(values[column_type]).mask(
        generator.random(ROW_COUNT) < generator.choice([0, 0.2])
    )


COLUMN_TYPES = st.sampled_from(["float", "integer", "boolean", "text", "date", "time", "duration"])


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(COLUMN_TYPES, min_size=1, max_size=4), st.integers(0, 99))
def test_parquet_and_csv_give_identical_datasets(column_types, seed):
    """A run's weights depend on its data only through what the fingerprint hashes."""
    generator = np.random.default_rng(seed)
    frame = make_frame(
        **{
            f"x{i}": generate_cells(column_type, generator)
            for i, column_type in enumerate(column_types)
        }
    )
    parquet_dataset = load_frame_dataset(frame, name="t.parquet")
    csv_dataset = load_frame_dataset(frame, name="t.csv")
    assert parquet_dataset.fingerprint == csv_dataset.fingerprint
    assert parquet_dataset.input_spec == csv_dataset.input_spec
    assert parquet_dataset.input_spec.width == 1 + len(column_types)


# ---------------------------------------------------------------------------------- labels


def load_labels(cells, flags=""):
    return load_frame_dataset(make_frame(reading=SIGNAL, label=cells), flags)


def load_numeric_labels(values, flags=""):
    noise = np.random.default_rng(0).normal(size=len(values))
    return load_frame_dataset(pd.DataFrame({"period": 1, "label": values, "x": noise}), flags)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(200) * 7 % 150 * 10 + 100,
        np.random.default_rng(0).integers(100, 900, 3000),
        np.random.default_rng(0).exponential(190, 8000).astype(int),
        np.random.default_rng(0).binomial(400, 0.5, 9000),
    ],
    ids=["prices", "uniform", "counts", "binomial"],
)
def test_measurement_label_raises_unless_categorical(values):
    with pytest.raises(ValueError, match="use DriftRegressor"):
        load_numeric_labels(values)
    assert len(load_numeric_labels(values, "--categorical label").classes) == len(set(values))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(900) % 300,
        1000 + 7 * (np.arange(900) % 300),
        np.arange(300).repeat(np.random.default_rng(0).integers(1, 6, 300)),
    ],
    ids=["from zero", "sparse", "uneven"],
)
def test_numeric_id_labels_are_classes(values):
    assert len(load_numeric_labels(values).classes) == 300


def test_numeric_label_spellings_are_merged():
    cells = np.char.add(CLASS_INDEX.astype(str), np.where(ROW_INDEX % 3, "", ".00"))
    assert load_labels(cells).classes == ("0", "1")


@pytest.mark.parametrize("classes", [LABELS, CLASS_INDEX.astype(str)])
@pytest.mark.parametrize("placeholder", ["#REF!", "-1", "TBD", "-"])
def test_placeholder_among_blank_labels_raises(classes, placeholder):
    cells = np.where(PERIOD < 2, classes, np.where(ROW_INDEX % 9, "", placeholder))
    with pytest.raises(ValueError, match=f"row 209 has '{placeholder}' in column label"):
        load_labels(cells)


@pytest.mark.parametrize("name", ["Null", "None", "NA", "Nan", "-1"])
@pytest.mark.parametrize("labelled_period_count", [2, 4])
def test_class_named_like_placeholder_is_preserved(name, labelled_period_count):
    cells = np.where(labelled_period_count > PERIOD, np.where(CLASS_INDEX, name, "1"), "")
    is_ambiguous = name == "NA" and labelled_period_count == 4  # R writes a missing value as NA
    flags = "--categorical label" if is_ambiguous else ""
    assert set(load_labels(cells, flags).classes) == {name, "1"}


def test_mixed_boolean_label_spellings_raise():
    cells = np.where(ROW_INDEX % 2, CLASS_INDEX.astype(str), (CLASS_INDEX == 1).astype(str))
    with pytest.raises(ValueError, match="True and 1 in column label may be one class or two"):
        load_labels(cells)


@pytest.mark.slow
def test_run_reports_never_predicted_class(run_command):
    labels = np.where(ROW_INDEX % 50, "no", "yes")
    frame = make_frame(label=labels, noise=(NOISE[1] > 0) + (ROW_INDEX >= 200) / 2)
    output = train_table(run_command, save_frame(frame), "--sources 1..2")
    assert "source-only never predicts: yes." in output.out
    assert "mean 98.0 50.0 98.0" in " ".join(output.out.split())
    last_domain = load_result()["domains"][-1]
    scores = [last_domain[key] for key in ("accuracy", "balanced_accuracy", "majority_rate")]
    assert scores == [98, 50, 98]


# ---------------------------------------------------------------------------------- hold-out


def collect_rows(dataset, groups):
    """Return the raw rows in `groups`, because scaling can clamp two rows to one value."""
    return set(map(tuple, dataset.x.raw[concatenate_groups(groups)].tolist()))


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(20, 400), st.integers(1, 6), st.sampled_from([2, 9, 10**6]))
def test_hold_out_never_splits_identical_rows(seed, distinct_count, width, level_count):
    generator = np.random.default_rng(seed)
    distinct = generator.integers(level_count, size=(distinct_count, width)) / 4
    rows = pd.DataFrame(distinct[generator.integers(distinct_count, size=ROW_COUNT)])
    frame = rows.add_prefix("x").assign(period=PERIOD, label=LABELS, id=ROW_INDEX)
    dataset = load_frame_dataset(frame)
    assert collect_rows(dataset, dataset.sources).isdisjoint(collect_rows(dataset, dataset.scored))
    assert dataset.scored or level_count < 100 or distinct_count < 100


def test_copies_of_training_rows_are_not_scored():
    frame = make_frame(reading=SIGNAL, label=LABELS)
    frame.loc[350:, ["noise", "reading"]] = frame.loc[:49, ["noise", "reading"]].to_numpy()
    dataset = load_frame_dataset(frame, "--sources 1..2")
    assert collect_rows(dataset, dataset.sources).isdisjoint(collect_rows(dataset, dataset.scored))
    assert "copies of training rows" in dataset.notes[0]


def test_hold_out_keeps_every_repeated_code_in_training():
    frame = make_frame(store=[f"s{index}" for index in CODE_INDEX]).drop(columns="noise")
    expected = (np.bincount(CODE_INDEX[:200]) > 1).sum()
    assert len(load_frame_dataset(frame).input_spec.columns["store"]) == expected


# ---------------------------------------------------------------------------------- files


@pytest.mark.parametrize("closing_row", [251, 350, None])
@pytest.mark.parametrize("column_order", [1, -1])
def test_stray_quote_raises(closing_row, column_order):
    frame = make_frame(reading=SIGNAL, remark="fine").iloc[:, ::column_order]
    lines = Path(save_frame(frame, "t.tsv", sep="\t")).read_text().splitlines()
    lines[250] = lines[250].replace("fine", '"loose lid')
    if closing_row:
        lines[closing_row] = lines[closing_row].replace("fine", '3"')
    Path("t.tsv").write_text("\n".join(lines) + "\n")
    with pytest.raises(ValueError, match="stray quote in row 251 of column remark"):
        load_table_dataset("t.tsv")


def test_multiline_text_passes_quote_check():
    notes = np.where(ROW_INDEX % 9, "one\ntwo", "one\ntwo, three, four, five")
    assert len(load_frame_dataset(make_frame(note=notes)).input_spec.columns["note"]) == 2


@needs_package("openpyxl")
def test_merged_excel_cells_are_filled_down():
    frame = make_frame(line=np.array(["north", "south"])[CLASS_INDEX], row=ROW_INDEX)
    path = save_frame(frame.set_index(["period", "line", "row"]), "t.xlsx", index=True)
    expected = load_frame_dataset(frame[["period", "line", "row", "label", "noise"]]).fingerprint
    assert load_table_dataset(path).fingerprint == expected


@pytest.mark.parametrize(
    ("first_state", "active_index"), [("hidden", 1), ("visible", 1), ("hidden", 2)]
)
@needs_package("openpyxl")
def test_excel_reader_selects_visible_active_sheet(first_state, active_index):
    import openpyxl

    with pd.ExcelWriter("t.xlsx") as writer:
        make_frame(old=SIGNAL).to_excel(writer, sheet_name="old", index=False)
        make_frame(new=SIGNAL).to_excel(writer, sheet_name="new", index=False)
        pd.DataFrame({"notes": ["text"]}).to_excel(writer, sheet_name="notes")
    workbook = openpyxl.load_workbook("t.xlsx")
    workbook["old"].sheet_state = first_state
    workbook.active = active_index
    workbook.save("t.xlsx")
    assert list(load_table_dataset("t.xlsx").input_spec.columns) == ["noise", "new"]


@needs_package("openpyxl")
def test_formula_without_cached_value_raises_unless_ignored():
    formulas = np.where(ROW_INDEX == 5, '=IF(A7>0,"ok","bad")', LABELS)
    with pytest.raises(ValueError, match=r"cell B7 of t\.xlsx has a formula with no stored value"):
        load_frame_dataset(make_frame(label=formulas), name="t.xlsx")
    dataset = load_frame_dataset(make_frame(remark=formulas), "--ignore remark", "t.xlsx")
    assert list(dataset.input_spec.columns) == ["noise"]


@pytest.mark.parametrize(
    ("xml", "is_uncached"),
    [
        ('<c r="A2"><f>B2</f><v /></c>', True),
        ('<c r="A2" s="1"><f t="shared" si="0"/></c>', True),
        ('<c r="A2" t="str"><f>B2</f></c>', True),
        ('<c r="A2" t="str"><f>""</f><v></v></c>', False),
        ('<c r="A2"><f t="shared" si="0"/><v>3</v></c>', False),
    ],
)
def test_uncached_formula_is_told_from_empty_result(xml, is_uncached):
    assert bool(re.search(reading.UNCACHED_FORMULA, xml.encode())) == is_uncached


@needs_package("openpyxl")
@pytest.mark.parametrize("hours", [[1.5, 23, 24, 30.25], [25], [0, 2000]])
def test_excel_times_that_reach_24_hours_are_durations(hours):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.append(["wait"])
    for row, value in enumerate(hours, 2):
        workbook.active.cell(row, 1, value / 24).number_format = "h:mm"
    workbook.save("t.xlsx")
    column = reading.read_table(Path("t.xlsx"), ["wait"]).get_column("wait")
    feature = schema.parse_feature(column, is_categorical=False)
    assert feature.format["type"] == "duration" and feature.values / 3600 == pytest.approx(hours)


def test_int96_timestamps_keep_distant_dates():
    times = [datetime(9999, 12, 31), datetime(1500, 1, 1)]
    pq.write_table(
        pa.table({"due": times}),
        "t.parquet",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert reading.read_table(Path("t.parquet"), []).get_column("due").values.to_pylist() == times


def test_parquet_row_limit_is_checked_from_metadata(monkeypatch):
    pq.write_table(pa.table({"period": pa.nulls(10_000_001, pa.int8())}), "t.parquet")
    monkeypatch.setattr(pd, "read_parquet", pytest.fail)
    with pytest.raises(ValueError, match="10,000,001 rows"):
        load_table_dataset("t.parquet")


@pytest.mark.slow
def test_real_parquet_tables_give_finite_inputs(real_data):
    paths = sorted(real_data.glob("tables/*.parquet"))
    if not paths:
        pytest.skip("there are no real tables")
    for path in paths:
        dataset = load_table_dataset(path, "--attribute attribute")
        assert torch.isfinite(dataset.x[concatenate_groups(dataset.sources)]).all(), path.name


def make_lead_time_frame():
    """Each lead time predicts the class, as in group bookings."""
    rng = np.random.default_rng(0)
    lead_time = rng.geometric(0.15, 4000)
    label = rng.integers(2, size=200)[lead_time]
    period = np.arange(4000) // 1000
    return pd.DataFrame({"period": period, "lead": lead_time, "label": np.array(["a", "b"])[label]})


def test_predictive_integers_are_numbers():
    assert load_frame_dataset(make_lead_time_frame()).input_spec.columns == {"lead": None}


@pytest.mark.slow
def test_resumed_run_keeps_its_integer_codes(run_command, monkeypatch):
    make_lead_time_frame().to_csv("t.csv", index=False)
    flags = "--table t.csv --label label --attribute period --steps 8 --out run"
    with monkeypatch.context() as patch:
        patch.setattr("cda_toolkit.table.schema.has_digit_codes", lambda _: True)
        assert "Categorical: lead" in run_command(flags).out
    assert "already trained" in run_command(flags).err


def test_resumed_run_keeps_its_columns_and_labels(run_command, monkeypatch):
    frame = make_frame(label=ROW_INDEX % 3 - 1, reading=SIGNAL.round(), code=CODE_INDEX)
    with monkeypatch.context() as patch:
        patch.setattr("cda_toolkit.table.labels.check_sentinels", lambda *_: None)
        patch.setattr("cda_toolkit.table.schema.is_identifier", lambda f, _: f.values.max() > 50)
        assert "(row identifier): code" in train_table(run_command, save_frame(frame)).out
    assert "already trained" in train_table(run_command, "t.csv").err


def test_table_with_added_column_cannot_reuse_run(run_command):
    flags = "--label label --attribute period --steps 2 --out run"
    assert run_command(f"--table {save_frame(make_frame())} {flags}").status == 0
    assert "data differs" in run_command(f"--table {save_frame(make_frame(x=SIGNAL))} {flags}").err
