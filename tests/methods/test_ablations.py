"""Each ablation differs from the full method in the stated way, and in no other.

With a learning rate of zero the weights are constant, so the gradients of each optimizer step can
be compared with those of the full method, or of a reference objective.
"""

import pytest
import torch
import torch.nn.functional as F
from support import make_tiny_trainer
from torch.testing import assert_close

import cda
from harness.settings import resolve_settings
from test_cda import compute_reference_adversarial_loss, compute_reference_probability

SHRINK, PULL = 0.2, 0.5


def run_second_step(method, **settings):
    """Return the trainer, and its second update's batches, losses and per-step gradients."""
    trainer, streams = make_tiny_trainer(
        method, lr=0, **{"shrink": SHRINK, "pull": PULL} | settings
    )
    trainer.reversal_scale.fill_(1)
    trainer.update(*map(next, streams))
    batches = list(map(next, streams))
    step_gradients = []

    def record_gradients(*_):
        step_gradients.append(
            {name: p.grad.clone() for name, p in trainer.named_parameters() if p.grad is not None}
        )

    trainer.optimizer.register_step_pre_hook(record_gradients)
    return trainer, batches, trainer.update(*batches), step_gradients


def compute_gradients(trainer, loss, substring):
    parameters = {name: p for name, p in trainer.named_parameters() if substring in name}
    values = torch.autograd.grad(loss, list(parameters.values()), retain_graph=True)
    return dict(zip(parameters, values, strict=True))


def filter_gradients(gradients, substring):
    return {name: gradient for name, gradient in gradients.items() if substring in name}


def test_v1_uses_three_binary_discriminators():
    trainer, (s1, s2, t), losses, (shrink, pull) = run_second_step("v1")
    e_s1, e_s2 = trainer.encode_sources(s1, s2)
    e_t = trainer.model.encode(t["x"])

    def compute_binary_loss(d, p, q):
        zeros, ones = torch.zeros(len(p)).long(), torch.ones(len(q)).long()
        return F.cross_entropy(d(p), zeros) + F.cross_entropy(d(q), ones)

    l_ce = trainer.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
    l_s = compute_binary_loss(trainer.d_12, e_s1, e_s2)
    l_p = compute_binary_loss(trainer.d_1t, trainer.queue1.get_entries()[0], e_t)
    l_p = l_p + compute_binary_loss(trainer.d_2t, trainer.queue2.get_entries()[0], e_t)
    assert_close([losses["L_s"], losses["L_p"]], [l_s, l_p])
    assert_close(filter_gradients(shrink, "d_"), compute_gradients(trainer, l_s, "d_12"))
    assert_close(
        filter_gradients(shrink, "encoder"),
        compute_gradients(trainer, l_ce - SHRINK * l_s, "encoder"),
    )
    assert_close(
        filter_gradients(pull, "encoder"), compute_gradients(trainer, -PULL * l_p, "encoder")
    )
    assert not filter_gradients(shrink | pull, "auxiliary")
    assert_close(
        filter_gradients(shrink, "content"),
        filter_gradients(run_second_step("cda")[3][0], "content"),
    )
    l_gp = 0
    for d in trainer.d_1t, trainer.d_2t:
        (input_gradient,) = torch.autograd.grad(
            d(e_t).log_softmax(1)[:, 1].sum(), e_t, create_graph=True
        )
        l_gp = l_gp + (input_gradient.norm(dim=1) - 1).square().mean()
    for d in "d_1t", "d_2t":
        assert_close(filter_gradients(pull, d), compute_gradients(trainer, l_p + l_gp, d))


@pytest.mark.parametrize(("method", "unfixed_indices"), [("v2", {0, 1}), ("v3", {0}), ("v4", {1})])
def test_v2_to_v4_step_once_with_unfixed_sources(method, unfixed_indices):
    trainer, (s1, s2, t), losses, [gradients] = run_second_step(method)
    full_losses = run_second_step("cda")[2]
    e_s1, e_s2 = trainer.encode_sources(s1, s2)
    e_t = trainer.model.encode(t["x"])
    a1, a2 = trainer.model.adapter1, trainer.model.adapter2

    l_ce = trainer.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
    l_s = compute_reference_adversarial_loss(
        compute_reference_probability(a1, e_s1), compute_reference_probability(a1, e_s2)
    )
    l_s = l_s + compute_reference_adversarial_loss(
        compute_reference_probability(a2, e_s2), compute_reference_probability(a2, e_s1)
    )
    l_p = 0
    for j, (adapter, queue) in enumerate([(a1, trainer.queue1), (a2, trainer.queue2)]):
        rows = (e_s1, e_s2)[j] if j in unfixed_indices else queue.get_entries()[0]
        assert len(rows) == (4 if j in unfixed_indices else 8)
        l_p = l_p + compute_reference_adversarial_loss(
            compute_reference_probability(adapter, rows),
            compute_reference_probability(adapter, e_t),
        )
    assert_close(losses, full_losses | {"L_p": l_p.detach()})
    objective = l_ce - SHRINK * l_s - PULL * l_p
    assert_close(
        filter_gradients(gradients, "encoder"), compute_gradients(trainer, objective, "encoder")
    )


def test_v5_drops_only_shrink_loss():
    *_, losses, (shrink, pull) = run_second_step("v5")
    *_, full_losses, (unreversed_shrink, full_pull) = run_second_step("cda", shrink=0)
    assert_close(losses, full_losses | {"L_s": torch.zeros(())})
    assert_close(
        shrink,
        filter_gradients(unreversed_shrink, "encoder")
        | filter_gradients(unreversed_shrink, "content"),
    )
    assert_close(pull, full_pull)


def test_v6_queues_hold_only_newest_batch():
    trainer, (s1, s2, _), losses, (shrink, _) = run_second_step("v6")
    *_, full_losses, (full_shrink, _) = run_second_step("cda")
    queued_features = trainer.queue1.get_entries()[0], trainer.queue2.get_entries()[0]
    assert_close(queued_features, trainer.encode_sources(s1, s2))
    assert_close([shrink, losses["L_gp"]], [full_shrink, full_losses["L_gp"]])
    assert losses["L_p"] != full_losses["L_p"]


def test_v7_drops_only_gradient_penalty():
    step_gradients = run_second_step("v7")[3]
    shrink, pull = run_second_step("cda")[3]
    assert_close(step_gradients, run_second_step("cda", penalty=0)[3])
    assert_close(
        [step_gradients[0], filter_gradients(step_gradients[1], "encoder")],
        [shrink, filter_gradients(pull, "encoder")],
    )
    name = "model.adapter1.auxiliary.0.weight"
    assert not torch.allclose(step_gradients[1][name], pull[name])


def test_no_reversal_trains_auxiliary_classifiers_without_aligning_features():
    trainer, (s1, s2, _), _, (shrink, pull) = run_second_step("no-reversal")
    e_s1, e_s2 = trainer.encode_sources(s1, s2)
    l_ce = trainer.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
    assert_close(filter_gradients(shrink, "encoder"), compute_gradients(trainer, l_ce, "encoder"))
    assert not any(gradient.any() for gradient in filter_gradients(pull, "encoder").values())
    assert_close(
        filter_gradients(pull, "auxiliary"),
        filter_gradients(run_second_step("cda")[3][1], "auxiliary"),
    )


def test_paper_tuned_changes_only_learning_rate():
    tuned = resolve_settings(dataset="emnist", method="paper-tuned").to_config()
    assert tuned == resolve_settings(dataset="emnist", paper=True, lr=tuned.lr).to_config()
    assert tuned.lr != cda.PAPER["lr"]
