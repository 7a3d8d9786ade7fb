"""What must hold of a graph at each stage."""

import inspect
from collections.abc import Iterator

import torch
from torch import fx

from cimc.errors import CimcError, first_line
from cimc.ir.graph import Graph, Stage, first_input
from cimc.ir.operators import is_allowed, name_of
from cimc.ir.values import code_source
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.layer import Layer


def verify(graph: Graph) -> None:
    for fault in faults(graph):
        raise CimcError(f"the graph is not valid: {fault}", "the pass that ran last is at fault")


def faults(graph: Graph) -> Iterator[str]:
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
        for link in op.field_values().values():
            if isinstance(link, Op) and link not in owned:
                yield f"{op.name} links to a {link.kind} that the graph does not hold"
        if any(each.dtype != torch.float32 for each in op.parameters()):
            yield f"{op.name} has a parameter that is not float32"
    for node, layer in graph.calls(Layer):
        if layer.source and layer.source.log_step.ndim:
            yield f"the input of {layer.name} has more than one step"
        if layer.source and code_source(graph, first_input(node)) is not layer.source:
            yield f"the input of {layer.name} does not come from its quantizer"
        if layer.weight_quantizer and layer.weight_quantizer.log_step.shape != (layer.columns,):
            yield f"{layer.name} does not have one weight step a column"
        if isinstance(layer, ArrayLayer):
            yield from _array_faults(layer, graph.stage)


def _suits_its_op(graph: Graph, node: fx.Node) -> bool:
    parameters = inspect.signature(graph.op(node).forward).parameters.values()
    needed = sum(each.default is each.empty for each in parameters)
    any_count = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return (any_count or len(node.args) == needed) and all(isinstance(each, fx.Node) for each in node.args)


def _array_faults(layer: ArrayLayer, stage: Stage) -> Iterator[str]:
    if stage >= Stage.TILED and not layer.gains:
        yield f"{layer.name} has no tiles"
    for tile in layer.tiles():
        if not 1 <= tile.copies <= layer.target.array.rows // tile.block.rows:
            yield f"a tile of {layer.name} with {tile.copies} copies does not fit its array"
    if stage >= Stage.FOLDED and not layer.rescale:
        yield f"{layer.name} has no rescale"
