"""The "verdict" of `result.json`: the paired comparison of a run's model with source-only's."""

from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
from torch import nn

from cda_toolkit import report
from cda_toolkit.dataset import Dataset, concatenate_groups, sample_groups
from cda_toolkit.evaluation import comparison
from cda_toolkit.evaluation.targets import Classification
from cda_toolkit.inference import predict_rows

from ..registry import BASELINE
from ..settings import Settings

MAX_PROBE_SAMPLES = 6000


def build_verdict(
    adapted: nn.Module, baseline: nn.Module, dataset: Dataset, settings: Settings, directory: Path
) -> dict[str, Any]:
    """Return the conclusion ("says"), the reason ("why") and the "evidence".

    The evidence is from the labelled target samples, none of which is trained on. Without any, it
    is from a uniform sample of the probes.
    """
    names = [name for name in dataset.target_names if name not in dataset.sources]
    labelled = {name: dataset.scored[name] for name in names}
    groups = labelled or sample_groups(dataset.probes, MAX_PROBE_SAMPLES)
    if not groups:
        reason = "There are no target samples, labelled or not."
        return {"says": comparison.UNSURE, "why": reason, "evidence": None}

    target = Classification(dataset.classes)
    own, other = (
        target.decide(predict_rows(model, dataset, *groups.values()))
        for model in (adapted, baseline)
    )
    labels = dataset.y[concatenate_groups(labelled)].numpy() if labelled else np.full(len(own), -1)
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
        "evidence": evidence | counts,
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
