"""Runs a model on the domains of a task, and passes its outputs to `evaluation`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import data, vectors
from ..evaluation import column_drift, drift, metrics
from ..evaluation.targets import get_task_target
from .batches import convert_to_float
from .inference import predict_outputs
from .progress import create_progress_bar


def subsample_domain(domain: data.Domain, max_count: int) -> data.Domain:
    """Return at most `max_count` random samples of `domain`, seeded by its name."""
    generator = torch.Generator().manual_seed(int(data.compute_fingerprint(domain.name), 16))
    return domain.select_samples(
        torch.randperm(len(domain.inputs), generator=generator)[:max_count]
    )


def sample_domains(domains: Sequence[data.Domain], count: int) -> list[data.Domain]:
    """Return a uniform sample of about `count` samples of `domains`."""
    total = sum(len(domain.inputs) for domain in domains)
    return [subsample_domain(d, 1 + int(count / total * len(d.inputs))) for d in domains]


def flatten_inputs(domain: data.Domain) -> Tensor:
    """Return the samples as vectors. Images are first reduced to 16 x 16 pixels.   -> (N, D)"""
    parts = []
    for indices in torch.arange(len(domain.inputs)).split(32):
        x = convert_to_float(domain.inputs[indices])
        parts.append(F.adaptive_avg_pool2d(x, 16).flatten(1) if x.ndim == 4 else x)
    return torch.cat(parts)


def predict_test_domains(
    model: nn.Module, task: data.Task, show_progress: bool
) -> dict[str, metrics.Predictions]:
    predictions = {}
    sample_count = sum(len(domain.inputs) for domain in task.test_domains)
    with create_progress_bar("scoring", sample_count, is_shown=show_progress) as bar:
        for domain in task.test_domains:
            outputs = predict_outputs(model, domain)
            labels = torch.as_tensor(domain.labels)
            predictions[domain.name] = metrics.Predictions(outputs, labels)
            bar.update(len(labels))
    return predictions


def score_model(
    model: nn.Module, task: data.Task, show_progress: bool = False, is_detailed: bool = False
) -> dict[str, Any]:
    """Return the metrics of `result.json`: the summary over the targets, and "domains".

    Without `is_detailed`, as on a benchmark, a domain has only accuracies, and "overall" is None.
    """
    predictions = predict_test_domains(model, task, show_progress)
    targets = [predictions[name] for name in task.target_names]
    target = get_task_target(task)
    score_domain = target.score_domain if is_detailed else metrics.score_domain
    overall = None
    if is_detailed:
        overall = score_domain(metrics.concatenate_predictions(targets or [*predictions.values()]))
    roles = {domain.name: "probe" for domain in task.probes}
    roles |= {domain.name: "source" for domain in task.sources}
    attributes = {
        domain.name: domain.attribute for domain in task.sources + task.probes + task.test_domains
    }
    names = sorted(attributes, key=lambda name: data.get_domain_sort_key(name, attributes[name]))
    domain_records = [
        {
            "name": name,
            "role": roles.get(name, "unseen"),
            "attribute": attributes[name],
            "in_mean": name in task.target_names,
            **score_domain(predictions.get(name)),
        }
        for name in names
    ]
    return {
        **target.score_targets(targets),
        "overall": overall,
        "never_predicted": find_unpredicted_classes(model, task, list(predictions.values())),
        "domains": domain_records,
    }


def find_unpredicted_classes(
    model: nn.Module, task: data.Task, predictions: Sequence[metrics.Predictions]
) -> list[str]:
    """Return the classes that are predicted neither in `predictions` nor for any probe."""
    remaining = set(range(len(task.classes)))
    for probabilities, _ in predictions:
        remaining -= set(probabilities.argmax(1).unique().tolist())
    for domain in task.probes or task.sources:
        if remaining:
            remaining -= set(predict_outputs(model, domain).argmax(1).tolist())
    return [task.classes[label] for label in sorted(remaining)]


def describe_drift(model: nn.Module, task: data.Task) -> dict[str, dict[str, Any]]:
    """Return each domain's "drift" and a summary of its predictions, by its name."""
    by_size = sorted(task.sources + task.probes + task.test_domains, key=lambda d: len(d.inputs))
    largest_parts = {domain.name: domain for domain in by_size}
    count_per_source = 1 + 1000 // len(task.sources)
    source_samples = [subsample_domain(domain, count_per_source) for domain in task.sources]
    reference = drift.DriftReference(torch.cat(list(map(flatten_inputs, source_samples))))

    descriptions = {}
    for name, domain in largest_parts.items():
        sample = subsample_domain(domain, 500 if task.preprocessor else 300)
        descriptions[name] = {
            "drift": reference.compute_drift(flatten_inputs(subsample_domain(sample, 200))),
            **get_task_target(task).summarize_outputs(predict_outputs(model, sample)),
        }
    return descriptions


def rank_drifted_columns(task: data.Task) -> list[dict[str, Any]]:
    """Return the "column_drift" of `result.json`. It is empty unless the task has columns."""
    if task.source_rows is None or not isinstance(task.input_spec, vectors.Columns):
        return []
    samples = task.rows_by_domain
    later_domains = samples.keys() - {domain.name for domain in task.sources}
    return column_drift.rank_columns(
        task.input_spec, task.source_rows, samples, later_domains or samples
    )


def list_held_out_sources(task: data.Task) -> list[data.Domain]:
    source_names = {domain.name for domain in task.sources}
    return [domain for domain in task.test_domains if domain.name in source_names]


def concatenate_labels(domains: Sequence[data.Domain]) -> Tensor:
    empty = torch.zeros(0, dtype=torch.long)
    return torch.cat([empty, *(torch.as_tensor(domain.labels) for domain in domains)])
