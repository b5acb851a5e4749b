"""Pretrained backbones: their weights, their preprocessing and the feature cache."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from support import IMAGE_FLAGS, interrupt_after_checkpoint, load_result, save_timm_weights

from cda_toolkit import storage
from harness import datasets
from harness.images import backbones, features, tasks
from harness.images.decoding import ImageFiles
from harness.predict import Classifier
from harness.settings import resolve_settings
from harness.task import ImageSpec

RESNET_FLAGS = f"{IMAGE_FLAGS} --encoder resnet50 --size 32 --steps 1 --out run"
FROZEN_FLAGS = f"{IMAGE_FLAGS} --encoder timm:test_resnet --size 32 --weights w.pth"


@pytest.fixture(scope="module")
def weights():
    """A random ResNet-50 state dict, with torchvision's keys."""
    torch.manual_seed(1)
    return torchvision.models.resnet50(zero_init_residual=True).state_dict()


@pytest.mark.slow
def test_frozen_stages_are_unchanged_and_prediction_needs_no_weights_file(
    run_command, run_failing_command, image_directory, weights
):
    safetensors.torch.save_file(weights, "w.safetensors")
    assert run_command(f"{RESNET_FLAGS} --frozen 3 --weights w.safetensors").status == 0
    state = storage.load_checkpoint(Path("run"))["trainer"]
    names = [name for name in weights if not name.startswith("fc.")]
    changed = [
        name for name in names if not torch.equal(weights[name], state[f"model.encoder.net.{name}"])
    ]
    assert {name.split(".")[0] for name in changed} == {"layer4"}

    Path("w.safetensors").unlink()
    assert run_command("--predict photos/p --out run").out.count("confidence") == 10
    torch.save(weights | {"bn1.bias": weights["bn1.bias"] + 1}, "w.pth")
    message = run_failing_command(f"{RESNET_FLAGS} --frozen 3 --weights w.pth")
    assert "pretrained weights differ" in message


def test_resnet50_matches_torchvision_network_and_normalisation(weights):
    torch.save(weights, "w.pth")
    encoder = backbones.Backbone("resnet50", 224, weights="w.pth")
    reference = torchvision.models.resnet50()
    reference.load_state_dict(weights)
    reference.fc = torch.nn.Identity()
    x = torch.rand(2, 3, 32, 32)
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(encoder.eval()(x), reference.eval()(normalise(x)))
    network_keys = [f"net.{key}" for key in reference.state_dict()]
    assert list(encoder.state_dict()) == ["mean", "std", *network_keys]


def test_backbone_never_falls_back_to_random_weights(
    run_failing_command, image_directory, server, weights, monkeypatch
):
    Path("text.pth").write_text("not weights")
    Path("text.safetensors").write_text("not weights")
    torch.save({"conv1.weight": weights["conv1.weight"]}, "part.pth")
    for name in "missing.pth", "text.pth", "text.safetensors", "part.pth":
        assert name in run_failing_command(f"{RESNET_FLAGS} --weights {name}")

    monkeypatch.setenv("TORCH_HOME", "torch")
    config = timm.models._registry._model_pretrained_cfgs["resnet50.tv2_in1k"]
    monkeypatch.setattr(config, "url", f"{server.url}r.pth")
    assert "pass the file with --weights" in run_failing_command(RESNET_FLAGS)
    assert not Path("run/checkpoint.pt").exists()


def test_unknown_backbone_error_lists_similar_names(run_failing_command):
    flags = f"{IMAGE_FLAGS} --encoder"
    assert "it has resnet18.a1_in1k" in run_failing_command(flags, "timm:resnet18.a9")
    assert "timm has no model nothing" in run_failing_command(flags, "timm:nothing")


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_features_match_timm_preprocessing(name):
    network = save_timm_weights(name)
    settings = resolve_settings(encoder=f"timm:{name}")
    coarse = torch.randint(256, (5, 7, 3), dtype=torch.uint8).numpy()
    image = Image.fromarray(coarse).resize((420, 300), Image.Resampling.BICUBIC)
    image.save("a.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    timm_input = transform(image)[None]
    backbone = backbones.Backbone(settings.encoder, settings.size, weights="w.pth").eval()
    pixels = ImageFiles(["a.png"], tasks.get_image_spec(settings))[torch.arange(1)]
    assert ((pixels / 255 - backbone.mean) / backbone.std - timm_input).abs().max() < 0.04
    actual = backbone.compute_features(pixels)
    torch.testing.assert_close(actual, network(timm_input), atol=0.005, rtol=0)


def test_frozen_features_are_cached_by_image_and_weights(run_command, image_directory, monkeypatch):
    compute_features = backbones.Backbone.compute_features
    batch_sizes = []

    def record_batch_size(backbone, pixels):
        batch_sizes.append(len(pixels))
        return compute_features(backbone, pixels)

    monkeypatch.setattr(backbones.Backbone, "compute_features", record_batch_size)

    def count_computed_images(directory):
        batch_sizes.clear()
        assert run_command(f"{FROZEN_FLAGS} --steps 40 --baseline --out {directory}").status == 0
        return sum(batch_sizes)

    save_timm_weights("test_resnet")
    assert count_computed_images("run") == 40
    (image_directory / "p/00.png").rename(image_directory / "p/renamed.png")
    Image.new("RGB", (9, 9), "red").save(image_directory / "p/01.png")
    assert count_computed_images("again") == 1
    save_timm_weights("test_resnet", seed=1)
    assert count_computed_images("other") == 40

    Path("w.pth").unlink()
    lines = list(Classifier("run", "cpu").predict(image_directory / "z"))
    is_correct = [line["class"] == Path(line["path"]).parent.name for line in lines]
    assert 10 * sum(is_correct) == load_result()["accuracy"] > 50


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_finetune_trains_backbone(run_command, image_directory, name):
    options = {"img_size": 32} if "vit" in name else {}
    network = save_timm_weights(name, **options)
    run_command(f"{FROZEN_FLAGS} --encoder timm:{name} --finetune --steps 2 --out run")
    key, before = next(iter(network.named_parameters()))
    after = storage.load_checkpoint(Path("run"))["trainer"][f"model.encoder.net.{key}"]
    assert 0 < (after - before).abs().max() < 1e-3
    assert run_command("--out run --predict photos/p").out.count("confidence") == 10


def test_weights_file_conversion_matches_timm_loader():
    """DINOv2's published file has a mask token, and position embeddings for 518 pixels."""
    name = "vit_small_patch14_dinov2.lvd142m"
    torch.manual_seed(0)
    state = timm.create_model(name).state_dict() | {"mask_token": torch.zeros(1, 384)}
    torch.save(state, "w.pth")
    expected = timm.create_model(name, True, pretrained_cfg_overlay={"file": "w.pth"}, img_size=224)
    actual = backbones.Backbone(f"timm:{name}", 224, weights="w.pth").net
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("key", ["conv1.1.running_var", "bn1.bias", "layer4.0.conv1.weight"])
def test_weights_file_with_missing_tensor_is_rejected(key):
    state = save_timm_weights("test_resnet").state_dict()
    del state[key]
    torch.save(state, "w.pth")
    with pytest.raises(ValueError, match=f"it lacks {key}"):
        backbones.Backbone("timm:test_resnet", 32, weights="w.pth")


def set_crop(monkeypatch, crop_mode, crop_pct):
    config = timm.models.get_pretrained_cfg("test_resnet")
    changed = replace(config, crop_mode=crop_mode, crop_pct=crop_pct)
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_resnet", changed)


@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_crop_matches_timm_transform(monkeypatch, crop_mode, crop_pct):
    set_crop(monkeypatch, crop_mode, crop_pct)
    config = timm.data.resolve_model_data_config(timm.create_model("test_resnet"))
    transform = timm.data.create_transform(**config | {"input_size": 33}, normalize=False)
    image_spec = tasks.get_image_spec(resolve_settings(encoder="timm:test_resnet", size=33))
    rng = np.random.default_rng(0)
    for height, width in [(240, 320), (33, 33), *rng.integers(12, 200, (20, 2))]:
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save("a.jpg")
        [actual] = ImageFiles(["a.jpg"], image_spec)[torch.arange(1)]
        with Image.open("a.jpg") as image:
            assert torch.equal(actual, transform(image))


def test_large_jpeg_is_within_two_levels_of_timm_transform():
    noise = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((2048, 1536), Image.Resampling.BICUBIC).save("a.jpg", quality=95)
    config = timm.data.resolve_model_data_config(timm.create_model("test_resnet"))
    with Image.open("a.jpg") as image:
        expected = timm.data.create_transform(**config, normalize=False)(image)
    image_spec = tasks.get_image_spec(resolve_settings(encoder="timm:test_resnet"))
    actual = ImageFiles(["a.jpg"], image_spec)[torch.arange(1)]
    assert (actual.int() - expected).abs().max() <= 2


def test_stored_run_resumes_with_its_stored_crop(run_command, image_directory, monkeypatch):
    """Format 3 resized the whole image to a square, unless timm's `crop_mode` was center."""
    save_timm_weights("test_resnet")
    set_crop(monkeypatch, "squash", 0.5)
    flags = f"{FROZEN_FLAGS} --method cda --steps 4 --save-every 0"
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "get_image_spec", lambda _: ImageSpec(3, 32, "BICUBIC"))
        run_command(f"{flags} --out uninterrupted")
        interrupt_after_checkpoint(patch)
        run_command(f"{flags} --out run")
    assert "resuming at step 1" in run_command(f"{flags} --out run").err
    resumed, uninterrupted = (
        run_command(f"--out {directory} --predict photos/p")
        for directory in ("run", "uninterrupted")
    )
    assert resumed.out == uninterrupted.out != ""


def test_hub_name_trains_and_predicts(
    run_command, run_failing_command, image_directory, monkeypatch
):
    network = save_timm_weights("test_resnet", zero_init_last=False)
    Path("hub").mkdir()
    safetensors.torch.save_file(network.state_dict(), "hub/model.safetensors")
    pretrained_config = {"input_size": [3, 24, 24], "crop_pct": 0.9, "crop_mode": "squash"}
    config = {"architecture": "test_resnet", "pretrained_cfg": pretrained_config}
    Path("hub/config.json").write_text(json.dumps(config))
    flags = "--dataset folder --data-dir photos --sources a b --steps 2"
    flags += " --encoder timm:hf-hub:me/net"
    assert "me/net" in run_failing_command(flags)  # the hub is offline in tests

    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: f"hub/{filename}"
    )
    for directory, weights in ("run", ""), ("from-file", "--weights w.pth"):
        assert run_command(f"{flags} {weights} --out {directory}").status == 0
        Path("hub/model.safetensors").unlink(missing_ok=True)
        classifier = Classifier(directory, "cpu")
        image_spec = classifier.fitted.input_spec
        assert (image_spec.size, image_spec.crop_mode) == (24, "squash")
        torch.testing.assert_close(classifier.front.backbone.net.state_dict(), network.state_dict())
        assert len(list(classifier.predict(image_directory / "p"))) == 10


def extract_features():
    settings = resolve_settings(dataset="folder", data_dir="photos", sources=["a", "b"], size=32)
    backbone = backbones.Backbone("timm:test_resnet", 32, weights="w.pth")
    image_task = datasets.load_dataset(settings)
    task = features.extract_features(image_task, backbone)
    return torch.cat([domain.inputs for domain in task.sources + task.probes + task.test_domains])


@pytest.mark.parametrize(
    "value",
    ["zeroblob(length(row))", "substr(row, 5)", "NULL", "7", "(SELECT max(row) FROM features)"],
)
def test_damaged_cache_entry_is_recomputed_and_replaced(image_directory, monkeypatch, value):
    save_timm_weights("test_resnet")
    expected = extract_features()
    [path] = Path("cache").rglob("*.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE features SET row = {value}")
    torch.testing.assert_close(extract_features(), expected, atol=1e-3, rtol=0)
    monkeypatch.delattr(backbones.Backbone, "compute_features")
    extract_features()


@pytest.mark.parametrize("unusable", ["file", "directory"])
def test_unusable_cache_is_skipped_with_one_note(image_directory, capsys, monkeypatch, unusable):
    save_timm_weights("test_resnet")
    expected = extract_features()
    if unusable == "file":
        next(Path("cache").rglob("*.sqlite")).write_text("not a database" * 99)
    else:  # permissions do not stop root, but a file in the path does
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("w.pth").resolve()))
    torch.testing.assert_close(extract_features(), expected)
    assert capsys.readouterr().err.count("note: not caching") == 1
