"""What must hold of a graph at each stage."""

import inspect
from collections.abc import Iterator

import torch
from torch import fx

from cimc.errors import CimcError, first_line
from cimc.ir.graph import Graph, Stage
from cimc.ir.operators import is_allowed, name_of
from cimc.ir.values import input_types, types_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.layer import Layer


def verify(graph: Graph) -> None:
    """Check a graph that a pass has left, and whose shapes may so be out of date."""
    for fault in faults(graph, shapes=False):
        raise CimcError(f"the graph is not valid: {fault}", "the pass that ran last is at fault")


def faults(graph: Graph, shapes: bool = True) -> Iterator[str]:
    """What is wrong with a graph. Read only as far as the first: the later checks rely on the earlier."""
    yield from _structure_faults(graph)
    types = types_of(graph, shapes)
    for node, op in graph.calls(Op):
        inputs = input_types(node, types)
        yield from op.check(*inputs)
        if shapes and isinstance(op, Layer) and tuple(op.output_shape(inputs[0].shape or ())) != types[node].shape:
            yield f"the geometry of {op.name} does not give its output's shape"
    for _, layer in graph.calls(ArrayLayer):
        if graph.stage >= Stage.TILED and not (layer.gains and layer.tile_map):
            yield f"{layer.name} has no tiles"
        if graph.stage >= Stage.FOLDED and not layer.rescale:
            yield f"{layer.name} has no rescale"


def _structure_faults(graph: Graph) -> Iterator[str]:
    try:
        graph.fx.lint()
    except RuntimeError as error:
        yield first_line(error)
    if not graph.fx.find_nodes(op="output"):
        yield "it has no output"
    for node in graph.fx.nodes:
        if node.op == "call_module" and node.target not in graph.ops:
            yield f"%{node.name} calls {node.target}, which the graph does not hold"
        if node.op == "call_module" and not _suits_its_op(graph, node):
            yield f"%{node.name} does not give {node.target} the inputs that it takes"
        if node.op == "output" and not all(isinstance(each, fx.Node) for each in node.args[0]):
            yield "an output is not a node"
        if node.op == "get_attr" and not hasattr(graph.tensors, node.target):
            yield f"%{node.name} reads {node.target}, which the graph does not hold"
        if node.op == "call_function" and graph.stage >= Stage.CANONICAL and not is_allowed(node.target):
            yield f"%{node.name} calls {name_of(node.target)}, which is not an allowed operator"
    owned = set(graph.ops.values())
    for op in graph.every(Op):
        if "kind" not in vars(type(op)):
            yield f"{type(op).__name__} has no kind of its own, so it could not be loaded again"
        for link in op.links():
            if link not in owned:
                yield f"{op.name} links to a {link.kind} that the graph does not hold"
        if any(parameter.dtype != torch.float32 for parameter in op.parameters()):
            yield f"{op.name} has a parameter that is not float32"


def _suits_its_op(graph: Graph, node: fx.Node) -> bool:
    parameters = inspect.signature(graph.op(node).forward).parameters.values()
    needed = sum(each.default is each.empty for each in parameters)
    any_count = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return (any_count or len(node.args) == needed) and all(isinstance(each, fx.Node) for each in node.args)
