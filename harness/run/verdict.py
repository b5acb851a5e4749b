"""The "verdict" of `result.json`: the paired comparison of a run's model with source-only's."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from cda_toolkit.dataset import Dataset, concatenate_groups, sample_groups
from cda_toolkit.evaluation.targets import Classification, compare_decisions
from cda_toolkit.inference import predict_rows
from cda_toolkit.report import UNSURE, describe_comparison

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
        return {"says": UNSURE, "why": reason, "evidence": None}

    own, other = (
        predict_rows(model, dataset, *groups.values()).argmax(1).numpy()
        for model in (adapted, baseline)
    )
    labels, is_labelled = dataset.y[concatenate_groups(groups)], np.full(len(own), bool(labelled))
    target = Classification(dataset.classes)
    evidence = compare_decisions(target, own, other, labels.numpy(), is_labelled)
    evidence |= {"probes": len(own), "changed": evidence["disagreement"] / 100}
    conclusion, reason = describe_comparison(Classification, evidence, BASELINE)
    if not labelled:
        reason += describe_next_steps(settings, directory)
    return {"says": conclusion, "why": reason, "evidence": evidence}


def describe_next_steps(settings: Settings, directory: Path) -> str:
    """Return the commands that settle the comparison."""
    flags = ["--out", str(directory), "--against", str(directory / BASELINE)]
    flags += ["--embeddings", settings.embeddings] if settings.embeddings else []
    command = f"python cda.py {shlex.join(flags)}"
    selection = labelled = "FILE_OR_DIRECTORY"
    if settings.table:
        selection, labelled = f"{shlex.quote(settings.table)} --write to-label.csv", "to-label.csv"
    return (
        " To settle it, label the samples that the first command selects, and run the second:\n"
        f"{command} --select 50 --predict {selection}\n{command} --evaluate {labelled}"
    )
