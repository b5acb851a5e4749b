"""ONNX translations of the torch operators that the exporter lacks, or rounds differently."""

from collections.abc import Callable
from typing import Any

import onnxscript
import torch
from onnx import TensorProto

aten = torch.ops.aten
op: Any = onnxscript.opset18  # its annotations reject traced values and Python numbers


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


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    aten.lerp.Tensor: translate_lerp,
    aten.searchsorted.Tensor: translate_searchsorted,
}
