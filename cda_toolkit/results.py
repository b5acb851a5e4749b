"""Scoring a trained model on its dataset: the contents of `result.json`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import migrations, provenance
from .dataset import Dataset, get_domain_sort_key, sample_rows
from .evaluation import drift
from .evaluation.metrics import Predictions, compute_accuracies
from .evaluation.targets import create_target
from .inference import get_device, predict_rows
from .messages import create_progress_bar
from .storage import Checkpoint, Result

UNSCORED = Predictions(torch.zeros(0, 1), torch.zeros(0))


def build_result(
    model: nn.Module,
    dataset: Dataset,
    checkpoint: Checkpoint,
    is_detailed: bool = True,
    show_progress: bool = False,
) -> Result:
    """Score the calibrated `model` of `checkpoint`. `score_model` has the other arguments."""
    scores = score_model(model, dataset, is_detailed, show_progress)
    add_drift(scores["domains"], model, dataset)
    column_drift, schema, samples = [], dataset.input_spec, dataset.rows_by_domain
    if dataset.source_rows is not None:
        column_drift = drift.rank_columns(schema, dataset.source_rows, samples, dataset.sources)
    device = get_device(model)
    return {
        "format": migrations.FORMAT,
        **scores,
        "column_drift": column_drift,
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
            predictions[name] = Predictions(predict_rows(model, dataset, rows), dataset.y[rows])
            bar.update(len(rows))

    unpredicted = set(range(len(dataset.classes)))
    unpredicted -= {k for p, _ in predictions.values() for k in p.argmax(1).unique().tolist()}
    for rows in (dataset.probes or dataset.sources).values():
        if unpredicted:
            unpredicted -= set(predict_rows(model, dataset, rows).argmax(1).tolist())

    target = create_target(dataset.classes, dataset.label_format)
    targets = [predictions[name] for name in dataset.target_names]
    pooled = map(torch.cat, zip(*(targets or predictions.values() or [UNSCORED]), strict=True))
    score_domain = target.score_domain if is_detailed else compute_accuracies
    roles = dict.fromkeys(dataset.scored, "unseen") | dict.fromkeys(dataset.probes, "probe")
    roles |= dict.fromkeys(dataset.sources, "source")
    attributes = dataset.attribute_by_domain
    return {
        **target.score_targets(targets),
        "overall": score_domain(Predictions(*pooled)) if is_detailed else None,
        "never_predicted": [dataset.classes[label] for label in sorted(unpredicted)],
        "domains": [
            {
                "name": name,
                "role": roles[name],
                "attribute": attributes[name],
                "in_mean": name in dataset.target_names,
                **score_domain(predictions.get(name, UNSCORED)),
            }
            for name in sorted(roles, key=lambda name: get_domain_sort_key(name, attributes[name]))
        ],
    }


def add_drift(domains: list[dict[str, Any]], model: nn.Module, dataset: Dataset) -> None:
    """Add to the record of each of `domains` its "drift", and a summary of its predictions."""

    def flatten_inputs(name: str, rows: Tensor, max_count: int) -> Tensor:
        """Return a sample as vectors. Images are first reduced to 16 x 16 pixels.   -> (n, D)"""
        rows = sample_rows(name, rows, max_count)
        if dataset.preprocessor:
            return dataset.x[rows]
        chunks = [F.adaptive_avg_pool2d(dataset.x[indices], 16) for indices in rows.split(32)]
        return torch.cat(chunks).flatten(1)

    count_per_source = 1 + 1000 // len(dataset.sources)
    source_vectors = [flatten_inputs(*group, count_per_source) for group in dataset.sources.items()]
    reference = drift.DriftReference(torch.cat(source_vectors))
    target = create_target(dataset.classes, dataset.label_format)
    groups = [*dataset.sources.items(), *dataset.probes.items(), *dataset.scored.items()]
    largest_groups = dict(sorted(groups, key=lambda group: len(group[1])))
    for domain in domains:
        name = domain["name"]
        sample = sample_rows(name, largest_groups[name], 500 if dataset.preprocessor else 300)
        domain["drift"] = reference.compute_drift(flatten_inputs(name, sample, 200))
        domain |= target.summarize_outputs(predict_rows(model, dataset, sample))
