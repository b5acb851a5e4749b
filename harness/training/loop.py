"""The one path from a `Task` to `cda.fit`: the model, the trainer and its steps."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import cda
from cda_toolkit.messages import InputError, Option, create_progress_bar

from .. import methods, registry
from ..settings import Settings
from ..task import Task
from . import batches
from .cuda_graph import GraphedUpdate

StepCallback = Callable[[methods.BaseMethod, dict[str, float]], None]
SourceTransform = Callable[[Iterator[cda.Batch]], Iterator[cda.Batch]]


class MLP(nn.Sequential):
    """The encoder of vectors: (N, input_count) -> (N, 128)."""

    scaled = True  # the reader has scaled its inputs, so `cda.fit` skips that check

    def __init__(self, input_count: int) -> None:
        super().__init__()
        for in_features, out_features in (input_count, 256), (256, 128):
            linear = nn.Linear(in_features, out_features, bias=False)
            self.extend([linear, nn.BatchNorm1d(out_features), nn.ReLU(inplace=True)])


def build_model(
    settings: Settings,
    input_spec: Any,
    preprocessor: Any,
    class_count: int,
    weights: str | None = "",
) -> cda.Model:
    """Return an MLP model if there is a preprocessor, and otherwise a model of images.

    `input_spec` and `preprocessor` are those of a `Task`; `weights` is passed to `Backbone`.
    """
    if preprocessor:
        return cda.Model(MLP(preprocessor.output_count), 128, class_count)
    if settings.is_pretrained:
        from ..images.backbones import Backbone

        backbone = Backbone(settings.encoder, settings.size, settings.frozen, weights)
        return cda.Model(backbone, backbone.feature_count, class_count, hidden=512)
    encoder = cda.Encoder(input_spec.channels, input_spec.size, standardize=settings.standardize)
    return cda.Model(encoder, 128, class_count)


def train_network(
    settings: Settings,
    task: Task,
    on_step: StepCallback | None = None,
    source_transform: SourceTransform | None = None,
    show_progress: bool = False,
) -> methods.BaseMethod:
    """Train from the start to the end. See `run_steps` for the arguments."""
    trainer = create_trainer(settings, task)
    call_fit_table(trainer, settings, task)
    run_steps(trainer, settings, task, on_step, source_transform, show_progress)
    return trainer


def uses_fit_table(settings: Settings, task: Task) -> bool:
    """Return whether the task's inputs are vectors, and the method takes all of them at once."""
    hook = registry.get_trainer_type(settings.method).fit_table
    return task.preprocessor is not None and hook is not methods.BaseMethod.fit_table


def create_trainer(settings: Settings, task: Task) -> methods.BaseMethod:
    """Seed torch with `settings.seed`, and return a trainer at step 0."""
    reads_probes = bool(registry.get_trainer_type(settings.method).probe_fields)
    if reads_probes and not task.probes and not uses_fit_table(settings, task):
        raise InputError(
            f"{settings.method} needs probes, and there are none: add rows with a blank label or "
            "unlabelled images as <domain>/<image>, choose a split that has probes, name fewer "
            "sources and add ",
            Option("backtest"),
            ", or use ",
            Option("method", registry.BASELINE),
        )
    torch.manual_seed(settings.seed)
    torch.backends.cudnn.benchmark = True  # every batch has the same shape
    model = build_model(
        settings, task.input_spec, task.preprocessor, len(task.classes), settings.weights
    )
    trainer = registry.build_trainer(
        settings.method,
        model,
        settings.to_config(),
        settings.other_settings,
        task.sources,
        task.probes,
        task.is_ordered,
        augment=partial(batches.augment_images, max_amount=settings.augment),
    )
    if trainer.device.type == "cuda":
        torch.cuda.set_device(trainer.device.index or 0)  # otherwise torch also opens GPU 0
    return trainer


def call_fit_table(trainer: methods.BaseMethod, settings: Settings, task: Task) -> None:
    """Call the trainer's `fit_table` hook if it applies. The hook may advance `trainer.step`."""
    if uses_fit_table(settings, task):
        from ..bridge import collect_table

        trainer.fit_table(*collect_table(task))


def run_steps(
    trainer: methods.BaseMethod,
    settings: Settings,
    task: Task,
    on_step: StepCallback | None = None,
    source_transform: SourceTransform | None = None,
    show_progress: bool = False,
) -> None:
    """Run the steps that remain between `trainer.step` and `settings.steps`.

    Args:
        on_step: receives the trainer and its losses whenever `cda.fit` reports them.
        source_transform: is applied to the batches of each source.
        show_progress: whether to draw a progress bar on stderr.
    """
    if trainer.step == settings.steps:
        return
    source1, source2, probes = batches.create_batch_iterators(
        task.sources, task.probes, trainer, settings.augment, settings.seed
    )
    if source_transform:
        source1, source2 = source_transform(source1), source_transform(source2)
    uses_graph = (
        trainer.device.type == "cuda"
        and settings.cuda_graph
        and registry.is_replayable(settings.method)
    )
    update = GraphedUpdate(trainer) if uses_graph else None

    def report_losses(losses: dict[str, float]) -> None:
        ramp = {"ramp": trainer.reversal_scale.item()} if isinstance(trainer, cda.CDA) else {}
        bar.set_postfix(losses | ramp, refresh=False)
        bar.update(trainer.step - bar.n)
        if on_step:
            on_step(trainer, losses)

    with create_progress_bar(settings.method, settings.steps, trainer.step, show_progress) as bar:
        cda.fit(trainer, source1, source2, probes, report_losses, update)
