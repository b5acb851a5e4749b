"""The command line: training runs, the precedence of settings, and error messages."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    EVERY_METHOD,
    IMAGE_FLAGS,
    TABLE_FLAGS,
    load_result,
    needs_cuda,
    save_timm_weights,
    write_emnist,
    write_image,
    write_smallnorb,
)

import cda
from cda_toolkit import storage
from cda_toolkit.messages import Option
from harness import cli, shifts
from harness.arguments import COMMAND_FLAGS, parse_settings
from harness.predict import Classifier
from harness.run import pipeline
from harness.settings import SETTING_FIELDS, get_baseline_settings


@pytest.mark.parametrize("method", EVERY_METHOD)
@pytest.mark.parametrize("dataset", ["smallnorb", "emnist"])
def test_run_prints_scores_and_writes_its_directory(run_command, dataset, method):
    write_dataset = {"smallnorb": write_smallnorb, "emnist": write_emnist}[dataset]
    write_dataset(Path("files"))
    output = run_command(
        f"--dataset {dataset} --data-dir files --method {method} --probes 2 --steps 2 --out run"
    )
    assert output.status == 0
    result = load_result()
    rows = [line.replace("*", "").split() for line in output.out.splitlines()]

    roles = [domain["role"] for domain in result["domains"]]
    assert roles.count("source") == roles.count("probe") == 2 and roles[0] != "source"
    for domain in result["domains"]:
        keys = "accuracy", "balanced_accuracy", "majority_rate"
        scores = [f"{domain[key]:.1f}" for key in keys]
        assert [domain["name"], domain["role"], str(domain["count"]), *scores] in rows
    targets = [domain["accuracy"] for domain in result["domains"] if domain["in_mean"]]
    assert result["accuracy"] == pytest.approx(sum(targets) / len(targets))
    means = [f"{result[key]:.1f}" for key in ("accuracy", "class_mean", "majority_rate")]
    assert ["mean", *means] in rows and ["worst", f"{min(targets):.1f}"] in rows

    assert len(result["revision"]["source"]) == 16
    assert result["config"]["method"] == method and result["seconds"] > 0
    assert not COMMAND_FLAGS.keys() & result["config"].keys()
    assert (result["torch"], result["device"]) == (torch.__version__, "cpu")
    assert result["data"]["origin"] == "not official" and "not the official ones" in output.out
    assert torch.load("run/checkpoint.pt", weights_only=True)["format"] == result["format"] == 8
    with Image.open("run/accuracy.png") as plot:
        assert plot.width > 500


@pytest.mark.slow
def test_demo_is_labelled_synthetic_and_beats_baseline(run_command):
    output = run_command("--steps 400 --out run")
    assert "synthetic" in output.out and "cda against source-only: +" in output.out
    assert load_result()["accuracy"] > load_result("run/source-only")["accuracy"] + 3


def test_seed_determines_weights(run_command, image_directory):
    def train_weights(seed, directory):
        run_command(f"{IMAGE_FLAGS} --steps 3 --seed {seed} --out {directory}")
        return storage.load_checkpoint(Path(directory))["trainer"]["model.encoder.output.0.weight"]

    assert torch.equal(train_weights(1, "first"), train_weights(1, "second"))
    assert not torch.equal(train_weights(1, "first"), train_weights(2, "third"))


def test_flags_override_paper_settings_which_override_defaults():
    settings = parse_settings(["--dataset", "fgnet", "--paper", "--lr", "3"])
    assert {name: getattr(settings, name) for name in cda.PAPER} == cda.PAPER | {"lr": 3}
    assert settings.encoder == "resnet50"
    assert parse_settings(["--dataset", "smallnorb"]).probes == 3
    assert parse_settings(["--dataset", "emnist"]).probes == 8


def test_baseline_uses_its_defaults_unless_overridden():
    assert get_baseline_settings(parse_settings([])) == parse_settings(["--method", "source-only"])
    assert get_baseline_settings(parse_settings(["--weight-decay", "0.7"])).weight_decay == 0.7


def test_table_of_image_paths_defaults_to_cda_and_is_read_once(image_directory):
    lines = ["path,class,period"]
    for period, pattern in enumerate(["a/*/*", "b/*/*", "p/*"]):
        for path in sorted(image_directory.glob(pattern)):
            lines.append(f"{path},{path.parent.name if period < 2 else ''},{period}")
    Path("t.csv").write_text("\n".join(lines))
    read_data = Mock(wraps=pipeline.read_data)
    flags = "--table t.csv --label class --attribute period --size 8 --steps 1 --device cpu"
    cli.main(flags.split(), read_data)
    assert read_data.call_count == 1 and list(Path("runs").glob("table-cda-*"))


def test_help_lists_every_setting(run_command):
    output = run_command("--help")
    assert output.status == 0
    names = *SETTING_FIELDS, *COMMAND_FLAGS, "own_loss", "warps", "reach"
    assert all(Option(name).format_flag() in output.out for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split P9S1", "invalid --split P9S1; choose from P1S1, P2S1"),
        ("--split P1S4", "no value lies below"),
        ("--split P1S2", "would equal P1S1"),
        ("--dataset mnist", "no dataset mnist"),
        ("--method dann", "no method dann"),
        ("--device tpu", "device tpu is not available"),
        ("--device cuda:99", "device cuda:99 is not available"),
        ("--own-loss 1", "--own-loss needs one of these methods: atdoc, "),
        ("--no-warps --method mcc", "--warps needs one of these methods: trajectory"),
        ("--reach 3 --method trajectory", "reach must be a finite number, from 0 to 2"),
        ("--own-loss -1 --method mcc", "own_loss must be"),
        (f"{IMAGE_FLAGS} --method dann", "no method dann"),
        ("--steps 0", "steps must be"),
        ("--steps 1.5", "invalid int value"),
        ("--probes -1", "probes must be"),
        ("--seed 99999999999999999999999", "seed must be"),
        ("--lr nan", "lr must be"),
        ("--lr inf", "lr must be"),
        ("--lr 0,01", "invalid float value"),
        ("--epochs 3", "unrecognized arguments: --epochs"),
        ("--dataset folder", "needs --data-dir"),
        ("--dataset folder --data-dir nowhere", "nowhere is not a directory"),
        ("--dataset faces", "never released"),
        ("--data-dir files", "--data-dir needs a --dataset"),
        ("--sources a b", "--sources needs --dataset faces, fgnet, folder"),
        ("--size 64", "--size needs"),
        ("--weights w.pth", "needs --encoder resnet50"),
        (f"{IMAGE_FLAGS} --split P2S1", "cannot be used with --sources"),
        ("--backtest", "--backtest needs --sources"),
        ("--label gas", "--label needs a --table"),
        ("--table t.csv", "--label COLUMN"),
        ("--predict x.png", "needs --out"),
        ("--write out.csv", "--write needs --predict with one table"),
        ("--probabilities", "--probabilities needs --predict"),
        ("--predict x.png --out nowhere", "nowhere has no checkpoint.pt"),
    ],
)
def test_invalid_flags_give_one_line_error_and_write_nothing(run_failing_command, flags, message):
    assert message in run_failing_command(flags)
    assert list(Path().iterdir()) == []


def test_gpu_without_kernels_gets_install_hint(run_failing_command, monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    assert cli.OLD_GPU_HINT not in run_failing_command("--device tpu")
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    message = run_failing_command("--device cuda")
    assert "device cuda is not available" in message and cli.OLD_GPU_HINT in message


@pytest.mark.parametrize("name", ["--out", "--data-dir"])
def test_directory_flag_rejects_file(run_failing_command, name):
    Path("file").touch()
    assert f"{name} must be a directory" in run_failing_command(f"--dataset smallnorb {name} file")


@pytest.mark.parametrize("steps", [1, 20])
def test_diverged_run_saves_nothing_and_directory_is_reusable(
    run_command, run_failing_command, image_directory, steps
):
    assert "not finite" in run_failing_command(f"{IMAGE_FLAGS} --steps {steps} --lr 1e30 --out run")
    assert not {storage.CHECKPOINT, storage.RESULT} & {path.name for path in Path("run").iterdir()}
    assert run_command(f"{IMAGE_FLAGS} --steps 1 --out run").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "min_accuracy"), [("smallnorb", 65), ("emnist", 30)])
def test_short_run_learns_real_images(run_command, real_data, dataset, min_accuracy):
    output = run_command(
        f"--dataset {dataset} --steps 200 --validate --out run --data-dir", real_data
    )
    assert output.status == 0
    assert load_result()["accuracy"] > min_accuracy


@needs_cuda
def test_gpu_run_predicts_on_cpu(run_command, image_directory):
    assert run_command(f"{IMAGE_FLAGS} --steps 60 --out run --device cuda").status == 0
    assert (load_result()["device"], load_result()["accuracy"]) == ("cuda", 100)
    assert run_command("--predict photos/z/left --out run").out.count('"class": "left"') == 5


@needs_cuda
@pytest.mark.parametrize("method", ["cda", "trajectory"])
@pytest.mark.parametrize(
    ("flags", "backbone"),
    [
        (TABLE_FLAGS, None),
        (IMAGE_FLAGS, None),
        (f"{IMAGE_FLAGS} --encoder timm:test_resnet", "test_resnet"),
        (f"{IMAGE_FLAGS} --encoder timm:test_resnet --finetune", "test_resnet"),
        (f"{IMAGE_FLAGS} --encoder resnet50 --frozen 2", "resnet50"),
    ],
)
def test_gpu_and_cpu_predictions_match_for_every_input_kind(
    run_command, image_directory, table_file, flags, backbone, method
):
    if backbone:
        save_timm_weights(backbone)
        flags += " --size 32 --weights w.pth"
    flags += f" --method {method} --steps 60 --queue-size 16 --baseline"
    assert run_command(f"{flags} --device cuda --out run").status == 0
    assert run_command("--export m.pt2 --device cuda --out run").status == 0
    input_path = "t.csv" if "--table" in flags else "photos/z"
    on_gpu, on_cpu = (
        [line["confidence"] for line in Classifier("run", device).predict(input_path)]
        for device in ("cuda", "cpu")
    )
    assert on_gpu and on_gpu == pytest.approx(on_cpu, abs=0.01)


@needs_cuda
@pytest.mark.parametrize("graph_flag", ["--cuda-graph", "--no-cuda-graph"])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_every_method_runs_on_gpu(run_command, method, graph_flag):
    flags = f"--method {method} --steps 16 --no-baseline --out run --device cuda"
    assert run_command(flags, graph_flag).status == 0
    assert load_result()["device"] == "cuda"


def test_class_mean_drops_when_rare_class_is_misclassified(run_command, image_directory):
    # Domain z gets nine images of class "left", and one of class "right" that looks like them.
    for i in range(1, 5):
        write_image(image_directory / f"z/left/more{i}.png", 0, np.random.default_rng(i))
        (image_directory / f"z/right/{i}.png").unlink()
    write_image(image_directory / "z/right/0.png", 0, np.random.default_rng(9))
    output = run_command(f"{IMAGE_FLAGS} --steps 40 --out run")
    assert (load_result()["accuracy"], load_result()["class_mean"]) == (90, 50)
    assert ["mean", "90.0", "50.0", "90.0"] in map(str.split, output.out.splitlines())


@pytest.mark.parametrize(
    ("method", "name", "expected"), [("v6", "queue_size", 4), ("v7", "penalty", 0)]
)
def test_ablation_records_its_forced_setting(run_command, image_directory, method, name, expected):
    run_command(f"{IMAGE_FLAGS} --method {method} --steps 1 --out run")
    assert load_result()["config"][name] == expected


@pytest.mark.slow
def test_haze_in_probes_keeps_source_accuracy_on_real_images(real_data, capsys):
    def measure_accuracies(method):
        flags = f"haze --method {method} --no-standardize --steps 200 --validate --device cpu"
        shifts.main([*flags.split(), "--data-dir", str(real_data)])
        line = json.loads(capsys.readouterr().out)
        return line["like the sources"], line["like the probes"]

    baseline_clean, baseline_haze = measure_accuracies("source-only")
    adapted_clean, adapted_haze = measure_accuracies("cda")
    assert adapted_clean > baseline_clean - 2
    assert baseline_haze < 35 and adapted_haze > baseline_clean - 5
