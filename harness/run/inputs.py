"""Converting what a user passes for prediction into the raw rows or images that a model takes."""

import os
import sys
import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import cda

from .. import images, table, vectors

Samples = Tensor | Sequence[str | Image.Image]  # raw rows (N, width), or images and their paths


class Inputs(NamedTuple):
    """What a model takes from one source."""

    samples: Samples
    attribute: Tensor | None = None  # (N,) in float64, with NaN where a row has no value

    def hash_rows(self) -> np.ndarray:
        """Return a hash (N,) of each raw row or image file name, with its attribute value."""
        if isinstance(self.samples, Tensor):
            columns = list(self.samples.T.numpy())
        else:
            columns = [
                np.array([zlib.crc32(os.fsencode(Path(str(path)).name)) for path in self.samples])
            ]
        if self.attribute is not None:
            columns.append(self.attribute.numpy())
        return table.duplicates.hash_rows(columns, len(self.samples))

    def match_rows(self, hashes: Sequence[int]) -> np.ndarray:
        """Return whether each row has one of `hashes`.   -> (N,)"""
        if not hashes:
            return np.zeros(len(self.samples), bool)
        return np.isin(self.hash_rows(), np.array(hashes, np.uint64))


class DriftWarning(UserWarning):
    """The rows to predict differ from the training rows, though they fit the schema."""


@dataclass(frozen=True)
class InputReader:
    """Reads inputs for a model of `input_spec`. The columns `ignored_names` count as missing."""

    input_spec: images.ImageSpec | vectors.Columns
    ignored_names: Collection[str] = ()
    attribute_name: str | None = None  # if the model uses the attribute
    attribute_format: Mapping[str, Any] | None = None
    embeddings: str | None = None  # a .npy file that has the features of a table's rows

    def read_inputs(self, source: Any, allows_blank_columns: bool = False) -> Inputs:
        """Read a path, a table, a data frame, a PIL image, a tensor or an array."""
        if isinstance(source, Inputs):
            return source
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            if not is_table_file(path):
                return Inputs(self.read_path(path))
            source = self.read_table(path)
        source = table.convert_to_pandas(source)
        if hasattr(source, "iloc"):
            source = table.convert_frame(source if source.ndim == 2 else source.to_frame().T)
        if isinstance(source, table.Table):
            return Inputs(
                self.encode_table(source, allows_blank_columns), self.read_attribute(source)
            )
        return Inputs(self.convert_array(source))

    def read_attribute(self, rows: table.Table) -> Tensor | None:
        """Parse the attribute as in training, if the model uses it and `rows` have it."""
        name = self.attribute_name
        if not (name and rows.has_column(name)):
            return None
        if table.make_key(name) in map(table.make_key, self.ignored_names):
            return None
        column_format = dict(self.attribute_format or {})
        return torch.tensor(table.encoding.encode_quantities(rows.get_column(name), column_format))

    def convert_array(self, source: Any) -> Samples:
        if isinstance(self.input_spec, vectors.Columns):
            return self.encode_array(cda.convert_to_tensor(source).cpu(), self.input_spec)
        if isinstance(source, Image.Image):
            return [source]
        return convert_to_images(cda.convert_to_tensor(source).cpu())

    def read_path(self, path: Path) -> Samples:
        if isinstance(self.input_spec, images.ImageSpec):
            return find_images(path)
        if path.suffix.lower() != ".npy":
            suffixes = ", ".join(table.reading.SUFFIXES) if self.input_spec.columns else ".npy"
            raise ValueError(f"this model takes {suffixes} files; got {path}")
        return self.encode_array(vectors.read_embeddings(path), self.input_spec)

    def read_table(self, path: Path, *other_names: str) -> table.Table:
        """Read a file whose header has the model's columns and `other_names`."""
        other_names += (self.attribute_name,) if self.attribute_name else ()
        if isinstance(self.input_spec, vectors.Columns):
            return table.reading.read_table(path, [*self.input_spec.columns, *other_names])
        return table.reading.read_table(path, other_names)

    def encode_table(self, rows: table.Table, allows_blank_columns: bool = False) -> Samples:
        """Encode `rows`. A blank column in a file is an error unless `allows_blank_columns`."""
        if isinstance(self.input_spec, images.ImageSpec):
            names = [name for name in rows.column_names if name and name not in self.ignored_names]
            paths = table.manifest.find_image_paths(rows, names)
            if paths is None:
                raise ValueError(f"this model takes images, and no column of {rows.name} names any")
            return paths
        if self.embeddings:
            embeddings = table.task.read_embeddings(self.embeddings, rows)
            return self.encode_array(embeddings, self.input_spec)
        if not self.input_spec.columns:
            raise ValueError(
                f"this model takes embeddings, as a .npy file or --embeddings; got {rows.name}"
            )
        raw = table.encoding.encode_table(rows, self.input_spec, self.ignored_names)
        if rows.is_file and not allows_blank_columns:
            table.encoding.check_blank_columns(raw, self.input_spec, self.ignored_names)
        return self.report_drift(raw, self.input_spec)

    def encode_array(self, x: Tensor, schema: vectors.Columns) -> Tensor:
        if any(schema.columns.values()):
            raise ValueError("this model has columns of text, so it needs a data frame or a table")
        if x.ndim not in (1, 2) or x.shape[-1] != schema.width:
            raise ValueError(
                f"this model takes rows of {schema.width} values; got shape {tuple(x.shape)}"
            )
        x = torch.atleast_2d(x)
        if not schema.columns:
            return vectors.check_finite(x, "the embeddings")
        is_ignored = torch.tensor(table.encoding.match_columns(schema, self.ignored_names))
        return self.report_drift(x.double().masked_fill(is_ignored, torch.nan), schema)

    def report_drift(self, raw: Tensor, schema: vectors.Columns) -> Tensor:
        """Warn of the drift of `raw` from `schema`, and return `raw`."""
        for note in table.encoding.describe_drift(raw, schema, self.ignored_names):
            warnings.warn(note, DriftWarning, stacklevel=1)
        return raw


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in table.reading.SUFFIXES and not path.is_dir()


def convert_to_images(x: Tensor) -> list[Image.Image]:
    if x.is_floating_point() and ((x >= 0) & (x <= 1)).all():
        x = (255 * x).round().byte()
    if x.dtype != torch.uint8 or x.ndim not in (3, 4) or x.shape[-3] not in (1, 3):
        raise ValueError(
            "images must be (N, C, H, W) or (C, H, W), with 1 or 3 channels, in uint8 or in floats "
            f"from 0 to 1; got {x.dtype} of shape {tuple(x.shape)}"
        )
    pixels = x.reshape(-1, *x.shape[-3:]).permute(0, 2, 3, 1).squeeze(3)
    return [Image.fromarray(image) for image in pixels.numpy()]


def find_images(path: Path) -> list[str]:
    """Return `path` if it is a file, or else the paths of the images below it."""
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise FileNotFoundError(f"there is no image or directory {path}")
    image_paths = []
    for parts in images.walk_files(path):
        file_path = os.path.join(path, *parts)
        if images.is_image(file_path):
            image_paths.append(file_path)
        else:
            print(f"skipped {file_path}: not a supported image format", file=sys.stderr)
    if not image_paths:
        raise ValueError(f"{path} has no images")
    return image_paths
