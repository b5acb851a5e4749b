"""What released documentation shows keeps working: imports and hooks."""

import os
import signal

import pytest
import torch
from support import IMAGE_FLAGS, load_result

import cda
from cda_toolkit import estimator, storage, walk_forward
from harness import predict, registry
from harness.training import loop

RUN_FLAGS = f"{IMAGE_FLAGS} --steps 2 --device cpu"


def test_toolkit_classes_resolve_from_cda():
    from cda import Classifier, DriftClassifier, DriftRegressor, walk_forward_validate

    assert DriftRegressor is estimator.DriftRegressor
    assert walk_forward_validate is walk_forward.walk_forward_validate
    assert (Classifier, DriftClassifier) == (predict.Classifier, estimator.DriftClassifier)
    assert not hasattr(cda, "Missing")


@pytest.mark.parametrize(
    ("base", "weight_decay"), [(cda.Trainer, 0.15), (cda.CDA, 0.15), (cda.SourceOnly, 0.3)]
)
def test_subclass_of_cda_py_gets_default_hooks(
    run_command, image_directory, monkeypatch, base, weight_decay
):
    class Method(base):
        augments = True

        def __init__(self, model, config):
            super().__init__(model, config)
            self.head = self.adopt(torch.nn.Linear(model.features, 1))

        def update(self, s1, s2, t):
            assert not torch.equal(self.augment(s1["x"]), s1["x"])
            return cda.SourceOnly.update(self, s1, s2, t)

        def findings(self, names):
            return super().findings(names) | {"first": names[0]}

    monkeypatch.setitem(registry.discover_methods(), "custom", Method)
    assert run_command(f"{RUN_FLAGS} --method custom --out run").status == 0
    result = load_result()
    assert "first" in result and result["config"]["weight_decay"] == weight_decay
    assert run_command("--out run --predict photos/p").status == 0


def test_update_calls_overrides_of_pull_and_shrink():
    class Method(cda.CDA):
        def pull(self, e_t):
            return tuple(0 * loss for loss in super().pull(e_t))

        def shrink(self, e_s1, e_s2):
            return 0 * super().shrink(e_s1, e_s2)

    trainer = Method(cda.Model(torch.nn.Linear(4, 6), 6, 3), cda.Config(device="cpu"))
    losses = trainer.update(*[{"x": torch.randn(3, 4), "y": torch.arange(3)}] * 3)
    assert [name for name, loss in losses.items() if loss] == ["L_ce"]


def test_sigterm_outside_training_steps_exits_with_130(run_command, image_directory, monkeypatch):
    monkeypatch.setattr(loop, "create_trainer", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    handler = signal.getsignal(signal.SIGTERM)
    output = run_command(RUN_FLAGS)
    assert output.status == 130 and "cda: stopped" in output.err
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("flags", ["", "--out run"])
def test_repeated_run_loads_checkpoint_once(run_command, image_directory, monkeypatch, flags):
    run_command(f"{RUN_FLAGS} {flags}")
    paths = []
    load_checkpoint = storage.load_checkpoint
    monkeypatch.setattr(
        storage, "load_checkpoint", lambda path: paths.append(path) or load_checkpoint(path)
    )
    assert "already trained" in run_command(f"{RUN_FLAGS} {flags}").err
    assert len(paths) == 1
