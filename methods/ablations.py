"""The paper's seven ablations. Each is `CDA` with one component changed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import cda
from cda import Batch, Config, Losses, Model

from . import PaperMethod


class Ablation(PaperMethod):
    """The base class of the ablations. It applies the overrides of `fixed` to the config."""

    replayable = True

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__(model, replace(config, **self.fixed(config)))

    def fill_queues(self, e_s1: Tensor, e_s2: Tensor) -> None:
        self.queue1.push(e_s1, self.model.adapter1.label(e_s1))
        self.queue2.push(e_s2, self.model.adapter2.label(e_s2))


class V1(Ablation):
    """Three binary domain discriminators, for (S1, S2), (S1, T) and (S2, T), replace F'_j.

    A discriminator is an F' with two classes, whose label h is always 0, for its first domain.
    """

    title = "V1: binary discriminators"

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__(model, config)
        self.d_12 = self.adopt(cda.build_mlp(model.features, model.hidden, 2))
        self.d_1t = self.adopt(cda.build_mlp(model.features, model.hidden, 2))
        self.d_2t = self.adopt(cda.build_mlp(model.features, model.hidden, 2))

    def pull_step(self, t: Batch) -> Losses:
        e_t = self.model.encode(t["x"], self.bf16)
        r_t = cda.reverse(e_t, self.config.pull * self.reversal_scale)
        l_p = l_gp = e_t.new_zeros(())
        for discriminator, queue in (self.d_1t, self.queue1), (self.d_2t, self.queue2):
            e_s, _ = queue.get_entries()
            l_p = l_p + compute_discriminator_loss(discriminator, e_s, r_t)
            l_gp = l_gp + cda.compute_continuity_loss(discriminator, e_t, make_zero_labels(e_t))
        self.descend(l_p + self.config.penalty * l_gp)
        return {"L_p": l_p.detach(), "L_gp": l_gp.detach()}

    def shrink(self, e_s1: Tensor, e_s2: Tensor) -> Tensor:
        self.fill_queues(e_s1, e_s2)
        strength = self.config.shrink * self.reversal_scale
        r_s1, r_s2 = cda.reverse(e_s1, strength), cda.reverse(e_s2, strength)
        return compute_discriminator_loss(self.d_12, r_s1, r_s2)


def compute_discriminator_loss(discriminator: nn.Module, e_p: Tensor, e_q: Tensor) -> Tensor:
    """-E_P[log d(e)] - E_Q[log(1 - d(e))], where d(e) is the probability of class 0.

    e_p: (N, D) and e_q: (M, D), the features of domains P and Q -> ()
    """
    log_odds = (cda.agreement(discriminator(e), make_zero_labels(e)) for e in (e_p, e_q))
    return cda.compute_adversarial_loss(*log_odds)


def make_zero_labels(e: Tensor) -> Tensor:
    """Return the label 0 for each row of `e`.   (N, D) -> (N,)"""
    return e.new_zeros(len(e), dtype=torch.long)


class V2(Ablation):
    """Shrinkage and Pull share one optimizer step, and Pull's gradient reaches both sources."""

    title = "V2: one step, no source fixed"
    descents = 1
    unfixed_queue_names: tuple[str, ...] = ("queue1", "queue2")

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__(model, config)
        self.pending_losses: list[Tensor] = []
        for name in self.unfixed_queue_names:
            batch = DifferentiableBatch(self.reversal_scale, config.pull)
            setattr(self, name, batch.to(self.device))

    def descend(self, loss: Tensor) -> None:
        """Defer `loss` to the single optimizer step at the end of `update`."""
        self.pending_losses.append(loss)

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        losses = super().update(s1, s2, t)
        super().descend(self.pending_losses.pop() + self.pending_losses.pop())
        return losses


class V3(V2):
    """One optimizer step, in which Pull's gradient reaches S1 but not S2."""

    title = "V3: one step, S1 not fixed"
    unfixed_queue_names = ("queue1",)


class V4(V2):
    """One optimizer step, in which Pull's gradient reaches S2 but not S1."""

    title = "V4: one step, S2 not fixed"
    unfixed_queue_names = ("queue2",)


class DifferentiableBatch(cda.Queue):
    """Replaces a `Queue` by the current batch, which is not detached, after gradient reversal."""

    def __init__(self, reversal_scale: Tensor, pull_coefficient: float) -> None:
        super().__init__(0, 0)
        self.reversal_scale = reversal_scale
        self.pull_coefficient = pull_coefficient
        self.batch: list[tuple[Tensor, Tensor]] = []

    def push(self, e: Tensor, h: Tensor) -> None:
        self.batch = [(cda.reverse(e, self.pull_coefficient * self.reversal_scale), h)]

    def get_entries(self) -> tuple[Tensor, Tensor]:
        return self.batch.pop()


class V5(Ablation):
    """No Shrinkage: L_s is zero. The sources still train the classifiers and fill the queues."""

    title = "V5: no Shrinkage"

    def shrink(self, e_s1: Tensor, e_s2: Tensor) -> Tensor:
        self.fill_queues(e_s1, e_s2)
        return e_s1.new_zeros(())


class V6(Ablation):
    """No queue: Pull uses only the newest batch of each source, which is still detached."""

    title = "V6: no queue"

    @staticmethod
    def fixed(config: Config) -> dict[str, Any]:
        return {"queue_size": config.batch_size}


class V7(Ablation):
    """No continuity constraint: the weight of L_gp is zero."""

    title = "V7: no continuity constraint"

    @staticmethod
    def fixed(config: Config) -> dict[str, Any]:
        return {"penalty": 0.0}


METHODS = {method.__name__.lower(): method for method in (V1, V2, V3, V4, V5, V6, V7)}
