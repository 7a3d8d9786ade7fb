"""The type of each value of a graph, and how the host's operators carry types along."""

import operator
from dataclasses import replace

import networkx as nx
from torch import fx

from cimc.ir.graph import Graph, first_input, readers
from cimc.ir.operators import arguments, base_name
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer, Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.ops.values import Codes, Fixed, Real, ValueType

Types = dict[fx.Node, ValueType]

RESHAPES = {"reshape", "flatten", "unflatten", "permute", "transpose", "t", "movedim", "squeeze", "unsqueeze"}
RESHAPES |= {"pixel_shuffle", "pixel_unshuffle"}
_MAX_POOLS = {f"max_pool{rank}d" for rank in (1, 2, 3)}
_KEEPING_GRID = {
    "slice",
    "select",
    "narrow",
    "chunk",
    "split",
    "split_with_sizes",
    "unbind",
    "expand",
    "repeat",
    "flip",
}
_KEEPING_GRID |= {"roll", "clone", "neg", "abs", "relu6", "amax", "cat", "stack"}
_KEEPING_GRID |= {f"{stem}{rank}d" for stem in ("upsample_nearest", "adaptive_max_pool") for rank in (1, 2, 3)}


def types_of(graph: Graph, shapes: bool = True) -> Types:
    """Each node's type; with `shapes`, at the shape that was last noted on the node."""
    types: Types = {}
    for node in graph.fx.nodes:
        types[node] = replace(type_of(graph, node, types), shape=node.meta.get("shape") if shapes else None)
    return types


def type_of(graph: Graph, node: fx.Node, types: Types) -> ValueType:
    """One node's type, from those of its inputs."""
    if node.op in ("placeholder", "get_attr"):
        return Real(given=True)
    if node.op == "call_module":
        return graph.op(node).result_type(*input_types(node, types))
    if commutes_with_rounding(graph, node) and isinstance(types[first_input(node)], Codes):
        return types[first_input(node)]
    if not keeps_grid(graph, node):
        return Real()
    inputs = [types[each] for each in _operands(node)]
    fixed = [each for each in inputs if isinstance(each, Fixed)]
    given = inputs.count(Real(given=True))
    if len(fixed) + given < len(inputs):
        return Real()
    if not fixed:
        return Real(given=True)
    return Fixed(fixed[0].source, joined=given > 0 or any(each.joined for each in fixed))


def input_types(node: fx.Node, types: Types) -> list[ValueType]:
    """The types of the arguments of an op's node."""
    return [types[argument] for argument in node.args if isinstance(argument, fx.Node)]


def commutes_with_rounding(graph: Graph, node: fx.Node) -> bool:
    """Whether a quantizer gives the same codes before this node as after it: ReLU, max-pooling or reshaping."""
    name = base_name(node.target)
    if name == "pad":
        return not arguments(node)["value"]
    return name == "relu" or name in RESHAPES or name in _MAX_POOLS or bool(graph.op_of(node, Spread))


def shared_scales(graph: Graph, types: Types) -> list[set[fx.Node]]:
    """The sets of fixed-point values that meet without a rescale between them, and so need the same step."""
    meeting: nx.Graph[fx.Node] = nx.Graph()
    for node in (node for node in graph.fx.nodes if isinstance(types[node], Fixed)):
        meeting.add_node(node)
        if not rescale_of(graph, node):
            meeting.add_edges_from((node, each) for each in _operands(node) if isinstance(types[each], Fixed))
    return list(nx.connected_components(meeting))


def read_by_host(graph: Graph) -> set[Quantizer]:
    """The quantizers whose codes reach anything but arrays."""
    types = types_of(graph)
    return {
        codes.quantizer
        for node, codes in types.items()
        if isinstance(codes, Codes)
        and not all(graph.op_of(reader, ArrayLayer) or types[reader] == codes for reader in readers(node))
    }


def keeps_grid(graph: Graph, node: fx.Node) -> bool:
    """Whether a host operator maps multiples of a power of two to multiples of it, the same in every engine."""
    name = base_name(node.target)
    if name in ("add", "sub"):
        return arguments(node).get("alpha") == 1 and isinstance(node.args[1], fx.Node)
    if name == "hardtanh":
        return all(float(arguments(node)[bound]).is_integer() for bound in ("min_val", "max_val"))
    return node.target is operator.getitem or name in _KEEPING_GRID or commutes_with_rounding(graph, node)


def _operands(node: fx.Node) -> list[fx.Node]:
    """A node's inputs, less those that are sizes."""

    def holds_several(source: fx.Node) -> bool:
        return any(user.target is operator.getitem and first_input(user) is source for user in source.users)

    return [each for each in node.all_input_nodes if "shape" in each.meta or holds_several(each)]


def rescale_of(graph: Graph, node: fx.Node) -> Rescale | None:
    """The rescale that yields a node's value."""
    layer = graph.op_of(node, ArrayLayer)
    return layer.rescale if layer else graph.op_of(node, Rescale)


def norm_after(graph: Graph, node: fx.Node) -> BatchNorm | None:
    """The BatchNorm over a layer's columns that alone reads it, or that has folded into its rescale."""
    layer, following = graph.op_of(node, Layer), readers(node)
    if rescale := rescale_of(graph, node):
        return rescale.norm
    # BatchNorm's channels are axis 1, which is a linear layer's output axis only for a matrix.
    if layer and len(following) == 1 and layer.rank + 2 == len(node.meta["shape"]):
        return graph.op_of(following[0], BatchNorm)
    return None


def layer_in(float_graph: Graph, node: fx.Node, layer: Layer) -> Layer | None:
    """The float model's own form of a node's layer, unless a pass has made the layer."""
    found = getattr(float_graph.ops, str(node.target), None)
    if isinstance(found, Layer) and not layer.rewritten and found.weight.shape == layer.weight.shape:
        return found
    return None
