"""Replaying a CUDA graph gives the same result as eager steps.

Without a GPU, `FakeGraph` replaces the CUDA graph. Like the real one, it records each operator with
its tensors and scalars, changes no state during capture, and replays none of the trainer's Python.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from support import make_tiny_trainer, needs_cuda
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cda
from harness import registry
from harness.settings import resolve_settings
from harness.training.cuda_graph import GraphedUpdate
from methods.trajectory import Curve, flow


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op != torch.ops.aten._local_scalar_dense.default, "a value was read during capture"
        kwargs = kwargs or {}
        outputs = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, captured_outputs in self.calls:
            if op.namespace != "aten" or op.is_view or torch.Tag.inplace_view in op.tags:
                continue
            outputs = tree_leaves(op(*args, **kwargs))
            for captured, output in zip(tree_leaves(captured_outputs), outputs, strict=True):
                if captured is not None and captured.data_ptr() != output.data_ptr():
                    captured.copy_(output.reshape(captured.shape))


def list_state_tensors(trainer):
    return [x for x in tree_leaves(trainer.state_dict()) if isinstance(x, torch.Tensor)]


def patch_cuda_graph(trainer, monkeypatch):
    """Replace the stream and graph API of `torch.cuda`, so that `trainer` is captured on a CPU."""

    @contextmanager
    def capture_graph(graph, stream):
        originals = [tensor.clone() for tensor in list_state_tensors(trainer)]
        with torch.random.fork_rng([]), graph:
            yield
        for tensor, original in zip(list_state_tensors(trainer), originals, strict=True):
            tensor.copy_(original)

    stubs = {
        "Stream": Mock(),
        "current_stream": Mock(),
        "stream": nullcontext,
        "CUDAGraph": FakeGraph,
        "graph": capture_graph,
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("method", registry.discover_methods())
def test_graphed_update_matches_eager_update(method, device, monkeypatch):
    # The images are noise, which has no curve, so trajectory is given a random one.
    curve_state = torch.rand(4, 9) / 4, flow.Flow(torch.randn(2, 5, 5), None)
    monkeypatch.setattr(Curve, "fit", lambda curve, _: curve.set_points(*curve_state))
    overrides = {"device": device, "steps": 10, "queue_size": 18, "lr": 1e-3}
    eager, eager_batches = make_tiny_trainer(method, **overrides)
    graphed, graphed_batches = make_tiny_trainer(method, **overrides)
    if device == "cpu":
        patch_cuda_graph(graphed, monkeypatch)
    graphed.update = Mock(wraps=graphed.update)

    torch.manual_seed(0)
    cda.fit(eager, *eager_batches)
    torch.manual_seed(0)
    cda.fit(graphed, *graphed_batches, update=GraphedUpdate(graphed))

    assert graphed.update.call_count <= 6
    atol = 1e-5 if device == "cpu" else 2e-3
    assert_close(list_state_tensors(graphed), list_state_tensors(eager), atol=atol, rtol=1e-3)
    expected_groups = eager.optimizer.state_dict()["param_groups"]
    assert graphed.optimizer.state_dict()["param_groups"] == expected_groups


def test_capture_defaults_to_on_only_where_declared_safe(monkeypatch):
    assert all(map(registry.is_replayable, registry.discover_methods()))
    monkeypatch.delattr(registry.get_trainer_type("mcc"), "replayable")
    assert not registry.is_replayable("mcc")
    for attributes in {}, {"replayable": True}, {"replayable": False}:
        subclass = type("Custom", (registry.get_trainer_type("v7"),), attributes)
        monkeypatch.setitem(registry.discover_methods(), "custom", subclass)
        assert registry.is_replayable("custom") == attributes.get("replayable", False)
    assert resolve_settings().cuda_graph and resolve_settings(encoder="timm:test_vit").cuda_graph
    assert not resolve_settings(encoder="timm:test_vit", finetune=True).cuda_graph


@needs_cuda
@pytest.mark.parametrize(
    ("flags", "expects_replay"),
    [("", True), ("--no-cuda-graph", False), ("--method mcc", False), ("--device cpu", False)],
)
def test_run_replays_graph_only_when_supported(run_command, monkeypatch, flags, expects_replay):
    replay = Mock()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    monkeypatch.delattr(registry.get_trainer_type("mcc"), "replayable")
    run_command(f"--steps 16 --no-baseline --device cuda {flags}")
    assert replay.called == expects_replay
