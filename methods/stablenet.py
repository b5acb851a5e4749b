"""StableNet (Zhang et al., CVPR 2021): weight the source samples to decorrelate the features."""

import math

import torch
from torch import Tensor, nn

from cda import Batch, Config, Losses, Model

from . import BaseMethod, LossWeight

INNER_LEARNING_RATES = (1.0,) * 10 + (0.1,) * 10  # of each SGD step on the sample weights


def compute_fourier_features(e: Tensor, omega: Tensor, phases: Tensor) -> Tensor:
    """sqrt(2) (cos a + sin a), for a = omega e + phases with each row rescaled to [0, pi / 2].

    e: (N, D), omega: (), phases: (D,) -> (N, D)
    """
    a = omega * e + phases
    low, high = a.amin(1, keepdim=True), a.amax(1, keepdim=True)
    a = (a - low) * (math.pi / 2 / (high - low).clamp(min=1e-12))
    return 2 * torch.sin(a + math.pi / 4)


def compute_dependence(phi: Tensor, pi: Tensor) -> Tensor:
    """The sum of squared covariances between different features, with rows weighted by pi.

    phi: (N, D), pi: (N,) -> ()
    """
    mean = pi @ phi
    covariance = (pi[:, None] * phi).T @ phi - mean.outer(mean)
    return covariance.square().sum() - covariance.diagonal().square().sum()


class Method(BaseMethod):
    title = "StableNet"
    descents = 1
    replayable = True
    tuned = {"fgnet": {"own_loss": 0.00286}}
    probe_fields = ()  # a domain generalisation method, which uses no target data
    features: Tensor  # (2 * batch_size, D): a moving average of earlier batches' features
    logits: Tensor  # (2 * batch_size,): a moving average of their sample weights' logits

    def __init__(self, model: Model, config: Config, own_loss: LossWeight = 0.0143) -> None:
        """The default `own_loss` is 1 / 70, as the original divides the dependence by 70."""
        super().__init__(model, config)
        self.loss_weight = own_loss
        self.register_buffer("features", torch.zeros(2 * config.batch_size, model.features))
        self.register_buffer("logits", torch.ones(2 * config.batch_size))
        self.to(self.device)
        self.memory_update_rate = torch.ones((), device=self.device)  # of the moving averages

    def schedule(self) -> None:
        super().schedule()
        self.memory_update_rate.fill_(max(1 / (self.step + 1), 0.1))

    def fit_sample_weights(self, e: Tensor) -> Tensor:
        """Return the logits v of sample weights that minimise the dependence between features.

        The dependence is measured on `e` and `self.features` together.   (N, D) -> (N,)
        """
        rows = torch.cat([e, self.features])
        v = e.new_ones(len(e), requires_grad=True)
        velocity = torch.zeros_like(v)
        for learning_rate in INNER_LEARNING_RATES:
            omega = torch.randn((), device=e.device)
            phi = compute_fourier_features(rows, omega, 2 * math.pi * torch.rand_like(e[0]))
            pi = torch.cat([v, self.logits]).softmax(0)
            loss = self.loss_weight * compute_dependence(phi, pi)
            (gradient,) = torch.autograd.grad(loss + v.softmax(0).square().sum(), v)
            velocity = 0.9 * velocity + gradient
            v = v - learning_rate * velocity
        return v.detach()

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        e = torch.cat(self.encode_sources(s1, s2))
        y = torch.cat([s1["y"], s2["y"]])
        v = self.fit_sample_weights(e.detach())
        criterion = nn.CrossEntropyLoss(reduction="none", label_smoothing=self.config.smoothing)
        adapters = self.model.adapter1, self.model.adapter2
        l_ce = (v.softmax(0) * sum(criterion(adapter.content(e), y) for adapter in adapters)).sum()
        self.descend(l_ce / 2)  # L_ce sums two classifiers

        row_count = min(len(e), len(self.features))
        self.features[:row_count].lerp_(e[:row_count].detach(), self.memory_update_rate)
        self.logits[:row_count].lerp_(v[:row_count], self.memory_update_rate)
        return {"L_ce": l_ce.detach()}
