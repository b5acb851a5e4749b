"""Scoring a trained model on its dataset: the contents of `result.json`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import migrations, provenance
from .dataset import Dataset, get_domain_sort_key, sample_rows
from .evaluation import drift, metrics
from .evaluation.targets import create_target
from .inference import get_device, predict_rows
from .messages import create_progress_bar
from .storage import Checkpoint, Result


def build_result(
    model: nn.Module,
    dataset: Dataset,
    checkpoint: Checkpoint,
    is_detailed: bool = True,
    show_progress: bool = False,
) -> Result:
    """Score the calibrated `model` of `checkpoint`. `score_model` has the other arguments."""
    scores = score_model(model, dataset, is_detailed, show_progress)
    descriptions = describe_domains(model, dataset)
    scores["domains"] = [domain | descriptions[domain["name"]] for domain in scores["domains"]]
    device = get_device(model)
    return {
        "format": migrations.FORMAT,
        **scores,
        "column_drift": rank_drifted_columns(dataset),
        **checkpoint["findings"],
        "scored_on": "validation" if checkpoint["config"]["validate"] else "test",
        "seconds": round(checkpoint["seconds"], 2),
        "config": checkpoint["config"],
        "data": {
            "origin": dataset.origin,
            "fingerprint": dataset.fingerprint,
            "folder": dataset.dataset_fingerprint,
            "attribute": dataset.attribute,
            "dated": dataset.is_dated,
            "target": create_target(dataset.classes, dataset.label_format).name,
        },
        "revision": provenance.describe_revision() | {"method": checkpoint["method_fingerprint"]},
        "torch": str(torch.__version__),
        "device": str(device),
        "hardware": provenance.get_hardware_name(device),
        "threads": torch.get_num_threads(),
        "precision": checkpoint["precision"],
    }


def score_model(
    model: nn.Module, dataset: Dataset, is_detailed: bool = False, show_progress: bool = False
) -> dict[str, Any]:
    """Return the metrics of `result.json`: the summary over the targets, and "domains".

    Without `is_detailed`, as on a benchmark, a domain has only accuracies, and "overall" is None.
    """
    predictions = {}
    sample_count = sum(map(len, dataset.scored.values()))
    with create_progress_bar("scoring", sample_count, is_shown=show_progress) as bar:
        for name, rows in dataset.scored.items():
            outputs = predict_rows(model, dataset, rows)
            predictions[name] = metrics.Predictions(outputs, dataset.y[rows])
            bar.update(len(rows))

    targets = [predictions[name] for name in dataset.target_names]
    target = create_target(dataset.classes, dataset.label_format)
    score_domain = target.score_domain if is_detailed else metrics.score_domain
    overall = None
    if is_detailed:
        overall = score_domain(metrics.concatenate_predictions(targets or [*predictions.values()]))
    roles = dict.fromkeys(dataset.scored, "unseen") | dict.fromkeys(dataset.probes, "probe")
    roles |= dict.fromkeys(dataset.sources, "source")
    attributes = dataset.attribute_by_domain
    return {
        **target.score_targets(targets),
        "overall": overall,
        "never_predicted": find_unpredicted_classes(model, dataset, predictions.values()),
        "domains": [
            {
                "name": name,
                "role": roles[name],
                "attribute": attributes[name],
                "in_mean": name in dataset.target_names,
                **score_domain(predictions.get(name)),
            }
            for name in sorted(roles, key=lambda name: get_domain_sort_key(name, attributes[name]))
        ],
    }


def find_unpredicted_classes(
    model: nn.Module, dataset: Dataset, predictions: Iterable[metrics.Predictions]
) -> list[str]:
    """Return the classes that are predicted neither in `predictions` nor for any probe."""
    remaining = set(range(len(dataset.classes)))
    for probabilities, _ in predictions:
        remaining -= set(probabilities.argmax(1).unique().tolist())
    for rows in (dataset.probes or dataset.sources).values():
        if remaining:
            remaining -= set(predict_rows(model, dataset, rows).argmax(1).tolist())
    return [dataset.classes[label] for label in sorted(remaining)]


def describe_domains(model: nn.Module, dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Return each domain's "drift" and a summary of its predictions, by its name."""

    def flatten_inputs(name: str, rows: Tensor, max_count: int) -> Tensor:
        """Return a sample as vectors. Images are first reduced to 16 x 16 pixels.   -> (n, D)"""
        rows = sample_rows(name, rows, max_count)
        if dataset.preprocessor:
            return dataset.x[rows]
        return torch.cat(
            [F.adaptive_avg_pool2d(dataset.x[i], 16).flatten(1) for i in rows.split(32)]
        )

    count_per_source = 1 + 1000 // len(dataset.sources)
    source_vectors = [flatten_inputs(*group, count_per_source) for group in dataset.sources.items()]
    reference = drift.DriftReference(torch.cat(source_vectors))
    target = create_target(dataset.classes, dataset.label_format)
    groups = [*dataset.sources.items(), *dataset.probes.items(), *dataset.scored.items()]
    largest_groups = dict(sorted(groups, key=lambda group: len(group[1])))

    descriptions = {}
    for name, rows in largest_groups.items():
        sample = sample_rows(name, rows, 500 if dataset.preprocessor else 300)
        descriptions[name] = {
            "drift": reference.compute_drift(flatten_inputs(name, sample, 200)),
            **target.summarize_outputs(predict_rows(model, dataset, sample)),
        }
    return descriptions


def rank_drifted_columns(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the "column_drift" of `result.json`. It is empty unless the dataset has columns."""
    if dataset.source_rows is None:
        return []
    samples = dataset.rows_by_domain
    later_domains = samples.keys() - dataset.sources.keys()
    return drift.rank_columns(
        dataset.input_spec, dataset.source_rows, samples, later_domains or samples
    )
