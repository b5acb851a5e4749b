"""The "verdict" of `result.json`: the paired comparison of a run's model with source-only's."""

from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
from torch import nn

from .. import data
from ..evaluation import comparison
from ..evaluation.targets import Classification
from ..training import scoring
from ..training.inference import predict_outputs
from ..training.registry import BASELINE
from . import report
from .settings import Settings

MAX_PROBE_SAMPLES = 6000
# These keys held label-free evidence up to format 6.
RETIRED_EVIDENCE = dict.fromkeys(
    ["held_out", "source_accuracy", "source_error", "consistency", "share_gap"]
)


def build_verdict(
    adapted: nn.Module, baseline: nn.Module, task: data.Task, settings: Settings, directory: Path
) -> dict[str, Any]:
    """Return the conclusion ("says"), the reason ("why") and the "evidence".

    The evidence is from the labelled target samples, none of which is trained on. Without any, it
    is from a uniform sample of the probes.
    """
    target_names = set(task.target_names) - {domain.name for domain in task.sources}
    labelled = [domain for domain in task.test_domains if domain.name in target_names]
    domains = labelled or scoring.sample_domains(task.probes, MAX_PROBE_SAMPLES)
    if not domains:
        reason = "There are no target samples, labelled or not."
        return {"says": comparison.UNSURE, "why": reason, "evidence": None}

    target = Classification(task.classes)
    own, other = (
        np.concatenate([target.decide(predict_outputs(model, domain)) for domain in domains])
        for model in (adapted, baseline)
    )
    labels = scoring.concatenate_labels(labelled).numpy() if labelled else np.full(len(own), -1)
    evidence = comparison.compare_decisions(
        target, own, other, labels, np.full(len(own), bool(labelled))
    )
    reason = report.describe_comparison(Classification, evidence, BASELINE)
    if not labelled:
        reason += describe_next_steps(settings, directory)
    counts = {"probes": len(own), "changed": evidence["disagreement"] / 100}
    return {
        "says": comparison.find_conclusion(Classification, evidence),
        "why": reason,
        "evidence": evidence | counts | RETIRED_EVIDENCE,
    }


def describe_next_steps(settings: Settings, directory: Path) -> str:
    """Return the commands that settle the comparison."""
    command = (
        f"python cda.py --out {quote(str(directory))} --against {quote(str(directory / BASELINE))}"
    )
    if settings.embeddings:
        command += f" --embeddings {quote(settings.embeddings)}"
    if settings.table:
        selection, labelled = f"{quote(settings.table)} --write to-label.csv", "to-label.csv"
    else:
        selection = labelled = "FILE_OR_DIRECTORY"
    return (
        " To settle it, label the samples that the first command selects, and run the second:\n"
        f"{command} --select 50 --predict {selection}\n{command} --evaluate {labelled}"
    )
