"""A fitted model as one ONNX or `torch.export` file, which runs without this project."""

import io
import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import storage
from ..model import TableModel
from ..table.encoding import RAW_ROW_FORMAT
from .portable import remove_device_bindings

ONNX_PACKAGES = "onnx", "onnxscript", "onnxruntime"


class Program(NamedTuple):
    """What to export, apart from the last activation."""

    layers: list[nn.Module]  # from raw inputs to logits or values
    example: Tensor
    dynamic_axes: dict[int, Any]
    about: dict[str, Any]  # describes the input


class RowsWithAttribute(nn.Module):
    """Raw rows (N, width) -> outputs. One more column, if there is one, is their attribute."""

    def __init__(self, scaler: nn.Module, model: nn.Module, width: int) -> None:
        super().__init__()
        self.scaler = scaler
        self.model = model
        self.width = width

    def forward(self, rows: Tensor) -> Tensor:
        padded = nn.functional.pad(rows, (0, 1), value=torch.nan)
        # ONNX Runtime does not check a dynamic width, so any other must give an index error.
        extra_count = rows.new_full((1,), rows.shape[1] - self.width, dtype=torch.long)
        attribute_index = extra_count.new_full((2,), self.width).index_select(0, extra_count)
        attribute = padded.index_select(1, attribute_index)[:, 0]
        return self.model(self.scaler(padded[:, : self.width]), attribute)


def build_row_program(model: TableModel) -> Program:
    schema = model.input_spec
    layout = f"rows (N, {schema.width}) in float64, in the order of `columns`. {RAW_ROW_FORMAT}"
    about = {"input": layout, "columns": schema.columns, "types": schema.types}
    dynamic_axes: dict[int, Any] = {0: torch.export.Dim.DYNAMIC}
    if not model.attribute_name:
        example = torch.zeros(5, schema.width, dtype=torch.float64)
        return Program([model.front, model.model], example, dynamic_axes, about)
    about["input"] += ". An optional last column has the `attribute`"
    attribute_format = model.checkpoint["attribute_format"] or {}
    about["attribute"] = {"name": model.attribute_name, **attribute_format}
    dynamic_axes[1] = torch.export.Dim("width", min=schema.width, max=schema.width + 1)
    network = RowsWithAttribute(model.front, model.model, schema.width)
    example = torch.zeros(5, schema.width + 1, dtype=torch.float64)
    return Program([network], example, dynamic_axes, about)


def check_output_path(path: Path) -> None:
    """Raise unless `path` is new, and its suffix names a format that can be written."""
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"the file of --export must end in .onnx or .pt2; got {path.name}")
    if suffix == ".onnx" and not all(map(find_spec, ONNX_PACKAGES)):
        raise RuntimeError(f"--export to ONNX needs: pip install {' '.join(ONNX_PACKAGES)}")
    storage.check_absent(path)


def export_model(model: TableModel, path: Path, build_program: Callable[[Any], Program]) -> None:
    """Write a `model` on the CPU to a checked `path`. The model is unusable afterwards."""
    if path.suffix.lower() == ".pt2":
        serialize = serialize_pt2
    else:
        from .onnx_file import serialize_onnx as serialize
    layers, example, dynamic_axes, about = build_program(model)
    network = nn.Sequential(*layers, model.target.activation).eval().requires_grad_(False)
    metadata = {"about.json": json.dumps(model.target.describe_outputs() | about)}
    storage.write_atomically(path, serialize(network, example, dynamic_axes, metadata))


def serialize_pt2(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, Any], metadata: dict[str, str]
) -> bytes:
    for weight in network.parameters():  # torch.export.save does not support channels-last
        weight.data = weight.contiguous()
    program = torch.export.export(network, (example,), dynamic_shapes=(dynamic_axes,))
    remove_device_bindings(program)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    return buffer.getvalue()
