"""Check each method's update against a reference implementation, and on the meta device.

The reference updates use none of the methods' loss functions. They use SGD because, unlike with
Adam, its step is proportional to the gradient.
"""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import make_tiny_trainer
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.registry import discover_methods
from methods.trajectory import flow
from test_cda import compute_reference_class_loss

LEARNING_RATE = 0.1
LOSS_WEIGHT = 0.7
CURRENT_STEP, STEP_COUNT = 20, 100


def apply_sgd_step(*objectives):
    """For each (module, loss), step the module on the loss. All gradients are computed first."""
    updates = []
    for module, loss in objectives:
        weights = list(module.parameters())
        gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
        updates += zip(weights, gradients, strict=True)
    for weight, gradient in updates:
        weight.data -= LEARNING_RATE * gradient


def concatenate_field(name, *batches):
    return torch.cat([batch[name] for batch in batches])


def get_classifiers(trainer):
    return trainer.model.adapter1.content, trainer.model.adapter2.content


def compute_cross_entropy(trainer, e, y):
    """Return the mean cross-entropy of the two classifiers."""
    return (
        sum(compute_reference_class_loss(f, e, y, trainer.config) for f in get_classifiers(trainer))
        / 2
    )


def compute_source_loss(trainer, s1, s2):
    return compute_cross_entropy(
        trainer,
        trainer.model.encoder(concatenate_field("x", s1, s2)),
        concatenate_field("y", s1, s2),
    )


def update_source_only(trainer, s1, s2, t):
    apply_sgd_step((trainer.model, 2 * compute_source_loss(trainer, s1, s2)))


def update_oracle(trainer, s1, s2, t):
    e_s, e_t = trainer.model.encoder(concatenate_field("x", s1, s2, t)).chunk(2)
    loss = compute_cross_entropy(
        trainer, e_s, concatenate_field("y", s1, s2)
    ) + compute_cross_entropy(trainer, e_t, t["y"])
    apply_sgd_step((trainer.model, 2 * loss))


def update_cida(trainer, s1, s2, t):
    encoder, d = trainer.model.encoder, trainer.discriminator
    e = torch.cat([encoder(concatenate_field("x", s1, s2)), encoder(t["x"])])
    u = torch.cat([torch.tensor([1.0] * 4 + [3.0] * 4), t["attribute"]]) / 3
    apply_sgd_step((d, (d(e)[:, 0] - u).square().mean()))
    l_d = (d(e)[:, 0] - u).square().mean()
    apply_sgd_step(
        (
            trainer.model,
            compute_cross_entropy(trainer, e[:8], concatenate_field("y", s1, s2))
            - LOSS_WEIGHT * l_d,
        )
    )


def update_bcdm(trainer, s1, s2, t):
    def compute_probe_losses():
        e = trainer.model.encoder(t["x"])
        p1, p2 = (f(e).softmax(1) for f in get_classifiers(trainer))
        confusion = p1.T @ p2 / len(e)
        balance = -sum((p.mean(0) + 1e-6).log().mean() for p in (p1, p2))
        return LOSS_WEIGHT * (confusion.sum() - confusion.trace()), 0.01 * balance

    apply_sgd_step(
        (trainer.model, 2 * compute_source_loss(trainer, s1, s2) + compute_probe_losses()[1])
    )
    l_ce = 2 * compute_source_loss(trainer, s1, s2)
    g, r = compute_probe_losses()
    apply_sgd_step(*((f, l_ce + r - g) for f in get_classifiers(trainer)))
    for _ in range(4):
        apply_sgd_step((trainer.model.encoder, sum(compute_probe_losses())))


def update_atdoc(trainer, s1, s2, t):
    model = trainer.model
    ids = t["id"].tolist()
    l_ce = compute_source_loss(trainer, s1, s2)
    e = model.encoder(t["x"])
    total, weights = 0, 0
    for row, row_id in zip(e, ids, strict=True):
        nearest = [i for i in (trainer.features @ row).argsort(descending=True) if i != row_id][:5]
        q = sum(trainer.scores[i] for i in nearest) / 5
        total -= q.max() * (model.classify(row) / 2).log_softmax(0)[q.argmax()]
        weights += q.max()
    apply_sgd_step((model, l_ce + LOSS_WEIGHT * CURRENT_STEP / STEP_COUNT * total / weights))
    e = model.encoder(t["x"]).detach()
    p = (model.classify(e).detach() / 2).softmax(1)
    trainer.features[ids], trainer.scores[ids] = F.normalize(e), p**2 / (p**2).sum(0)


def update_mcc(trainer, s1, s2, t):
    l_ce = compute_source_loss(trainer, s1, s2)
    p = (trainer.model(t["x"]) / 2.5).softmax(1)
    w = 1 + (p * p.log()).sum(1).exp().detach()
    c = sum(w_i * p_i.outer(p_i) for w_i, p_i in zip(w, p, strict=True))
    c = c / c.sum(1, keepdim=True)
    apply_sgd_step((trainer.model, l_ce + LOSS_WEIGHT * (c.sum() - c.trace()) / len(c)))


def update_stablenet(trainer, s1, s2, t):
    e = trainer.model.encoder(concatenate_field("x", s1, s2))
    y = concatenate_field("y", s1, s2)
    rows = torch.cat([e.detach(), trainer.features])
    v = torch.ones(8, requires_grad=True)
    inner_optimizer = torch.optim.SGD([v], lr=1.0, momentum=0.9)
    for i in range(20):
        inner_optimizer.param_groups[0]["lr"] = 1.0 if i < 10 else 0.1
        a = torch.randn(()) * rows + math.tau * torch.rand(rows.shape[1])
        a = torch.stack([(r - r.min()) / (r.max() - r.min()) * math.pi / 2 for r in a])
        pi = torch.cat([v, trainer.logits]).softmax(0)
        phi = math.sqrt(2) * (a.cos() + a.sin())
        phi = phi - pi @ phi
        covariances = (phi.T @ pi.diag() @ phi).triu(1)
        inner_optimizer.zero_grad()
        (LOSS_WEIGHT * 2 * covariances.square().sum() + v.softmax(0).square().sum()).backward()
        inner_optimizer.step()
    v = v.detach()
    sample_losses = torch.stack(
        [compute_cross_entropy(trainer, e[i : i + 1], y[i : i + 1]) for i in range(8)]
    )
    apply_sgd_step((trainer.model, v.softmax(0) @ sample_losses))
    trainer.features = 0.9 * trainer.features + 0.1 * e.detach()
    trainer.logits = 0.9 * trainer.logits + 0.1 * v


def update_trajectory(trainer, s1, s2, t):
    """Train on transformed images. test_trajectory.py tests the transforms themselves."""
    views = []
    for source, batch in enumerate([s1, s2]):
        start = trainer.curve.points[[source] * 8]
        keeps_photometric = (torch.arange(8)[:, None] % 2 == 0) & (torch.arange(9) >= 1)
        end = torch.where(keeps_photometric, start, trainer.curve.sample_points(8))
        repeated_indices = [0, 0, 1, 1, 2, 2, 3, 3]
        x = trainer.curve.transform_images(batch["x"][repeated_indices], start, end)
        x = torch.stack([image if i % 2 else image.flip(2) for i, image in enumerate(x)])
        views.append({"x": x, "y": batch["y"][repeated_indices]})
    apply_sgd_step((trainer.model, 2 * compute_source_loss(trainer, *views)))


REFERENCE_UPDATES = {
    "oracle": update_oracle,
    "cida": update_cida,
    "bcdm": update_bcdm,
    "atdoc": update_atdoc,
    "mcc": update_mcc,
    "stablenet": update_stablenet,
    "source-only": update_source_only,
    "trajectory": update_trajectory,
}


def make_mid_run_trainer(method, **settings):
    trainer, streams = make_tiny_trainer(method, steps=STEP_COUNT, batch_size=4, **settings)
    trainer.step = CURRENT_STEP
    trainer.collection_steps = 0
    trainer.schedule()
    if not trainer.probe_fields:
        streams = [*streams[:2], itertools.repeat({})]
    return trainer, streams


def get_state_tensors(trainer):
    return {name: x for name, x in trainer.state_dict().items() if "_extra_state" not in name}


@pytest.mark.parametrize("method", REFERENCE_UPDATES)
def test_update_matches_reference(method):
    options = {} if method in ("source-only", "oracle") else {"own_loss": LOSS_WEIGHT}
    trainer, streams = make_mid_run_trainer(method, **options)
    trainer.optimizer = torch.optim.SGD(trainer.parameters(), LEARNING_RATE)
    for buffer in trainer.buffers(recurse=False):
        buffer.uniform_()
    if method == "trajectory":
        trainer.augment = lambda x: x.flip(3)
        trainer.curve.set_points(torch.randn(4, 9) / 4, flow.Flow(torch.randn(2, 5, 5), None))
    reference = copy.deepcopy(trainer)
    for seed in 0, 1:
        batches = list(map(next, streams))
        torch.manual_seed(seed)
        trainer.update(*batches)
        torch.manual_seed(seed)
        REFERENCE_UPDATES[method](reference, *batches)
        assert_close(get_state_tensors(trainer), get_state_tensors(reference), atol=1e-5, rtol=1e-4)


def test_reference_updates_cover_all_methods():
    # test_cda.py and test_ablations.py cover these.
    tested_elsewhere = {"cda", "paper-tuned", "no-reversal", *(f"v{i}" for i in range(1, 8))}
    assert set(discover_methods()) == set(REFERENCE_UPDATES) | tested_elsewhere


class MetaOnlyMode(TorchDispatchMode):
    """Fail on any non-scalar tensor that is not on the meta device, which some kernels accept."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor) and x.ndim]
        assert all(x.is_meta for x in tensors), f"{op} was given a tensor on the CPU"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("method", discover_methods())
def test_update_uses_no_cpu_tensors_or_host_reads(method):
    trainer, streams = make_mid_run_trainer(method, device="meta")
    batches = list(map(next, streams))
    with MetaOnlyMode():
        trainer.schedule()
        losses = trainer.update(*batches)
    assert losses and all(
        x.is_meta for x in [*losses.values(), *get_state_tensors(trainer).values()]
    )
