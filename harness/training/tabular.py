"""Fitting the learner for vectors to a task. It takes no steps, so it needs no trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import cda

from .. import data, methods, vectors
from ..evaluation.targets import get_task_target
from . import calibration, rows
from .config import TrainingConfig


@dataclass(frozen=True)
class FittedTable:
    """What a run reads from the finished learner. A finished trainer has the same members."""

    model: nn.Module
    device: torch.device
    entries: dict[str, Any]  # of `result.json`
    bf16: bool = False

    def findings(self, names: Sequence[str]) -> dict[str, Any]:
        return self.entries


Trained = methods.BaseMethod | FittedTable


def is_tabular(config: TrainingConfig, task: data.Task) -> bool:
    return config.uses_tabular_learner and task.preprocessor is not None


def select_predictor_device(name: str | torch.device) -> torch.device:
    """Return where a predictor runs. It needs float64, so any device but CUDA means the CPU."""
    device = cda.select_device(name)
    return device if device.type == "cuda" else torch.device("cpu")


def fit_task(config: TrainingConfig, task: data.Task) -> FittedTable:
    """Fit the learner on the sources and the probes of `task`."""
    calibration.check_balanced(config.balanced, task)
    target = get_task_target(task)
    names = list(dict.fromkeys(domain.name for domain in task.sources + task.probes))

    def collect_rows(labelled: list[data.Domain], unlabelled: list[data.Domain]) -> Any:
        domains = rows.list_training_domains(labelled, unlabelled, target.blank_label)
        x, y, indices, values = rows.concatenate_rows(domains)
        name_indices = torch.tensor([names.index(domain.name) for domain in domains])
        attribute = values if task.is_ordered else None
        is_an_input = task.attribute_format is not None
        weights = rows.concatenate_weights(domains)
        return methods.tabular.Rows(x, y, name_indices[indices], attribute, is_an_input, weights)

    held_out = calibration.sample_held_out(task)
    scaler = task.preprocessor
    predictor, decision, order = methods.tabular.fit_predictor(
        collect_rows(task.sources, task.probes),
        target.create_learner_target(),
        held_out=collect_rows(held_out, []) if held_out else None,
        outage_inputs=scaler.outage_inputs if isinstance(scaler, vectors.Scaler) else None,
        seed=config.seed,
    )
    entries: dict[str, Any] = {"curve": decision}
    if not task.is_ordered:
        entries["order"] = [names[index] for index in order]
    device = select_predictor_device(config.device)
    return FittedTable(predictor.to(device), device, entries)
