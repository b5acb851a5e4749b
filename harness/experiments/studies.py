"""Studies: the measurements that the figures need and that a run does not store.

As a job, this module takes `NAME --out DIR [flags of cda.py]`, and writes DIR/study.json.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median_high
from typing import Any

import torch
from torch import Tensor

import cda

from .. import cli, data
from ..arguments import Parser, parse_settings
from ..run import provenance, storage
from ..run.pipeline import TaskReader, load_task, read_task
from ..run.settings import Settings, get_baseline_settings
from ..training.batches import convert_to_float
from ..training.inference import predict_outputs
from ..training.loop import train_model
from ..training.scoring import subsample_domain
from .results import Record

HISTORY_LENGTH = 60  # points in the log of `measure_history`


def compute_mmd(a: Tensor, b: Tensor) -> float:
    """Return the unbiased squared MMD of a (N, D) and b (M, D).

    The kernel is Gaussian, and its bandwidth is the median distance.
    """
    points = torch.cat([a, b])
    distances = torch.cdist(points, points).square()
    kernel = (-distances / distances.median().clamp(min=1e-12)).exp().fill_diagonal_(torch.nan)
    n = len(a)
    return float(kernel[:n, :n].nanmean() + kernel[n:, n:].nanmean() - 2 * kernel[:n, n:].mean())


@torch.no_grad()
def encode_domains(model: Any, *domains: data.Domain) -> Tensor:
    """Return the features (N, D) of all samples, or their inputs if `model` has no encoder."""
    if not hasattr(model, "encode"):  # `fit_table` may replace the model with any module
        return torch.cat([domain.inputs[torch.arange(len(domain.inputs))] for domain in domains])
    device = next(model.parameters()).device
    parts = []
    with cda.use_eval_mode(model):
        for domain in domains:
            for indices in torch.arange(len(domain.inputs)).split(64):
                parts.append(model.encode(convert_to_float(domain.inputs[indices].to(device))))
    return torch.cat(parts)


def measure_accuracy(model: Any, domain: data.Domain) -> float:
    is_correct = predict_outputs(model, domain).argmax(1) == torch.as_tensor(domain.labels)
    return 100 * int(is_correct.sum()) / len(is_correct)


def measure_transfer(settings: Settings, reader: TaskReader = read_task) -> Record:
    """The study "benchmark": train source-only on each of up to ten domains, and test it on all.

    Each model has a fifth of the steps, and at most as many samples as the median domain. In the
    matrices "accuracy" and "mmd", a row is a training domain and a column is a test domain.
    """
    task = load_task(replace(settings, split="P1S1", probes=8), reader=reader)
    settings = replace(get_baseline_settings(settings), steps=max(1, settings.steps // 5))
    tests = {domain.name: domain for domain in task.test_domains if len(domain.inputs) > 1}
    candidates = task.sources[0], *task.probes, task.sources[1]
    domains = [domain for domain in candidates if domain.name in tests]
    test_domains = [subsample_domain(tests[domain.name], 1000) for domain in domains]
    sample_count = min(median_high(len(domain.inputs) for domain in domains), 4000)

    accuracies, distances = [], []
    for index, domain in enumerate(domains):
        source = subsample_domain(domain, sample_count)
        single_source_task = replace(task, sources=[source, source], probes=[])
        model = train_model(settings, single_source_task, show_progress=True).model
        accuracies.append([measure_accuracy(model, test) for test in test_domains])
        features = [encode_domains(model, subsample_domain(test, 400)) for test in test_domains]
        # On the diagonal, one half of the domain is compared with the other.
        reference, features[index] = features[index].tensor_split(2)
        distances.append([compute_mmd(reference, e) for e in features])
    names = [domain.name for domain in domains]
    return {"attribute": task.attribute, "domains": names, "accuracy": accuracies, "mmd": distances}


def measure_history(settings: Settings, reader: TaskReader = read_task) -> Record:
    """The study "history": one run's losses and |F_1 - F_2| over time, and its final t-SNE.

    Held-out samples are only measured, so the training is the same as that of cda.py.
    """
    task = load_task(settings, reader=reader)
    unseen_names = set(task.target_names) - {domain.name for domain in task.probes}
    targets = [domain for domain in task.test_domains if domain.name in unseen_names]
    if not targets:
        raise ValueError("the study history needs a target domain that is not a probe")
    unseen = [subsample_domain(domain, 300 // len(targets)) for domain in targets]
    recent_losses: list[dict[str, float]] = []
    log: list[dict[str, float]] = []

    @torch.no_grad()
    def record_step(trainer: cda.Trainer, losses: dict[str, float]) -> None:
        recent_losses.append(losses)
        if trainer.step < (len(log) + 1) * settings.steps / HISTORY_LENGTH:
            return
        e = encode_domains(trainer.model, *unseen)
        p1 = trainer.model.adapter1.content(e).softmax(1)
        p2 = trainer.model.adapter2.content(e).softmax(1)
        point = {"step": trainer.step, "distance": (p1 - p2).norm(dim=1).mean().item()}
        for name in losses:
            point[name] = fmean(step[name] for step in recent_losses if name in step)
        log.append(point)
        recent_losses.clear()

    model = train_model(settings, task, on_step=record_step, show_progress=True).model
    source_names = {domain.name for domain in task.sources}
    features = {
        f"source {domain.name}": encode_domains(model, subsample_domain(domain, 200)).cpu()
        for domain in task.test_domains
        if domain.name in source_names
    }
    features["unseen targets"] = encode_domains(model, *unseen).cpu()
    return {"log": log, "t-SNE": compute_tsne(features)}


def compute_tsne(groups: dict[str, Tensor]) -> dict[str, list[list[float]]]:
    """Embed all groups of features (n, D) together, and return each group's points (n, 2)."""
    from sklearn.manifold import TSNE  # slow to import

    e = torch.cat(list(groups.values())).numpy()
    tsne = TSNE(perplexity=min(30, len(e) / 3), random_state=0)
    parts = torch.from_numpy(tsne.fit_transform(e)).split(list(map(len, groups.values())))
    return {name: part.tolist() for name, part in zip(groups, parts, strict=True)}


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None, task_reader: TaskReader = read_task) -> None:
    studies = {"benchmark": measure_transfer, "history": measure_history}
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", choices=studies)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options, run_arguments = parser.parse_known_args(argv)
    settings = parse_settings(run_arguments)
    with storage.lock_directory(options.out):
        measurements = json.dumps(studies[options.name](settings, task_reader))
        study = {"study": options.name, "config": settings.to_dict()}
        study |= json.loads(measurements, parse_float=lambda text: float(f"{float(text):.4g}"))
        study["revision"] = {"method": provenance.get_fingerprint(settings.method)}
        storage.write_atomically(options.out / "study.json", f"{json.dumps(study)}\n".encode())


if __name__ == "__main__":
    main()
