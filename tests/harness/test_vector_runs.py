"""Runs of the default method on vectors, and the suite that scores it. All data is synthetic."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import IMAGE_FLAGS, TABLE_FLAGS, load_result, needs_package, save_timm_weights
from table_support import make_domains, make_rotation_sampler

import cda
from cda_toolkit import fitting
from harness import arguments, bridge, registry, table_suite, tables
from harness.predict import Classifier
from harness.run import pipeline
from harness.settings import resolve_settings
from harness.task import Task
from test_cda import parametrize_device


def make_rotating_frame(radius):
    torch.manual_seed(0)
    x, y, domains, values = make_domains(make_rotation_sampler(radius, 2.0))
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    return frame.assign(attribute=values[domains].numpy(), label=y.numpy())


def save_rotating_table(radius):
    """Write t.csv, and return the flags that back-test on it with one source domain."""
    make_rotating_frame(radius).to_csv("t.csv", index=False)
    return "--table t.csv --label label --attribute attribute --sources 0 --backtest"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (TABLE_FLAGS, "trajectory"),
        (f"{TABLE_FLAGS} --embeddings e.npy", "trajectory"),
        (f"{IMAGE_FLAGS} --encoder timm:test_resnet", "trajectory"),
        ("--dataset gas", "trajectory"),
        (f"{TABLE_FLAGS} --method cda", "cda"),
        (f"{TABLE_FLAGS} --paper", "cda"),
        (f"{TABLE_FLAGS} --pull 0.1", "cda"),
        (f"{TABLE_FLAGS} --encoder resnet50", "cda"),
        (IMAGE_FLAGS, "cda"),
        (f"{IMAGE_FLAGS} --encoder timm:test_resnet --finetune", "cda"),
        ("--dataset fgnet --encoder timm:test_resnet", "cda"),
        ("--dataset smallnorb", "cda"),
    ],
)
def test_default_method_depends_on_input(flags, expected):
    assert arguments.parse_settings(flags.split()).method == expected


def test_existing_cda_run_overrides_default_method(run_command, table_file):
    run_command(f"{TABLE_FLAGS} --steps 2 --method cda --out run")
    assert "already trained" in run_command(f"{TABLE_FLAGS} --steps 2 --out run").err


def test_gradual_drift_selects_and_reports_self_training(run_command):
    output = run_command(f"{save_rotating_table(6)} --steps 200 --baseline --out run")
    assert load_result()["curve"].startswith("Chose gradual self-training")
    assert load_result()["curve"] in output.out.splitlines()
    assert load_result()["accuracy"] > load_result("run/source-only")["accuracy"] + 20


@pytest.mark.slow
@pytest.mark.parametrize(("radius", "choice"), [(6, "gradual"), (1, "the supervised model")])
@parametrize_device
def test_selected_model_reloads_predicts_and_exports(run_command, radius, choice, device):
    flags = f"{save_rotating_table(radius)} --steps 40 --device {device} --out run"
    first_output = run_command(flags)
    assert load_result()["curve"].startswith(f"Chose {choice}")
    assert run_command(flags).out == first_output.out
    assert "predictor" in torch.load("run/checkpoint.pt", weights_only=True)

    frame = pd.read_csv("t.csv")
    lines = list(Classifier("run", device).predict(frame))
    is_correct = pd.DataFrame(lines)["class"] == frame.label.astype(str)
    assert 100 * is_correct[frame.attribute > 0].mean() == pytest.approx(load_result()["accuracy"])
    run_command("--out run --export model.pt2")
    program = torch.export.load("model.pt2").module().to(device)
    raw = torch.tensor(frame[[*"abcd", "attribute"]].to_numpy(), device=device)
    confidences = program(raw).amax(1)
    assert confidences.tolist() == pytest.approx([line["confidence"] for line in lines], abs=1e-4)


def test_fully_labelled_table_trains(run_command):
    save_rotating_table(6)
    output = run_command(
        "--table t.csv --label label --attribute attribute --baseline --steps 9 --out run"
    )
    assert output.status == 0 and "there are no unlabelled rows" in output.out


def test_frozen_backbone_run_reports_domain_order(run_command, image_directory):
    save_timm_weights("test_resnet")
    run_command(
        f"{IMAGE_FLAGS} --encoder timm:test_resnet --size 32 --weights w.pth --steps 40 --out run"
    )
    assert sorted(load_result()["order"]) == ["a", "b", "p"] and load_result()["accuracy"] == 100


def test_collect_table_hides_probe_labels_and_limits_size(table_file, monkeypatch):
    task = Task.from_dataset(
        pipeline.read_data(resolve_settings(table="t.csv", label="gas", attribute="date"))
    )
    for probe in task.probes:
        object.__setattr__(probe, "labels", torch.zeros(len(probe.inputs)).long())
    monkeypatch.setattr(fitting, "MAX_TABLE_CELLS", 200)
    monkeypatch.setattr(fitting, "MIN_SAMPLE_SIZE", 1)
    x, y, domains, values = bridge.collect_table(task)
    assert (y == -1).equal(domains >= len(task.sources)) and x.numel() <= 2 * 200
    assert len(domains.unique()) == len(values)


@pytest.mark.slow
@needs_package("lightgbm")
def test_table_suite_scores_each_protocol_and_baseline():
    make_rotating_frame(6).to_parquet("rotation.parquet")
    table_suite.main([".", "--seeds", "0"])
    records = map(json.loads, Path("runs/table-suite.jsonl").read_text().splitlines())
    accuracies = {(record["protocol"], record["method"]): record["accuracy"] for record in records}
    assert len(accuracies) == 13
    assert accuracies["backtest", "trajectory"] > accuracies["backtest", "LightGBM"] + 20
    tables.main(["runs"])
    expected = f"| backtest | trajectory | 1 | {accuracies['backtest', 'trajectory']:.1f} |"
    assert expected in Path("runs/report/table-suite.md").read_text()


class NearestMean(cda.Trainer):
    """A method that uses the hooks `fit_table` and `restore_model`, and takes no step."""

    def fit_table(self, x, y, domains, values):
        means = torch.stack([x[y == label].mean(0) for label in range(self.model.classes)])
        self.model = torch.nn.Linear(*means.T.shape)
        self.model.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
        self.step = self.config.steps

    @staticmethod
    def restore_model(state):
        return torch.nn.Linear(*state["weight"].T.shape)


def test_method_with_fit_table_is_not_replaced_by_the_learner(run_command, table_file, monkeypatch):
    monkeypatch.setitem(registry.discover_methods(), "nearest-mean", NearestMean)
    assert run_command(f"{TABLE_FLAGS} --method nearest-mean --out run").status == 0
    assert isinstance(Classifier("run", "cpu").model.model, torch.nn.Linear)
    assert load_result()["overall"]["accuracy"] > 80
