"""Converting a module to one ONNX file. This module imports the optional extra `onnx`.

Trees become ONNX's tree-ensemble operator, which converts and runs faster than their tensor form.
"""

import logging
import warnings
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxscript
import torch
from onnx import TensorProto, helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from .. import learner

CHUNK_SIZE = 512  # samples
CHECK_TOLERANCE = 0.01  # it allows for a resized pixel that rounds to the next 8-bit value
TREE_OPERATOR = "TreeEnsembleRegressor"

op: Any = onnxscript.opset18  # its annotations reject traced values and Python numbers


def serialize_onnx(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, Any], metadata: dict[str, str]
) -> bytes:
    """Return the file's contents, once ONNX Runtime has reproduced outputs of `network`."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(example[1:].shape, dtype=example.dtype, generator=generator)
    expected = network(x)
    logging.disable()  # one line replaces the exporter's logs, warnings and nested errors
    try:
        with warnings.catch_warnings(action="ignore"):
            model = convert_network(network, example, dynamic_axes)
            helper.set_model_props(model, metadata)
            contents = model.SerializeToString()
            check_outputs(contents, x, expected)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = f"{type(cause).__name__}: " + str(cause).strip().partition("\n")[0]
        raise RuntimeError(f"cannot export this model to ONNX; try .pt2. {summary}") from error
    finally:
        logging.disable(logging.NOTSET)
    return contents


def check_outputs(contents: bytes, x: Tensor, expected: Tensor) -> None:
    onnx.checker.check_model(contents, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal; other errors are also raised
    [actual] = onnxruntime.InferenceSession(contents, options).run(None, {"input": x.numpy()})
    is_close = expected.isclose(torch.from_numpy(actual), CHECK_TOLERANCE, CHECK_TOLERANCE)
    if is_close.flatten(1).all(1).sum() < len(x) - 1:  # one may round across a threshold
        raise ValueError("ONNX Runtime's output differs from torch's on random inputs")


def convert_network(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, Any]
) -> onnx.ModelProto:
    """Return `network` in ONNX. Its trees no longer run in torch afterwards."""
    attributes_by_module = insert_tree_operators(network)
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
    for node in model.graph.node:
        if node.op_type == TREE_OPERATOR:  # its one attribute is the name of its module
            for name, value in attributes_by_module[node.attribute.pop().s.decode()].items():
                node.attribute.append(helper.make_attribute(name, value.tolist()))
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


def insert_tree_operators(network: nn.Module) -> dict[str, dict[str, np.ndarray]]:
    """Make each module of trees trace as one operator. Return its attributes by module name."""
    attributes = {}
    for name, module in network.named_modules():
        if isinstance(module, learner.trees.BoostedTrees):
            attributes[name] = convert_boosted_trees(module)
            vars(module)["forward"] = partial(trace_operator, name, len(module.bias))
        elif isinstance(module, learner.trees.ExtraTrees):
            attributes[name] = convert_forest(module)
            vars(module)["find_leaves"] = partial(trace_leaves, name, len(module.roots))
    return attributes


def trace_operator(module_name: str, output_count: int, x: Tensor) -> Tensor:
    """The node only names its module, because long attribute lists are slow to trace."""
    return torch.onnx.ops.symbolic(
        f"ai.onnx.ml::{TREE_OPERATOR}",
        [x],
        {"module_name": module_name},
        dtype=x.dtype,
        shape=(x.shape[0], output_count),
        version=3,
    )


def trace_leaves(module_name: str, tree_count: int, x: Tensor) -> Tensor:
    return trace_operator(module_name, tree_count, x).flatten().long()


def convert_forest(forest: Any) -> dict[str, np.ndarray]:
    """Each tree's output is the index of its leaf, as in `ExtraTrees.find_leaves`."""
    right_children = forest.children_indices[1::2].numpy()
    is_leaf = right_children == np.arange(len(right_children))
    return build_attributes(
        roots=forest.roots.numpy(),
        splits=np.flatnonzero(~is_leaf),
        right_children=right_children[~is_leaf],
        columns=forest.columns.numpy()[~is_leaf],
        thresholds=forest.thresholds.numpy()[~is_leaf],
        leaf_values=np.flatnonzero(is_leaf).astype(float),
        bias=np.zeros(len(forest.roots)),
    )


def convert_boosted_trees(trees: Any) -> dict[str, np.ndarray]:
    """Recover the nodes of a `BoostedTrees` from the leaf masks of its splits."""
    masks = trees.left_masks[..., 0].T.numpy()  # (T, L - 1), in pre-order
    is_split = masks != 0
    node_counts = 2 * is_split.sum(1) + 1
    roots = node_counts.cumsum() - node_counts
    preceding_leaf_counts = np.bitwise_count((masks & -masks) - 1)
    splits = (roots[:, None] + np.arange(masks.shape[1]) + preceding_leaf_counts)[is_split]
    return build_attributes(
        roots=roots,
        splits=splits,
        right_children=splits + 2 * np.bitwise_count(masks[is_split]),
        columns=trees.columns.T.numpy()[is_split],
        thresholds=trees.thresholds[..., 0].T.numpy()[is_split],
        leaf_values=trees.leaf_values.numpy()[np.insert(is_split, 0, True, axis=1)],
        bias=trees.bias.numpy(),
    )


def build_attributes(
    roots: np.ndarray,  # (T,): node indices
    splits: np.ndarray,  # (S,): node indices. A split's left child is the next node.
    right_children: np.ndarray,  # (S,)
    columns: np.ndarray,  # (S,)
    thresholds: np.ndarray,  # (S,)
    leaf_values: np.ndarray,  # (S + T,)
    bias: np.ndarray,  # (outputs,): tree t adds to output t % len(bias)
) -> dict[str, np.ndarray]:
    """Describe T trees with S splits. Nodes are numbered in pre-order, one tree after another."""
    nodes = np.arange(len(splits) + len(leaf_values))
    leaves = np.delete(nodes, splits)
    tree_indices = np.searchsorted(roots, nodes, side="right") - 1

    def expand_to_nodes(split_values: np.ndarray) -> np.ndarray:
        node_values = np.zeros_like(nodes, split_values.dtype)
        node_values[splits] = split_values
        return node_values

    return {
        "nodes_treeids": tree_indices,
        "nodes_nodeids": nodes,
        "nodes_modes": np.where(np.isin(nodes, leaves), "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": expand_to_nodes(columns),
        "nodes_values": expand_to_nodes(thresholds),
        "nodes_truenodeids": expand_to_nodes(splits + 1),
        "nodes_falsenodeids": expand_to_nodes(right_children),
        "target_treeids": tree_indices[leaves],
        "target_nodeids": leaves,
        "target_ids": tree_indices[leaves] % len(bias),
        "target_weights": leaf_values,
        "base_values": bias,
        "n_targets": np.array(len(bias)),
    }
