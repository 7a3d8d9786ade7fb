"""Counts the digital operations of the nodes that do not run on arrays."""

import math

from torch import fx

from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import base_name
from cimc.ir.values import RESHAPES
from cimc.ops.adapter import Adapter
from cimc.ops.host import Dropout
from cimc.ops.layer import Layer
from cimc.ops.recurrent import HiddenStates
from cimc.ops.training_paths import Passthrough

_ADDRESSING = RESHAPES | {"slice", "select", "narrow", "expand", "clone", "detach", "cat", "stack", "pad", "embedding"}


def host_operations(graph: Graph, node: fx.Node) -> float:
    """For one sample: a product's multiplications, and else one for each value of the largest operand or result."""
    name, op = base_name(node.target), graph.op(node) if node.op == "call_module" else None
    shapes = [each.meta["shape"] for each in (node, *node.all_input_nodes) if "shape" in each.meta]
    if isinstance(op, Layer | Adapter):
        return op.macs
    idle = isinstance(op, Passthrough | Dropout | HiddenStates) or not (op or name) or name in _ADDRESSING
    if idle or "shape" not in node.meta:
        return 0
    if name in ("matmul", "mm", "bmm", "linear"):
        return math.prod(shapes[0]) * first_input(node).meta["shape"][-1] / graph.samples
    if name == "scaled_dot_product_attention":
        query, key, value = (argument.meta["shape"] for argument in node.args[:3])  # type: ignore[union-attr]
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1] + 1) / graph.samples
    return max(map(math.prod, shapes)) / graph.samples
