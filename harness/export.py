"""A finished run as one ONNX or `torch.export` file, which runs without this project."""

import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import images, table
from .predict import Classifier
from .run import storage
from .run.portable import remove_device_bindings
from .run.resize import Resize

ONNX_PACKAGES = "onnx", "onnxscript", "onnxruntime"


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


def export_run(run_directory: str | Path, output_path: str | Path) -> None:
    """Write a model from raw inputs to predictions, in the format that the suffix names."""
    output_path = Path(output_path).expanduser()
    suffix = output_path.suffix.lower()
    if suffix == ".pt2":
        serialize = serialize_pt2
    elif suffix != ".onnx":
        raise ValueError(f"the file of --export must end in .onnx or .pt2; got {output_path.name}")
    elif not all(map(find_spec, ONNX_PACKAGES)):
        raise RuntimeError(f"--export to ONNX needs: pip install {' '.join(ONNX_PACKAGES)}")
    else:
        from .run.onnx_file import serialize_onnx as serialize
    storage.check_absent(output_path)
    network, example, dynamic_axes, about = build_network(Classifier(run_directory, "cpu"))
    contents = serialize(network, example, dynamic_axes, {"about.json": json.dumps(about)})
    storage.write_atomically(output_path, contents)


def build_network(
    classifier: Classifier,
) -> tuple[nn.Module, Tensor, dict[int, Any], dict[str, Any]]:
    """Return the module to export, an example input, its dynamic axes, and their description."""
    spec = classifier.input_spec
    layers = [
        classifier.front or nn.Identity(),
        classifier.model,
        classifier.target.create_activation(),
    ]
    about = classifier.target.describe_outputs()
    if isinstance(spec, images.ImageSpec):
        layers.insert(0, Resize(spec))
        example = torch.zeros(5, spec.channels, 2 * spec.size + 1, 3 * spec.size)
        dynamic_axes: dict[int, Any] = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
        about["input"] = f"images (N, {spec.channels}, H, W) of any size, in floats from 0 to 1"
    else:
        example = torch.zeros(5, spec.width, dtype=torch.float64)
        dynamic_axes = {0: torch.export.Dim.DYNAMIC}
        layout = f"rows (N, {spec.width}) in float64, in the order of `columns`."
        about["input"] = f"{layout} {table.encoding.RAW_ROW_FORMAT}"
        about |= {"columns": spec.columns, "types": spec.types}
        if name := classifier.reader.attribute_name:
            layers[:2] = [RowsWithAttribute(classifier.front, classifier.model, spec.width)]
            example = torch.zeros(5, spec.width + 1, dtype=torch.float64)
            dynamic_axes[1] = torch.export.Dim("width", min=spec.width, max=spec.width + 1)
            about["input"] += ". An optional last column has the `attribute`"
            about["attribute"] = {"name": name, **(classifier.reader.attribute_format or {})}
    return nn.Sequential(*layers).eval().requires_grad_(False), example, dynamic_axes, about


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
