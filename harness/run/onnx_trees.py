"""Trees as ONNX's tree-ensemble operator, which converts and runs faster than their tensor form."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from .. import methods

OPERATOR = "TreeEnsembleRegressor"


class Trees(NamedTuple):
    """T trees with S splits in all. Nodes are numbered in pre-order, one tree after another."""

    roots: np.ndarray  # (T,): node indices
    splits: np.ndarray  # (S,): node indices. A split's left child is the next node.
    right_children: np.ndarray  # (S,)
    columns: np.ndarray  # (S,)
    thresholds: np.ndarray  # (S,)
    leaf_values: np.ndarray  # (S + T,)
    bias: np.ndarray  # (outputs,): tree t adds to output t % len(bias)


def insert_tree_operators(network: nn.Module) -> dict[str, Trees]:
    """Make each module of trees trace as one operator. Return their trees by module name."""
    trees = {}
    for name, module in network.named_modules():
        if isinstance(module, methods.tabular.trees.BoostedTrees):
            trees[name] = convert_boosted_trees(module)
            vars(module)["forward"] = partial(trace_operator, name, len(module.bias))
        elif isinstance(module, methods.tabular.trees.ExtraTrees):
            trees[name] = convert_forest(module)
            vars(module)["find_leaves"] = partial(trace_leaves, name, len(module.roots))
    return trees


def trace_operator(module_name: str, output_count: int, x: Tensor) -> Tensor:
    """The node only names its module, because long attribute lists are slow to trace."""
    return torch.onnx.ops.symbolic(
        f"ai.onnx.ml::{OPERATOR}",
        [x],
        {"module_name": module_name},
        dtype=x.dtype,
        shape=(x.shape[0], output_count),
        version=3,
    )


def trace_leaves(module_name: str, tree_count: int, x: Tensor) -> Tensor:
    return trace_operator(module_name, tree_count, x).flatten().long()


def fill_tree_operators(graph: onnx.GraphProto, trees: dict[str, Trees]) -> None:
    """Replace each operator's module name by the attributes of `trees[name]`."""
    for node in graph.node:
        if node.op_type == OPERATOR:
            module_name = node.attribute.pop().s.decode()
            for name, value in build_attributes(trees[module_name]).items():
                node.attribute.append(onnx.helper.make_attribute(name, value.tolist()))


def convert_forest(forest: Any) -> Trees:
    """Each tree's output is the index of its leaf, as in `ExtraTrees.find_leaves`."""
    right_children = forest.children_indices[1::2].numpy()
    is_leaf = right_children == np.arange(len(right_children))
    return Trees(
        roots=forest.roots.numpy(),
        splits=np.flatnonzero(~is_leaf),
        right_children=right_children[~is_leaf],
        columns=forest.columns.numpy()[~is_leaf],
        thresholds=forest.thresholds.numpy()[~is_leaf],
        leaf_values=np.flatnonzero(is_leaf).astype(float),
        bias=np.zeros(len(forest.roots)),
    )


def convert_boosted_trees(trees: Any) -> Trees:
    """Recover the nodes of a `BoostedTrees` from the leaf masks of its splits."""
    masks = trees.left_masks[..., 0].T.numpy()  # (T, L - 1), in pre-order
    is_split = masks != 0
    node_counts = 2 * is_split.sum(1) + 1
    roots = node_counts.cumsum() - node_counts
    preceding_leaf_counts = np.bitwise_count((masks & -masks) - 1)
    splits = (roots[:, None] + np.arange(masks.shape[1]) + preceding_leaf_counts)[is_split]
    return Trees(
        roots=roots,
        splits=splits,
        right_children=splits + 2 * np.bitwise_count(masks[is_split]),
        columns=trees.columns.T.numpy()[is_split],
        thresholds=trees.thresholds[..., 0].T.numpy()[is_split],
        leaf_values=trees.leaf_values.numpy()[np.insert(is_split, 0, True, axis=1)],
        bias=trees.bias.numpy(),
    )


def build_attributes(trees: Trees) -> dict[str, np.ndarray]:
    nodes = np.arange(len(trees.splits) + len(trees.leaf_values))
    leaves = np.delete(nodes, trees.splits)
    tree_indices = np.searchsorted(trees.roots, nodes, side="right") - 1

    def expand_to_nodes(split_values: np.ndarray) -> np.ndarray:
        node_values = np.zeros_like(nodes, split_values.dtype)
        node_values[trees.splits] = split_values
        return node_values

    return {
        "nodes_treeids": tree_indices,
        "nodes_nodeids": nodes,
        "nodes_modes": np.where(np.isin(nodes, leaves), "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": expand_to_nodes(trees.columns),
        "nodes_values": expand_to_nodes(trees.thresholds),
        "nodes_truenodeids": expand_to_nodes(trees.splits + 1),
        "nodes_falsenodeids": expand_to_nodes(trees.right_children),
        "target_treeids": tree_indices[leaves],
        "target_nodeids": leaves,
        "target_ids": tree_indices[leaves] % len(trees.bias),
        "target_weights": trees.leaf_values,
        "base_values": trees.bias,
        "n_targets": np.array(len(trees.bias)),
    }
