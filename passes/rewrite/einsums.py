"""For `canonicalize`: the layers in an einsum that has weights among its operands."""

import math
import string
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import fx

from cimc.ir.graph import Graph
from cimc.ir.operators import aten
from cimc.kernels.patches import Window
from cimc.passes.rewrite.products import ProductRewrite
from cimc.passes.rewrite.weights import Weights

_MOST_AXES = 4  # beside its channels, of a convolution's input


@dataclass(frozen=True)
class _Operand:
    node: fx.Node
    axes: str  # a letter for each
    sizes: dict[str, int]


def einsum_to_layers(graph: Graph, node: fx.Node, constants: Weights) -> None:
    """Make a layer of each sum over an activation times a weight. What is left stays an einsum on the host."""
    if node in constants or node.meta.get("dtype") != torch.float32:
        return
    rewrite, (operands, result) = ProductRewrite(graph, node, constants), _parsed(node)
    count = len(operands)
    while joined := _with_a_layer(rewrite, operands, result):
        operands = joined
    if len(operands) == count:
        return
    if len(operands) == 1 and sorted(operands[0].axes) == sorted(result):
        rewrite.finish(_ordered(rewrite, operands[0], result))
    else:
        equation = f"{','.join(operand.axes for operand in operands)}->{result}"
        node.args, node.kwargs = (equation, [operand.node for operand in operands]), {}


def _parsed(node: fx.Node) -> tuple[list[_Operand], str]:
    """The operands and the result's axes, with letters in the place of an ellipsis."""
    args: Any = node.args
    given, arrow, result = args[0].replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in given)
    operands, longest = [], 0
    for term, source in zip(given.split(","), args[1], strict=True):
        hidden = len(source.meta["shape"]) - len(term.replace("...", ""))
        axes, longest = term.replace("...", spare[len(spare) - hidden :]), max(longest, hidden)
        operands.append(_Operand(source, axes, dict(zip(axes, source.meta["shape"], strict=True))))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    return operands, result.replace("...", spare[len(spare) - longest :])


def _with_a_layer(rewrite: ProductRewrite, operands: list[_Operand], result: str) -> list[_Operand] | None:
    """The operands, of which an activation and a weight have become a layer's output; None if no pair can."""
    for x, weight in permutations(operands, 2):
        others = [operand for operand in operands if operand is not x and operand is not weight]
        if x.node not in rewrite.constants and rewrite.constants.is_learnt(weight.node):
            needed = result + "".join(operand.axes for operand in others)
            if product := _layer(rewrite, x, weight, needed):
                return [product, *others]
    return None


def _layer(rewrite: ProductRewrite, x: _Operand, weight: _Operand, needed: str) -> _Operand | None:
    """Axes that both have and the result keeps, as with a weight for each head, are a convolution's groups."""
    summed = "".join(axis for axis in weight.axes if axis not in needed)
    groups = "".join(axis for axis in weight.axes if axis in needed and axis in x.axes)
    columns = "".join(axis for axis in weight.axes if axis in needed and axis not in x.axes)
    rest = "".join(axis for axis in x.axes if axis not in weight.axes)
    is_diagonal = any(len(operand.sizes) < len(operand.axes) for operand in (x, weight))
    if not summed or is_diagonal or any(x.sizes.get(axis) != weight.sizes[axis] for axis in groups + summed):
        return None
    is_matrix = len(summed) == len(columns) == 1 and not groups
    # Any other weight is copied into a matrix, which would cut it off from another use.
    is_shared = len({(user.target, str(user.args[0])) for user in weight.node.users if user.users}) > 1
    if (is_shared and not is_matrix) or (groups and not 1 <= len(rest) <= _MOST_AXES):
        return None

    sizes, outputs = x.sizes | weight.sizes, [weight.sizes[axis] for axis in groups + columns]
    rank = max(1, len(rest) - 1) if groups else 0
    before, after = (rest[:1], rest[1:]) if groups else (rest, "")
    value, channel = _ordered(rewrite, x, before + groups + summed + after), len(before)
    if is_matrix:
        product = rewrite.linear(value, weight.node, None, transposed=weight.axes[0] == summed)
        return _Operand(product, rest + columns, {axis: sizes[axis] for axis in rest + columns})
    value = rewrite.host(aten.flatten.using_ints, value, channel, channel + len(groups + summed) - 1)
    order = [weight.axes.index(axis) for axis in groups + columns + summed]
    filters = rewrite.constants.moved(weight.node, aten.permute.default, order)
    filters = rewrite.constants.moved(filters, aten.reshape.default, [math.prod(outputs), -1, *[1] * rank])
    window = Window((1,) * rank, (1,) * rank, (1,) * rank, (0,) * rank, math.prod(sizes[axis] for axis in groups))
    if groups and not after:
        value = rewrite.layer(rewrite.host(aten.unsqueeze.default, value, -1), filters, None, window, "out_in")
        value = rewrite.host(aten.squeeze.dim, value, -1)
    else:
        value = rewrite.layer(value, filters, None, window, "out_in")
    spread = (aten.unflatten.int, value, channel, outputs) if outputs else (aten.squeeze.dim, value, channel)
    axes = before + groups + columns + after
    return _Operand(rewrite.host(*spread), axes, {axis: sizes[axis] for axis in axes})


def _ordered(rewrite: ProductRewrite, operand: _Operand, axes: str) -> fx.Node:
    if axes == operand.axes:
        return operand.node
    return rewrite.host(aten.permute.default, operand.node, [operand.axes.index(axis) for axis in axes])
