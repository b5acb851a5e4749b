"""Tests of cda.py and data.py. They need only those files, pytest and hypothesis.

Run `pytest test_cda.py`. No test reads a real data set, or reaches beyond a loopback server.
"""

import copy
import gzip
import hashlib
import math
import shutil
import struct
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations, islice, product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import cda
import data

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
few_examples = settings(seeded, max_examples=20)
seeds = st.integers(0, 2**31)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_cuda)]
)

configs = st.fixed_dictionaries(
    {
        "smoothing": st.sampled_from([0.0, 0.1]),
        "other_source": st.sampled_from([0.0, 0.3, 0.5]),
        "shrink": st.sampled_from([0.2, 1.0]),
        "pull": st.sampled_from([0.3, 1.5]),
        "penalty": st.sampled_from([0.1, 1.0]),
        "queue_size": st.integers(1, 12),
    }
)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test its own working directory and cache, and allow only loopback downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    urlopen = data.urlopen

    def open_loopback_url(request, **options):
        assert request.host.startswith("127.0.0.1:"), f"a test tried to reach {request.host}"
        return urlopen(request, **options)

    monkeypatch.setattr(data, "urlopen", open_loopback_url)


@st.composite
def draw_logits_and_labels(draw, limit=1e30):
    n, k = draw(st.integers(1, 5)), draw(st.integers(2, 5))
    z = draw(st.lists(st.floats(-limit, limit), min_size=n * k, max_size=n * k))
    h = draw(st.lists(st.integers(0, k - 1), min_size=n, max_size=n))
    return torch.tensor(z).view(n, k), torch.tensor(h)


def make_small_model(inputs=4, features=6, classes=3):
    encoder = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, features))
    return cda.Model(encoder, features, classes, hidden=7)


def make_small_trainer(seed=0, device="cpu", **config):
    torch.manual_seed(seed)
    return cda.CDA(make_small_model(), cda.Config(device=device, **config))


def make_batch(n, device="cpu"):
    return {"x": torch.randn(n, 4).to(device), "y": torch.randint(3, (n,)).to(device)}


def make_loss_inputs(seed, n, m, scale=1.0):
    """Return an adapter, and the features and labels of domains P and Q, of n and m samples."""
    torch.manual_seed(seed)
    p, q = ((scale * torch.randn(k, 6).requires_grad_(), torch.randint(3, (k,))) for k in (n, m))
    return cda.Adapter(features=6, classes=3, hidden=7), p, q


def make_queue(e, h):
    queue = cda.Queue(8, e.shape[1])
    queue.push(e, h)
    return queue


# ---------------------------------------------------------------------------------- non-negativity


@seeded
@given(draw_logits_and_labels(), draw_logits_and_labels())
def test_adversarial_loss_is_finite_and_non_negative(p, q):
    z_p, z_q = p[0].requires_grad_(), q[0].requires_grad_()
    loss = cda.compute_adversarial_loss(cda.agreement(*p), cda.agreement(*q))
    assert 0 <= loss.item() < math.inf
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, [z_p, z_q]))


@seeded
@given(seeds, st.integers(1, 6), st.integers(1, 6), st.sampled_from([1.0, 1e2, 1e4]))
def test_each_loss_is_a_finite_non_negative_scalar(seed, n, m, scale):
    adapter, (e_p, y_p), (e_q, y_q) = make_loss_inputs(seed, n, m, scale)
    h_q = adapter.label(e_q)
    losses = (
        cda.compute_class_loss(adapter, (e_p, y_p), (e_q, y_q), cda.Config()),
        cda.compute_shrink_loss(adapter, e_p, e_q),
        cda.compute_pull_loss(adapter, make_queue(e_p, y_p), e_q, h_q),
        cda.compute_continuity_loss(adapter.auxiliary, e_q, h_q),
    )
    assert all(loss.shape == () and 0 <= loss.item() < math.inf for loss in losses)
    gradients = torch.autograd.grad(sum(losses), list(adapter.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@parametrize_device
@few_examples
@given(seeds, configs, st.sampled_from([1.0, 1e2, 1e4]))
def test_update_losses_are_finite_and_non_negative(device, seed, config, scale):
    trainer = make_small_trainer(seed, device, **config)
    trainer.model.encoder[-1].weight.data *= scale  # saturates all four classifiers
    trainer.reversal_scale.fill_(1)
    for _ in range(2):
        losses = trainer.update(*(make_batch(5, device) for _ in range(3)))
        assert list(losses) == ["L_ce", "L_s", "L_p", "L_gp"]
        assert all(0 <= loss.item() < math.inf for loss in losses.values())


# ---------------------------------------------------------------------------------- queue


@seeded
@given(st.integers(1, 12), st.lists(st.integers(0, 30), max_size=10))
def test_queue_is_fifo_and_returns_only_pushed_detached_rows(size, batch_sizes):
    queue = cda.Queue(size, 2)
    expected = deque(maxlen=size)
    pushed_count = 0
    assert [len(rows) for rows in queue.get_entries()] == [0, 0]
    for n in batch_sizes:
        ids = torch.arange(n) + pushed_count + 1
        e = torch.stack([ids, -ids], 1).float().requires_grad_()
        queue.push(e, ids)
        e.data.zero_()  # the queue keeps a copy
        expected.extend(ids.tolist())
        pushed_count += n
        rows, labels = queue.get_entries()
        assert rows.tolist() == [[i, -i] for i in expected]
        assert labels.tolist() == list(expected)
        assert not rows.requires_grad


# ---------------------------------------------------------------------------------- penalty


def make_smooth_auxiliary(d, k):
    return nn.Sequential(nn.Linear(d, 5), nn.Tanh(), nn.Linear(5, k)).double()


@seeded
@given(seeds, st.integers(1, 5), st.integers(1, 5), st.integers(2, 5))
def test_discrepancy_gradient_matches_per_sample_finite_differences(seed, n, d, k):
    torch.manual_seed(seed)
    auxiliary = make_smooth_auxiliary(d, k)
    e, h = torch.randn(n, d).double(), torch.randint(k, (n,))

    def compute_terms(e):
        return (1 - auxiliary(e).softmax(1)[range(n), h]).log()

    perturbations = 1e-6 * torch.eye(d).double()
    slopes = [(compute_terms(e + v) - compute_terms(e - v)) / v.sum() / 2 for v in perturbations]
    expected = torch.stack(slopes, 1)
    gradient = cda.compute_discrepancy_gradient(auxiliary, e, h)
    penalty = cda.compute_continuity_loss(auxiliary, e, h)
    assert (gradient.shape, penalty.shape) == ((n, d), ())
    assert_close(gradient, expected, atol=1e-7, rtol=0)
    assert penalty.item() == pytest.approx(
        sum((math.hypot(*g) - 1) ** 2 for g in expected.tolist()) / n
    )


@few_examples
@given(seeds)
def test_gradient_penalty_passes_gradcheck(seed):
    torch.manual_seed(seed)
    e, h = torch.randn(4, 3).double(), torch.randint(3, (4,))

    def compute_penalty(w1, w2):
        return cda.compute_continuity_loss(lambda e: (e @ w1).tanh() @ w2, e, h)

    weights = [torch.randn(3, 3).double().requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(compute_penalty, weights)


def test_gradient_penalty_matches_known_value():
    """With logits (e . w, 0) at e = 0, s is 1/2 and the gradient is -w / 2."""
    w = torch.tensor([[6.0, 8.0], [0.0, 2.0], [0.0, 0.0]])  # gradient norms of 5, 1 and 0

    def auxiliary(e):
        return F.pad((e * w).sum(1, keepdim=True), (0, 1))

    loss = cda.compute_continuity_loss(auxiliary, torch.zeros(3, 2), torch.zeros(3).long())
    assert loss.item() == pytest.approx(17 / 3)


@settings(seeded, max_examples=4, phases=[Phase.generate])  # minimising a failure is too slow
@given(seeds)
def test_gradient_penalty_moves_gradient_norms_towards_one(seed):
    def compute_norm_error(penalty, steps):
        torch.manual_seed(seed)
        model = cda.Model(nn.Linear(4, 6), features=6, classes=3, hidden=64)
        trainer = cda.CDA(model, cda.Config(penalty=penalty, lr=0.01, device="cpu"))
        s1, s2, t = make_batch(16), make_batch(16), make_batch(16)
        for _ in range(steps):
            trainer.update(s1, s2, t)
        e = trainer.model.encode(t["x"])
        adapter = trainer.model.adapter1
        norms = cda.compute_discrepancy_gradient(adapter.auxiliary, e, adapter.label(e)).norm(dim=1)
        return (norms - 1).abs().mean()

    unpenalised_error = min(compute_norm_error(0, 80), compute_norm_error(0, 0))
    assert compute_norm_error(10, 80) < 0.5 * unpenalised_error


# ---------------------------------------------------------------------------------- losses


def compute_reference_probability(adapter, e, h=None):
    """s = softmax(F'_j(e))[h], where h defaults to argmax F_j(e).   (N, D) -> (N,)"""
    h = adapter.content(e).argmax(1) if h is None else h
    return adapter.auxiliary(e).softmax(1)[range(len(e)), h]


def compute_reference_adversarial_loss(s_p, s_q):
    """L_j(P, Q), from the probabilities s on each domain."""
    return -s_p.log().mean() - (1 - s_q).log().mean()


def compute_reference_class_loss(classifier, e, y, config):
    """The cross-entropy of one classifier, with the label smoothing `config.smoothing`."""
    log_p = classifier(e).log_softmax(1)
    smoothing = config.smoothing
    return -((1 - smoothing) * log_p[range(len(y)), y] + smoothing * log_p.mean(1)).mean()


def compute_reference_penalty(adapter, e):
    """In closed form, for Linear-ReLU-Linear: d log(1 - s) / dz = s / (1 - s) (p - onehot)."""
    first, _, second = adapter.auxiliary
    p = adapter.auxiliary(e).softmax(1)
    s = compute_reference_probability(adapter, e)[:, None]
    logit_gradient = s / (1 - s) * (p - F.one_hot(adapter.content(e).argmax(1), p.shape[1]))
    feature_gradient = (logit_gradient @ second.weight * (first(e) > 0)) @ first.weight
    return ((torch.linalg.vector_norm(feature_gradient, dim=1) - 1) ** 2).mean()


def assert_same_value_and_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(x, inputs, materialize_grads=True) for x in (actual, expected))
    assert_close(*gradients)


@few_examples
@given(seeds, st.integers(1, 6), st.integers(1, 6), configs)
def test_class_loss_matches_reference(seed, n, m, values):
    adapter, own, other = make_loss_inputs(seed, n, m)
    config = cda.Config(**values)
    on_own = compute_reference_class_loss(adapter.content, *own, config)
    on_other = compute_reference_class_loss(adapter.content, *other, config)
    expected = on_own + config.other_source * (on_other - on_own)
    actual = cda.compute_class_loss(adapter, own, other, config)
    assert_same_value_and_gradients(actual, expected, [own[0], other[0], *adapter.parameters()])


@few_examples
@given(seeds, st.integers(1, 6), st.integers(1, 6))
def test_shrink_loss_matches_reference(seed, n, m):
    adapter, (e_own, _), (e_other, _) = make_loss_inputs(seed, n, m)
    s_own, s_other = (compute_reference_probability(adapter, e) for e in (e_own, e_other))
    expected = compute_reference_adversarial_loss(s_own, s_other)
    actual = cda.compute_shrink_loss(adapter, e_own, e_other)
    assert_same_value_and_gradients(actual, expected, [e_own, e_other, *adapter.parameters()])


@few_examples
@given(seeds, st.integers(1, 6), st.integers(1, 6))
def test_pull_loss_matches_reference_and_keeps_source_fixed(seed, n, m):
    adapter, (e_s, h_s), (e_t, _) = make_loss_inputs(seed, n, m)
    s_source = compute_reference_probability(adapter, e_s.detach(), h_s)
    s_probes = compute_reference_probability(adapter, e_t)
    expected = compute_reference_adversarial_loss(s_source, s_probes)
    actual = cda.compute_pull_loss(adapter, make_queue(e_s, h_s), e_t, adapter.label(e_t))
    assert_same_value_and_gradients(actual, expected, [e_s, e_t, *adapter.parameters()])


@few_examples
@given(seeds, st.integers(1, 6))
def test_continuity_loss_matches_reference_and_trains_only_auxiliary(seed, n):
    adapter, _, (e_t, _) = make_loss_inputs(seed, 1, n)
    expected = compute_reference_penalty(adapter, e_t.detach())
    actual = cda.compute_continuity_loss(adapter.auxiliary, e_t, adapter.label(e_t))
    assert_same_value_and_gradients(actual, expected, [e_t, *adapter.parameters()])


@seeded
@given(draw_logits_and_labels(limit=8))
def test_agreement_equals_softmax_log_odds(example):
    z, h = example
    s = z.double().softmax(1)[range(len(h)), h]
    assert_close(cda.agreement(z, h), (s / (1 - s)).log().float(), atol=1e-5, rtol=1e-5)


def test_adversarial_loss_matches_known_value():
    z = torch.tensor([[2.0, 1.0, 1.0]]).log()  # softmax: 0.5, 0.25, 0.25
    p, q = cda.agreement(z, torch.tensor([0])), cda.agreement(z, torch.tensor([1]))
    assert cda.compute_adversarial_loss(p, q).item() == pytest.approx(
        -math.log(0.5) - math.log(0.75)
    )


def test_adversarial_loss_and_gradient_are_exact_on_saturated_logits():
    z = torch.tensor([[200.0, 0.0]], requires_grad=True)  # 1 - softmax is 0 in float32
    loss = cda.compute_adversarial_loss(torch.tensor([500.0]), cda.agreement(z, torch.tensor([0])))
    assert loss.item() == 200
    assert torch.autograd.grad(loss, z)[0].tolist() == [[1, -1]]


@few_examples
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5), seeds)
def test_discrepancy_at_optimum_equals_2_js_minus_log_4(counts, seed):
    torch.manual_seed(seed)
    counts_p, counts_q = torch.tensor(counts).T
    samples_p, samples_q = torch.repeat_interleave(counts_p), torch.repeat_interleave(counts_q)
    h = torch.randint(3, (len(counts),))
    # Free logits for each point can represent any F'.
    logits = torch.randn(len(counts), 3, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        log_odds = cda.agreement(logits, h)
        value = cda.compute_adversarial_loss(log_odds[samples_p], log_odds[samples_q])
        value.backward()
        return value

    optimizer.step(compute_loss)
    p, q = counts_p.double() / counts_p.sum(), counts_q.double() / counts_q.sum()
    js = sum((r * (2 * r / (p + q)).log()).sum() for r in (p, q)).item() / 2
    assert -compute_loss().item() == pytest.approx(2 * js - math.log(4), abs=1e-6)
    assert_close(cda.agreement(logits, h).sigmoid(), p / (p + q), atol=1e-3, rtol=0)


@seeded
@given(seeds, st.floats(0, 10))
def test_reverse_keeps_value_and_negates_gradient(seed, strength):
    torch.manual_seed(seed)
    e = torch.randn(3, 4, requires_grad=True)
    upstream = torch.randn(3, 4)
    reversed_e = cda.reverse(e, strength)
    assert torch.equal(reversed_e, e)
    assert_close(torch.autograd.grad(reversed_e, e, upstream)[0], -strength * upstream)


@pytest.mark.parametrize(("magnitude", "decay"), [(0.0, 1), (2.0, 1), (4.0, 1 / 16), (1e30, 0)])
def test_reverse_decays_on_large_features(magnitude, decay):
    e = torch.full((3, 4), magnitude, requires_grad=True)
    (gradient,) = torch.autograd.grad(cda.reverse(e, 1.0).sum(), e)
    assert_close(gradient, torch.full((3, 4), -1.0 * decay))


# ---------------------------------------------------------------------------------- steps
# The reference update uses neither gradient reversal nor log-odds. It backpropagates a separate
# objective into each module.

step_sizes = st.lists(st.tuples(*[st.integers(1, 6)] * 3), min_size=1, max_size=3)  # of S1, S2, T


def run_reference_optimizer_step(optimizer, objectives):
    optimizer.zero_grad()
    for module, loss in objectives:
        loss.backward(inputs=list(module.parameters()), retain_graph=True)
    optimizer.step()


def run_reference_shrink_step(model, optimizer, queues, s1, s2, config, reversal_scale):
    a1, a2 = model.adapter1, model.adapter2
    e1, e2 = model.encoder(s1["x"]), model.encoder(s2["x"])
    y1, y2 = s1["y"], s2["y"]
    f1_on_s1 = compute_reference_class_loss(a1.content, e1, y1, config)
    f2_on_s2 = compute_reference_class_loss(a2.content, e2, y2, config)
    f1_on_s2 = compute_reference_class_loss(a1.content, e2, y2, config)
    f2_on_s1 = compute_reference_class_loss(a2.content, e1, y1, config)
    same_source, cross_source = f1_on_s1 + f2_on_s2, f1_on_s2 + f2_on_s1
    l_ce = (1 - config.other_source) * same_source + config.other_source * cross_source
    l_1 = compute_reference_adversarial_loss(
        compute_reference_probability(a1, e1), compute_reference_probability(a1, e2)
    )
    l_2 = compute_reference_adversarial_loss(
        compute_reference_probability(a2, e2), compute_reference_probability(a2, e1)
    )
    l_s = l_1 + l_2
    for queue, adapter, e in (queues[0], a1, e1), (queues[1], a2, e2):
        queue.extend(zip(e.detach(), adapter.content(e).argmax(1), strict=True))
    objectives = [(a.content, l_ce) for a in (a1, a2)] + [(a.auxiliary, l_s) for a in (a1, a2)]
    objectives.append((model.encoder, l_ce - config.shrink * reversal_scale * l_s))
    run_reference_optimizer_step(optimizer, objectives)
    return {"L_ce": l_ce, "L_s": l_s}


def run_reference_pull_step(model, optimizer, queues, t, config, reversal_scale):
    adapters = model.adapter1, model.adapter2
    e = model.encoder(t["x"])
    l_p = l_gp = 0
    for adapter, queue in zip(adapters, queues, strict=True):
        rows, labels = map(torch.stack, zip(*queue, strict=True))
        s_queue = compute_reference_probability(adapter, rows, labels)
        s_t = compute_reference_probability(adapter, e)
        l_p = l_p + compute_reference_adversarial_loss(s_queue, s_t)
        l_gp = l_gp + compute_reference_penalty(adapter, e)
    objectives = [(a.auxiliary, l_p + config.penalty * l_gp) for a in adapters]
    objectives.append((model.encoder, -config.pull * reversal_scale * l_p))
    run_reference_optimizer_step(optimizer, objectives)
    return {"L_p": l_p, "L_gp": l_gp}


def assert_matches_reference_updates(trainer, make_optimizer, sizes, atol):
    config, device = trainer.config, trainer.device
    model = copy.deepcopy(trainer.model)
    optimizer = make_optimizer(model)
    queues = [deque(maxlen=config.queue_size) for _ in range(2)]
    trainer.reversal_scale.fill_(0.7)
    for n1, n2, m in sizes:
        s1, s2, t = make_batch(n1, device), make_batch(n2, device), make_batch(m, device)
        expected = run_reference_shrink_step(model, optimizer, queues, s1, s2, config, 0.7)
        assert_close(trainer.shrink_step(s1, s2), expected, atol=atol, rtol=1e-4)
        assert_close(trainer.model.state_dict(), model.state_dict(), atol=atol, rtol=0)
        expected = run_reference_pull_step(model, optimizer, queues, t, config, 0.7)
        assert_close(trainer.pull_step(t), expected, atol=atol, rtol=1e-4)
        assert_close(trainer.model.state_dict(), model.state_dict(), atol=atol, rtol=0)


@parametrize_device
@settings(seeded, max_examples=40)
@given(seeds, configs, step_sizes)
def test_each_step_matches_reference_update(device, seed, config, sizes):
    def create_sgd(model):  # unlike Adam's, its step depends on the gradient's magnitude
        return torch.optim.SGD(model.parameters(), lr=0.1)

    trainer = make_small_trainer(seed, device, **config)
    trainer.optimizer = create_sgd(trainer.model)
    assert_matches_reference_updates(trainer, create_sgd, sizes, atol=1e-5)


@parametrize_device
def test_paper_config_matches_reference_update_with_adam(device):
    trainer = make_small_trainer(0, device, **cda.PAPER)
    trainer.schedule()
    assert_matches_reference_updates(
        trainer, lambda model: torch.optim.Adam(model.parameters(), 1e-4), [(8, 8, 8)] * 5, 2e-6
    )


@parametrize_device
@few_examples
@given(seeds, configs)
def test_each_step_changes_only_specified_modules(device, seed, config):
    trainer = make_small_trainer(seed, device, **config)
    model = trainer.model
    modules = {
        "E": model.encoder,
        "F1": model.adapter1.content,
        "F2": model.adapter2.content,
        "F1'": model.adapter1.auxiliary,
        "F2'": model.adapter2.auxiliary,
    }

    def take_snapshot():
        weights = {
            name: nn.utils.parameters_to_vector(module.parameters())
            for name, module in modules.items()
        }
        return weights | {"Q1": trainer.queue1.e.clone(), "Q2": trainer.queue2.e.clone()}

    def find_changed_names(step, *inputs):
        before = take_snapshot()
        step(*inputs)
        after = take_snapshot()
        return {name for name in before if not torch.equal(after[name], before[name])}

    trainer.reversal_scale.fill_(1)
    for _ in range(2):  # in the second iteration, Adam's momentum could move an unused module
        s1, s2, t = (make_batch(5, device) for _ in range(3))
        assert find_changed_names(trainer.shrink_step, s1, s2) == {*modules, "Q1", "Q2"}
        assert find_changed_names(trainer.pull_step, t) == {"E", "F1'", "F2'"}


@few_examples
@given(st.integers(40, 400))
def test_schedule_scales_with_step_count(steps):
    trainer = make_small_trainer(steps=steps, lr=1.0)
    rates, reversal_scales = [], []
    for trainer.step in range(steps):
        trainer.schedule()
        rates.append(float(trainer.optimizer.param_groups[0]["lr"]))
        reversal_scales.append(trainer.reversal_scale.item())
    peak = rates.index(max(rates))
    assert abs(peak - steps / 20) <= 1 and 0.95 < rates[peak] <= 1 and 0 < rates[-1] < 0.02
    assert rates[:peak] == sorted(rates[:peak]) and rates[peak:] == sorted(rates[peak:])[::-1]
    assert reversal_scales == sorted(reversal_scales)
    assert reversal_scales[0] == 0 and 0.99 < reversal_scales[-1] <= 1


@parametrize_device
@few_examples
@given(seeds, st.integers(0, 4))
def test_trainer_resumes_from_state_dict(device, seed, steps):
    first, second = (make_small_trainer(s, device, queue_size=7) for s in (seed, seed + 1))
    inputs = [make_batch(2, device) for _ in range(3)]
    for first.step in range(steps):
        first.schedule()
        first.update(*inputs)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for trainer in first, second:
        trainer.schedule()
        trainer.update(*inputs)
    tolerances = {"atol": 0, "rtol": 0} if device == "cpu" else {}
    assert_close(second.model.state_dict(), first.model.state_dict(), **tolerances)


# ---------------------------------------------------------------------------------- BatchNorm


def make_stripes(n, transform=lambda x: x):
    """Return n synthetic images and their labels. In class y, row 2 y + 1 is slightly brighter."""
    y = torch.randint(3, (n,))
    x = 0.3 * torch.rand(n, 3, 6, 6) + 0.15 * F.one_hot(2 * y + 1, 6)[:, None, :, None]
    return transform(x), y


CORRUPTIONS = {
    "haze": lambda x: 0.2 * x + 0.8,
    "dark": lambda x: 0.2 * x,
    "colour": lambda x: 0.2 * x + torch.tensor([0.8, 0, 0.4]).view(3, 1, 1),
}


def make_custom_model():
    stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
    head = nn.Sequential(nn.Flatten(), nn.Linear(216, 8), nn.BatchNorm1d(8), nn.ReLU())
    return cda.Model(nn.Sequential(stem, nn.Dropout(0.1), head), features=8, classes=3, hidden=16)


def fit_on_stripes(probe_transform=CORRUPTIONS["haze"], steps=60, device="cpu", model=None):
    torch.manual_seed(0)
    config = cda.Config(steps=steps, batch_size=16, lr=0.02, device=device, bf16=False)
    trainer = cda.CDA(model or make_custom_model(), config)
    return cda.fit(
        trainer, make_stripes(200), make_stripes(200), make_stripes(200, probe_transform)[0]
    )


def compute_accuracy(model, x, y):
    return (cda.predict(model, x).argmax(1) == y).float().mean().item()


@pytest.fixture(scope="module")
def haze_model():
    return fit_on_stripes()


def make_mixed_images(n):
    """Return n source images and n images with haze, shuffled."""
    x = torch.cat([make_stripes(n)[0], make_stripes(n, CORRUPTIONS["haze"])[0]])
    return x[torch.randperm(2 * n)]


@parametrize_device
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_router_keeps_source_accuracy_with_corrupted_probes(device, corruption):
    model = fit_on_stripes(CORRUPTIONS[corruption], device=device)
    assert compute_accuracy(model, *make_stripes(500)) > 0.98
    assert compute_accuracy(model, *make_stripes(500, CORRUPTIONS[corruption])) > 0.95


def test_router_keeps_source_accuracy_with_single_class_probes():
    model = fit_on_stripes(lambda x: x[x.mean((1, 3)).argmax(1) == 1])
    assert compute_accuracy(model, *make_stripes(500)) > 0.98


def test_calibrate_gives_sources_and_probes_their_exact_statistics():
    torch.manual_seed(0)
    model = cda.Model(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)), 4, 3)
    source, probes = torch.randn(4000, 4), 9 + 0.2 * torch.randn(2000, 4)
    model(source)
    cda.calibrate(model, [({"x": source[:2000]}, {"x": source[2000:]}, {"x": probes})])
    for x in source, probes:
        error = (model.eval().encode(x) - (x - x.mean(0)) / x.std(0)).abs()
        assert error.max() < 0.01
    assert model.encoder[0].momentum == 0.1


@few_examples
@given(seeds, st.integers(1, 9))
def test_prediction_is_independent_of_batch(haze_model, seed, batch_size):
    torch.manual_seed(seed)
    x = make_mixed_images(6)
    expected = torch.cat([haze_model(sample[None]).softmax(1) for sample in x])
    assert_close(cda.predict(haze_model, x, batch_size), expected)


def test_prediction_is_thread_safe(haze_model):
    inputs = [make_mixed_images(8) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(haze_model, inputs)), list(map(haze_model, inputs)))


def test_load_state_dict_sets_or_clears_router(haze_model):
    x = make_mixed_images(8)
    model, uncalibrated = make_custom_model().eval(), make_custom_model().eval()
    for other in haze_model, uncalibrated:
        model.load_state_dict(other.state_dict())
        assert torch.equal(model(x), other(x))
    assert not any("router" in name for name in uncalibrated.state_dict())


def test_model_exports_with_dynamic_batch_size(haze_model):
    shapes = {"x": {0: torch.export.Dim("batch", max=999)}}
    exported = torch.export.export(
        haze_model, (make_mixed_images(2),), dynamic_shapes=shapes, strict=False
    )
    x = make_mixed_images(7)
    assert_close(exported.module()(x), haze_model(x))


def test_fit_needs_no_more_batches_than_steps():
    trainer = cda.CDA(make_custom_model(), cda.Config(steps=3))
    model = cda.fit(trainer, *((make_stripes(8) for _ in range(3)) for _ in range(3)))
    assert trainer.step == 3 and model.router.scale is not None


@few_examples
@given(st.booleans(), st.booleans(), st.booleans(), st.integers(1, 3))
def test_fit_changes_only_unfrozen_modules(is_stem_frozen, is_head_frozen, in_eval, steps):
    model = make_custom_model().train(not in_eval)
    parts = {model.encoder[0]: is_stem_frozen, model.encoder[2]: is_head_frozen}
    for part, is_frozen in parts.items():
        part.requires_grad_(not is_frozen)
    before = {part: copy.deepcopy(part.state_dict()) for part in parts}
    fit_on_stripes(steps=steps, model=model).train()
    cda.predict(model, make_mixed_images(2))
    for part, is_frozen in parts.items():
        assert {module.training for module in part.modules()} == {not is_frozen}
        after = part.state_dict()
        assert {torch.equal(after[name], before[part][name]) for name in after} == {is_frozen}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "track_running_stats=True"),
        (lambda: torch.jit.script(nn.BatchNorm1d(4)), "TorchScript"),
        (lambda: nn.InstanceNorm1d(4, track_running_stats=True), "running statistics"),
    ],
)
def test_fit_rejects_unsupported_normalization_layer(make_layer, message):
    model = cda.Model(nn.Sequential(make_layer()), 4, 3)
    with pytest.raises(ValueError, match=f"encoder.0 .*{message}"):
        cda.fit(cda.CDA(model, cda.Config()), (X, Y), (X, Y), X)


# ---------------------------------------------------------------------------------- input


@few_examples
@given(st.sampled_from([1, 3]), st.integers(8, 40))
def test_encoder_accepts_any_size_and_standardizes_images(channels, size):
    torch.manual_seed(size)
    encoder = cda.Encoder(channels, size, widths=(4, 4, 4), features=5, standardize=True)
    x = torch.rand(6, channels, size, size)
    assert sum(isinstance(m, nn.Conv2d | nn.Linear) for m in encoder.modules()) == 4
    assert encoder(x).shape == (6, 5)
    assert_close(encoder(2 * x + 1), encoder(x), atol=1e-2, rtol=0)


@parametrize_device
@few_examples
@given(seeds, st.integers(1, 9))
def test_predict_averages_both_classifiers_at_any_batch_size(device, seed, batch_size):
    model = make_small_trainer(seed, device).model
    x = torch.randn(7, 4)
    e = model.encoder(x.to(device))
    expected = ((model.adapter1.content(e) + model.adapter2.content(e)) / 2).softmax(1)
    assert_close(cda.predict(model, x.double(), batch_size), expected.cpu())
    assert model.training  # the mode is restored, so `predict` can be called during `fit`


def make_blobs(n, drift):
    """Return x (n, 4) and y (n,) of three Gaussian classes. `drift` shifts the last column."""
    y = torch.arange(n) % 3
    return 4 * F.one_hot(y, 4) + torch.tensor([0, 0, 0, drift]) + torch.randn(n, 4) / 2, y


def make_loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=16, shuffle=True)


DATA_FORMATS = {
    "tensors": lambda *tensors: tensors if len(tensors) > 1 else tensors[0],
    "NumPy dtypes": lambda x, *y: (x.double(), *(labels.int() for labels in y)),
    "unshuffled loaders": lambda *tensors: DataLoader(
        TensorDataset(*(t[tensors[0].argmax(1).argsort()] for t in tensors)), batch_size=8
    ),
    "float labels, and inputs that require a gradient": lambda x, *y: (
        2 * (x / 2).requires_grad_(),
        *(labels.float() for labels in y),
    ),
    "loaders with a last batch of one sample": make_loader,
    "data sets": TensorDataset,
    "lists of batches": lambda *tensors: list(zip(*(t.split(11) for t in tensors), strict=True)),
    "dicts": lambda *tensors: [dict(zip("xy", tensors, strict=False))],
}


@parametrize_device
@pytest.mark.parametrize("data_format", DATA_FORMATS)
def test_fit_learns_from_each_data_format(device, data_format):
    torch.manual_seed(0)
    model = cda.Model(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), features=8, classes=3)
    trainer = cda.CDA(model, cda.Config(steps=60, lr=0.01, device=device))
    convert = DATA_FORMATS[data_format]
    sources = convert(*make_blobs(33, -1)), convert(*make_blobs(33, 1))
    cda.fit(trainer, *sources, convert(make_blobs(33, 0)[0]))
    x, y = make_blobs(90, 0.5)
    assert trainer.step == 60
    assert (cda.predict(model, x).argmax(1) == y).float().mean() > 0.95


def test_fit_keeps_memory_format_of_custom_encoder():
    class ViewEncoder(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)  # fails on channels-last

    source = torch.rand(4, 3, 4, 4), torch.arange(4) % 2
    trainer = cda.CDA(cda.Model(ViewEncoder(3, 2, 3), 8, 2), cda.Config(steps=2))
    assert cda.predict(cda.fit(trainer, source, source, source[0]), source[0]).shape == (4, 2)


def test_fit_drops_labels_of_probe_loader():
    trainer = make_small_trainer(steps=1)
    probe_fields = []
    trainer.update = lambda s1, s2, t: probe_fields.append(set(t)) or {}
    cda.fit(trainer, make_blobs(9, 0), make_blobs(9, 0), make_loader(*make_blobs(9, 0)))
    assert probe_fields == [{"x"}]


X, Y = torch.ones(6, 4), torch.arange(6) % 3


@pytest.mark.parametrize(
    ("source", "probes", "message"),
    [
        ((X, Y), (), "probes yielded no batch at step 1 of 3"),
        ((X, Y), iter([X]), "step 2 of 3: it is empty or an exhausted iterator"),
        ((X, Y), (X, X), r"expected x; got tensors of lengths \[6, 6\]"),
        ((X, Y), X[:0], "empty"),
        ((X, Y[:5]), X, r"lengths \[6, 5\]"),
        (X, X, "expected x and y"),
        ([X], X, "each batch needs x and y"),
        ([{"image": X, "y": Y}], X, "each batch needs x and y"),
        ((X, Y[:, None]), X, r"got shape \(6, 1\)"),
        ((X, F.one_hot(Y)), X, r"got shape \(6, 3\)"),
        ([(X, F.one_hot(Y) * 0.9)], X, r"got shape \(6, 3\)"),
        (TensorDataset(X), X, "each batch needs x and y"),
        ((X, ["a"] * 6), X, "arrays of numbers, not list"),
        ((X, Y / 2), X, "whole numbers from 0 to 2; got 0.5"),
        ([(X, Y), (X, Y / 2)], X, "whole numbers from 0 to 2; got 0.5"),
        ((X, Y + 1), X, "from 0 to 2; got 3"),
        ((X, Y - 1), X, "from 0 to 2; got -1"),
        ((X, Y * math.nan), X, "got nan"),
        (DataLoader(TensorDataset(X, Y)), X, "batch_size"),
        ((X, Y), DataLoader(X), "batch_size"),
        ((X, Y), X.byte(), r"torch.uint8 of shape \(128, 4\)"),
        ((X, Y), X[:, :3], r"of shape \(128, 3\)"),
        ((X, Y), [DataLoader(X), DataLoader(X)], "each batch needs x,"),
    ],
)
def test_fit_rejects_invalid_data(source, probes, message):
    with pytest.raises(ValueError, match=message):
        cda.fit(make_small_trainer(steps=3), source, (X, Y), probes)


def test_fit_raises_on_non_finite_loss():
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        cda.fit(make_small_trainer(steps=5), (X, Y), (X, Y), X * math.nan)


def test_model_rejects_wrong_feature_or_class_count():
    with pytest.raises(ValueError, match=r"returned \(6, 4\); expected .* \(6, 5\)"):
        cda.Model(nn.Identity(), features=5, classes=3)(X)
    with pytest.raises(ValueError, match="two classes"):
        cda.Model(nn.Identity(), features=4, classes=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 20.5),
        ("steps", "20"),
        ("queue_size", 7.5),
        ("anneal", "False"),
        ("batch_size", 1),
        ("lr", -1),
        ("lr", math.nan),
        ("pull", math.inf),
        ("smoothing", 0.6),
    ],
)
def test_config_rejects_invalid_value(name, value):
    with pytest.raises(ValueError, match=name):
        cda.Config(**{name: value})


def test_config_accepts_integral_float_as_count():
    trainer = make_small_trainer(steps=2e0, batch_size=4.0, queue_size=1e1)
    cda.fit(trainer, (X, Y), (X, Y), X)
    assert trainer.step == 2


@pytest.mark.parametrize("get_module", [lambda model: model, lambda model: model.encoder[0]])
def test_fit_restores_training_mode_after_report(get_module):
    trainer = make_small_trainer(steps=4)
    modes = []
    trainer.model.encoder[0].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    model = cda.fit(trainer, (X, Y), (X, Y), X, report=lambda _: get_module(trainer.model).eval())
    assert modes == [True] * 8 and not model.training


@few_examples
@given(st.integers(1, 9), st.booleans(), st.booleans())
def test_predict_returns_all_loader_samples_in_order(batch_size, shuffle, drop_last):
    model = make_small_model()
    dataset = TensorDataset(*make_blobs(7, 0))
    expected = cda.predict(model, dataset.tensors[0])
    assert_close(cda.predict(model, dataset, batch_size), expected)
    loader = DataLoader(dataset, batch_size, shuffle=shuffle, drop_last=drop_last)
    assert_close(cda.predict(model, loader), expected)
    with pytest.raises(ValueError, match="may reorder"):
        cda.predict(model, DataLoader(dataset, batch_size, sampler=[2, 0, 1]))


def test_fit_and_predict_accept_numpy_arrays():
    trainer = make_small_trainer(steps=60, lr=0.01)
    x, y = make_blobs(90, 0)
    arrays = x.double().numpy()[::-1], y.byte().numpy()[::-1]
    model = cda.fit(trainer, arrays, [arrays], arrays[0])
    assert (cda.predict(model, x.numpy()).argmax(1) == y).float().mean() > 0.95
    with pytest.raises(ValueError, match="numbers, not <U"):
        cda.fit(make_small_trainer(), (x, y.numpy().astype(str)), (x, y), x)


def test_predict_rejects_invalid_input():
    model = make_small_model()
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match=r"torch\.uint8"):
        cda.predict(model, x.byte())
    x[1, 2] = math.nan
    with pytest.raises(FloatingPointError, match=r"x\[1\] is not finite"):
        cda.predict(model, x)
    assert model.training


@few_examples
@given(seeds, st.integers(2, 9), st.sampled_from([2, 8, 64]), st.sampled_from([1, 30]))
def test_fit_rejects_sorted_batches_and_accepts_shuffled_batches(seed, classes, batch_size, skew):
    torch.manual_seed(seed)
    y = torch.cat([torch.arange(128 * classes) % classes, torch.zeros(128 * skew).long()])

    def fit_on_labels(y):
        source = [(torch.ones(batch_size, 4), labels) for labels in y.split(batch_size)]
        config = cda.Config(steps=len(source), device="cpu")
        trainer = cda.CDA(make_small_model(classes=classes), config)
        trainer.update = lambda *_: {}
        cda.fit(trainer, source, iter(source), X)

    fit_on_labels(y[torch.randperm(len(y))])
    with pytest.raises(ValueError, match="shuffle"):
        fit_on_labels(y.sort().values)


def test_fit_rejects_run_that_sees_one_class():
    source = [(X, 0 * Y)] * 20 + [(X, 0 * Y + 1)] * 20
    with pytest.raises(ValueError, match="shuffle"):
        cda.fit(make_small_trainer(steps=15), source, source, X)


@pytest.mark.parametrize("scales", [[1, 1, 1, 1e4], [1e-4, 1, 1, 1], [1e6] * 4, [1e-6] * 4])
def test_fit_rejects_unscaled_columns_unless_encoder_scales_them(scales):
    torch.manual_seed(0)
    x, y = make_blobs(90, 0)
    x = x * torch.tensor(scales)
    with pytest.raises(ValueError, match="standardise"):
        cda.fit(make_small_trainer(), (x, y), (x, y), x)
    encoder = nn.Sequential(nn.BatchNorm1d(4, eps=1e-20), nn.Linear(4, 8))
    model = cda.fit(cda.CDA(cda.Model(encoder, 8, 3), cda.Config(steps=60)), (x, y), (x, y), x)
    assert (cda.predict(model, x).argmax(1) == y).float().mean() > 0.95


def test_fit_rejects_finished_trainer():
    trainer = make_small_trainer(steps=2)
    cda.fit(trainer, (X, Y), (X, Y), X)
    with pytest.raises(ValueError, match="finished its 2 steps"):
        cda.fit(trainer, (X, Y), (X, Y), X)


def test_schedule_keeps_per_group_learning_rates_after_resume():
    first, second = make_small_trainer(steps=100), make_small_trainer(steps=100)
    for trainer in first, second:
        encoder, adapter = trainer.model.encoder, trainer.model.adapter1
        groups = [{"params": encoder.parameters(), "lr": 1e-4}, {"params": adapter.parameters()}]
        trainer.optimizer = torch.optim.AdamW(groups, lr=1e-2)
    for first.step in range(50):
        first.schedule()
    second.load_state_dict(first.state_dict())
    second.schedule()
    rates = [group["lr"] for group in second.optimizer.param_groups]
    assert rates == pytest.approx([1e-4 * 0.505 / 0.95, 1e-2 * 0.505 / 0.95])


@pytest.mark.parametrize("device", [torch.device("cpu"), "cpu:0", "meta"])
def test_trainer_accepts_any_torch_device(device):
    assert make_small_trainer(device=device).device == torch.device(device)


def test_select_device_reports_gpu_without_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    with pytest.raises(ValueError, match=r"device cuda is not available .*no kernel image"):
        cda.select_device("cuda")


def test_trainer_uses_float32_without_cpu_capabilities_api(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert not make_small_trainer().bf16


# ---------------------------------------------------------------------------------- devices


def make_image_trainer(device):
    torch.manual_seed(0)
    model = cda.Model(cda.Encoder(size=12, widths=(4, 4, 4), features=6), 6, 3)
    images = {"x": torch.rand(4, 1, 12, 12).to(device), "y": torch.arange(4).to(device) % 3}
    return cda.CDA(model, cda.Config(device=device)), images


@parametrize_device
def test_bf16_applies_only_to_image_encoder(device):
    trainer, images = make_image_trainer(device)
    vector_trainer = make_small_trainer(0, device)
    dtypes = {}
    trainer.bf16 = vector_trainer.bf16 = trainer.bf16 or device == "cpu"  # a CPU can emulate it
    hooked_modules = (
        trainer.model.encoder,
        trainer.model.adapter1.auxiliary[1],
        vector_trainer.model.encoder,
    )
    for i, module in enumerate(hooked_modules):
        module.register_forward_hook(lambda _, __, out, i=i: dtypes.update({i: out.dtype}))
    trainer.update(images, images, images)
    vector_trainer.update(*(make_batch(2, device) for _ in range(3)))
    encoder_dtype = torch.bfloat16 if trainer.bf16 else torch.float32
    assert dtypes == {0: encoder_dtype, 1: torch.float32, 2: torch.float32}


@parametrize_device
def test_long_queue_in_bf16_approximates_loss_and_keeps_penalty_exact(device):
    trainer = make_small_trainer(0, device, queue_size=5000)
    trainer.update(*(make_batch(5000, device) for _ in range(3)))
    e_t = torch.randn(9, 6).to(device)
    losses = {}
    for bf16 in False, True:
        trainer.bf16 = bf16
        losses[bf16] = trainer.pull(e_t)
    (l_p, l_gp), (bf16_l_p, bf16_l_gp) = losses.values()
    assert_close(bf16_l_p, l_p, rtol=0.01, atol=0)  # this also checks that the dtype is float32
    assert bf16_l_p != l_p and bf16_l_gp == l_gp


def test_update_reads_no_tensor_value():
    """Meta tensors have no values, so an operation that would synchronise a GPU raises."""
    trainer = make_small_trainer(device="meta")
    trainer.schedule()
    assert all(loss.is_meta for loss in trainer.update(*[make_batch(3, "meta")] * 3).values())


@needs_cuda
def test_update_does_not_synchronize_on_cuda():
    trainer, images = make_image_trainer("cuda")
    trainer.update(images, images, images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.schedule()
        losses = trainer.update(images, images, images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda for loss in losses.values())


@parametrize_device
def test_fit_and_predict_follow_default_dtype_float64(device):
    torch.set_default_dtype(torch.float64)
    try:
        model = fit_on_stripes(lambda x: CORRUPTIONS["haze"](x).float(), device=device)
        x, y = make_stripes(200)
        assert cda.predict(model, x.float()).dtype == torch.float64
        assert compute_accuracy(model, x, y) > 0.98
        trainer, images = make_image_trainer(device)
        assert all(loss.dtype == torch.float64 for loss in trainer.update(*[images] * 3).values())
        assert cda.predict(model.float(), x).dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


# ---------------------------------------------------------------------------------- synthetic files


def write_file(path, contents):
    """Write bytes to `path`, compressed if it ends in .gz, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return path


def encode_norb_matrix(values):
    """Return a uint8 or int32 array in smallNORB's binary matrix format."""
    magic = 0x1E3D4C55 if values.dtype == np.uint8 else 0x1E3D4C54
    header = [magic, values.ndim, *values.shape, *[1] * (3 - values.ndim)]
    return struct.pack(f"<{len(header)}i", *header) + values.tobytes()


def write_smallnorb(directory, suffix=".gz", cameras=1, side=32):
    """Write one random image of each object at each elevation. Return {part: {kind: values}}."""
    rng = np.random.default_rng(0)
    written = {}
    for part, instances in ("train", [4, 6, 7, 8, 9]), ("test", [0, 1, 2, 3, 5]):
        rows = np.array(list(product(range(5), instances, range(9), [0], [0])), "<i4")
        images = rng.integers(256, size=(len(rows), cameras, side, side), dtype=np.uint8)
        written[part] = {"dat": images, "cat": rows[:, 0], "info": rows[:, 1:]}
        for kind, values in written[part].items():
            path = directory / f"{data.NORB_STEMS[part]}-{kind}.mat{suffix}"
            write_file(path, encode_norb_matrix(values))
    return written


def encode_idx(values):
    """Return a uint8 array in the IDX format of MNIST and EMNIST."""
    header = struct.pack(f">{1 + values.ndim}i", 0x800 + values.ndim, *values.shape)
    return header + values.tobytes()


def write_emnist(directory, suffix=""):
    """Write random images as EMNIST. Return {part: (images as stored, labels)}."""
    rng = np.random.default_rng(0)
    written = {}
    for part, count in ("train", 240), ("test", 47):
        images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = (np.arange(count) % 47).astype(np.uint8)
        stem = f"emnist-balanced-{part}"
        write_file(directory / f"{stem}-images-idx3-ubyte{suffix}", encode_idx(images))
        write_file(directory / f"{stem}-labels-idx1-ubyte{suffix}", encode_idx(labels))
        written[part] = images, labels
    return written


ROOT = Path("files")
WRITERS = {"smallnorb": write_smallnorb, "emnist": write_emnist}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """A directory with the synthetic files of both data sets, which no test may change."""
    directory = tmp_path_factory.mktemp("files")
    for write_dataset in WRITERS.values():
        write_dataset(directory, "")
    return str(directory)


# ---------------------------------------------------------------------------------- splits


ELEVATIONS = range(30, 71, 5)
ANGLES = range(181)
AGES = range(0, 91, 10)


def test_split_count_is_13():
    assert len(set(data.SPLITS)) == 13


@pytest.mark.parametrize(
    ("split", "angles", "elevations", "ages"),
    [
        ("P1S1", [0, 180], [30, 70], [0, 90]),
        ("P2S1", [22.5, 157.5], [35, 65], [10, 80]),
        ("P3S2", [45, 135], [40, 60], [20, 70]),
        ("P4S4", [67.5, 112.5], [45, 55], [30, 60]),
    ],
)
def test_source_values_match_paper_positions(split, angles, elevations, ages):
    assert data.select_source_values(split, ANGLES, discrete=False) == angles
    assert data.select_source_values(split, ELEVATIONS) == elevations
    assert data.select_source_values(split, AGES) == ages


def test_source_values_break_ties_outwards():
    assert data.select_source_values("P2S1", [0.1, 0.2, 0.3, 0.4, 0.5]) == [0.1, 0.5]


@st.composite
def draw_even_grid(draw):
    start, step = draw(st.integers(-50, 50)), draw(st.integers(1, 10))
    return range(start, start + step * draw(st.integers(4, 200)), step)


splits = st.sampled_from(data.SPLITS)
grids = st.sampled_from([ELEVATIONS, ANGLES, AGES]) | draw_even_grid()


@seeded
@given(splits, grids, st.booleans())
def test_source_values_are_symmetric_and_in_range(split, values, discrete):
    low, high = data.select_source_values(split, values, discrete)
    assert values[0] <= low < high <= values[-1]
    assert low - values[0] == values[-1] - high
    inset = {"P1": 0, "P2": 1 / 8, "P3": 1 / 4, "P4": 3 / 8}[split[:2]] * (values[-1] - values[0])
    assert abs(low - values[0] - inset) <= (values.step / 2 if discrete else 0)
    assert not discrete or (low in values and high in values)


def test_source_values_must_differ():
    with pytest.raises(ValueError, match="P4S1 puts both sources at 1"):
        data.select_source_values("P4S1", range(3))


@pytest.mark.parametrize(
    ("split", "message"), [("P1S2", "would equal P1S1"), ("P1S4", "no value"), ("P5S1", "choose")]
)
def test_load_task_rejects_invalid_split(split, message):
    with pytest.raises(ValueError, match=f"invalid --split {split}.*{message}"):
        data.load_task(data.DataConfig(split=split))


@settings(seeded, max_examples=200)
@given(splits, grids, st.booleans(), st.integers(1, 200), st.integers(0, 2**32 - 1))
def test_probe_values_are_stratified_in_segment_and_exclude_sources(
    split, values, discrete, max_count, seed
):
    low, high = sources = data.select_source_values(split, values, discrete)
    is_in_segment = {
        "S1": lambda value: True,
        "S2": lambda value: value < high,
        "S3": lambda value: low < value < high,
        "S4": lambda value: value < low,
    }[split[2:]]
    candidates = [value for value in values if value not in sources and is_in_segment(value)]
    config = data.DataConfig(split=split, probes=max_count, seed=seed)
    probes = data.select_probe_values(config, values, sources)

    assert probes == data.select_probe_values(config, values, sources) == sorted(set(probes))
    assert len(probes) == min(max_count, len(candidates))
    assert probes or values not in (ELEVATIONS, ANGLES, AGES)
    strata = np.array_split(candidates, len(probes)) if probes else []
    assert all(probe in stratum for probe, stratum in zip(probes, strata, strict=True))


def test_probe_values_depend_on_seed():
    configs = [data.DataConfig(seed=seed) for seed in range(5)]
    selections = {tuple(data.select_probe_values(c, ANGLES, [22.5, 157.5])) for c in configs}
    assert len(selections) == 5


def collect_image_bytes(domains):
    return {x.numpy().tobytes() for d in domains for x in d.inputs[torch.arange(len(d.inputs))]}


UNROTATED_LOADERS = {  # without rotation, an image has the same bytes at every angle
    "smallnorb": data.load_smallnorb,
    "emnist": partial(data.load_emnist, transform=lambda x, degrees: x),
}


@pytest.mark.parametrize("split", data.SPLITS)
@pytest.mark.parametrize("dataset", UNROTATED_LOADERS)
@settings(seeded, max_examples=3)
@given(st.integers(1, 20), seeds)
def test_source_probe_validation_and_test_images_are_disjoint(
    data_dir, dataset, split, probe_count, seed
):
    test_task, validation_task = (
        UNROTATED_LOADERS[dataset](
            data.DataConfig(dataset, split, probe_count, seed, validate, data_dir)
        )
        for validate in (False, True)
    )
    for task, held_out in (
        (test_task, [test_task.test_domains]),
        (validation_task, [validation_task.test_domains, test_task.test_domains]),
    ):
        groups = [
            collect_image_bytes(task.sources),
            *(collect_image_bytes([probe]) for probe in task.probes),
        ]
        groups += map(collect_image_bytes, held_out)
        assert task.probes and all(groups)
        assert all(a.isdisjoint(b) for a, b in combinations(groups, 2))
        assert not {source.name for source in task.sources} & set(task.target_names)


@pytest.mark.parametrize("dataset", WRITERS)
@settings(seeded, max_examples=8)
@given(splits, st.integers(1, 8), seeds, st.booleans())
def test_same_seed_gives_same_task(data_dir, dataset, split, probe_count, seed, validate):
    def describe_task(global_seed):
        torch.manual_seed(global_seed)
        config = data.DataConfig(dataset, split, probe_count, seed, validate, data_dir)
        task = data.load_task(config)
        domains = [
            (d.name, data.compute_fingerprint(d.inputs[torch.arange(len(d.inputs))], d.labels))
            for d in (*task.sources, *task.probes, *task.test_domains)
        ]
        return domains, task.target_names, task.fingerprint

    assert describe_task(0) == describe_task(1)


def test_smallnorb_validation_holds_out_instances_without_test_files():
    train = write_smallnorb(ROOT)["train"]
    for path in ROOT.glob("*testing*"):
        path.unlink()
    for seed, instance in enumerate([4, 6, 7, 8, 9]):
        task = data.load_task(
            data.DataConfig("smallnorb", data_dir="files", seed=seed, validate=True)
        )
        assert collect_image_bytes(task.test_domains) == {
            x.tobytes() for x in train["dat"][train["info"][:, 0] == instance]
        }


def test_rotation_target_grid_is_independent_of_probes():
    write_emnist(ROOT)
    task = data.load_task(data.DataConfig("emnist", "P3S1", data_dir="files", probes=8))
    assert task.target_names == [str(angle) for angle in range(0, 181, 5) if angle not in (45, 135)]
    assert {d.name for d in task.sources + task.probes} <= {d.name for d in task.test_domains}


def test_rotate_images_is_anticlockwise_about_centre():
    x = torch.randint(256, (3, 1, 6, 6), generator=torch.Generator().manual_seed(0)).byte()
    for quarter_turns in range(3):
        assert torch.equal(
            data.TransformedImages(data.rotate_images, x, 90 * quarter_turns)[torch.arange(3)],
            x.rot90(quarter_turns, (2, 3)),
        )


def test_glyphs_are_deterministic_balanced_and_distinct():
    x, y = data.generate_glyphs(4, seed=0)
    same_seed_x, _ = data.generate_glyphs(4, seed=0)
    other_seed_x, _ = data.generate_glyphs(4, seed=1)
    assert torch.equal(x, same_seed_x)
    assert y.bincount().tolist() == [4] * 10
    assert len(torch.cat([x, other_seed_x]).unique(dim=0)) == 80


# ---------------------------------------------------------------------------------- batches


def take_batches(step_count, sample_count, batch_size, start_step=0, key="key"):
    """Return batches of samples whose label is their index, and whose input is its negative."""
    y = torch.arange(sample_count)
    batches = data.sample_batches({"x": -y, "y": y}, batch_size, key, start_step)
    return list(islice(batches, step_count))


@seeded
@given(st.integers(1, 27), st.integers(1, 30))
def test_epoch_contains_each_sample_once_at_any_batch_size(sample_count, batch_size):
    batches = take_batches(sample_count, sample_count, batch_size)
    assert all(torch.equal(batch["x"], -batch["y"]) for batch in batches)
    epochs = torch.stack([batch["y"] for batch in batches]).view(batch_size, sample_count)
    assert epochs.sort().values.tolist() == [list(range(sample_count))] * batch_size


def test_order_differs_between_epochs_and_keys():
    epochs = take_batches(5, 20, 20) + take_batches(5, 20, 20, key="other")
    assert len({tuple(batch["y"].tolist()) for batch in epochs}) == 10


@seeded
@given(st.integers(1, 27), st.integers(1, 30), st.integers(0, 9))
def test_starting_at_step_equals_running_up_to_it(sample_count, batch_size, start_step):
    expected = take_batches(start_step + 2, sample_count, batch_size)[start_step:]
    assert_close(take_batches(2, sample_count, batch_size, start_step), expected, atol=0, rtol=0)


@few_examples
@given(st.integers(0, 99))
def test_augmentation_depends_only_on_key_and_step(step):
    x = torch.rand(4, 1, 6, 6)
    expected = data.augment_batch(x, 0.1, "key", step)
    assert torch.equal(data.augment_batch(x, 0.1, "key", step), expected)
    assert not torch.equal(data.augment_batch(x, 0.1, "key", step + 1), expected)
    assert not torch.equal(data.augment_batch(x, 0.1, "other", step), expected)


@seeded
@given(st.integers(0, 1000), st.floats(0, 0.5), st.integers(2, 9))
def test_shift_and_zoom_matches_bilinear_grid_sample_without_rotation(seed, max_amount, side):
    torch.manual_seed(seed)
    x = torch.rand(2, 3, side, side)
    amounts = max_amount * (2 * torch.rand(2, 3) - 1)
    theta = torch.tensor([[[1 + z, 0, 2 * dx], [0, 1 + z, 2 * dy]] for dy, dx, z in amounts])
    grid = F.affine_grid(theta, x.shape, align_corners=False)
    expected = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    assert_close(data.shift_and_zoom(x, amounts), expected)


def test_batches_come_from_their_domains_and_probes_have_no_labels(data_dir):
    def make_domain(index):  # every pixel is `index`, as is every label
        y = torch.full((3,), index)
        return data.Domain(str(index), index, y.byte().view(3, 1, 1, 1).expand(3, 1, 4, 4), y)

    domains = [make_domain(index) for index in range(4)]
    task = data.load_task(data.DataConfig("smallnorb", data_dir=data_dir))
    task = replace(task, sources=domains[:2], probes=domains[2:])
    s1, s2, t = map(next, data.create_batch_iterators(task, batch_size=3, seed=0))
    pixels = [sorted((255 * b["x"]).mean((1, 2, 3)).round().tolist()) for b in (s1, s2, t)]
    assert pixels == [[0] * 3, [1] * 3, [2, 2, 2, 3, 3, 3]]
    assert (s1["y"].tolist(), s2["y"].tolist(), list(t)) == ([0] * 3, [1] * 3, ["x"])


# ---------------------------------------------------------------------------------- file formats


@pytest.mark.parametrize(
    ("subdirectory", "suffix"), [("smallnorb", ".gz"), ("smallnorb", ""), ("", "")]
)
def test_smallnorb_reads_gzipped_and_uncompressed_files(subdirectory, suffix):
    written = write_smallnorb(ROOT / subdirectory, suffix)["test"]
    samples, is_official = data.read_smallnorb(ROOT, "test")
    assert np.array_equal(samples.images, written["dat"])
    assert samples.labels.tolist() == written["cat"].tolist()
    assert samples.instances.tolist() == written["info"][:, 0].tolist()
    assert samples.elevations.tolist() == (30 + 5 * written["info"][:, 1]).tolist()
    assert is_official is False


def test_smallnorb_area_averages_first_camera():
    stored = write_smallnorb(ROOT, "", cameras=2, side=96)["train"]["dat"]
    expected = stored[:, :1].reshape(-1, 1, 32, 3, 32, 3).mean((3, 5)).round()
    assert np.array_equal(data.read_smallnorb(ROOT, "train")[0].images, expected)


FILE_CORRUPTIONS = {
    "empty": lambda raw: b"",
    "truncated header": lambda raw: raw[:6],
    "truncated body": lambda raw: raw[:-9],
    "trailing bytes": lambda raw: raw + b"more",
    "HTML page": lambda raw: b"<!doctype html><title>403 Forbidden</title>" * 9,
    "zeros": lambda raw: bytes(len(raw)),
}


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dataset", ["smallnorb", "emnist"])
def test_corrupt_file_error_names_file(dataset, suffix, corruption):
    WRITERS[dataset](ROOT, suffix)
    for path in ROOT.iterdir():
        original = path.read_bytes()
        path.write_bytes(FILE_CORRUPTIONS[corruption](original))
        with pytest.raises(ValueError, match=path.name):
            data.load_task(data.DataConfig(dataset, data_dir="files"))
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("cat", np.zeros(7, "<i4"), "7 rows for 225 images"),
        ("cat", np.full(225, 5, "<i4"), "categories outside"),
        ("cat", np.zeros((225, 4), "<i4"), "header"),
        ("info", np.zeros((225, 4), "<i4"), "elevations 0 to 8"),
    ],
)
def test_smallnorb_invalid_contents_error_names_file(kind, values, message):
    write_smallnorb(ROOT, "")
    write_file(ROOT / f"{data.NORB_STEMS['train']}-{kind}.mat", encode_norb_matrix(values))
    with pytest.raises(ValueError, match=f"training-{kind}.mat.*{message}"):
        data.read_smallnorb(ROOT, "train")


@pytest.mark.parametrize(
    ("subdirectory", "suffix"), [("EMNIST/raw", ""), ("EMNIST/raw", ".gz"), ("", "")]
)
def test_emnist_reads_upright_images_gzipped_or_not(subdirectory, suffix):
    stored, labels = write_emnist(ROOT / subdirectory, suffix)["train"]
    paths_before = set(ROOT.rglob("*"))
    (x, y), is_official = data.read_emnist(ROOT, "train")
    assert np.array_equal(x[:, 0], stored.transpose(0, 2, 1))
    assert y.tolist() == labels.tolist()
    assert is_official is False
    assert set(ROOT.rglob("*")) == paths_before  # so the directory may be read-only


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("labels-idx1", np.zeros(7, np.uint8), "7 labels for 240 images"),
        ("labels-idx1", np.full(240, 47, np.uint8), "beyond the 47 classes"),
        ("labels-idx1", np.zeros((240, 28, 28), np.uint8), "not an IDX file"),
        ("images-idx3", np.zeros((240, 32, 32), np.uint8), "28x28"),
    ],
)
def test_emnist_invalid_contents_error_names_file(name, values, message):
    write_emnist(ROOT)
    write_file(ROOT / f"emnist-balanced-train-{name}-ubyte", encode_idx(values))
    with pytest.raises(ValueError, match=f"train-{name}.*{message}"):
        data.read_emnist(ROOT, "train")


def test_emnist_origin_depends_on_checksums(monkeypatch):
    def load_origin():
        return data.load_task(data.DataConfig("emnist", data_dir="files")).origin

    write_emnist(ROOT, ".gz")
    monkeypatch.setattr(data, "EMNIST_IMAGE_COUNTS", {"train": 240, "test": 47})
    assert load_origin() == "not official"
    for key in data.EMNIST_SHA256:
        contents = (ROOT / f"emnist-balanced-{key}-ubyte.gz").read_bytes()
        monkeypatch.setitem(data.EMNIST_SHA256, key, hashlib.sha256(contents).hexdigest())
    assert load_origin() == "official"
    for path in list(ROOT.iterdir()):
        write_file(path.with_suffix(""), gzip.decompress(path.read_bytes()))
    assert load_origin() == "unverified"


# ---------------------------------------------------------------------------------- downloads


@pytest.fixture
def retry_delays(monkeypatch):
    """Record the duration of each `time.sleep` call instead of sleeping."""
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    return delays


@pytest.fixture
def server(tmp_path, retry_delays):
    """Serve `directory` at the loopback address `url`, and record the paths in `requests`.

    Setting `byte_limit` truncates each response body to that many bytes.
    """
    state = SimpleNamespace(directory=tmp_path / "served", requests=[], byte_limit=None)
    state.directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            state.requests.append(self.path)
            output.write(source.read(state.byte_limit))

        def log_message(self, *_):
            pass

    handler = partial(Handler, directory=state.directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}/"
        yield state
        http.shutdown()


def compute_md5(contents):
    return hashlib.md5(contents, usedforsecurity=False).hexdigest()


def serve_smallnorb(server, monkeypatch):
    monkeypatch.setattr(data, "NORB_URLS", [server.url])
    for part, files in write_smallnorb(server.directory).items():
        for kind in files:
            contents = (server.directory / f"{data.NORB_STEMS[part]}-{kind}.mat.gz").read_bytes()
            checksums = compute_md5(contents), compute_md5(gzip.decompress(contents))
            monkeypatch.setitem(data.NORB_MD5, (part, kind), checksums)


def serve_emnist(server, monkeypatch):
    write_emnist(Path("archive_root/gzip"), ".gz")
    path = Path(shutil.make_archive(server.directory / "archive", "zip", "archive_root"))
    monkeypatch.setattr(data, "EMNIST_URL", server.url + path.name)
    monkeypatch.setattr(data, "EMNIST_MD5", compute_md5(path.read_bytes()))


DOWNLOAD_CASES = {  # the serving function, and the file and the directory that an error must name
    "smallnorb": (serve_smallnorb, "training-dat.mat", "smallnorb"),
    "emnist": (serve_emnist, "emnist-balanced-train-images-idx3-ubyte", "EMNIST/raw"),
}


@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_load_task_downloads_once_into_cache(server, monkeypatch, dataset):
    serve, _, directory = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    task = data.load_task(data.DataConfig(dataset))
    assert len(server.requests) == len(list(server.directory.iterdir()))
    server.requests.clear()
    assert data.load_task(data.DataConfig(dataset)).fingerprint == task.fingerprint
    assert server.requests == []
    assert any(Path("cache/cda", directory).iterdir())
    assert not list(Path("cache").rglob(".partial*"))
    # Only smallNORB's content checksums are patched.
    assert (task.origin == "official") == (dataset == "smallnorb")


@pytest.mark.parametrize("fault", ["truncated", "wrong checksum", "not found"])
@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_failed_download_leaves_no_files_and_gives_manual_hint(server, monkeypatch, dataset, fault):
    serve, name, directory = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    for path in server.directory.iterdir():
        if fault == "truncated":
            server.byte_limit = 50
        elif fault == "wrong checksum":
            path.write_text("<html>This page has moved.</html>")
        else:
            path.unlink()
    with pytest.raises(OSError, match="could not download") as failure:
        data.load_task(data.DataConfig(dataset, data_dir="datasets"))
    assert name in str(failure.value) and str(Path("datasets", directory)) in str(failure.value)
    assert not [path for path in Path("datasets").rglob("*") if path.is_file()]


def test_download_preserves_existing_files(server, monkeypatch):
    serve_emnist(server, monkeypatch)
    existing_path = Path("datasets/EMNIST/raw/emnist-balanced-test-labels-idx1-ubyte.gz")
    existing_path.parent.mkdir(parents=True)
    existing_path.write_bytes(b"existing")
    (_, y), _ = data.read_emnist(Path("datasets"), "train")
    assert len(y) == 240
    assert existing_path.read_bytes() == b"existing"


def test_smallnorb_download_falls_back_to_second_url(server, monkeypatch):
    serve_smallnorb(server, monkeypatch)
    monkeypatch.setattr(data, "NORB_URLS", [f"{server.url}moved/", server.url])
    assert data.load_task(data.DataConfig("smallnorb")).origin == "official"


@pytest.mark.parametrize(
    "failure",
    [TimeoutError(), ConnectionResetError(), HTTPError("", 503, "", {}, None)],
    ids=repr,
)
@pytest.mark.parametrize("dataset", DOWNLOAD_CASES)
def test_download_retries_transient_failures(server, monkeypatch, retry_delays, dataset, failure):
    serve, _, _ = DOWNLOAD_CASES[dataset]
    serve(server, monkeypatch)
    urlopen = data.urlopen
    failures = [failure, failure]

    def fail_twice(request, **options):
        if failures:
            raise failures.pop()
        return urlopen(request, **options)

    monkeypatch.setattr(data, "urlopen", fail_twice)
    assert data.load_task(data.DataConfig(dataset)).sources
    assert 0 < retry_delays[0] < retry_delays[1]


def test_download_retries_truncated_file_but_not_404(server, monkeypatch, retry_delays):
    serve_smallnorb(server, monkeypatch)
    server.byte_limit = 50
    with pytest.raises(OSError, match=r"put smallnorb-.*-training-.*-testing-.*gzipped or not"):
        data.load_task(data.DataConfig("smallnorb"))
    assert len(server.requests) == 3
    retry_delays.clear()
    monkeypatch.setattr(data, "NORB_URLS", [f"{server.url}moved/"])
    with pytest.raises(OSError, match="404"):
        data.load_task(data.DataConfig("smallnorb"))
    assert retry_delays == []


# ---------------------------------------------------------------------------------- the experiment


def test_run_experiment_learns_glyphs_and_reports_mean_over_targets(capsys):
    flags = "--split P3S1 --steps 100 --batch-size 8 --validate --device cpu --no-bf16"
    model, accuracies = cda.run_experiment(flags.split())
    task = data.load_task(data.DataConfig("glyphs", "P3S1", probes=8, validate=True))
    assert list(accuracies) == [domain.name for domain in task.test_domains]
    assert min(accuracies[source.name] for source in task.sources) > 70  # chance is 10
    domain = task.test_domains[0]
    x = domain.inputs[torch.arange(len(domain.inputs))] / 255
    assert accuracies[domain.name] == pytest.approx(100 * compute_accuracy(model, x, domain.labels))

    first_line, *_, last_line = capsys.readouterr().out.splitlines()
    mean = fmean(accuracies[str(angle)] for angle in range(0, 121, 5) if angle not in (30, 90))
    assert first_line.startswith("step 100: L_ce ") and "L_gp" in first_line
    assert last_line == f"mean over the targets: {mean:.1f}%"
    assert not any(Path().iterdir())  # it writes no file


def test_run_experiment_depends_only_on_its_flags(data_dir):
    def train_and_fingerprint(flags):
        flags += " --dataset smallnorb --steps 2 --batch-size 4 --device cpu"
        model, _ = cda.run_experiment([*flags.split(), "--data-dir", data_dir])
        return data.compute_fingerprint(*model.state_dict().values())

    variants = "", "--seed 1", "--split P3S1", "--method source-only", "--paper", "--lr 0.1"
    fingerprints = list(map(train_and_fingerprint, variants))
    assert len(set(fingerprints)) == len(variants)
    assert train_and_fingerprint("") == fingerprints[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"dataset": "glyphs", "steps": 1000, "probes": 8, "lr": cda.Config.lr}),
        ("--dataset smallnorb --pull 1", {"shrink": 0.03, "pull": 1, "steps": cda.Config.steps}),
        ("--method source-only", {"weight_decay": 2 * cda.Config.weight_decay}),
        ("--method source-only --paper --anneal", cda.PAPER | {"anneal": True}),
    ],
)
def test_flags_override_paper_values_and_dataset_defaults(flags, expected):
    assert cda.parse_flags(flags.split(), data).items() >= expected.items()
