"""Benchmarks of training with `cda`: one step, and `cda.fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import cda

from .. import methods
from ..training.cuda_graph import WARM_UP_STEPS, GraphedUpdate
from ..training.loop import MLP
from .interfaces import CLASS_COUNT, COLUMN_COUNT, Benchmark


@dataclass(frozen=True)
class Sizes:
    batch_size: int = cda.Config.batch_size
    probe_batch_size: int = 2 * cda.Config.batch_size
    queue_size: int = cda.Config.queue_size
    image_size: int = 32
    widths: tuple[int, ...] = (32, 64, 128)
    feature_count: int = 128
    hidden_size: int = 128
    class_count: int = 47


AUTHORS_SIZES = Sizes(
    batch_size=512,
    probe_batch_size=512,
    queue_size=65_536,
    image_size=28,
    widths=(256, 256, 256),
    feature_count=100,
    hidden_size=256,
)


class GraphedJob:
    """Replays a job as a CUDA graph, so that kernel launches do not inflate its time."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.job = job  # it owns the tensors that the graph reads
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            job()

    def __call__(self) -> None:
        self.graph.replay()


def make_encoder_job(trainer: methods.PaperMethod, *step_batches: cda.Batch) -> Callable[[], None]:
    """Run one update, and return a job that repeats only its passes through the encoder."""
    passes: list[tuple[Tensor, bool]] = []

    def record_pass(module: nn.Module, inputs: tuple[Tensor]) -> None:
        if isinstance(module, cda.Encoder):
            passes.append((inputs[0], torch.is_grad_enabled()))

    def run_passes() -> None:
        for x, has_backward in passes:
            trainer.zero_grad()
            with torch.set_grad_enabled(has_backward):
                e = trainer.model.encode(x, trainer.bf16)
            if has_backward:
                e.sum().backward()

    with nn.modules.module.register_module_forward_pre_hook(record_pass):
        trainer.update(*step_batches)
    return run_passes


def prepare_step(sizes: Sizes, device: torch.device, uses_graph: bool = False) -> Benchmark:
    """One update, midway and with full queues. Its lower bound is its encoder passes."""
    config = cda.Config(batch_size=sizes.batch_size, queue_size=sizes.queue_size, device=device)
    encoder = cda.Encoder(1, sizes.image_size, sizes.widths, sizes.feature_count, standardize=True)
    model = cda.Model(encoder, sizes.feature_count, sizes.class_count, sizes.hidden_size)
    trainer = methods.PaperMethod(model, config)
    for queue in trainer.children():
        if isinstance(queue, cda.Queue):
            queue.push(torch.rand_like(queue.e), torch.randint_like(queue.h, sizes.class_count))
    trainer.step = config.steps // 2
    trainer.schedule()

    def draw_batch(size: int) -> cda.Batch:
        x = torch.rand(size, 1, sizes.image_size, sizes.image_size, device=device)
        return {"x": x, "y": torch.randint(sizes.class_count, (size,), device=device)}

    s1, s2, t = map(draw_batch, (sizes.batch_size, sizes.batch_size, sizes.probe_batch_size))
    run_encoder = make_encoder_job(trainer, s1, s2, t)
    if uses_graph:
        update = partial(GraphedUpdate(trainer), s1, s2, t)
        for _ in range(WARM_UP_STEPS):
            update()
        return Benchmark({"update": update}, {"encoder": GraphedJob(run_encoder)})
    run_shrinkage, run_pull = partial(trainer.shrink_step, s1, s2), partial(trainer.pull_step, t)
    return Benchmark({"Shrinkage": run_shrinkage, "Pull": run_pull}, {"encoder": run_encoder})


def prepare_fit(row_count: int, device: torch.device) -> Benchmark:
    """100 steps on tensors. Its lower bound is the same updates on one batch."""
    config = cda.Config(steps=100, device=device)
    x = torch.randn(row_count, COLUMN_COUNT)
    y = torch.randint(CLASS_COUNT, (row_count,))
    source_batch = {"x": x[:64].to(device), "y": y[:64].to(device)}
    probe_batch = {"x": x[:128].to(device)}

    def create_trainer() -> cda.CDA:
        return cda.CDA(cda.Model(MLP(COLUMN_COUNT), 128, CLASS_COUNT), config)

    def run_updates() -> None:
        trainer = create_trainer()
        for _ in range(config.steps):
            trainer.update(source_batch, source_batch, probe_batch)

    return Benchmark(
        {"fit": lambda: cda.fit(create_trainer(), (x, y), (x, y), x)}, {"updates": run_updates}
    )
