"""The `fake-quant` pass."""

import math
from dataclasses import dataclass

import torch
from torch import fx, nn

from cimc.ir.graph import Graph, Stage, first_input, readers
from cimc.ir.operators import base_name
from cimc.ir.values import commutes_with_rounding
from cimc.kernels.tiling import blocks_of, most_copies
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibration import calibrate_steps
from cimc.pipeline.manager import Context, Pass
from cimc.target import AnalogTarget, Target


@dataclass(frozen=True)
class FakeQuant(Pass):
    """Insert a quantizer for each layer's input and weights, and calibrate the steps.

    before: %a = batch_norm(%y);  %b = aten.relu(%a);     %c = conv2d(%b)
    after:  %a = batch_norm(%y);  %b = quantize(%a) u4;   %c = conv2d(%b)
    """

    name = "fake-quant"
    needs, leaves = Stage.PLANNED, Stage.QUANTIZED

    every_output: bool = False  # also round the operands of adds, and the model's outputs

    def run(self, graph: Graph, context: Context) -> None:
        consumers: dict[tuple[fx.Node, object], list[tuple[fx.Node, Layer]]] = {}
        for node, layer in graph.calls(Layer):
            if layer.input_bits:
                consumers.setdefault((first_input(node), layer.pins.input_bits), []).append((node, layer))
            if layer.weight_bits:
                step = nn.Parameter(torch.zeros(layer.columns))
                layer.weight_quantizer = Quantizer(
                    layer.name, step, layer.weight_bits, noise=weight_noise(layer, graph.target)
                )
                graph.add_op(layer.weight_quantizer, "weights")
        for sharing in consumers.values():
            _quantize_input(graph, sharing)
        if self.every_output:
            for node, layer in graph.calls(Layer):
                _quantize_output(graph, node, layer)
        calibrate_steps(graph, context.batches)


def weight_noise(layer: Layer, target: Target) -> float:
    """The error that programming leaves on a weight of the planned width, as a share of the weights' range."""
    if not (isinstance(target, AnalogTarget) and layer.weight_bits):
        return 0.0
    block = blocks_of(layer.rows, layer.columns // layer.window.groups, layer.window.groups, target)[0]
    places = sum(4 ** (cell * target.cell.bits) for cell in range(target.cells(layer.weight_bits)))
    sigma = (
        target.noise.programming
        * target.cell.largest
        * math.sqrt(places / (layer.pins.copies or most_copies(block, target)))
    )
    return sigma / (2 ** (layer.weight_bits - 1) - 1)


def _quantize_input(graph: Graph, sharing: list[tuple[fx.Node, Layer]]) -> None:
    nodes, layers = [node for node, _ in sharing], [layer for _, layer in sharing]
    value, bits = first_input(nodes[0]), max(layer.input_bits or 0 for layer in layers)
    path = [value]
    while commutes_with_rounding(graph, path[-1]):
        path.append(first_input(path[-1]))
    relus = [each for each in path if base_name(each.target) == "relu"]
    quantizer = Quantizer(layers[0].name, nn.Parameter(torch.zeros(())), bits, rectified=bool(relus))
    unshared = set(readers(value)) == set(nodes) and all(len(readers(each)) == 1 for each in path[1:])
    if unshared and _ends_a_layer(graph, path[-1]):
        # The quantizer moves up to the layer before, where it takes over the ReLU.
        _insert(graph, quantizer, path[-1], readers(path[-1]), "input")
        for relu in relus:
            relu.replace_all_uses_with(first_input(relu))
            graph.fx.erase_node(relu)
    else:
        _insert(graph, quantizer, value, nodes, "input")
    for layer in layers:
        layer.source, layer.input_bits = quantizer, bits


def _quantize_output(graph: Graph, node: fx.Node, layer: Layer) -> None:
    if len(readers(node)) == 1 and graph.op_of(readers(node)[0], BatchNorm):
        node = readers(node)[0]
    if layer.input_bits and not all(graph.op_of(each, Quantizer) for each in readers(node)):
        quantizer = Quantizer(layer.name, nn.Parameter(torch.zeros(())), layer.input_bits, feeds_host=True)
        _insert(graph, quantizer, node, readers(node), "output")


def _ends_a_layer(graph: Graph, node: fx.Node) -> bool:
    return bool(graph.op_of(node, Layer) or graph.op_of(node, BatchNorm))


def _insert(graph: Graph, quantizer: Quantizer, value: fx.Node, users: list[fx.Node], role: str) -> None:
    node = graph.call(quantizer, (value,), min(users), role)
    for user in users:
        user.replace_input_with(value, node)
