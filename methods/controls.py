"""The bounds of every comparison, and two control experiments that the paper lacks."""

import torch

from cda import PAPER, Batch, Losses

from . import BaselineMethod, BaseMethod, PaperMethod
from .ablations import Ablation


class PaperTuned(PaperMethod):
    """The paper's settings, with a learning rate tuned by the same search as each baseline."""

    title = "CDA, the paper's settings with a tuned rate"
    replayable = True
    defaults = PAPER
    tuned = {"smallnorb": {"lr": 5e-4}, "emnist": {"lr": 0.0125}, "fgnet": {"lr": 0.0125}}


class NoReversal(Ablation):
    """CDA's passes, optimizer steps and BatchNorm statistics, without feature alignment."""

    title = "control: both reversals off"
    replayable = True
    fixed = staticmethod(BaselineMethod.fixed)


class Oracle(BaseMethod):
    """The upper bound: supervised training on the sources and on the probes' true labels."""

    descents = 1
    replayable = True
    probe_fields = ("x", "y")
    mixes_probes = True

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        inputs = [batch["x"] for batch in (s1, s2, t)]
        e = self.model.encode(torch.cat(inputs), self.bf16)
        e_s1, e_s2, e_t = e.split([len(x) for x in inputs])
        l_ce = self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
        l_t = self.cross_entropy(e_t, t["y"], e_t, t["y"])  # both classifiers train on the probes
        self.descend(l_ce + l_t)
        return {"L_ce": l_ce.detach(), "L_t": l_t.detach()}


METHODS = {
    "paper-tuned": PaperTuned,
    "no-reversal": NoReversal,
    "oracle": Oracle,
    "source-only": BaselineMethod,
}
