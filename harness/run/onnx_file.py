"""Converting a module to one ONNX file. This module imports the optional extra `onnx`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime
import onnxscript
import torch
from onnx import TensorProto, helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from .onnx_trees import fill_tree_operators, insert_tree_operators

CHUNK_SIZE = 512  # samples
CHECK_TOLERANCE = 0.01  # it allows for a resized pixel that rounds to the next 8-bit value

op: Any = onnxscript.opset18  # its annotations reject traced values and Python numbers


def serialize_onnx(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, Any], metadata: dict[str, str]
) -> bytes:
    """Return the file's contents, once ONNX Runtime has reproduced outputs of `network`."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(example[1:].shape, dtype=example.dtype, generator=generator)
    expected = network(x)
    with report_root_cause():
        model = convert_network(network, example, dynamic_axes)
        helper.set_model_props(model, metadata)
        contents = model.SerializeToString()
        onnx.checker.check_model(contents, full_check=True)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # fatal; other errors are also raised
        [actual] = onnxruntime.InferenceSession(contents, options).run(None, {"input": x.numpy()})
        is_close = expected.isclose(torch.from_numpy(actual), CHECK_TOLERANCE, CHECK_TOLERANCE)
        if is_close.flatten(1).all(1).sum() < len(x) - 1:  # one may round across a threshold
            raise ValueError("ONNX Runtime's output differs from torch's on random inputs")
    return contents


def convert_network(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, Any]
) -> onnx.ModelProto:
    """Return `network` in ONNX. Its trees no longer run in torch afterwards."""
    trees = insert_tree_operators(network)
    translations: Any = {  # the exporter rounds the first differently, and lacks the second
        torch.ops.aten.lerp.Tensor: translate_lerp,
        torch.ops.aten.searchsorted.Tensor: translate_searchsorted,
    }
    program: Any = torch.onnx.export(
        torch.export.export(network, (example,), dynamic_shapes=(dynamic_axes,)),
        input_names=["chunk"],
        output_names=["chunk_output"],
        opset_version=op.version,
        custom_translation_table=translations,
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    model = program.model_proto
    fill_tree_operators(model.graph, trees)
    model.graph.CopyFrom(build_chunk_loop(model.graph))
    return model


def build_chunk_loop(body: onnx.GraphProto) -> onnx.GraphProto:
    """Return a graph that applies `body` to chunks of the batch, which bounds its temporaries."""
    nodes = [
        helper.make_node("Constant", [], ["chunk_size"], value_int=CHUNK_SIZE),
        helper.make_node("SplitToSequence", ["input", "chunk_size"], ["chunks"]),
        helper.make_node("SequenceMap", ["chunks"], ["chunk_outputs"], body=body),
        helper.make_node("ConcatFromSequence", ["chunk_outputs"], ["output"], axis=0),
    ]
    graph = helper.make_graph(nodes, "model", body.input, body.output)
    for value, name in (graph.input[0], "input"), (graph.output[0], "output"):
        value.name = name
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    return graph


@contextmanager
def report_root_cause() -> Iterator[None]:
    """Replace the exporter's logs, warnings and nested errors by one line."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0]
        raise RuntimeError(
            f"cannot export this model to ONNX; try .pt2. {type(cause).__name__}: {summary}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def translate_searchsorted(sorted_sequence: Any, self: Any) -> Any:
    """A binary search on the last axis, whose memory does not grow with the sequence's length."""
    length = sorted_sequence.shape[-1]
    counts = op.Expand(op.Constant(value_int=0), op.Shape(self))
    while length:
        step = (length + 1) // 2
        pivots = op.GatherElements(sorted_sequence, op.Add(counts, step - 1), axis=-1)
        is_greater = op.Cast(op.Less(pivots, self), to=TensorProto.INT64)
        counts = op.Add(counts, op.Mul(is_greater, step))
        length -= step
    return counts


def translate_lerp(self: Any, end: Any, weight: Any) -> Any:
    """Round once, as torch's fused multiply-add does, so that trees get identical inputs."""
    is_small = op.Less(weight, 0.5)
    base, factor, difference = (
        op.Cast(value, to=TensorProto.DOUBLE)
        for value in (
            op.Where(is_small, self, end),
            op.Where(is_small, weight, op.Sub(weight, 1.0)),
            op.Sub(end, self),
        )
    )
    return op.CastLike(op.Add(base, op.Mul(factor, difference)), self)
