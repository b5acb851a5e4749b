"""The contents of `result.json`."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import data
from ..evaluation.targets import get_task_target
from ..training import scoring
from ..training.calibration import apply_calibration
from ..training.tabular import Trained
from . import migrations, provenance
from .settings import Settings
from .storage import Result


def build_result(
    settings: Settings,
    task: data.Task,
    trainer: Trained,
    description: Mapping[str, Any],
    show_progress: bool = False,
) -> Result:
    """Score a trained model, and return `result.json`. `description` is of its checkpoint."""
    model = apply_calibration(trainer.model, description["calibration"])
    scores = scoring.score_model(model, task, show_progress, is_detailed=not settings.has_split)
    drift = scoring.describe_drift(model, task)
    scores["domains"] = [domain | drift[domain["name"]] for domain in scores["domains"]]
    return {
        "format": migrations.FORMAT,
        **scores,
        "column_drift": scoring.rank_drifted_columns(task),
        **get_findings(trainer, task),
        "scored_on": "validation" if settings.validate else "test",
        "seconds": round(description["seconds"], 2),
        "config": settings.to_dict(),
        "data": {
            "origin": task.origin,
            "fingerprint": task.fingerprint,
            "folder": task.dataset_fingerprint,
            "attribute": task.attribute,
            "dated": task.is_dated,
            "target": get_task_target(task).name,
        },
        "revision": provenance.describe_revision() | {"method": description["method_fingerprint"]},
        "torch": str(torch.__version__),
        "device": str(trainer.device),
        "hardware": provenance.get_hardware_name(trainer.device),
        "threads": torch.get_num_threads(),
        "precision": "bf16" if trainer.bf16 and not task.preprocessor else "fp32",
    }


def list_domain_names(task: data.Task) -> list[str]:
    """Return the names of S1, S2 and the probes, for a method's `findings` and `draw` hooks."""
    names = []
    for group in data.split_sources(task.sources):
        first, last = group[0].name, group[-1].name
        names.append(first if first == last else f"{first} to {last}")
    return names + [domain.name for domain in task.probes]


def get_findings(trainer: Trained, task: data.Task) -> dict[str, Any]:
    return trainer.findings(list_domain_names(task))
