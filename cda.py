"""Continuous Domain Adaptation (Xu et al., ACM MM 2022, arXiv 2208.13121), in one file.

Images change with a continuous attribute, such as angle or age. Training sees two labelled
*source* domains S1 and S2 and some unlabelled target domains T, the *probes*, and never an
attribute value. The model should then work over the whole range, unseen values included.

The paper treats every domain as a point on one trajectory. Two steps alternate:

    Pull        keeps the sources' features fixed, and aligns the probes with both;
    Shrinkage   learns the classes from the sources, and aligns S1 with S2.

This file needs only torch, so it can be copied alone into another project:

    model = Model(encoder, features=64, classes=10)
    fit(CDA(model, Config(steps=1000)), (x_s1, y_s1), (x_s2, y_s2), x_t)
    labels = predict(model, x).argmax(1)

To see whether adaptation helped, train a second model with `SourceOnly` in place of `CDA`.
With `data.py` beside it, `python cda.py --dataset smallnorb --split P2S1` runs an experiment.

The file follows the paper: the encoder, the adapters, the discrepancy, the penalty, the queue,
Pull, Shrinkage and the loop. The method ends at `predict`. After it come the experiment,
domain-specific BatchNorm, batching, and the checks on the input.

Shapes: N and M count samples, D features and K classes. MIT licence.
"""

import math
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import chain, count, islice, pairwise, repeat
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

Batch = Mapping[str, Tensor]  # inputs "x" and, from a source, labels "y"
StepBatches = tuple[Batch, Batch, Batch]  # of S1, S2 and the probes
Losses = dict[str, Tensor]
Pair = tuple[Tensor, Tensor]

# ---------------------------------------------------------------------------------- settings


@dataclass(frozen=True)
class Config:
    """The hyperparameters. The defaults are tuned; `PAPER` has the paper's values."""

    steps: int = 3000  # each is one Shrinkage step and one Pull step
    batch_size: int = 64  # of each source; a batch of probes is twice as large
    lr: float = 6e-3  # Adam's peak learning rate; try 1e-4 on a pretrained encoder
    anneal: bool = True  # linear warm-up of the learning rate, then linear decay to zero
    weight_decay: float = 0.15  # decoupled, as in AdamW
    smoothing: float = 0.1  # label smoothing in L_ce
    other_source: float = 0.5  # weight of the other source in F_j's cross-entropy
    shrink: float = 0.1  # gradient reversal coefficient in Shrinkage
    pull: float = 0.3  # gradient reversal coefficient in Pull
    ramp: float = 1.0  # fraction of the steps over which both coefficients warm up
    penalty: float = 1.0  # weight of the continuity constraint L_gp
    queue_size: int = 512  # features kept for each source
    device: str | torch.device = "auto"  # CUDA if it is available, otherwise the CPU
    bf16: bool = True  # bfloat16 for images and long queues, if the hardware supports it

    def __post_init__(self) -> None:
        for field in fields(Config):
            value = getattr(self, field.name)
            check_setting(field.name, value, field.type, *SETTING_RANGES.get(field.name, ()))
            if field.type is int:  # accept a count such as 1e4
                object.__setattr__(self, field.name, int(value))


# Config(**PAPER) has the paper's hyperparameters: plain Adam, hard labels, F_j on source j alone.
# It keeps two additions of ours: the decay in `reverse`, and domain-specific BatchNorm.
PAPER: dict[str, Any] = {
    "lr": 1e-4,
    "anneal": False,
    "weight_decay": 0.0,
    "smoothing": 0.0,
    "other_source": 0.0,
}

# ---------------------------------------------------------------------------------- networks


class Encoder(nn.Module):
    """E, the four-layer CNN: square images (N, channels, size, size) -> features (N, D)."""

    def __init__(
        self,
        channels: int = 1,
        size: int = 32,
        widths: tuple[int, ...] = (32, 64, 128),
        features: int = 128,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self.standardize = standardize
        self.convolutions = nn.Sequential()
        for in_channels, out_channels in pairwise((channels, *widths)):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
            batch_norm = nn.BatchNorm2d(out_channels)
            self.convolutions.extend([convolution, batch_norm, nn.ReLU(inplace=True)])
            size = math.ceil(size / 2)
        self.output = nn.Sequential(
            nn.Linear(widths[-1] * size * size, features, bias=False),
            nn.BatchNorm1d(features),
            nn.ReLU(inplace=True),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        if self.standardize:  # each image to zero mean and unit variance, whatever the lighting
            x = F.layer_norm(x, x.shape[1:])
        feature_maps = self.convolutions(x).permute(0, 2, 3, 1)
        return self.output(feature_maps.flatten(1))  # in channels-last order, this copies nothing


def build_mlp(in_features: int, hidden: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, out_features)
    )


class Adapter(nn.Module):
    """A_j: a content classifier F_j and an auxiliary one F'_j, each (N, D) -> logits (N, K)."""

    def __init__(self, features: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.content = build_mlp(features, hidden, classes)
        self.auxiliary = build_mlp(features, hidden, classes)

    @torch.no_grad()
    def label(self, e: Tensor) -> Tensor:
        """h_j(e) = argmax F_j(e).   (N, D) -> (N,)"""
        return self.content(e).argmax(1)


class Model(nn.Module):
    """An encoder E, which is any module from (N, ...) to (N, features), and two adapters."""

    def __init__(self, encoder: nn.Module, features: int, classes: int, hidden: int = 128) -> None:
        super().__init__()
        if classes < 2:
            raise ValueError(f"a classifier needs at least two classes; got classes={classes}")
        self.encoder = encoder
        self.features, self.classes, self.hidden = features, classes, hidden
        self.adapter1 = Adapter(features, classes, hidden)
        self.adapter2 = Adapter(features, classes, hidden)
        self.router = Router()  # domain-specific BatchNorm at prediction time; see below

    def encode(self, x: Tensor, bf16: bool = False) -> Tensor:
        """e = E(x).   (N, ...) -> (N, D)"""
        return run_encoder(self, x, bf16)

    def compute_labels(self, e: Tensor) -> Tensor:
        """h_1(e) and h_2(e).   (N, D) -> (2, N)"""
        return torch.stack([self.adapter1.label(e), self.adapter2.label(e)])

    def classify(self, e: Tensor) -> Tensor:
        """F_1(e) + F_2(e).   (N, D) -> logits (N, K)"""
        return self.adapter1.content(e) + self.adapter2.content(e)

    def forward(self, x: Tensor) -> Tensor:
        """The mean of F_1 and F_2, whose sum would be overconfident.   (N, ...) -> (N, K)"""
        return self.classify(self.encode(x)) / 2

    def train(self, mode: bool = True) -> Self:
        """Keep frozen submodules in eval mode, so that their BatchNorm statistics stay fixed."""
        super().train(mode)
        for module in self.encoder.modules():
            if {weight.requires_grad for weight in module.parameters()} == {False}:
                module.eval()
        return self


# ---------------------------------------------------------------------------------- discrepancy


def agreement(z: Tensor, h: Tensor) -> Tensor:
    """The log-odds of s = softmax(z)[h]: how far F'_j, with logits z, agrees with F_j's label h.

        log(s / (1 - s)) = z_h - logsumexp_{k != h} z_k

    -log s and -log(1 - s) are the softplus of its negative and of itself. Both stay finite on
    saturated logits, where 1 - softmax rounds to zero.   z: (N, K), h: (N,) -> (N,)
    """
    h = h.unsqueeze(-1)
    return z.gather(-1, h).squeeze(-1) - z.scatter(-1, h, -math.inf).logsumexp(-1)


def compute_adversarial_loss(p: Tensor, q: Tensor) -> Tensor:
    """L_j, whose minimum over F'_j measures the discrepancy D_j between domains P and Q.

        L_j(P, Q) = -E_P[log s_j] - E_Q[log(1 - s_j)]   >= 0
        D_j(P, Q) = sup over F'_j of -L_j(P, Q) = 2 JS(P, Q) - log 4

    F'_j learns to agree with F_j on P and to disagree on Q, which it can do only as far as the
    domains differ.   p: (N,) and q: (M,), the `agreement` on each domain -> ()
    """
    return F.softplus(-p).mean() + F.softplus(q).mean()


def reverse(e: Tensor, strength: float | Tensor) -> Tensor:
    """Gradient reversal: the value is e, but its gradient is multiplied by -strength.

    One optimizer step then trains both adversaries: F'_j lowers L_j, and E raises it, which lowers
    D_j. An E with no final BatchNorm could raise it by growing e without bound, so the strength
    decays once the mean square of e exceeds 4.   (N, D) -> (N, D)
    """
    decay = (4 / e.detach().square().mean()).clamp(max=1).square()
    return torch.lerp(e.detach(), e, -strength * decay)


# ---------------------------------------------------------------------------------- penalty


def compute_discrepancy_gradient(
    auxiliary: Callable[[Tensor], Tensor], e_t: Tensor, h_t: Tensor
) -> Tensor:
    """d D_j / d e_t for each probe sample, whose term of D_j is log(1 - s_j(e_t)).

    Differentiable in F'_j alone. It is taken for each sample, and not through `reverse`: a mean or
    a reversal would scale it far from 1.   e_t: (N, D), h_t: (N,) -> (N, D)
    """
    e_t = e_t.detach().requires_grad_()
    terms = -F.softplus(agreement(auxiliary(e_t), h_t))
    return torch.autograd.grad(terms.sum(), e_t, create_graph=True)[0]


def compute_continuity_loss(
    auxiliary: Callable[[Tensor], Tensor], e_t: Tensor, h_t: Tensor
) -> Tensor:
    """Adapter j's term of the gradient penalty L_gp: E_T[(||d D_j / d e_t|| - 1)^2].

    It bounds how fast the discrepancy changes around a probe, so that pulling the probe also
    pulls its unseen neighbours.   e_t: (N, D), h_t: (N,) -> ()
    """
    gradient = compute_discrepancy_gradient(auxiliary, e_t, h_t)
    return (gradient.norm(dim=1) - 1).square().mean()


# ---------------------------------------------------------------------------------- queue


class Queue(nn.Module):
    """Q_j: the newest `size` features of source j, first in, first out, with their labels h_j.

    It gives Pull a larger sample of the source than one batch, and carries no gradient.
    """

    e: Tensor
    h: Tensor

    def __init__(self, size: int, features: int) -> None:
        super().__init__()
        self.size = size
        self.length = 0  # the entries are the last `length` rows of the buffers
        self.register_buffer("e", torch.zeros(size, features))
        self.register_buffer("h", torch.zeros(size, dtype=torch.long))

    @torch.no_grad()
    def push(self, e: Tensor, h: Tensor) -> None:
        """Append entries, and drop the oldest beyond `size`.   e: (N, D), h: (N,)"""
        self.e.copy_(torch.cat([self.e, e])[-self.size :])
        self.h.copy_(torch.cat([self.h, h])[-self.size :])
        self.length = min(self.length + len(e), self.size)

    def get_entries(self) -> Pair:
        """Return the features and labels, oldest first.   -> (length, D), (length,)"""
        start = self.size - self.length
        return self.e[start:], self.h[start:]

    def get_extra_state(self) -> int:
        return self.length

    def set_extra_state(self, state: int) -> None:
        self.length = state


# ---------------------------------------------------------------------------------- Pull


def compute_pull_loss(adapter: Adapter, queue: Queue, e_t: Tensor, h_t: Tensor) -> Tensor:
    """Adapter j's term of L_p: L_j(Q_j, T), how well it tells its source from the probes.

    The queue carries no gradient, so the probes move to the source and not the other way.
    e_t: (N, D), h_t: (N,) -> ()
    """
    e_q, h_q = queue.get_entries()
    on_source = agreement(adapter.auxiliary(e_q).to(e_q.dtype), h_q)  # undo any autocast
    on_probes = agreement(adapter.auxiliary(e_t).to(e_t.dtype), h_t)
    return compute_adversarial_loss(on_source, on_probes)


# ---------------------------------------------------------------------------------- Shrinkage


def compute_shrink_loss(adapter: Adapter, e_own: Tensor, e_other: Tensor) -> Tensor:
    """Adapter j's term of L_s: L_j(S_j, S_other), how well it tells its source from the other.

    e_own: (N, D), e_other: (M, D) -> ()
    """
    on_own = agreement(adapter.auxiliary(e_own), adapter.label(e_own))
    on_other = agreement(adapter.auxiliary(e_other), adapter.label(e_other))
    return compute_adversarial_loss(on_own, on_other)


def compute_class_loss(adapter: Adapter, own: Pair, other: Pair, config: Config) -> Tensor:
    """Adapter j's term of L_ce: (1 - w) CE(F_j, S_j) + w CE(F_j, S_other), for w = `other_source`.

    The paper has w = 0, but prediction adds F_1 and F_2 in every domain.
    own and other: features (N, D) and labels (N,) -> ()
    """
    on_own, on_other = (
        F.cross_entropy(adapter.content(e), y, label_smoothing=config.smoothing)
        for e, y in (own, other)
    )
    return (1 - config.other_source) * on_own + config.other_source * on_other


# ---------------------------------------------------------------------------------- the loop


class Trainer(nn.Module):
    """An optimizer and its schedule. `state_dict()` holds all that is needed to resume training."""

    probe_fields: tuple[str, ...] = ("x",)  # the fields that `fit` puts in a batch of probes
    mixes_probes = False  # whether sources and probes share one pass, and so BatchNorm statistics

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__()
        self.config = config
        self.device = select_device(config.device)
        self.step = 0
        self.model = model.to(self.device)
        self.bf16 = config.bf16 and has_native_bf16(self.device)
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(
            model.parameters(), config.lr, weight_decay=config.weight_decay, fused=fused
        )

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        """Train on a batch of each source and one of the probes; return the losses by name."""
        raise NotImplementedError

    def schedule(self) -> None:
        """Set each parameter group's learning rate: warm up for 5% of the steps, then decay."""
        progress = (self.step + 0.5) / self.config.steps
        factor = min(progress / 0.05, (1 - progress) / 0.95) if self.config.anneal else 1
        for group in self.optimizer.param_groups:
            peak_lr = group.setdefault("initial_lr", group["lr"])
            group["lr"] = peak_lr * factor

    def descend(self, loss: Tensor) -> None:
        """Take one optimizer step. Parameters that `loss` does not depend on are unchanged."""
        self.optimizer.zero_grad(set_to_none=True)  # Adam would still move on a zero gradient
        loss.backward()
        self.optimizer.step()

    def adopt(self, network: nn.Module) -> nn.Module:
        """Add the parameters of `network` to the optimizer, and return it."""
        self.optimizer.add_param_group({"params": network.to(self.device).parameters()})
        return network

    def encode_sources(self, s1: Batch, s2: Batch) -> Pair:
        """Encode both in one pass, so that they share BatchNorm statistics.   -> (N, D), (M, D)"""
        e = self.model.encode(torch.cat([s1["x"], s2["x"]]), self.bf16)
        e_s1, e_s2 = e.split([len(s1["x"]), len(s2["x"])])
        return e_s1, e_s2

    def cross_entropy(self, e_s1: Tensor, y_s1: Tensor, e_s2: Tensor, y_s2: Tensor) -> Tensor:
        """L_ce, from each source's features (N, D) and labels (N,)."""
        s1, s2 = (e_s1, y_s1), (e_s2, y_s2)
        l_1 = compute_class_loss(self.model.adapter1, s1, s2, self.config)
        l_2 = compute_class_loss(self.model.adapter2, s2, s1, self.config)
        return l_1 + l_2

    def get_extra_state(self) -> dict[str, Any]:
        return {"step": self.step, "optimizer": self.optimizer.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.optimizer.load_state_dict(state["optimizer"])


class CDA(Trainer):
    """The paper's alternating direction strategy."""

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__(model, config)
        self.queue1 = Queue(config.queue_size, model.features).to(self.device)
        self.queue2 = Queue(config.queue_size, model.features).to(self.device)
        self.reversal_scale = torch.zeros((), device=self.device)  # warms up from 0 to 1

    def schedule(self) -> None:
        """Also warm up gradient reversal: the gradient of an untrained F'_j is noise."""
        super().schedule()
        ramp_steps = max(self.config.ramp * self.config.steps, 1)
        self.reversal_scale.fill_(math.tanh(5 * self.step / ramp_steps))  # tanh(5) = 0.9999

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        """Shrinkage runs first, because it fills the queues that Pull reads."""
        losses = self.shrink_step(s1, s2)
        losses.update(self.pull_step(t))
        return losses

    def pull_step(self, t: Batch) -> Losses:
        """Minimise L_p + L_gp. Trains E and F'_j."""
        l_p, l_gp = self.pull(self.model.encode(t["x"], self.bf16))
        self.descend(l_p + self.config.penalty * l_gp)
        return {"L_p": l_p.detach(), "L_gp": l_gp.detach()}

    def pull(self, e_t: Tensor) -> Pair:
        """L_p, through gradient reversal, and L_gp."""
        a_1, a_2 = self.model.adapter1, self.model.adapter2
        h_1, h_2 = self.model.compute_labels(e_t)
        r_t = reverse(e_t, self.config.pull * self.reversal_scale)
        with use_autocast(e_t, self.bf16 and self.config.queue_size > 4096):  # long, so costly
            l_p = compute_pull_loss(a_1, self.queue1, r_t, h_1)
            l_p += compute_pull_loss(a_2, self.queue2, r_t, h_2)
        l_gp = compute_continuity_loss(a_1.auxiliary, e_t, h_1)
        l_gp += compute_continuity_loss(a_2.auxiliary, e_t, h_2)
        return l_p, l_gp

    def shrink_step(self, s1: Batch, s2: Batch) -> Losses:
        """Minimise L_ce + L_s, and fill the queues. Trains E, F_j and F'_j."""
        e_s1, e_s2 = self.encode_sources(s1, s2)
        l_ce = self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
        l_s = self.shrink(e_s1, e_s2)
        self.descend(l_ce + l_s)
        return {"L_ce": l_ce.detach(), "L_s": l_s.detach()}

    def shrink(self, e_s1: Tensor, e_s2: Tensor) -> Tensor:
        """L_s, through gradient reversal. Each source also enters Q_j, with its labels h_j."""
        a_1, a_2 = self.model.adapter1, self.model.adapter2
        self.queue1.push(e_s1, a_1.label(e_s1))
        self.queue2.push(e_s2, a_2.label(e_s2))
        r_s = reverse(torch.cat([e_s1, e_s2]), self.config.shrink * self.reversal_scale)
        r_s1, r_s2 = r_s.split([len(e_s1), len(e_s2)])
        return compute_shrink_loss(a_1, r_s1, r_s2) + compute_shrink_loss(a_2, r_s2, r_s1)


class SourceOnly(Trainer):
    """The baseline: the same model, trained with L_ce alone. It never reads the probes."""

    probe_fields = ()

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        e_s1, e_s2 = self.encode_sources(s1, s2)
        l_ce = self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
        self.descend(l_ce)
        return {"L_ce": l_ce.detach()}


# Whole arrays, as (x, y) for a source and x for the probes; a Dataset; or an iterable of batches.
Data = Tensor | tuple[Any, ...] | Dataset[Any] | Iterable[Any]


def fit(
    trainer: Trainer,
    source1: Data,
    source2: Data,
    probes: Data = (),
    report: Callable[[dict[str, float]], None] | None = None,
    update: Callable[[Batch, Batch, Batch], Losses] | None = None,
) -> Model:
    """Train until `trainer.config.steps`, and return the model in eval mode.

    Args:
        trainer: the method, which holds the model.
        source1, source2: labelled samples, with inputs (N, ...) and class indices (N,).
        probes: unlabelled inputs (M, ...), of all probe domains together.
        report: receives the losses after every step on a CPU, and every 25th on a GPU.
        update: replaces `trainer.update`, for example to replay it as a CUDA graph.
    """
    config, model = trainer.config, trainer.model
    update = update or trainer.update
    batches = load_batches(trainer.train(), [source1, source2], probes)
    report_interval = 1 if trainer.device.type == "cpu" else 25  # reading a loss waits for the GPU

    for s1, s2, t in batches:
        trainer.schedule()
        losses = update(s1, s2, t)
        trainer.step += 1
        is_finished = trainer.step == config.steps
        if is_finished and t and not trainer.mixes_probes:
            calibrate(model, chain([(s1, s2, t)], islice(batches, min(config.steps, 31))))
        if is_finished or trainer.step % report_interval == 0:
            values = check_losses(losses, trainer.step)
            if report:
                report(values)
                trainer.train()  # the callback may have validated in eval mode
        if is_finished:
            break
    return model.eval()


@torch.no_grad()
def predict(model: Model, x: Data, batch_size: int = 128) -> Tensor:
    """Return class probabilities, whose argmax is that of F_1(e) + F_2(e).   (N, ...) -> (N, K)

    The rows for a Dataset or a DataLoader are in the order of the data set, and on the CPU.
    """
    weight = next(model.parameters())
    with use_eval_mode(model):
        logits = torch.cat([model(move_input(part, weight)) for part in split_input(x, batch_size)])
    if rows := (~logits.isfinite().all(1)).nonzero().flatten().tolist():
        raise FloatingPointError(f"the prediction for x[{rows[0]}] is not finite; check it for NaN")
    return logits.softmax(1).to(x.device if isinstance(x, Tensor) else "cpu")


# ---------------------------------------------------------------------------------- the experiment


def run_experiment(argv: Sequence[str] | None = None) -> tuple[Model, dict[str, float]]:
    """Train on one split of a data set, and return the model and each test domain's accuracy (%).

    It needs `data.py` beside this file. Each field of `Config` and `data.DataConfig` is a flag.
    """
    data = import_sibling("data")
    flags = parse_flags(argv, data)
    data_config = data.DataConfig(**{f.name: flags[f.name] for f in fields(data.DataConfig)})
    config = Config(**{f.name: flags[f.name] for f in fields(Config)})
    task = data.load_task(data_config)

    torch.manual_seed(data_config.seed)
    _, channels, size, _ = task.sources[0].inputs.shape
    model = Model(Encoder(channels, size, standardize=True), 128, len(task.classes))
    trainer = SourceOnly(model, config) if flags["method"] == "source-only" else CDA(model, config)

    def report_losses(losses: dict[str, float]) -> None:
        if trainer.step % 100 == 0:
            print(f"step {trainer.step}:", *(f"{name} {losses[name]:.3f}" for name in losses))

    source1, source2, probes = data.create_batch_iterators(
        task, config.batch_size, data_config.seed
    )
    fit(trainer, source1, source2, probes, report_losses)

    accuracies = {}
    for domain in task.test_domains:
        x = data.convert_to_float(domain.inputs[torch.arange(len(domain.inputs))])
        is_correct = predict(model, x).argmax(1) == domain.labels
        accuracies[domain.name] = 100 * int(is_correct.sum()) / len(x)
        print(f"{task.attribute} {domain.name}: {accuracies[domain.name]:.1f}%")
    print(f"mean over the targets: {fmean(accuracies[name] for name in task.target_names):.1f}%")
    return model, accuracies


def parse_flags(argv: Sequence[str] | None, data: Any) -> dict[str, Any]:
    """Return the flags of `run_experiment` by name, over `--paper` and the data set's defaults."""
    parser = ArgumentParser(argument_default=SUPPRESS, allow_abbrev=False)
    parser.add_argument("--dataset", choices=data.LOADERS, default="glyphs")
    parser.add_argument("--method", choices=["cda", "source-only"], default="cda")
    parser.add_argument("--paper", action="store_true", help="use the paper's hyperparameters")
    for field in fields(data.DataConfig)[1:] + fields(Config):
        flag = "--" + field.name.replace("_", "-")
        if field.type is bool:
            parser.add_argument(flag, action=BooleanOptionalAction)
        else:
            parser.add_argument(flag, type=field.type if field.type in (int, float) else str)
    flags = vars(parser.parse_args(argv))
    defaults = vars(data.DataConfig()) | vars(Config()) | data.DEFAULTS[flags["dataset"]]
    if flags["method"] == "source-only":  # it takes one optimizer step where CDA takes two
        defaults["weight_decay"] = 2 * Config.weight_decay
    return defaults | (PAPER if flags.get("paper") else {}) | flags


# ---------------------------------------------------------------------------------- BatchNorm
# Not in the paper. Shrinkage normalises the sources by their statistics, and Pull the probes by
# theirs. Where the two differ, as under other lighting, one running average fits neither. So
# training ends by measuring both, and prediction selects one of the two for each sample.


class Router(nn.Module):
    """Domain-specific BatchNorm: selects the sources' or the probes' statistics for each sample.

    Its buffers are None, and it has no effect, until `calibrate` sets them. S is the length of
    `compute_channel_statistics`, and C counts the channels of all BatchNorm layers.
    """

    device_anchor: Tensor
    centres: Tensor  # (2, S): the means of two Gaussians, for the sources and for the probes
    whiteners: Tensor  # (2, S, S): their whitening matrices
    threshold: Tensor  # (): the log-likelihood ratio above which a sample counts as a probe
    scale: Tensor  # (C,): normalising z * scale + shift with the sources' statistics
    shift: Tensor  # (C,): equals normalising z with the probes'

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("device_anchor", torch.zeros(()), persistent=False)
        self.set_buffers({})

    def set_buffers(self, state: Mapping[str, Tensor], prefix: str = "", *_: Any) -> None:
        """Copy the buffers from `state`, whatever their shapes. A missing one becomes None."""
        for name in "centres", "whiteners", "threshold", "scale", "shift":
            value = state.get(prefix + name)
            if value is not None:
                value = value.to(self.device_anchor, copy=True)
            self.register_buffer(name, value)

    _load_from_state_dict = set_buffers  # type: ignore[assignment]

    def compute_log_likelihood_ratio(self, statistics: Tensor) -> Tensor:
        """2 log(p_probes / p_sources), up to a constant.   (N, S) -> (N,)"""
        whitened = (statistics - self.centres[:, None]) @ self.whiteners.mT
        distances = whitened.square().sum(2)
        return distances[0] - distances[1]


class RoutedBatchNorm(TorchFunctionMode):
    """Applies `model.router` during one forward pass. The first BatchNorm's input decides.

    Unlike a forward hook, it modifies no module, so several threads can predict at once.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.router = router = model.router
        layers = list_batch_norms(model.encoder)
        self.is_probe: Tensor | None = None  # (N, 1)
        widths = [layer.running_mean.shape[0] for layer in layers]
        maps = zip(layers, router.scale.split(widths), router.shift.split(widths), strict=True)
        self.affine_maps = {id(layer.running_mean): affine_map for layer, *affine_map in maps}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and id(args[1]) in self.affine_maps:
            args = self.rescale_probes(args[0], *self.affine_maps[id(args[1])]), *args[1:]
        return func(*args, **(kwargs or {}))

    def rescale_probes(self, z: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        if self.is_probe is None:
            ratio = self.router.compute_log_likelihood_ratio(compute_channel_statistics(z))
            self.is_probe = ratio[:, None] > self.router.threshold
        if z.shape[0] != self.is_probe.shape[0]:  # its rows are not the samples
            return z
        shape = z.shape[:2] + (1,) * (z.ndim - 2)
        scale, shift = scale.where(self.is_probe, 1), shift.where(self.is_probe, 0)
        return (z * scale.view(shape)).add_(shift.view(shape))


def compute_channel_statistics(z: Tensor) -> Tensor:
    """The mean and log standard deviation of up to 128 channels.   (N, channels, ...) -> (N, S)

    Changes of lighting, noise and blur all show in them.
    """
    z = z[:, :128]
    spatial_axes = tuple(range(2, z.ndim))
    if not spatial_axes:
        return z
    mean = z.mean(spatial_axes, keepdim=True)
    variance = (z - mean).square().mean(spatial_axes)
    return torch.cat([mean.flatten(1), (variance + 1e-5).log() / 2], 1)


@torch.no_grad()
def calibrate(model: Model, batches: Iterable[StepBatches]) -> None:
    """Re-estimate the BatchNorm statistics from `batches` of S1, S2 and the probes.

    The layers get the sources' statistics, and `model.router` the probes'. Frozen layers are
    unchanged. This does not calibrate probabilities.
    """
    layers = list_batch_norms(model.encoder)
    trained = [layer for layer in layers if layer.training and layer.num_batches_tracked]
    if not trained:
        return
    statistics: list[Tensor] = []  # (N, S) of each pass, at the first BatchNorm that it reaches
    moments: list[Tensor] = []  # (2, C) of each pass: the means and the variances

    def record_statistics(_: nn.Module, inputs: tuple[Tensor]) -> None:
        if len(statistics) == len(moments):
            statistics.append(compute_channel_statistics(inputs[0]))

    with use_eval_mode(model.encoder), ExitStack() as restore:
        for layer in layers:
            restore.enter_context(layer.register_forward_pre_hook(record_statistics))
            restore.callback(setattr, layer, "momentum", layer.momentum)
            layer.momentum = 1.0  # the running statistics become those of each batch
            layer.train(layer in trained)
        for s1, s2, t in batches:
            for x in torch.cat([s1["x"], s2["x"]]), t["x"]:
                model.encoder(x)
                rows = [(layer.running_mean, layer.running_var + layer.eps) for layer in layers]
                moments.append(torch.cat([torch.stack(row) for row in rows], 1))
    statistics_s, statistics_t = torch.cat(statistics[0::2]), torch.cat(statistics[1::2])
    mean_s, variance_s = torch.stack(moments[0::2]).mean(0)
    mean_t, variance_t = torch.stack(moments[1::2]).mean(0)

    widths = [len(layer.running_mean) for layer in layers]
    means, variances = mean_s.split(widths), variance_s.split(widths)
    for layer, mean, variance in zip(layers, means, variances, strict=True):
        if layer in trained:
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance - layer.eps)

    router = model.router
    router.scale = (variance_s / variance_t).sqrt()
    router.shift = mean_s - router.scale * mean_t
    router.centres = torch.stack([statistics_s.mean(0), statistics_t.mean(0)])
    router.whiteners = torch.stack([*map(compute_whitening_matrix, (statistics_s, statistics_t))])
    # A probe must be likelier under the probes' Gaussian, and more so than 99.8% of the sources.
    log_det_s, log_det_t = router.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)
    source_quantile = router.compute_log_likelihood_ratio(statistics_s).quantile(0.998)
    source_quantile += 1e-3 * source_quantile.abs()  # it may be a repeated sample's exact ratio
    router.threshold = source_quantile.maximum(2 * (log_det_s - log_det_t))


def compute_whitening_matrix(rows: Tensor) -> Tensor:
    """W, where W^T W inverts the regularised covariance of `rows`.   (N, S) -> (S, S)"""
    covariance = torch.atleast_2d(rows.cpu().double().T.cov())
    covariance += (0.01 * covariance.diagonal() + 1e-5).diag()
    factor = torch.linalg.cholesky_ex(covariance).L  # NaN propagates, and a later check reports it
    return torch.linalg.inv_ex(factor).inverse.to(rows).contiguous()


# ---------------------------------------------------------------------------------- batching


def load_batches(trainer: Trainer, sources: list[Data], probes: Data) -> Iterator[StepBatches]:
    """Yield checked batches of S1, S2 and the probes: one for each step, and then any others."""
    model, steps, size = trainer.model, trainer.config.steps, trainer.config.batch_size
    remaining_steps = steps - trainer.step
    if remaining_steps <= 0:
        raise ValueError(f"this trainer has finished its {steps} steps; create a new trainer")
    check_batch_norms(model.encoder)
    class_counts = torch.zeros(2, model.classes, dtype=torch.long, device=trainer.device)
    iterators = [
        check_shuffled(iterate_batches(source, ("x", "y"), size, model), counts, remaining_steps)
        for source, counts in zip(sources, class_counts, strict=True)
    ]
    iterators.append(iterate_batches(probes, trainer.probe_fields, 2 * size, model))
    for number in count(1):
        s1, s2, t = batches = [next(iterator, None) for iterator in iterators]
        if s1 is None or s2 is None or t is None:
            if number > remaining_steps:  # `calibrate` uses as many batches as there are
                return
            name = ("source1", "source2", "probes")[batches.index(None)]
            raise ValueError(
                f"{name} yielded no batch at step {trainer.step + 1} of {steps}: it is empty or "
                "an exhausted iterator; pass tensors or a DataLoader"
            )
        if number == 1:
            check_scales(model, torch.cat([s1["x"], s2["x"]]))
            model.router.set_buffers({})  # training invalidates earlier statistics
        if number == remaining_steps and class_counts.sum(0).max() == class_counts.sum() > 100:
            raise ValueError("every label in training was the same; shuffle the sources")
        yield s1, s2, t


def iterate_batches(
    data: Any, field_names: tuple[str, ...], batch_size: int, model: Model
) -> Iterator[Batch]:
    """Yield shuffled training batches on the model's device, restarting `data` when exhausted."""
    if not field_names:
        yield from repeat({})
    if hasattr(data, "__array__"):
        data = (data,)
    if isinstance(data, tuple) and data:
        lengths = [len(array) for array in data]
        if len(data) != len(field_names) or len(set(lengths)) > 1:
            expected = " and ".join(field_names)
            raise ValueError(f"expected {expected}; got tensors of lengths {lengths}")
        tensors = dict(zip(field_names, map(convert_to_tensor, data), strict=True))
        if "y" in tensors:
            check_labels(convert_batch(tensors, field_names)["y"], model.classes)
        if not lengths[0]:
            return
        all_indices = (torch.randint(lengths[0], (batch_size,)) for _ in count())
        data = ({name: tensors[name][indices] for name in tensors} for indices in all_indices)
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size, shuffle=True)
    elif has_sampler(data, SequentialSampler):
        data = copy_loader(data, shuffle=True, drop_last=data.drop_last)

    weight = next(model.adapter1.parameters())
    is_empty = False
    while not is_empty:
        is_empty = True
        for item in data:
            batch = convert_batch(item, field_names)
            if "y" in batch:
                if is_empty or batch["y"].is_cpu or batch["y"].is_floating_point():
                    check_labels(batch["y"], model.classes)  # a GPU checks later integers itself
                batch["y"] = batch["y"].long()
            if len(batch["x"]) > 1:  # BatchNorm cannot train on a final batch of one sample
                yield {name: move_input(value, weight) for name, value in batch.items()}
            elif is_empty:
                raise ValueError(f"a loader needs a batch_size of 2 or more; got {len(batch['x'])}")
            is_empty = False


def split_input(data: Any, batch_size: int) -> Iterable[Tensor]:
    """Return the inputs of every sample in `data` once, in batches and in their stored order."""
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size)
    if not isinstance(data, DataLoader):
        return convert_to_tensor(data).split(batch_size)
    if has_sampler(data, SequentialSampler, RandomSampler):
        data = copy_loader(data, shuffle=False, drop_last=False)
    elif data.drop_last or not isinstance(data.dataset, IterableDataset):
        raise ValueError(
            f"a DataLoader with sampler={type(data.sampler).__name__} and "
            f"drop_last={data.drop_last} may reorder or skip samples; pass its dataset to predict"
        )
    return (convert_batch(item, ("x",))["x"] for item in data)


def convert_batch(item: Any, field_names: tuple[str, ...]) -> dict[str, Tensor]:
    """Return only the fields `field_names` of x, (x,), (x, y) or a dict, as tensors."""
    if not isinstance(item, Mapping):
        values = item if isinstance(item, list | tuple) else [item]
        item = dict(zip(("x", "y"), values, strict=False))
    if not all(getattr(item.get(name), "shape", None) for name in field_names):
        types = {name: type(value).__name__ for name, value in item.items()}
        raise ValueError(
            f"each batch needs {' and '.join(field_names)}, as tensors with one row for each "
            f"sample; got {types}"
        )
    batch = {name: convert_to_tensor(item[name]) for name in field_names}
    if "y" in batch and batch["y"].shape != batch["x"].shape[:1]:
        raise ValueError(
            f"labels must be class indices of shape ({len(batch['x'])},); got shape "
            f"{tuple(batch['y'].shape)}. Use y.argmax(1) if one-hot, or y.flatten() if a column"
        )
    return batch


def convert_to_tensor(array: Any) -> Tensor:
    """Return a tensor, or a NumPy or pandas array of numbers, as a detached tensor."""
    if isinstance(array, Tensor):
        return array.detach()
    if not hasattr(array, "__array__") or array.__array__().dtype.kind not in "biuf":
        actual = getattr(array, "dtype", type(array).__name__)
        raise ValueError(f"inputs and labels must be tensors or arrays of numbers, not {actual}")
    return torch.from_numpy(array.__array__().copy())


def move_input(x: Tensor, weight: Tensor) -> Tensor:
    """Give x the device of `weight`, and its dtype unless x holds integers, which may be tokens."""
    return x.to(weight if x.is_floating_point() else weight.device)


def has_sampler(data: Any, *sampler_types: type) -> bool:
    """Whether `data` is a plain DataLoader that batches the indices from one of `sampler_types`."""
    is_plain = type(data) is DataLoader and data.batch_size is not None
    return is_plain and type(data.sampler) in sampler_types


def copy_loader(loader: DataLoader[Any], shuffle: bool, drop_last: bool) -> DataLoader[Any]:
    names = "batch_size", "num_workers", "collate_fn", "worker_init_fn", "persistent_workers"
    options = {name: getattr(loader, name) for name in names}
    return DataLoader(loader.dataset, shuffle=shuffle, drop_last=drop_last, **options)


# ---------------------------------------------------------------------------------- utilities


def run_encoder(model: Model, x: Tensor, bf16: bool) -> Tensor:
    """`model.encoder(x)`, with autocast, domain-specific BatchNorm and a check of its shape."""
    is_routed = not model.training and model.router.scale is not None
    routing = RoutedBatchNorm(model) if is_routed else nullcontext()
    try:
        with routing, use_autocast(x, bf16 and x.ndim == 4):  # 8 bits suit pixels, not measurements
            e = model.encoder(x)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"the encoder failed on {x.dtype} of shape {tuple(x.shape)} ({error}); most encoders "
            "expect floats, and images as (N, channels, height, width) divided by 255"
        ) from error
    actual = tuple(e.shape) if isinstance(e, Tensor) else f"a {type(e).__name__}"
    if actual != (expected := (x.shape[0], model.features)):
        raise ValueError(f"the encoder returned {actual}; expected (N, features) = {expected}")
    return e.to(model.router.device_anchor.dtype)


def list_batch_norms(encoder: nn.Module) -> list[Any]:
    return [module for module in encoder.modules() if isinstance(module, BatchNorm)]


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in eval mode, and afterwards restore the mode of each submodule."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def use_autocast(x: Tensor, bf16: bool) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, torch.bfloat16) if bf16 else nullcontext()


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32. Before 2.11, torch cannot detect it on a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


def select_device(name: str | torch.device) -> torch.device:
    """Resolve "auto", and check that the device can run a kernel."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(1, device=name).neg()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise ValueError(f"device {name} is not available ({reason})") from error
    return torch.device(name)


# ---------------------------------------------------------------------------------- checks
# Each rejects an input that would otherwise give a silently wrong result, or an obscure error.

# The minimum and any maximum. Every other number is at least 0.
SETTING_RANGES: dict[str, Any] = {"steps": [1], "batch_size": [2], "queue_size": [1]}
SETTING_RANGES |= {"smoothing": [0, 0.5], "other_source": [0, 1], "ramp": [0, 1]}


def check_setting(
    name: str, value: Any, value_type: Any, low: float = 0, high: float = math.inf
) -> None:
    """Check a bool, or an int or float from `low` to `high`. None and other types pass."""
    if value_type is bool and value not in (True, False, None):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    if value_type not in (int, float) or value is None:
        return
    is_in_range = isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high
    if not is_in_range or (value_type is int and value % 1):
        expected = "a whole number" if value_type is int else "a finite number"
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, {limits}; got {value!r}")


def check_labels(y: Tensor, class_count: int) -> None:
    """Check that y holds class indices, or -100, which torch's cross-entropy ignores."""
    indices = y.long()
    is_in_range = (indices >= 0) & (indices < class_count)
    is_invalid = (indices != y) | ~(is_in_range | (indices == -100))
    if is_invalid.any():
        raise ValueError(
            f"with {class_count} classes, labels must be whole numbers from 0 to "
            f"{class_count - 1}; got {y[is_invalid][0].item():g}"
        )


def check_shuffled(batches: Iterator[Batch], class_counts: Tensor, steps: int) -> Iterator[Batch]:
    """Yield a source's batches, and add their labels to `class_counts`.

    Two samples of one batch should differ in class about as often as any two samples.
    """
    pair_count, mixed_pair_count = 0, class_counts.new_zeros(())
    for number, batch in enumerate(batches, 1):
        y = batch["y"]
        counts = F.one_hot(y.clamp(min=0), len(class_counts)).sum(0)
        class_counts += counts
        pair_count += len(y) * (len(y) - 1)
        mixed_pair_count += (counts * (len(y) - counts)).sum()
        if number.bit_count() == 1 or number == steps:  # reading a count waits for the GPU
            n = int(class_counts.sum())
            expected = int((class_counts * (n - class_counts)).sum()) / (n * (n - 1))
            if mixed_pair_count / pair_count < 0.8 * expected - 5 * math.sqrt(expected / n):
                raise ValueError("a source's batches are sorted by class; shuffle its samples")
        yield batch


@torch.no_grad()
def check_scales(model: Model, x: Tensor) -> None:
    """A linear layer cannot learn from columns whose scales are orders of magnitude apart."""

    def check_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if is_badly_scaled(inputs[0]):
            raise ValueError(
                "the columns of x differ too much in scale, from each other or from 1 (the largest "
                f"value is {x.abs().max():.3g}); standardise each, as in (x - mean) / std"
            )

    if is_badly_scaled(x) and not getattr(model.encoder, "scaled", False):
        linear = next(module for module in model.modules() if isinstance(module, nn.Linear))
        with linear.register_forward_pre_hook(check_input):  # an earlier layer may rescale x
            model(x)


def is_badly_scaled(x: Tensor) -> bool:
    if x.ndim != 2 or not x.is_floating_point():
        return False
    largest, ranges = x.abs().max(), x.amax(0) - x.amin(0)
    is_dense = (ranges > 0) & (x.count_nonzero(0) > len(x) / 2)
    return bool((largest > 1000 * ranges[is_dense]).any() or largest > 1e4 or 0 < largest < 1e-3)


def check_batch_norms(encoder: nn.Module) -> None:
    for name, module in encoder.named_modules(prefix="encoder"):
        if isinstance(module, BatchNorm) and not module.track_running_stats:
            raise ValueError(
                f"{name} needs track_running_stats=True, or predictions depend on their batch"
            )
        has_statistics = getattr(module, "num_batches_tracked", None) is not None
        if module.training and has_statistics and not isinstance(module, BatchNorm):
            raise ValueError(
                f"{name} would mix the probes into its running statistics; "
                "use one of torch's BatchNorm layers, outside TorchScript"
            )


def check_losses(losses: Losses, step: int) -> dict[str, float]:
    """Return the losses as floats, if all are finite."""
    values = {name: loss.item() for name, loss in losses.items()}
    if not all(map(math.isfinite, values.values())):
        raise FloatingPointError(
            f"a loss is not finite at step {step}: {values}; "
            "lower the learning rate, or check the data for NaN"
        )
    return values


# ---------------------------------------------------------------------------------- the repository
# Its harness adds resuming, results, plots and other methods. Nothing above needs the harness.

LAZY_NAMES = "DriftClassifier", "DriftRegressor", "Classifier", "walk_forward_validate"


def import_sibling(name: str) -> Any:
    """Import a module from beside this file. Once installed, it is inside the package `cda`."""
    return import_module(f"{__package__}.{name}" if __package__ else name)


def __getattr__(name: str) -> Any:
    if name not in LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Classifier":
        return import_sibling("harness.predict").Classifier
    module = "walk_forward" if name == "walk_forward_validate" else "estimator"
    return getattr(import_module(f"cda_toolkit.{module}"), name)


def main() -> None:
    if Path(__file__).with_name("harness").joinpath("cli.py").is_file():
        return import_sibling("harness.cli").main()
    try:
        run_experiment()
    except (ArithmeticError, ImportError, OSError, ValueError) as error:
        raise SystemExit(f"cda: error: {error}") from error


if __name__ == "__main__":
    main()
