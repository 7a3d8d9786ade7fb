"""For `canonicalize`: recognises the many ways to write a product with a fixed weight."""

import re
from typing import Any

import torch
from torch import fx

from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import arguments, aten, base_name
from cimc.ir.rewriter import Rewriter
from cimc.kernels.patches import Window
from cimc.ops.layer import Layer, Layout, Spread
from cimc.passes.rewrite.weights import Weights

_WEIGHT_SUFFIX = r"([._]weight(_orig|_[gv])?|\.parametrizations\.weight\.original\d*)$"

_MASK = 1e4 - 1  # the least that is in use is -10,000


def to_layer(graph: Graph, node: fx.Node, constants: Weights) -> None:
    """Replace a node by a layer, if it multiplies an activation by a fixed weight."""
    name = base_name(node.target)
    if node in constants or not name or node.meta.get("dtype") != torch.float32:
        return
    given, rewrite = arguments(node), ProductRewrite(graph, node, constants)
    if name == "linear" and rewrite.is_matrix(given["weight"]):
        rewrite.finish(rewrite.linear(given["input"], given["weight"], given["bias"], transposed=False))
    elif name == "addmm" and rewrite.is_matrix(given["mat2"]) and given["alpha"] == given["beta"] == 1:
        rewrite.finish(rewrite.linear(given["mat1"], given["mat2"], given["self"], transposed=True))
    elif name in ("mm", "matmul") and rewrite.is_matrix(node.args[1]):
        rewrite.finish(rewrite.linear(node.args[0], node.args[1], None, transposed=True))
    elif name in ("mm", "matmul") and rewrite.is_matrix(node.args[0]):
        swap = (-1, -2) if len(node.all_input_nodes[1].meta["shape"]) > 1 else (0, 0)
        rows = rewrite.linear(rewrite.host(aten.transpose.int, node.args[1], *swap), node.args[0], None, False)
        rewrite.finish(rewrite.host(aten.transpose.int, rows, *swap))
    elif re.fullmatch(r"conv(_transpose)?\dd|convolution", name) and given["weight"] in constants:
        rewrite.finish(rewrite.convolution(given, given.get("transposed", "transpose" in name)))


class ProductRewrite:
    """Builds the layers and the host's operators that take the place of one node."""

    def __init__(self, graph: Graph, node: fx.Node, constants: Weights) -> None:
        self.graph, self.node, self.constants = graph, node, constants

    def is_matrix(self, node: Any) -> bool:
        return node in self.constants and len(node.meta["shape"]) == 2

    def host(self, target: Any, *args: Any) -> fx.Node:
        with self.graph.fx.inserting_before(self.node):
            return self.graph.fx.call_function(target, args)

    def finish(self, result: fx.Node) -> None:
        Rewriter(self.graph).redirect(self.node, result)

    def linear(self, x: Any, weight: Any, bias: Any, transposed: bool) -> fx.Node:
        while _is_transpose(weight):
            weight, transposed = first_input(weight), not transposed
        return self.layer(x, weight, bias, Window(), "in_out" if transposed else "out_in")

    def convolution(self, given: dict[str, Any], transposed: bool) -> fx.Node:
        x, kernel = given["input"], given["weight"].meta["shape"][2:]
        rank, unbatched = len(kernel), len(x.meta["shape"]) == len(kernel) + 1
        stride = _each_axis(given["stride"], rank)
        dilation = _each_axis(given["dilation"], rank)
        reach = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
        named = {"same": [span // 2 for span in reach], "valid": [0]}
        padding = _each_axis(named[given["padding"]] if isinstance(given["padding"], str) else given["padding"], rank)
        if unbatched:
            x = self.host(aten.unsqueeze.default, x, 0)
        if transposed:
            margins: list[int] = []
            for full, pad, step, extra in zip(
                reach, padding, stride, _each_axis(given["output_padding"], rank), strict=True
            ):
                margins = [full - pad, full - pad + extra - (step - 1), *margins]
            x = Rewriter(self.graph).call(
                Spread(self.name(given["weight"]), stride, tuple(margins)), x, before=self.node, role="spread"
            )
            stride, padding = (1,) * rank, (0,) * rank
        elif given["padding"] == "same" and any(span % 2 for span in reach):
            x = self.host(aten.pad.default, x, [side for span in reversed(reach) for side in (0, span % 2)])
        window = Window(kernel, stride, dilation, padding, given["groups"])
        result = self.layer(x, given["weight"], given["bias"], window, "transposed" if transposed else "out_in")
        return self.host(aten.squeeze.dim, result, 0) if unbatched else result

    def is_bias(self, node: fx.Node) -> bool:
        """A mask such as -1e9 is added on the host instead, where it sets no fixed-point scale."""
        return self.constants.is_plain(node) and bool(self.constants.value(node).min() > -_MASK)

    def layer(self, x: Any, weight: Any, bias: Any, window: Window, layout: Layout) -> fx.Node:
        parameter, mask = self.constants.masked(weight)
        layer = Layer(self.name(weight), parameter, None, window, layout, mask=mask)
        result = Rewriter(self.graph).call(layer, x, before=self.node)
        if bias in self.constants and bias.meta["shape"] == (layer.columns,) and self.is_bias(bias):
            layer.bias = self.constants.parameter(bias)
        elif bias is not None:
            shaped = self.host(aten.reshape.default, bias, [-1] + [1] * layer.rank) if layer.rank else bias
            result = self.host(aten.add.Tensor, result, shaped)
        return result

    def name(self, weight: fx.Node) -> str:
        """The module's path where it is a layer of torch's own, and else the parameter's."""
        origin = self.node.meta["origin"]
        if origin and re.search(r"\.(\w*Linear|\w*Conv\w*)'?>?$", self.node.meta["owner"]):
            return origin
        return re.sub(_WEIGHT_SUFFIX, "", self.constants.path(weight)) or origin or self.node.name


def _is_transpose(node: fx.Node) -> bool:
    name = base_name(node.target)
    axes: Any = node.args[1] if name == "permute" else node.args[1:]
    return (
        name == "t"
        or (name == "permute" and axes[0] % 2 == 1)
        or (name == "transpose" and (axes[0] - axes[1]) % 2 == 1)
    )


def _each_axis(sizes: list[int], rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank // len(sizes))
