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
from cda_toolkit import storage
from cda_toolkit.dataset import Dataset, sample_rows
from cda_toolkit.evaluation.metrics import compute_percentage
from cda_toolkit.inference import get_device, predict_rows

from .. import cli
from ..arguments import Parser, parse_settings
from ..run import provenance
from ..run.pipeline import DataReader, read_data, train_in_memory
from ..settings import Settings, get_baseline_settings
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
def encode_rows(model: Any, dataset: Dataset, rows: Tensor) -> Tensor:
    """Return the features (N, D) of `rows`, or their inputs if `model` has no encoder."""
    if not hasattr(model, "encode"):  # the learner, or any module of the hook `fit_table`
        return dataset.x[rows]
    with cda.use_eval_mode(model):
        parts = [model.encode(dataset.x[part].to(get_device(model))) for part in rows.split(64)]
    return torch.cat(parts).cpu()


def measure_transfer(settings: Settings, reader: DataReader = read_data) -> Record:
    """The study "benchmark": train source-only on each of up to ten domains, and test it on all.

    Each model has a fifth of the steps, and at most as many samples as the median domain. In the
    matrices "accuracy" and "mmd", a row is a training domain and a column is a test domain.
    """
    dataset = reader(replace(settings, split="P1S1", probes=8)).to_dataset()
    settings = replace(get_baseline_settings(settings), steps=max(1, settings.steps // 5))
    training = dataset.sources | dataset.probes
    first, second, *probe_names = training
    ordered_names = first, *probe_names, second
    names = [name for name in ordered_names if len(dataset.scored.get(name, ())) > 1]
    tests = {name: sample_rows(name, dataset.scored[name], 1000) for name in names}
    sample_count = min(median_high(len(training[name]) for name in names), 4000)

    accuracies, distances = [], []
    for name in names:
        sources = {name: sample_rows(name, training[name], sample_count)}
        one_domain = replace(dataset, sources=sources, probes={}, scored={})
        model, _ = train_in_memory(settings, one_domain)
        is_correct = (
            predict_rows(model, dataset, r).argmax(1) == dataset.y[r] for r in tests.values()
        )
        accuracies.append(list(map(compute_percentage, is_correct)))
        features = {n: encode_rows(model, dataset, sample_rows(n, tests[n], 400)) for n in names}
        # On the diagonal, one half of the domain is compared with the other.
        reference, features[name] = features[name].tensor_split(2)
        distances.append([compute_mmd(reference, e) for e in features.values()])
    return {
        "attribute": dataset.attribute,
        "domains": names,
        "accuracy": accuracies,
        "mmd": distances,
    }


def measure_history(settings: Settings, reader: DataReader = read_data) -> Record:
    """The study "history": one run's losses and |F_1 - F_2| over time, and its final t-SNE.

    Held-out samples are only measured, so the training is the same as that of cda.py.
    """
    loaded = reader(settings)
    dataset = loaded.to_dataset()
    targets = [name for name in dataset.target_names if name not in dataset.probes]
    if not targets:
        raise ValueError("the study history needs a target domain that is not a probe")
    unseen = torch.cat([sample_rows(n, dataset.scored[n], 300 // len(targets)) for n in targets])
    recent_losses: list[dict[str, float]] = []
    log: list[dict[str, float]] = []

    @torch.no_grad()
    def record_step(trainer: cda.Trainer, losses: dict[str, float]) -> None:
        recent_losses.append(losses)
        if trainer.step < (len(log) + 1) * settings.steps / HISTORY_LENGTH:
            return
        e = encode_rows(trainer.model, dataset, unseen).to(trainer.device)
        p1 = trainer.model.adapter1.content(e).softmax(1)
        p2 = trainer.model.adapter2.content(e).softmax(1)
        point = {"step": trainer.step, "distance": (p1 - p2).norm(dim=1).mean().item()}
        for name in losses:
            point[name] = fmean(step[name] for step in recent_losses if name in step)
        log.append(point)
        recent_losses.clear()

    model, _ = train_in_memory(settings, loaded, on_step=record_step)
    features = {
        f"source {name}": encode_rows(model, dataset, sample_rows(name, rows, 200))
        for name, rows in dataset.scored.items()
        if name in dataset.sources
    }
    features["unseen targets"] = encode_rows(model, dataset, unseen)
    return {"log": log, "t-SNE": compute_tsne(features)}


def compute_tsne(groups: dict[str, Tensor]) -> dict[str, list[list[float]]]:
    """Embed all groups of features (n, D) together, and return each group's points (n, 2)."""
    from sklearn.manifold import TSNE  # slow to import

    e = torch.cat(list(groups.values())).numpy()
    tsne = TSNE(perplexity=min(30, len(e) / 3), random_state=0)
    parts = torch.from_numpy(tsne.fit_transform(e)).split(list(map(len, groups.values())))
    return {name: part.tolist() for name, part in zip(groups, parts, strict=True)}


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None, reader: DataReader = read_data) -> None:
    studies = {"benchmark": measure_transfer, "history": measure_history}
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", choices=studies)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options, run_arguments = parser.parse_known_args(argv)
    settings = parse_settings(run_arguments)
    with storage.lock_directory(options.out):
        measurements = json.dumps(studies[options.name](settings, reader))
        study = {"study": options.name, "config": settings.to_dict()}
        study |= json.loads(measurements, parse_float=lambda text: float(f"{float(text):.4g}"))
        study["revision"] = {"method": provenance.get_fingerprint(settings.to_dict())}
        storage.write_atomically(options.out / "study.json", f"{json.dumps(study)}\n".encode())


if __name__ == "__main__":
    main()
