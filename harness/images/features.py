"""Replacing the images of a task with the features of a frozen backbone."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cda_toolkit import scaling
from cda_toolkit.messages import create_progress_bar

from .. import data
from ..task import Task
from .backbones import Backbone, FrozenFeatureExtractor
from .feature_cache import FeatureCache


def extract_features(task: Task, backbone: Backbone) -> Task:
    """Return the task on standardised features, which are cached by the pixels and the weights."""
    weights = [tensor.cpu() for tensor in backbone.state_dict().values()]
    backbone_fingerprint = data.compute_fingerprint(repr((backbone.net, backbone.size)), *weights)
    cache_directory = data.get_cache_directory() / "features"
    cache = FeatureCache(cache_directory / f"{backbone_fingerprint}-sha256.sqlite")
    backbone.eval()

    def compute_features(domain: data.Domain) -> Tensor:
        parts = []
        for indices in torch.arange(len(domain.inputs)).split(60):
            parts.append(compute_cached_features(backbone, domain.inputs[indices], cache))
            bar.update(len(indices))
        return torch.cat(parts)

    groups = task.sources, task.probes, task.test_domains
    sample_count = sum(len(domain.inputs) for group in groups for domain in group)
    with create_progress_bar("features", sample_count) as bar:
        features = [list(map(compute_features, group)) for group in groups]
    source_features, probe_features, _ = features
    scaler = scaling.fit_standard_scaler(torch.cat(source_features + probe_features))

    def replace_inputs(domain: data.Domain, x: Tensor) -> data.Domain:
        return replace(domain, inputs=scaling.ScaledRows(x, scaler)[torch.arange(len(x))])

    sources, probes, test_domains = (
        list(map(replace_inputs, *pair)) for pair in zip(groups, features, strict=True)
    )
    preprocessor = FrozenFeatureExtractor(backbone.cpu(), scaler)
    return replace(
        task, sources=sources, probes=probes, test_domains=test_domains, preprocessor=preprocessor
    )


def compute_cached_features(backbone: Backbone, pixels: Tensor, cache: FeatureCache) -> Tensor:
    """uint8 images (N, C, H, W) -> features (N, D). Only those not in `cache` are computed."""
    keys = [data.compute_fingerprint(image) for image in pixels]
    entries = dict(cache.read_entries(keys))
    missing_indices = {key: index for index, key in enumerate(keys) if key not in entries}
    if missing_indices:
        rows = backbone.compute_features(pixels[list(missing_indices.values())]).numpy()
        new_entries = {key: row.tobytes() for key, row in zip(missing_indices, rows, strict=True)}
        cache.write_entries(new_entries)
        entries |= new_entries
    return torch.from_numpy(np.stack([np.frombuffer(entries[key], np.float32) for key in keys]))
