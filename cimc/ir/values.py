"""Where a node's codes come from."""

from torch import fx

from cimc.ir.graph import Graph, first_input, readers
from cimc.ir.operators import arguments, base_name
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer, Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale

RESHAPES = {"reshape", "flatten", "unflatten", "permute", "transpose", "t", "movedim", "squeeze", "unsqueeze"}
RESHAPES |= {"pixel_shuffle", "pixel_unshuffle"}
_MAX_POOLS = {f"max_pool{rank}d" for rank in (1, 2, 3)}


def commutes_with_rounding(graph: Graph, node: fx.Node) -> bool:
    """Whether a quantizer gives the same codes before this node as after it: ReLU, max-pooling or reshaping."""
    name = base_name(node.target)
    if name == "pad":
        return not arguments(node)["value"]
    return name == "relu" or name in RESHAPES or name in _MAX_POOLS or bool(graph.op_of(node, Spread))


def code_source(graph: Graph, node: fx.Node) -> Quantizer | None:
    """The quantizer whose codes a node holds."""
    while commutes_with_rounding(graph, node):
        node = first_input(node)
    rescale = rescale_of(graph, node)
    return rescale.quantizer if rescale else graph.op_of(node, Quantizer)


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
