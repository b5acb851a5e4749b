"""ATDOC-NA (Liang et al., CVPR 2021): pseudo-labels from nearest neighbours in a memory bank."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cda import Batch, Config, Losses, Model

from . import BaseMethod, LossWeight

NEIGHBOUR_COUNT = 5


def average_neighbour_scores(e: Tensor, ids: Tensor, features: Tensor, scores: Tensor) -> Tensor:
    """Return q (N, K): q_i is the mean score of the memory rows most similar to e_i.

    e: (N, D); ids: (N,), each sample's own row in the memory bank, which is excluded;
    features: (M, D), the bank's unit-length features; scores: (M, K), its class scores.
    """
    similarity = (e @ features.T).scatter_(1, ids[:, None], -math.inf)
    return scores[similarity.topk(min(NEIGHBOUR_COUNT, len(features))).indices].mean(1)


def compute_pseudo_label_loss(logits: Tensor, q: Tensor) -> Tensor:
    """L_t = sum_i w_i CE(logits_i, argmax q_i) / sum_i w_i, with w_i = max q_i.   (N, K) -> ()"""
    w, y = q.max(1)
    return (w * F.cross_entropy(logits, y, reduction="none")).sum() / w.sum()


def sharpen_probabilities(p: Tensor) -> Tensor:
    """p_ik^2 / sum_j p_jk^2. The sum over the batch balances the classes.   (N, K) -> (N, K)"""
    return F.normalize(p.square(), p=1, dim=0)


class Method(BaseMethod):
    title = "ATDOC"
    descents = 1
    replayable = True
    tuned = {"emnist": {"own_loss": 1.0}, "smallnorb": {"own_loss": 1.0}}
    probe_fields = ("x", "id")
    features: Tensor  # (M, D): the memory bank, with a row for each probe sample
    scores: Tensor  # (M, K)

    def __init__(
        self, model: Model, config: Config, probe_images: int, own_loss: LossWeight = 0.2
    ) -> None:
        super().__init__(model, config)
        self.loss_weight = own_loss
        self.register_buffer("features", F.normalize(torch.rand(probe_images, model.features)))
        self.register_buffer("scores", torch.full((probe_images, model.classes), 1 / model.classes))
        self.to(self.device)
        self.pseudo_label_weight = torch.zeros((), device=self.device)  # of L_t, set each step

    def schedule(self) -> None:
        super().schedule()
        self.pseudo_label_weight.fill_(self.loss_weight * (self.step / self.config.steps))

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        model, ids = self.model, t["id"]
        e_s1, e_s2 = self.encode_sources(s1, s2)
        l_ce = self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
        e_t = model.encode(t["x"], self.bf16)
        q = average_neighbour_scores(e_t.detach(), ids, self.features, self.scores)
        l_t = compute_pseudo_label_loss(model.classify(e_t) / 2, q)
        self.descend(l_ce / 2 + self.pseudo_label_weight * l_t)  # L_ce sums two classifiers

        # Update the memory bank in training mode: the running statistics include the sources.
        with torch.no_grad():
            e_t = model.encode(t["x"], self.bf16)
            # Duplicate ids all write their first occurrence, so that the result is deterministic.
            first_indices = (ids[:, None] == ids).int().argmax(1)
            self.features[ids] = F.normalize(e_t)[first_indices]
            probabilities = (model.classify(e_t) / 2).softmax(1)
            self.scores[ids] = sharpen_probabilities(probabilities)[first_indices]
        return {"L_ce": l_ce.detach(), "L_t": l_t.detach()}
