"""A fitted model of images. It reads files, directories, tensors, and tables of image paths."""

import os
import sys
import zlib
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import cda
from cda_toolkit.file_types import is_image
from cda_toolkit.learner import select_state
from cda_toolkit.messages import format_name_list
from cda_toolkit.model import Inputs, TableModel
from cda_toolkit.scaling import Scaler
from cda_toolkit.table import Table, manifest
from cda_toolkit.table.labels import (
    UNLABELLED,
    LabelColumn,
    describe_unknown_classes,
    encode_unknown_class,
)
from cda_toolkit.table.periods import WHOLE_INPUT, Periods

from ..task import ImageSpec
from .backbones import Backbone
from .decoding import ImageFiles
from .directory import list_images, walk_files
from .features import BATCH_SIZE, FrozenFeatureExtractor
from .tasks import ImageRecord, group_by_domain


class ImageModel(TableModel):
    """Its samples are lists of paths or PIL images. `front` is a frozen backbone, or None."""

    def restore_preprocessing(self, device: torch.device) -> tuple[ImageSpec, Any]:
        front = None
        if state := self.checkpoint["front"]:
            backbone = Backbone(self.config["encoder"], self.config["size"]).to(device)
            front = FrozenFeatureExtractor(backbone, Scaler(select_state(state, "scaler")))
            front.load_state_dict(state)
        return ImageSpec(**self.checkpoint["input"]), front

    def read_path(self, path: Path) -> list[str]:
        """Return `path` if it is a file, or else the paths of the images below it."""
        if path.is_file():
            return [str(path)]
        if not path.is_dir():
            raise FileNotFoundError(f"there is no image or directory {path}")
        image_paths = []
        for file_path in walk_files(path):
            if is_image(file_path):
                image_paths.append(file_path)
            else:
                print(f"skipped {file_path}: not a supported image format", file=sys.stderr)
        if not image_paths:
            raise ValueError(f"{path} has no images")
        return image_paths

    def read_labelled_path(self, path: Path) -> tuple[Inputs, LabelColumn, Periods]:
        """Return the images in `path`/[<domain>/]<class>/, with their labels and domains."""
        records, skipped_paths = list_images(path)
        class_indices = {name: index for index, name in enumerate(self.classes)}
        known_domain_count = sum(record.domain in class_indices for record in records)
        if known_domain_count > sum(record.label in class_indices for record in records):
            records = [ImageRecord(r.path, WHOLE_INPUT, r.domain, r.name) for r in records]
        unknown_names = sorted({r.label for r in records if r.label} - class_indices.keys())
        class_indices |= {name: encode_unknown_class(name) for name in unknown_names}
        labels = np.array([class_indices.get(r.label or "", UNLABELLED) for r in records])
        if (labels == UNLABELLED).all():
            raise ValueError(
                f"{path} has no labelled images; expected [<domain>/]<class>/<image>, with the "
                f"classes {format_name_list(self.classes)}"
            )
        notes = describe_unknown_classes(labels, unknown_names, self.classes)
        if skipped_paths:
            notes.append(f"skipped {len(skipped_paths)} files, such as {skipped_paths[0]}")

        values = {name: group[0].attribute for name, group in group_by_domain(records).items()}
        index_by_name = {name: index for index, name in enumerate(values)}
        return (
            Inputs([record.path for record in records]),
            LabelColumn(labels, labels != UNLABELLED, notes),
            Periods(np.array([index_by_name[record.domain] for record in records]), values),
        )

    def encode_table(self, table: Table, allows_blank_columns: bool) -> list[str]:
        names = [name for name in table.column_names if name and name not in self.ignored_names]
        paths = manifest.find_image_paths(table, names)
        if paths is None:
            raise ValueError(f"this model takes images, and no column of {table.name} names any")
        return paths

    def convert_array(self, array: Any) -> list[Image.Image]:
        if isinstance(array, Image.Image):
            return [array]
        x = cda.convert_to_tensor(array).cpu()
        if x.is_floating_point() and ((x >= 0) & (x <= 1)).all():
            x = (255 * x).round().byte()
        if x.dtype != torch.uint8 or x.ndim not in (3, 4) or x.shape[-3] not in (1, 3):
            raise ValueError(
                "images must be (N, C, H, W) or (C, H, W), with 1 or 3 channels, in uint8 or in "
                f"floats from 0 to 1; got {x.dtype} of shape {tuple(x.shape)}"
            )
        pixels = x.reshape(-1, *x.shape[-3:]).permute(0, 2, 3, 1).squeeze(3)
        return [Image.fromarray(image) for image in pixels.numpy()]

    def prepare_inputs(self, samples: Any) -> "ImageInputs":
        return ImageInputs(samples, self.input_spec, self.front)

    def merge_inputs(self, parts: list[Inputs]) -> list[Inputs]:
        merged: list[Inputs] = []
        for has_attribute, group in groupby(parts, lambda part: part.attribute is not None):
            if has_attribute:
                merged += group
            else:
                merged.append(Inputs(list(chain.from_iterable(part.samples for part in group))))
        return merged

    def list_hashed_columns(self, samples: Any) -> list[np.ndarray]:
        """An image is recognised by its file name."""
        return [np.array([zlib.crc32(os.fsencode(Path(str(path)).name)) for path in samples])]


@dataclass(frozen=True)
class ImageInputs(ImageFiles):
    """Indexing decodes the images, and returns them in [0, 1], or else their features."""

    extractor: FrozenFeatureExtractor | None

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self.extractor is None:
            return super().__getitem__(indices) / 255
        batches = map(super().__getitem__, indices.split(BATCH_SIZE))
        features = [self.extractor.backbone.compute_features(pixels) for pixels in batches]
        return self.extractor.scaler(torch.cat(features))
