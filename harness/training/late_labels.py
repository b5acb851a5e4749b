"""Labels that are scarce in their domain. They may have been selected, so no score uses them."""

from dataclasses import replace

from .. import data
from . import rows

MAX_LATE_LABELS = 100


def list_late_domains(task: data.Task) -> list[str]:
    """Return the names of the source domains that have a few labels among unlabelled rows.

    Most of their rows are unlabelled, and they have fewer than `MAX_LATE_LABELS` labels or under
    half the labelled fraction of the densest domain.
    """
    probe_counts = {domain.name: len(domain.inputs) for domain in task.probes}
    counts = {domain.name: len(domain.inputs) for domain in task.sources}
    fractions = {
        name: count / (count + probe_counts.get(name, 0)) for name, count in counts.items()
    }
    return [
        name
        for name, fraction in fractions.items()
        if fraction < (1 if counts[name] < MAX_LATE_LABELS else max(fractions.values())) / 2
        and name not in task.target_names
    ]


def exclude_from_scoring(task: data.Task, trains_on_all: bool) -> data.Task:
    """Return `task` with no test samples in its late domains.

    If `trains_on_all`, those samples join the sources. A method that trains by steps keeps its
    sources, so that a stored run resumes with the same batches.
    """
    late_names = list_late_domains(task)
    held_out = {domain.name: domain for domain in task.test_domains if domain.name in late_names}
    sources = []
    for domain in task.sources:
        if trains_on_all and domain.name in held_out:
            parts = [domain, held_out[domain.name]]
            x, y, _, values = rows.concatenate_rows(parts)
            domain = data.Domain(
                domain.name, domain.attribute, x, y, values, rows.concatenate_weights(parts)
            )
        sources.append(domain)
    test_domains = [domain for domain in task.test_domains if domain.name not in held_out]
    return replace(task, sources=sources, test_domains=test_domains)
