"""Replacing the images of a task with the features of a frozen backbone, cached on disk."""

import hashlib
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cda_toolkit.messages import create_progress_bar
from cda_toolkit.scaling import ScaledRows, Scaler, fit_standard_scaler

from .. import data
from ..task import Task
from .backbones import Backbone

BATCH_SIZE = 60  # images that are decoded at once
CHECKSUM_SIZE = 32  # bytes of SHA-256, before the features in each row of the cache
LOCK_TIMEOUT_SECONDS = 600
CREATE_TABLE = "CREATE TABLE IF NOT EXISTS features (image TEXT PRIMARY KEY, row BLOB)"


class FrozenFeatureExtractor(nn.Sequential):
    """Images (N, C, H, W) in [0, 1] -> standardised backbone features (N, output_count)."""

    def __init__(self, backbone: Backbone, scaler: Scaler) -> None:
        super().__init__()
        self.backbone = backbone.eval()
        self.scaler = scaler
        self.output_count = scaler.output_count


def extract_features(task: Task, backbone: Backbone) -> Task:
    """Return `task` on the features of `backbone`, standardised over the sources and probes."""
    cache = FeatureCache(backbone.eval())

    def compute_features(images: data.Indexable) -> Tensor:
        parts = []
        for indices in torch.arange(len(images)).split(BATCH_SIZE):
            parts.append(cache.compute_features(images[indices]))
            bar.update(len(indices))
        return torch.cat(parts)

    domains = task.sources + task.probes + task.test_domains
    with create_progress_bar("features", sum(len(domain.inputs) for domain in domains)) as bar:
        task = map_inputs(task, compute_features)
    training_features = [torch.as_tensor(domain.inputs) for domain in task.sources + task.probes]
    scaler = fit_standard_scaler(torch.cat(training_features))
    task = map_inputs(task, lambda x: ScaledRows(x, scaler)[torch.arange(len(x))])
    return replace(task, preprocessor=FrozenFeatureExtractor(backbone.cpu(), scaler))


def map_inputs(task: Task, function: Callable[[Any], Tensor]) -> Task:
    """Return `task` with `function` applied to the inputs of each domain."""
    sources, probes, test_domains = (
        [replace(domain, inputs=function(domain.inputs)) for domain in domains]
        for domains in (task.sources, task.probes, task.test_domains)
    )
    return replace(task, sources=sources, probes=probes, test_domains=test_domains)


class FeatureCache:
    """An SQLite file of one backbone's features. A failure costs time, and changes no result."""

    def __init__(self, backbone: Backbone) -> None:
        weights = [tensor.cpu() for tensor in backbone.state_dict().values()]
        fingerprint = data.compute_fingerprint(repr((backbone.net, backbone.size)), *weights)
        self.path = data.get_cache_directory() / "features" / f"{fingerprint}-sha256.sqlite"
        self.backbone = backbone
        self.has_warned = False

    def compute_features(self, pixels: Tensor) -> Tensor:
        """uint8 images (N, C, H, W) -> features (N, D). Only those not stored are computed."""
        keys = [data.compute_fingerprint(image) for image in pixels]
        query = "SELECT image, CAST(row AS BLOB) FROM features WHERE image = ? AND row NOT NULL"
        stored = self.execute_statement(query, [(key,) for key in keys])
        rows = {key: row for key, row in stored if row == add_checksum(key, row[CHECKSUM_SIZE:])}
        if missing_indices := {key: index for index, key in enumerate(keys) if key not in rows}:
            features = self.backbone.compute_features(pixels[list(missing_indices.values())])
            for key, vector in zip(missing_indices, features.numpy(), strict=True):
                rows[key] = add_checksum(key, vector.tobytes())
            new_rows = [(key, rows[key]) for key in missing_indices]
            self.execute_statement("REPLACE INTO features VALUES (?, ?)", new_rows)
        vectors = [np.frombuffer(rows[key], np.float32, offset=CHECKSUM_SIZE) for key in keys]
        return torch.from_numpy(np.stack(vectors))

    def execute_statement(self, statement: str, parameters: list[Any]) -> list[Any]:
        """Execute `statement` with each of `parameters`. An unusable file returns no rows."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, LOCK_TIMEOUT_SECONDS)) as database, database:
                database.execute(CREATE_TABLE)
                return [row for values in parameters for row in database.execute(statement, values)]
        except (OSError, sqlite3.Error) as error:
            if not self.has_warned:
                hint = "delete it, or move the cache with XDG_CACHE_HOME"
                print(f"note: not caching in {self.path} ({error}); {hint}", file=sys.stderr)
            self.has_warned = True
            return []


def add_checksum(key: str, features: bytes) -> bytes:
    return hashlib.sha256(key.encode() + features).digest() + features
