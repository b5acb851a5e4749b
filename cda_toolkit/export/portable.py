"""Removing the tracing device from an exported program, so that `.module().to(device)` works."""

from collections.abc import Collection

import torch
from torch import fx
from torch.export import ExportedProgram

aten = torch.ops.aten


def remove_device_bindings(program: ExportedProgram) -> None:
    """Edit `program` in place so that every tensor follows the device of the input."""
    constant_names = program.graph_signature.inputs_to_lifted_tensor_constants
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            rewrite_graph(module.graph, constant_names)
            module.recompile()


def rewrite_graph(graph: fx.Graph, constant_names: Collection[str]) -> None:
    """`constant_names` are the placeholders that are not buffers, which `Module.to` skips."""
    placeholders = graph.find_nodes(op="placeholder")
    tensors = list(filter(is_tensor_node, placeholders))
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target is aten.to.device:
            node.target, node.args = aten.to.dtype, (node.args[0], *node.args[2:])
        elif node.op == "placeholder" and node.name in constant_names:
            move_to_device(node, tensors[-1], insert_after=placeholders[-1])
        elif node.kwargs.get("device") is not None:
            if is_tensor_node(next(iter(node.args), None)):  # a cast, `new_*` or `*_like`
                node.update_kwarg("device", None)
            elif tensors:  # a factory, such as `arange`
                move_to_device(node, tensors[-1], insert_after=node)


def is_tensor_node(argument: object) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def move_to_device(node: fx.Node, reference: fx.Node, insert_after: fx.Node) -> None:
    """Give the users of `node` its value on the device that `reference` has at run time."""
    graph, value = node.graph, node.meta["val"]
    with graph.inserting_before(insert_after.next):
        empty = graph.call_function(aten.new_empty.default, (reference, []), {"dtype": value.dtype})
        moved = graph.call_function(aten.type_as.default, (node, empty))
    empty.meta["val"], moved.meta["val"] = value.new_empty(()), value
    node.replace_all_uses_with(moved, lambda user: user is not moved)
