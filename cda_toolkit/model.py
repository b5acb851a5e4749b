"""A fitted model, with the reading and the scaling that it was trained with."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

import cda

from . import scaling
from .calibration import apply_calibration
from .dataset import Columns, Indexable
from .evaluation.targets import create_target
from .fitting import import_bridge, isolate_torch_state
from .inference import find_predictor, iterate_outputs
from .learner import restore_predictor
from .messages import InputError, Option
from .storage import Checkpoint
from .table import Table, convert_frame, convert_to_pandas, encoding, make_key, reading
from .table.duplicates import hash_rows
from .table.labels import LabelColumn
from .table.periods import Periods
from .table.preparation import read_embeddings


class Inputs(NamedTuple):
    """What a model takes from one source."""

    samples: Any  # raw rows (N, width); for a model of images, a list of images or their paths
    attribute: Tensor | None = None  # (N,) in float64, with NaN where a row has no value

    def take(self, indices: Tensor) -> Self:
        samples, attribute = self
        samples = samples[indices] if isinstance(samples, Tensor) else [samples[i] for i in indices]
        return type(self)(samples, None if attribute is None else attribute[indices])


class Decisions(NamedTuple):
    """One model's decisions for N rows, and how it has biased their labels. All are (N,)."""

    name: str
    values: np.ndarray
    is_late: np.ndarray | bool = False  # it trained on the row's late label
    is_selected: np.ndarray | bool = False  # it proposed the row for labelling


class DriftWarning(UserWarning):
    """The rows to predict differ from the training rows, though they fit the schema."""


class TableModel:
    """The model of a finished checkpoint. Its modules share their tensors with that checkpoint.

    Args:
        device: where the model runs.
        ignore: columns that count as missing, and may be absent.
        embeddings: a .npy file with the features of each row of the table to predict.

    Attributes:
        front: the module that maps raw rows to vectors.
        model: the module that maps those to logits or values.
        selected_hashes: of the rows that it proposed for labelling.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        ignore: Collection[str] = (),
        embeddings: str | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.config: dict[str, Any] = checkpoint["config"]
        self.classes: list[str] = checkpoint["classes"]
        self.target = create_target(self.classes, checkpoint["label_format"])
        self.ignored_names = [ignore] if isinstance(ignore, str) else ignore
        self.embeddings = embeddings
        self.selected_hashes: list[int] = []
        with isolate_torch_state():
            selected_device = cda.select_device(device)
            self.input_spec, self.front = self.restore_preprocessing(selected_device)
            self.model = restore_model(checkpoint, self.input_spec, self.front, selected_device)
        self.predictor = find_predictor(self.model)
        uses_attribute = self.predictor is not None and len(self.predictor.edges) > 0
        self.attribute_name = self.config["attribute"] if uses_attribute else None

    def restore_preprocessing(self, device: torch.device) -> tuple[Any, Any]:
        return Columns(**self.checkpoint["input"]), scaling.Scaler(self.checkpoint["front"])

    # ------------------------------------------------------------------------------ reading

    def read_inputs(self, source: Any, allows_blank_columns: bool = False) -> Inputs:
        """Read a path, a table, a data frame or an array.

        A blank column in a file is an error unless `allows_blank_columns`.
        """
        if isinstance(source, Inputs):
            return source
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            if not is_table_file(path):
                return Inputs(self.read_path(path))
            source = self.read_table(path)
        source = convert_to_pandas(source)
        if hasattr(source, "iloc"):
            source = convert_frame(source if source.ndim == 2 else source.to_frame().T)
        if not isinstance(source, Table):
            return Inputs(self.convert_array(source))
        return Inputs(self.encode_table(source, allows_blank_columns), self.read_attribute(source))

    def read_table(self, path: Path, *other_names: str) -> Table:
        """Read a file whose header has the model's columns and `other_names`."""
        names = [*self.checkpoint["input"].get("columns", ()), *other_names, self.attribute_name]
        return reading.read_table(path, [name for name in names if name])

    def read_attribute(self, table: Table) -> Tensor | None:
        """Parse the attribute as in training, if the model uses it and `table` has it."""
        name, ignored_keys = self.attribute_name, map(make_key, self.ignored_names)
        if not name or not table.has_column(name) or make_key(name) in ignored_keys:
            return None
        column_format = dict(self.checkpoint["attribute_format"] or {})
        return torch.tensor(encoding.encode_quantities(table.get_column(name), column_format))

    def read_path(self, path: Path) -> Any:
        """Return the samples at a `path` that is no table."""
        if path.suffix.lower() != ".npy":
            suffixes = ", ".join(reading.SUFFIXES) if self.input_spec.columns else ".npy"
            raise ValueError(f"this model takes {suffixes} files; got {path}")
        return self.convert_array(scaling.read_embeddings(path))

    def read_labelled_path(self, path: Path) -> tuple[Inputs, LabelColumn, Periods]:
        """Return the samples to evaluate at a `path` that is no table."""
        suffixes = ", ".join(reading.SUFFIXES)
        raise ValueError(f"--evaluate needs a table ({suffixes}) for this model; got {path}")

    def encode_table(self, table: Table, allows_blank_columns: bool) -> Any:
        if self.embeddings:
            return self.convert_array(read_embeddings(self.embeddings, table.name, len(table)))
        if not self.input_spec.columns:
            expected = "this model takes embeddings, as a .npy file or ", Option("embeddings")
            raise InputError(*expected, f"; got {table.name}")
        raw = encoding.encode_table(table, self.input_spec, self.ignored_names)
        if table.is_file and not allows_blank_columns:
            encoding.check_blank_columns(raw, self.input_spec, self.ignored_names)
        return self.report_drift(raw)

    def convert_array(self, array: Any) -> Any:
        x, schema = cda.convert_to_tensor(array).cpu(), self.input_spec
        if any(schema.columns.values()):
            raise ValueError("this model has columns of text, so it needs a data frame or a table")
        if x.ndim not in (1, 2) or x.shape[-1] != schema.width:
            raise ValueError(
                f"this model takes rows of {schema.width} values; got shape {tuple(x.shape)}"
            )
        x = torch.atleast_2d(x)
        if not schema.columns:
            return scaling.check_finite(x, "the embeddings")
        is_ignored = torch.tensor(encoding.match_columns(schema, self.ignored_names))
        return self.report_drift(x.double().masked_fill(is_ignored, torch.nan))

    def report_drift(self, raw: Tensor) -> Tensor:
        """Warn of the drift of `raw` from the schema, and return `raw`."""
        for note in encoding.describe_drift(raw, self.input_spec, self.ignored_names):
            warnings.warn(note, DriftWarning, stacklevel=1)
        return raw

    # ------------------------------------------------------------------------------ predicting

    def prepare_inputs(self, samples: Any) -> Indexable:
        """Return the inputs of `self.model`, which are computed when they are indexed."""
        return scaling.ScaledRows(samples, self.front)

    def iterate_outputs(self, inputs: Inputs) -> Iterator[Tensor]:
        """Yield the class probabilities (n, K), or values (n, 1), of chunks of `inputs`."""
        samples, attribute = inputs
        if len(samples):
            yield from iterate_outputs(self.model, self.prepare_inputs(samples), attribute)

    def compute_outputs(self, inputs: Inputs) -> Tensor:
        """Return the class probabilities (N, K), or the values (N, 1), of one sample or more."""
        return torch.cat(list(self.iterate_outputs(inputs)))

    def predict_lines(
        self, inputs: Inputs, rows: Sequence[int], with_probabilities: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield each sample's prediction, after its "path" or else its "row" from `rows`."""
        keys: Iterator[tuple[str, Any]] = (("row", row) for row in rows)
        if not isinstance(inputs.samples, Tensor):
            pairs = zip(inputs.samples, rows, strict=True)
            keys = (
                ("path", path) if isinstance(path, str) else ("row", row) for path, row in pairs
            )
        for outputs in self.iterate_outputs(inputs):
            lines = self.target.describe_predictions(outputs, with_probabilities)
            yield from (
                {key: value, **line} for line, (key, value) in zip(lines, keys, strict=False)
            )

    def predict(self, *sources: Any, probabilities: bool = False) -> Iterator[dict[str, Any]]:
        """Yield `predict_lines` for all that `read_inputs` takes, with rows counted from 1."""
        first_row = 1
        for inputs in self.merge_inputs(list(map(self.read_inputs, sources))):
            rows = range(first_row, first_row + len(inputs.samples))
            yield from self.predict_lines(inputs, rows, probabilities)
            first_row = rows.stop

    def merge_inputs(self, parts: list[Inputs]) -> list[Inputs]:
        """Join the `parts` that can share batches. The rows of tables stay apart."""
        return parts

    # ------------------------------------------------------------------------------ known rows

    def list_hashed_columns(self, samples: Any) -> list[np.ndarray]:
        return list(samples.T.numpy())

    def hash_rows(self, inputs: Inputs) -> np.ndarray:
        """Return a hash (N,) of each sample, with its attribute value."""
        columns = self.list_hashed_columns(inputs.samples)
        if inputs.attribute is not None:
            columns.append(inputs.attribute.numpy())
        return hash_rows(columns, len(inputs.samples))

    def describe_decisions(self, name: str, values: np.ndarray, inputs: Inputs) -> Decisions:
        """Return the decisions `values` for `inputs`, with the rows that this model knows."""

        def match_rows(rows: Inputs, hashes: Sequence[int]) -> np.ndarray:
            if not hashes:
                return np.zeros(len(values), bool)
            return np.isin(self.hash_rows(rows), np.array(hashes, np.uint64))

        is_selected = match_rows(inputs, self.selected_hashes)
        if is_selected.all() and len(is_selected) > len(self.selected_hashes):
            is_selected[:] = False  # a table of few distinct rows, which match by chance
        is_late = match_rows(Inputs(inputs.samples), self.checkpoint["late_row_hashes"])
        return Decisions(name, values, is_late, is_selected)


def restore_model(
    checkpoint: Checkpoint, input_spec: Any, front: nn.Module | None, device: torch.device
) -> nn.Module:
    """Return the calibrated model in eval mode: the learner's predictor, or else a network."""
    if "predictor" in checkpoint:  # it needs float64, so any device but CUDA means the CPU
        model = restore_predictor(checkpoint["predictor"])
        model.to(device if device.type == "cuda" else "cpu")
    else:
        model = import_bridge().restore_network(checkpoint, input_spec, front).to(device)
    return apply_calibration(model.eval(), checkpoint["calibration"])


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in reading.SUFFIXES and not path.is_dir()
