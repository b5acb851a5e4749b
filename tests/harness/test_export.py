"""An exported run needs only torch, and agrees with `Classifier`."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import IMAGE_FLAGS, TABLE_FLAGS, needs_cuda, save_timm_weights
from table_support import make_sensor_frame

from cda import DriftRegressor
from cda_toolkit import export
from cda_toolkit.export.portable import remove_device_bindings
from harness.images.decoding import decode_image
from harness.images.export import Resize
from harness.predict import Classifier
from harness.task import ImageSpec

STANDALONE_SCRIPT = """
import json, sys, torch
about = {"about.json": ""}
program = torch.export.load("m.pt2", extra_files=about).module()
probabilities = torch.cat([program(x) for x in torch.load("x.pt")])
assert not {"cda", "timm", "pandas"} & set(sys.modules)
confidences, labels = probabilities.max(1)
print(json.dumps([json.loads(about["about.json"]), confidences.tolist(), labels.tolist()]))
"""


def assert_export_matches_classifier(run_command, batches, classifier_input, tolerance):
    """Run the export on `batches` in an isolated interpreter, and return its about.json."""
    assert run_command("--out run --export m.pt2").status == 0
    torch.save(batches, "x.pt")
    argv = [sys.executable, "-I", "-c", STANDALONE_SCRIPT]
    output = subprocess.run(argv, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    about, confidences, labels = json.loads(output.stdout)
    lines = list(Classifier("run", "cpu").predict(classifier_input))
    assert [about["classes"][label] for label in labels] == [line["class"] for line in lines]
    assert confidences == pytest.approx([line["confidence"] for line in lines], abs=tolerance)
    return about


def test_exported_table_model_accepts_raw_rows(run_command, run_failing_command, table_file):
    run_command(f"{TABLE_FLAGS} --steps 30 --out run")
    raw = torch.tensor([[1, 2.5, 1100], [-1, -1, math.nan], [0, 40, 0]], dtype=torch.float64)
    frame = pd.DataFrame(raw.numpy(), columns=["site", "temp", "flow"])
    frame["site"] = ["Süd", "?", "north"]
    about = assert_export_matches_classifier(run_command, [raw[:1], raw[1:]], frame, 1e-4)
    assert about["columns"] == {"site": ["north", "süd"], "temp": None, "flow": None}
    before = Path("m.pt2").read_bytes()
    assert "must end in .onnx or .pt2" in run_failing_command("--out run --export m.pt")
    assert "exists already" in run_failing_command("--out run --export m.pt2")
    assert Path("m.pt2").read_bytes() == before


@pytest.mark.slow
def test_exported_regressor_gives_values_in_target_unit(run_command):
    X = make_sensor_frame()[0][["date", "temp", "flow"]]
    y = (1e6 + 50 * X.temp).where((X.index < 200) | (X.index % 5 == 0))
    model = DriftRegressor("date", device="cpu").fit(X, y)
    model.save("run")
    assert run_command("--out run --export m.pt2").status == 0
    about = {"about.json": ""}
    program = torch.export.load("m.pt2", extra_files=about).module()
    rows = X[["temp", "flow"]].assign(date=(X.date - pd.Timestamp(0)).dt.days)
    actual = program(torch.tensor(rows.to_numpy()))
    np.testing.assert_allclose(actual, model.predict(X)[:, None], atol=1e-5 * y.std(), rtol=0)
    assert "classes" not in json.loads(about["about.json"])


@pytest.mark.parametrize("package", export.ONNX_PACKAGES)
def test_onnx_export_without_package_names_what_to_install(
    run_failing_command, monkeypatch, package
):
    monkeypatch.setitem(sys.modules, package, None)
    error = run_failing_command("--out absent --export m.onnx")
    assert "pip install onnx onnxscript onnxruntime" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoder",
    ["cnn", pytest.param("timm:test_resnet --size 32 --weights w.pth", marks=pytest.mark.slow)],
)
def test_exported_image_model_accepts_any_size(run_command, image_directory, encoder):
    save_timm_weights("test_resnet")
    run_command(f"{IMAGE_FLAGS} --encoder {encoder} --steps 30 --out run")
    ramp = torch.linspace(0.1, 0.8, 41)
    batches = [ramp.expand(1, 3, 30, 41), ramp.flip(0).expand(2, 3, 70, 41)]
    assert_export_matches_classifier(run_command, batches, batches, 0.03)


IMAGE_SPECS = [
    {"resample": "BOX"},
    {"resample": "BILINEAR"},
    {"resample": "BICUBIC", "crop": 0.95},
    {"resample": "BICUBIC", "crop": 1.15},
    {"resample": "LANCZOS", "crop": 1.15, "crop_mode": "center"},
    {"resample": "BICUBIC", "crop": 0.875, "crop_mode": "squash"},
    {"resample": "BICUBIC", "crop": 0.9, "crop_mode": "border", "fill": (9, 99, 199)},
]


@pytest.mark.parametrize("options", IMAGE_SPECS, ids=str)
def test_exported_resize_matches_image_reader(options):
    image_spec = ImageSpec(3, 32, **options)
    rng = np.random.default_rng(0)
    dimensions = dict.fromkeys([2, 3], torch.export.Dim.DYNAMIC)
    program = torch.export.export(
        Resize(image_spec), (torch.zeros(1, 3, 65, 96),), dynamic_shapes=(dimensions,)
    ).module()
    for height, width in [(32, 32), (96, 96), (1, 5), *rng.integers(12, 200, (10, 2))]:
        pixels = rng.integers(50, 206, size=(height, width, 3), dtype=np.uint8)
        expected = decode_image(Image.fromarray(pixels), image_spec)
        actual = program(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
        assert np.abs((255 * actual).round().numpy() - expected).max() <= 2


EXPORT_FLAGS = {
    "table": TABLE_FLAGS,
    "cnn": IMAGE_FLAGS,
    "backbone": f"{IMAGE_FLAGS} --encoder timm:test_resnet --size 32 --weights test_resnet.pth",
    "transformer": (
        f"{IMAGE_FLAGS} --encoder timm:test_vit --size 32 --weights test_vit.pth --finetune"
    ),
}


def train_and_export(run_command, kind, device):
    """Return the exported module and a batch for it."""
    save_timm_weights("test_resnet", "test_resnet.pth")
    save_timm_weights("test_vit", "test_vit.pth", img_size=32)
    for flags in f"{EXPORT_FLAGS[kind]} --steps 30", "--export m.pt2":
        output = run_command(f"{flags} --device {device} --out run")
        assert output.status == 0, output.err
    rows = torch.tensor([[1, 2.5, 1100], [-1, -1, math.nan], [0, 40, 0]], dtype=torch.float64)
    pixels = torch.randint(50, 206, (3, 3, 45, 70), generator=torch.Generator().manual_seed(0))
    return torch.export.load("m.pt2").module(), rows if kind == "table" else pixels / 255


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPORT_FLAGS)
def test_exported_module_runs_on_meta_device(run_command, table_file, image_directory, kind):
    module, x = train_and_export(run_command, kind, "cpu")
    assert "_assert_tensor_metadata" not in module.code
    output = module.to("meta")(x.to("meta"))
    assert output.is_meta and output.shape == (3, 2)


@needs_cuda
@pytest.mark.parametrize("training_device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", EXPORT_FLAGS)
def test_exported_module_runs_on_cuda(
    run_command, table_file, image_directory, monkeypatch, kind, training_device
):
    module, x = train_and_export(run_command, kind, training_device)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = module(x)
    actual = module.to("cuda")(x.to("cuda"))
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, atol=0.01, rtol=0)


def test_remove_device_bindings_moves_constants_factories_and_casts():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.constant = torch.ones(3)

        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                x = x.double() + torch.arange(3, device=x.device)
            x = x.to(x.device, torch.float32) * torch.tensor([1.0, 2.0, 3.0])
            return x + self.constant.to(x.device) + torch.ones_like(x, device=x.device)

    x = torch.ones(2, 3)
    program = torch.export.export(Network(), (x,))
    remove_device_bindings(program)
    torch.export.save(program, "m.pt2")
    module = torch.export.load("m.pt2").module()
    torch.testing.assert_close(module(x), Network()(x))
    assert module.to("meta")(x.to("meta")).is_meta
