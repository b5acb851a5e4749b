"""Predicting images and table rows with a finished run."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cda

from . import IndexableInputs, images, table, vectors
from .evaluation.comparison import Decisions
from .evaluation.targets import create_target
from .run import checkpoints, storage
from .run.inputs import DriftWarning, InputReader, Inputs, Samples
from .torch_state import isolate_torch_state
from .training.backbones import FrozenFeatureExtractor
from .training.inference import find_predictor, iterate_outputs

__all__ = ["Classifier", "DriftWarning"]


class Classifier:
    """The model of a finished run, with the preprocessing that it was trained with.

    Args:
        run: the run directory, or its loaded checkpoint.
        device: where the model runs.
        ignore: table columns that count as missing, and may be absent.
        embeddings: a .npy file with the features of each row of the table to predict.

    Attributes:
        classes: the class names; none if the run was trained with --regression.
        model: a module from images in [0, 1], or from the output of `front`, to logits or values.
        front: the preprocessor that makes vectors from raw rows or images, or None.
    """

    def __init__(
        self,
        run: str | Path | storage.Checkpoint,
        device: str = "auto",
        ignore: Collection[str] = (),
        embeddings: str | None = None,
    ) -> None:
        self.selected_hashes: list[int] = []  # of the rows that it proposed for labelling
        if isinstance(run, dict):
            checkpoint = run
        else:
            checkpoint = storage.load_checkpoint(Path(run).expanduser())
            checkpoints.check_finished(checkpoint, Path(run))
            self.selected_hashes = storage.load_selection(Path(run).expanduser())
        self.config: dict[str, Any] = checkpoint["config"]
        self.column_reference: Any = checkpoint["column_reference"]
        self.classes: list[str] = checkpoint["classes"]
        self.target = create_target(self.classes, checkpoint["label_format"])
        self.late_row_hashes: list[int] = checkpoint["late_row_hashes"]
        self.input_spec: Any = checkpoints.restore_input_spec(checkpoint)
        self.front: Any
        with isolate_torch_state():
            self.front, self.model = checkpoints.restore_model(
                checkpoint, cda.select_device(device)
            )
        self.predictor = find_predictor(self.model)
        uses_attribute = self.predictor is not None and len(self.predictor.edges) > 0
        self.reader = InputReader(
            self.input_spec,
            [ignore] if isinstance(ignore, str) else ignore,
            self.config["attribute"] if uses_attribute else None,
            checkpoint["attribute_format"],
            embeddings,
        )

    def predict(self, *inputs: Any, probabilities: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each sample's most probable "class" and its "confidence", in order.

        An input is a path (of an image, a directory, a table or a .npy file), a PIL image, a tensor
        or array, a pandas, Polars or Arrow table, or a list of these. The dict of an image file
        also has its "path", and any other its "row", counted from 1. `probabilities` adds that key,
        with each class's probability by name. A regression yields a "prediction" instead.
        """
        parts = [self.reader.read_inputs(source) for source in flatten_lists(inputs)]
        row_count = 0
        for samples, attribute in merge_image_lists(parts):
            start = 0
            for chunk in self.iterate_outputs(samples, attribute):
                lines = self.describe_predictions(chunk, row_count + 1, probabilities)
                if not isinstance(samples, Tensor):
                    lines = list(
                        map(replace_row_with_path, lines, samples[start : start + len(lines)])
                    )
                start += len(lines)
                row_count += len(lines)
                yield from lines

    def iterate_outputs(
        self, samples: Samples, attribute: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield the class probabilities (n, K), or values (n, 1), of chunks of `samples`."""
        if len(samples):
            yield from iterate_outputs(self.model, self.prepare_inputs(samples), attribute)

    def compute_outputs(self, inputs: Inputs) -> Tensor:
        """Return the class probabilities (N, K), or the values (N, 1), of one sample or more."""
        return torch.cat(list(self.iterate_outputs(*inputs)))

    def describe_decisions(self, name: str, values: np.ndarray, inputs: Inputs) -> Decisions:
        """Return the decisions `values` for `inputs`, with the rows that this model knows."""
        is_selected = inputs.match_rows(self.selected_hashes)
        if is_selected.all() and len(is_selected) > len(self.selected_hashes):
            is_selected[:] = False  # a table of few distinct rows, which match by chance
        is_late = Inputs(inputs.samples).match_rows(self.late_row_hashes)
        return Decisions(name, values, is_late, is_selected)

    def prepare_inputs(self, samples: Samples) -> IndexableInputs:
        """Return the model's inputs, which are computed when they are indexed."""
        if isinstance(samples, Tensor):
            return vectors.ScaledRows(samples, self.front)
        files = images.ImageFiles(samples, self.input_spec)
        return ImageFeatures(files, self.front) if self.front else files

    def describe_predictions(
        self, outputs: Tensor, first_row: int, with_probabilities: bool
    ) -> list[dict[str, Any]]:
        """Return the dicts of `predict` for `outputs`, numbered from `first_row`."""
        lines = self.target.describe_predictions(outputs, with_probabilities)
        return [{"row": row, **line} for row, line in enumerate(lines, first_row)]

    def write_predictions(
        self, input_path: str | Path, output_path: str | Path, probabilities: bool = False
    ) -> None:
        """Copy a table to a new file, with each row's prediction, and a class's confidence."""
        output_path = check_table_paths(input_path, output_path)
        rows = self.reader.read_table(Path(input_path).expanduser())
        lines = list(self.predict(rows, probabilities=probabilities))
        write_table(rows, self.target.tabulate_predictions(lines, probabilities), output_path)


def check_table_paths(input_path: str | Path, output_path: str | Path) -> Path:
    """Return `output_path`, if both are names of tables and it does not exist."""
    output_path = Path(output_path).expanduser()
    for path in Path(input_path), output_path:
        if path.suffix.lower() not in table.reading.SUFFIXES:
            suffixes = ", ".join(table.reading.SUFFIXES)
            raise ValueError(f"a table's name must end in one of {suffixes}; got {path}")
    storage.check_absent(output_path)
    return output_path


def write_table(rows: table.Table, new_columns: dict[str, list[Any]], path: Path) -> None:
    with table.reading.wrap_errors(path, "write"):
        contents = table.writing.serialize_table(rows, new_columns, path.suffix.lower())
    storage.write_atomically(path, contents)


class ImageFeatures:
    """Images that pass through a frozen backbone when they are indexed."""

    def __init__(self, files: images.ImageFiles, extractor: FrozenFeatureExtractor) -> None:
        self.files = files
        self.extractor = extractor

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, indices: Tensor) -> Tensor:
        backbone = self.extractor.backbone
        parts = [backbone.compute_features(self.files[part]) for part in indices.split(60)]
        return self.extractor.scaler(torch.cat(parts))


def replace_row_with_path(line: dict[str, Any], image: object) -> dict[str, Any]:
    """Identify an image file by its "path". An image in memory keeps its "row"."""
    if not isinstance(image, str):
        return line
    return {"path": image} | {key: value for key, value in line.items() if key != "row"}


def flatten_lists(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from flatten_lists(item)
        else:
            yield item


def merge_image_lists(parts: Sequence[Inputs]) -> Iterator[Inputs]:
    """Join adjacent lists of images, so that they share batches. The rows of tables stay apart."""

    def is_image_list(part: Inputs) -> bool:
        return part.attribute is None and not isinstance(part.samples, Tensor)

    for are_images, group in groupby(parts, is_image_list):
        if are_images:
            yield Inputs(list(chain.from_iterable(part.samples for part in group)))
        else:
            yield from group
