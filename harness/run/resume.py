"""Training a network with periodic checkpoints, so that an interrupted run can resume."""

import json
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cda_toolkit import runs, storage
from cda_toolkit.calibration import apply_calibration, fit_calibration
from cda_toolkit.dataset import Metadata
from cda_toolkit.messages import InputError, Option
from cda_toolkit.settings import TableSettings
from cda_toolkit.storage import Checkpoint

from .. import data, methods
from ..settings import Settings
from ..task import Task, split_sources
from ..training import loop
from . import provenance


def train_or_resume(
    settings: Settings, task: Task, directory: Path, stored: Checkpoint | None
) -> tuple[nn.Module, Checkpoint]:
    """Train to the end, from any `stored` checkpoint of `directory`, which the caller has locked.

    Returns the calibrated model, and the entries of its checkpoint that a result needs.
    """
    trainer = loop.create_trainer(settings, task)
    description = describe_run(settings, task, trainer.model.encoder)
    current_fingerprint = description["method_fingerprint"]
    if stored := runs.reopen_run(directory, stored, description, settings, task):
        for key in "seconds", "calibration", "method_fingerprint":
            description[key] = stored[key]
        trainer.load_state_dict(stored["trainer"])
        torch.set_rng_state(stored["rng"])
        if stored["cuda_rng"] is not None and trainer.device.type == "cuda":
            torch.cuda.set_rng_state(stored["cuda_rng"], trainer.device)
    if trainer.step < settings.steps:
        train_with_checkpoints(trainer, settings, task, directory, description)
    is_scored = (directory / storage.RESULT).exists()
    if description["method_fingerprint"] == current_fingerprint or not is_scored:
        save_method_figures(trainer, task, directory)  # other code drew other figures
    model = apply_calibration(trainer.model, description["calibration"])
    return model, description | describe_trainer(trainer, task)


def train_with_checkpoints(
    trainer: methods.BaseMethod,
    settings: Settings,
    task: Task,
    directory: Path,
    description: Checkpoint,
) -> None:
    """Run the remaining steps, and update the "seconds" and the "calibration" of `description`."""
    last_save_time = time.perf_counter()
    start_time = last_save_time - description["seconds"]

    def save_checkpoint() -> None:
        nonlocal last_save_time
        description["seconds"] = time.perf_counter() - start_time
        checkpoint = build_checkpoint(trainer, description, task)
        storage.save_checkpoint(directory, checkpoint)
        description["calibration"] = checkpoint["calibration"]
        last_save_time = time.perf_counter()

    def save_if_due(*_: object) -> None:
        is_stopping = stop_requested.is_set()
        is_due = time.perf_counter() - last_save_time >= settings.save_every
        if is_stopping or is_due or trainer.step == settings.steps:
            save_checkpoint()
        if is_stopping:
            raise KeyboardInterrupt(f"stopped at step {trainer.step}; the same command resumes")

    loop.call_fit_table(trainer, settings, task)
    if trainer.step == settings.steps:  # the method needed no step
        save_checkpoint()
    with defer_stop_signals() as stop_requested:
        loop.run_steps(trainer, settings, task, on_step=save_if_due, show_progress=True)


def describe_run(
    settings: TableSettings, metadata: Metadata, encoder: nn.Module | None = None
) -> Checkpoint:
    """Return a checkpoint without the state of training. Any `encoder` must be untrained."""
    fingerprint = provenance.get_fingerprint(settings.to_dict())
    description = runs.describe_run(metadata, settings, fingerprint)
    if isinstance(settings, Settings) and settings.is_pretrained:
        backbone: Any = getattr(metadata.preprocessor, "backbone", encoder)
        weights = [tensor.cpu() for tensor in backbone.state_dict().values()]
        description["pretrained"] = data.compute_fingerprint(*weights)
    return description


def build_checkpoint(
    trainer: methods.BaseMethod, description: Checkpoint, task: Task
) -> Checkpoint:
    """Add the state of training to the result of `describe_run`, and at the end the calibration."""
    # A loss is checked before its optimizer step, so the last step may still have overflowed.
    if not all(tensor.isfinite().all() for tensor in trainer.model.state_dict().values()):
        raise InputError(f"a weight is not finite at step {trainer.step}; lower ", Option("lr"))
    calibration = description["calibration"]
    if calibration is None and trainer.step == trainer.config.steps:
        is_balanced = description["config"]["balanced"]
        calibration = fit_calibration(trainer.model, task.to_dataset(), is_balanced)
    is_on_gpu = trainer.device.type == "cuda"
    return description | {
        "calibration": calibration,
        "step": trainer.step,
        "trainer": trainer.state_dict(),
        "rng": torch.get_rng_state(),
        "cuda_rng": torch.cuda.get_rng_state(trainer.device) if is_on_gpu else None,
    }


def describe_trainer(trainer: methods.BaseMethod, task: Task) -> dict[str, Any]:
    """Return what a result records of a finished trainer, as plain JSON values."""
    return {
        "findings": json.loads(json.dumps(trainer.findings(list_domain_names(task)))),
        "precision": "bf16" if trainer.bf16 and not task.preprocessor else "fp32",
    }


def save_method_figures(trainer: methods.BaseMethod, task: Task, directory: Path) -> None:
    """Save the figures of the trainer's `draw` hook, which gets five images of the first source."""
    from cda_toolkit import plots  # matplotlib is slow to import, and prediction needs none

    if task.preprocessor:
        return
    inputs = task.sources[0].inputs
    x = data.convert_to_float(inputs[torch.linspace(0, len(inputs) - 1, 5).long()])
    for name, figure in plots.use_plain_text(trainer.draw)(x, list_domain_names(task)).items():
        storage.write_plot(directory / name, plots.render_png(figure))


def list_domain_names(task: Task) -> list[str]:
    """Return the names of S1, S2 and the probes, for a method's `findings` and `draw` hooks."""
    names = []
    for group in split_sources(task.sources):
        first, last = group[0].name, group[-1].name
        names.append(first if first == last else f"{first} to {last}")
    return names + [domain.name for domain in task.probes]


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event, so that a step can finish. A second one interrupts."""
    stop_requested = threading.Event()

    def request_stop(*_: object) -> None:
        if stop_requested.is_set():
            raise KeyboardInterrupt
        stop_requested.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            previous_handlers[number] = signal.signal(number, request_stop)
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
