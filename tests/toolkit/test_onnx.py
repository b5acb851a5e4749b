"""An ONNX file runs without torch or this project, and agrees with the model. Data is synthetic."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import IMAGE_FLAGS, REPOSITORY, needs_package, save_timm_weights
from table_support import make_sensor_frame, save_frame

from cda import DriftClassifier, DriftRegressor
from cda_toolkit import export, scaling
from cda_toolkit.dataset import Columns
from cda_toolkit.learner.ensemble import fit_rescaler
from cda_toolkit.learner.trees import convert_trees, fit_boosted_trees
from harness.benchmarks import interfaces
from harness.images.export import KERNELS, Resize, build_image_program
from harness.predict import load_model
from harness.task import ImageSpec

pytestmark = [needs_package(name) for name in export.ONNX_PACKAGES]

[SERVING_EXAMPLE] = re.findall(
    r"```python\n(.*?)```", (REPOSITORY / "docs/export.md").read_text("utf-8"), re.S
)
BLOCK_IMPORTS = """
import sys
sys.modules |= dict.fromkeys(["torch", "cda", "harness", "sklearn", "scipy", "onnx", "onnxscript"])
"""
PREDICT_FRAMES = 'pd.concat(map(predict_frame, pd.read_pickle("x.pickle"))).to_pickle("y.pickle")'
DYNAMIC_BATCH = {0: torch.export.Dim.DYNAMIC}


def export_onnx(run_command, directory="run"):
    output = run_command(f"--out {directory} --export model.onnx")
    assert (output.status, output.out, output.err) == (0, "", "")


def serve_frames(frames):
    """Return the predictions of the manual's example, from an isolated interpreter."""
    pd.to_pickle(frames, "x.pickle")
    argv = [sys.executable, "-I", "-c", BLOCK_IMPORTS + SERVING_EXAMPLE + PREDICT_FRAMES]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return pd.read_pickle("y.pickle")


def run_onnx(model, x):
    """`model` is a path, or a file's contents."""
    import onnxruntime

    return onnxruntime.InferenceSession(model).run(None, {"input": np.asarray(x)})[0]


def convert_module(module, example, dynamic_axes=DYNAMIC_BATCH):
    from cda_toolkit.export.onnx_file import serialize_onnx

    return serialize_onnx(module.eval(), example, dynamic_axes, {})


def assert_served_probabilities(run_command, model, frames):
    model.save("saved")
    export_onnx(run_command, "saved")
    expected = np.concatenate([model.predict_proba(frame) for frame in frames])
    np.testing.assert_allclose(serve_frames(frames)[model.classes_], expected, atol=1e-5, rtol=0)


def make_outage_frame():
    """Return columns of every type, a score that depends on them, and the labelled rows' mask."""
    rng = np.random.default_rng(0)
    X = make_sensor_frame(1500)[0]
    X["sensor"] = rng.normal(size=len(X)).round(3)
    X["delay"] = pd.to_timedelta(rng.integers(500, size=len(X)), unit="s")
    X["is_open"] = rng.random(len(X)) < 0.5
    score = X.sensor + X.temp * (X.site == "north") + X.wear * X.is_open / 2
    X.loc[1200:, "sensor"] = np.nan
    return X, score + rng.normal(size=len(X)) / 2, (X.index < 600) | (X.index % 9 == 0)


def list_unusual_frames(X):
    """Return `X`, which spans several chunks, and variants of it that training never saw."""
    return [
        X,
        X[:1],
        X[::7].drop(columns="date"),
        X[::7].assign(date=pd.NaT, site="unknown", temp=np.nan),
        X[::7].assign(site=" NORTH", flow=1e30, wear=-1e30),
    ]


@pytest.mark.slow
def test_classifier_with_late_labels_and_outage_is_served(run_command):
    import onnx

    X, score, is_labelled = make_outage_frame()
    y = pd.cut(score, [-np.inf, -1, 0, 1, 3, np.inf], labels=list("edcba")).astype(object)
    model = DriftClassifier("date", balanced=True, device="cpu").fit(X, y.where(is_labelled))
    assert_served_probabilities(run_command, model, list_unusual_frames(X))
    predictor = load_model("saved", "cpu").predictor
    assert predictor.residual and predictor.local and predictor.fallback
    assert {"teacher", "extra_trees"} <= {*predictor.candidates, *predictor.fallback.candidates}

    onnx.checker.check_model("model.onnx", full_check=True)
    assert {opset.domain for opset in onnx.load("model.onnx").opset_import} == {"", "ai.onnx.ml"}
    assert [path.name for path in Path().glob("model*")] == ["model.onnx"]
    assert str(REPOSITORY).encode() not in Path("model.onnx").read_bytes()
    width = model.schema_.used.sum()
    for wrong_width in width - 1, width + 2:
        with pytest.raises(Exception, match="out of data bounds"):
            run_onnx("model.onnx", np.zeros((2, wrong_width)))


@pytest.mark.slow
def test_regressor_is_served(run_command):
    X, score, is_labelled = make_outage_frame()
    y = 1e6 + 50 * score
    model = DriftRegressor("date", device="cpu").fit(X, y.where(is_labelled))
    model.save("run")
    export_onnx(run_command)
    frames = list_unusual_frames(X)
    expected = np.concatenate([model.predict(frame) for frame in frames])
    np.testing.assert_allclose(
        serve_frames(frames).prediction, expected, atol=1e-5 * y.std(), rtol=0
    )


@pytest.mark.slow
def test_network_of_paper_method_is_served(run_command):
    X, y, _ = make_sensor_frame()
    model = DriftClassifier("date", method="cda", settings={"steps": 30}, device="cpu").fit(X, y)
    assert_served_probabilities(run_command, model, list_unusual_frames(X))


def test_table_of_only_categories_is_served(run_command):
    X = pd.DataFrame(np.random.default_rng(0).choice(list("abc"), (300, 2)), columns=["u", "v"])
    y = pd.Series(np.where(X.u == "a", "high", "low")).where(X.index < 200)
    model = DriftClassifier(device="cpu").fit(X, y)
    assert_served_probabilities(run_command, model, [X, X.assign(u="d", v=None)])
    assert "centred_linear" in load_model("saved", "cpu").predictor.candidates


@pytest.mark.parametrize(
    ("format_number", "name", "table_name"),
    [(3, "trajectory", "new.csv"), (5, "student", "rotation.csv")],
)
@pytest.mark.slow
def test_stored_run_exports(run_command, format_number, name, table_name):
    with tarfile.open(REPOSITORY / f"tests/formats/format-{format_number}.tar.xz") as archive:
        archive.extractall(filter="data")
    assert run_command(f"--out {name}/run --export model.onnx").status == 0
    classifier = load_model(f"{name}/run", "cpu")
    inputs = classifier.read_inputs(table_name)
    actual = run_onnx("model.onnx", inputs.samples)
    np.testing.assert_allclose(actual, classifier.compute_outputs(inputs), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_self_trained_model_of_embeddings_has_description_of_pt2(run_command):
    import onnx

    rng, index = np.random.default_rng(0), np.arange(1500)
    angles = np.pi * (index % 2 + index / 2000)  # two classes that rotate
    x = np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(size=(1500, 2)) / 10
    np.save("e.npy", x := x.astype(np.float32))
    labels = pd.Series(np.where(index % 2, "a", "b")).where(index < 150)
    save_frame(pd.DataFrame({"day": index // 150, "label": labels}))
    run_command("--table t.csv --label label --attribute day --embeddings e.npy --out run")
    export_onnx(run_command)
    classifier = load_model("run", "cpu")
    assert "self_training" in classifier.predictor.candidates
    expected = classifier.compute_outputs(classifier.read_inputs(x))
    np.testing.assert_allclose(run_onnx("model.onnx", x.astype(float)), expected, atol=1e-5, rtol=0)

    run_command("--out run --export model.pt2")
    torch.export.load("model.pt2", extra_files=(extra_files := {"about.json": ""}))
    [entry] = onnx.load("model.onnx").metadata_props
    assert json.loads(entry.value) == json.loads(extra_files[entry.key])


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs fused multiply-add"
)
@pytest.mark.slow
def test_scaled_inputs_are_bit_identical_so_no_tree_takes_another_branch():
    raw = torch.randn(5000, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    raw[:, 1], raw[::9, 2] = raw[:, 1].round(), torch.nan  # tied knots, and missing values
    rows, schema = torch.arange(1000), Columns(3, dict.fromkeys("abc"))
    scaler = scaling.fit_column_scaler(raw, schema, rows, rows, scaling.compute_normal_scores)
    rescaler = fit_rescaler(scaler(raw[:500]), scaler(raw.abs()))
    assert len(rescaler.columns) == 2
    network = torch.nn.Sequential(scaler, rescaler)
    np.testing.assert_array_equal(run_onnx(convert_module(network, raw[:5]), raw), network(raw))


@pytest.mark.parametrize(
    "row_count",
    [pytest.param(3, marks=pytest.mark.slow), 40, pytest.param(2000, marks=pytest.mark.slow)],
)
def test_tree_operator_agrees_at_thresholds(row_count):
    """The row counts give no split, uneven trees and full trees."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2)).astype(np.float32)
    trees = convert_trees(fit_boosted_trees(x, np.arange(row_count) % 3, None, seed=0))
    x = torch.from_numpy(rng.choice(trees.thresholds.flatten(), (500, 2)))
    expected = trees(x)
    np.testing.assert_allclose(run_onnx(convert_module(trees, x[:5]), x), expected, atol=1e-5)


@pytest.mark.slow
def test_default_cnn_accepts_any_size(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 30 --out run")
    export_onnx(run_command)
    classifier = load_model("run", "cpu")
    generator = torch.Generator().manual_seed(0)
    for shape, tolerance in ((9, 3, 8, 8), 1e-5), ((1, 3, 70, 41), 0.01):  # the second is resized
        x = torch.randint(50, 206, shape, generator=generator) / 255
        expected = classifier.compute_outputs(classifier.read_inputs(x))
        np.testing.assert_allclose(run_onnx("model.onnx", x), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_frozen_backbone_agrees_with_torch(run_command, image_directory):
    save_timm_weights("test_resnet")
    run_command(f"{IMAGE_FLAGS} --encoder timm:test_resnet --size 32 --weights w.pth --out run")
    export_onnx(run_command)
    layers = build_image_program(load_model("run", "cpu")).layers
    network = torch.nn.Sequential(*layers, torch.nn.Softmax(1)).requires_grad_(False)
    x = torch.rand(9, 3, 50, 41, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(run_onnx("model.onnx", x), network(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("resample", "crop_mode"), list(zip(KERNELS, [None, "squash", "border", "center"], strict=True))
)
@pytest.mark.slow
def test_resize_agrees_with_torch(resample, crop_mode):
    resize = Resize(ImageSpec(3, 32, resample=resample, crop=0.9, crop_mode=crop_mode))
    dynamic_axes = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    model = convert_module(resize, torch.zeros(5, 3, 65, 96), dynamic_axes)
    generator = torch.Generator().manual_seed(0)
    for height, width in (35, 35), (1, 5), (131, 47):
        x = torch.rand(2, 3, height, width, generator=generator)
        np.testing.assert_allclose(run_onnx(model, x), resize(x), atol=2.01 / 255)


class UnsupportedOperator(torch.nn.Module):
    def forward(self, x):
        return x.digamma()


class DifferentWhenExported(torch.nn.Module):
    def forward(self, x):
        return -x if torch.compiler.is_exporting() else x


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        pytest.param(UnsupportedOperator(), "digamma", marks=pytest.mark.slow),
        (DifferentWhenExported(), "differs"),
    ],
)
def test_failed_conversion_is_one_line_and_no_file(run_failing_command, monkeypatch, module, cause):
    X, y, _ = make_sensor_frame(40, 40)
    DriftClassifier("date", device="cpu").fit(X, y).save("run")
    program = export.Program([module], torch.zeros(5, 2), DYNAMIC_BATCH, {})
    monkeypatch.setattr(export, "build_row_program", lambda _: program)
    assert cause in run_failing_command("--out run --export model.onnx")
    assert not Path("model.onnx").exists()


@pytest.mark.slow
def test_benchmark_and_its_reference_predict_equal_probabilities(monkeypatch):
    monkeypatch.setattr(interfaces, "TRAINING_ROW_COUNT", 200)
    torch.manual_seed(0)
    measured, reference = interfaces.prepare_onnx_prediction(20, torch.device("cpu"))
    np.testing.assert_allclose(measured["ONNX Runtime"](), reference["predict_proba"](), atol=1e-5)
