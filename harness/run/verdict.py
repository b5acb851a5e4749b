"""Whether adaptation probably helped, judged without a target label.

Confidence is no evidence: adaptation raises it whether or not it is right.
"""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import cda

from .. import data, methods
from .drift import points, some
from .scoring import guesses

HELPED, HARMED, UNSURE = "probably helped", "probably harmed", "cannot tell"
Both = tuple[float, float]  # of the adapted model, and of source-only


@dataclass(frozen=True)
class Evidence:
    """All but the counts are shares, from 0 to 1."""

    held_out: int  # source samples that did not train
    source_accuracy: Both  # on those
    source_error: float  # the standard error of the difference
    probes: int  # samples looked at
    changed: float  # of them, where the two models differ
    consistency: Both  # of their predictions
    share_gap: Both  # the total variation from the sources' class shares to the predicted ones


def merge_small_domains(sizes: list[int], min_size: int) -> list[int]:
    """Return the sizes of groups of adjacent domains, each of `min_size` or more if possible."""
    groups = [0]
    for size in sizes:
        if groups[-1] >= min_size:
            groups.append(0)
        groups[-1] += size
    if len(groups) > 1 and groups[-1] < min_size:
        groups[-2:] = [sum(groups[-2:])]
    return groups


def gather(adapted: cda.Model, plain: cda.Model, task: data.Task) -> Evidence | None:
    """None if the probes are too few. Of what is scored, only the sources' rows are looked at."""
    count = max(100, (6000 if task.preprocessor else 2400) // max(1, len(task.probes)))
    probes = [some(d, min(count, 1000)) for d in task.probes if len(d.inputs) >= 10]
    if (total := sum(len(d.inputs) for d in probes)) < 50:
        return None
    # Neighbours can share a sample's class only if its group has several samples of each class.
    min_size = (methods.neighbours.NEIGHBOUR_COUNT + 1) * len(task.classes)
    sizes = merge_small_domains([len(d.inputs) for d in probes], min_size)
    groups = torch.cat([points(domain) for domain in probes]).split(sizes)
    neighbour_indices = [methods.neighbours.find_neighbours(group) for group in groups]
    ours, theirs = ([guesses(model, d) for d in probes] for model in (adapted, plain))
    counts = torch.cat([torch.as_tensor(d.labels) for d in task.sources]).bincount()

    def gap(found: list[Tensor]) -> float:
        shares = torch.cat(found).bincount(minlength=len(counts)) / total
        return float((shares - counts / counts.sum()).abs().sum() / 2)

    def measure_consistency(predictions: list[Tensor]) -> float:
        pairs = zip(torch.cat(predictions).split(sizes), neighbour_indices, strict=True)
        return fmean(methods.neighbours.compute_neighbour_kappa(*pair) or 0 for pair in pairs)

    held = [some(d, 1000) for d in task.test_domains if d.name in {s.name for s in task.sources}]
    a, b = (
        torch.cat([torch.zeros(0), *(torch.as_tensor(guesses(m, d) == d.labels) for d in held)])
        for m in (adapted, plain)
    )
    n = max(len(a), 1)
    return Evidence(
        held_out=len(a),
        source_accuracy=(float(a.sum() / n), float(b.sum() / n)),
        source_error=float((a != b).sum().sqrt() / n),
        probes=total,
        changed=float((torch.cat(ours) != torch.cat(theirs)).float().mean()),
        consistency=(measure_consistency(ours), measure_consistency(theirs)),
        share_gap=(gap(ours), gap(theirs)),
    )


def judge(e: Evidence | None) -> dict[str, Any]:
    """What it "says", "why", and the "evidence"."""
    says, why = reason(e) if e else (UNSURE, "The probes have too few samples to judge by.")
    return {"says": says, "why": why, "evidence": e and asdict(e)}


def reason(e: Evidence) -> tuple[str, str]:
    lost, gained = e.source_accuracy[1] - e.source_accuracy[0], e.consistency[0] - e.consistency[1]
    strayed = e.share_gap[0] - e.share_gap[1]
    source = "Accuracy on held-out source samples is {:.0%}, against source-only's {:.0%}."
    alike = (
        "Similar probes get the same class with a kappa of {:.2f}, against source-only's {:.2f}."
    )
    shares = "The predicted class shares are {:.0%} off the sources', against source-only's {:.0%}."
    source, alike = source.format(*e.source_accuracy), alike.format(*e.consistency)
    shares = shares.format(*e.share_gap)
    forgot = lost > max(0.02, 3 * e.source_error)

    if e.changed < 0.03:
        same = f"The two models differ on only {e.changed:.1%} of the probes."
        return (HARMED, f"{source} {same}") if forgot else (UNSURE, same)
    if strayed > 0.25:
        return HARMED, f"{shares} It may have collapsed onto a few classes."
    if gained < -0.03:
        return HARMED, alike
    if forgot:
        return (
            (UNSURE, f"{source} But it may gain elsewhere. {alike}")
            if gained > 0.01
            else (HARMED, source)
        )
    if e.consistency[0] < 0.7:
        return UNSURE, f"{alike} Under 0.7 the classes overlap too much for that to be evidence."
    if gained < 0.01:
        return UNSURE, f"{alike} That is no clear gain."
    if strayed > 0.03:
        return UNSURE, f"{alike} But it may have merged classes. {shares}"
    return HELPED, " ".join([alike, shares, *[source] * bool(e.held_out)])
