"""The `fake-quant` pass."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from cimc.ir.graph import Graph, Stage, first_input, readers
from cimc.ir.operators import arguments, base_name
from cimc.ir.rewriter import Rewriter
from cimc.ir.values import commutes_with_rounding
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer, Spread
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import calibrate_steps
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.rewrite.isolate import isolate_outliers
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class FakeQuant(Pass):
    """Insert a quantizer for each layer's input and weights, and calibrate the steps.

    before: %a = batch_norm(%y);  %b = aten.relu(%a);     %c = conv2d(%b)
    after:  %a = batch_norm(%y);  %b = quantize(%a) u4;   %c = conv2d(%b)
    """

    name = "fake-quant"
    needs, leaves = Stage.PLANNED, Stage.QUANTIZED

    every_output: bool = False  # also round the operands of adds, and the model's outputs
    isolate: bool = False  # with real data, first give rare huge channels a layer of their own

    def run(self, graph: Graph, context: Context) -> None:
        if self.isolate and not context.guessed:
            isolate_outliers(graph, context)
        consumers: dict[tuple[fx.Node, object], list[tuple[fx.Node, Layer]]] = {}
        for node, layer in graph.calls(Layer):
            if layer.input_bits:
                consumers.setdefault((first_input(node), layer.pins.input_bits), []).append((node, layer))
            if layer.weight_bits:
                step = nn.Parameter(torch.zeros(layer.columns))
                noise, copies = weight_noise(layer, graph.target), layer.plan.column_copies
                layer.weight_quantizer = Quantizer(
                    layer.name, step, layer.weight_bits, noise=noise, column_copies=copies
                )
                graph.add_op(layer.weight_quantizer, "weights")
        for sharing in consumers.values():
            _quantize_input(graph, sharing)
        if self.every_output:
            for node, layer in graph.calls(Layer):
                _quantize_output(graph, node, layer)
        calibrate_steps(graph, context.batches)

    def refit(self, graph: Graph, context: Context) -> None:
        graph.set_mode(bit_aligned=False)  # until fold-gains has the gains for the new steps
        calibrate_steps(graph, context.batches)


def _quantize_input(graph: Graph, sharing: list[tuple[fx.Node, Layer]]) -> None:
    nodes = [node for node, _ in sharing]
    layers = [layer for _, layer in sharing]
    value = first_input(nodes[0])
    bits = max(layer.input_bits or 0 for layer in layers)
    path = [value]
    while commutes_with_rounding(graph, path[-1]):
        path.append(first_input(path[-1]))
    relus = [each for each in path if base_name(each.target) == "relu"]
    unshared = set(readers(value)) == set(nodes) and all(len(readers(each)) == 1 for each in path[1:])
    moves = unshared and _ends_a_layer(graph, path[-1])
    factors = _unit_factors(graph, layers, path if moves else path[:1])
    quantizer = Quantizer(layers[0].name, nn.Parameter(torch.zeros(())), bits, rectified=bool(relus), factors=factors)
    rewriter = Rewriter(graph)
    if moves:
        # The quantizer moves up to the layer before, where it takes over the ReLU.
        rewriter.insert_after(path[-1], quantizer, role="input")
        for relu in relus:
            rewriter.remove(relu)
    else:
        rewriter.insert_after(value, quantizer, only_for=nodes, role="input")
    for layer in layers:
        layer.source = quantizer
        layer.replan(input_bits=bits)


def _unit_factors(graph: Graph, layers: list[Layer], path: list[fx.Node]) -> Tensor | None:
    """Room for smoothing, where the layers' channels are those of `path[-1]`, which the quantizer will read."""
    rank, shape = layers[0].rank, path[-1].meta["shape"]
    # The factors fold into the rescale of the layer or the BatchNorm before, so they must lie along its channels.
    before = graph.op_of(path[-1], Layer)
    theirs = before.rank if before else len(shape) - 2 if graph.op_of(path[-1], BatchNorm) else rank

    def keeps_channels(node: fx.Node) -> bool:
        name = base_name(node.target)
        spatial = name == "pad" and len(arguments(node)["pad"]) <= 2 * rank
        return spatial or name in ("relu", f"max_pool{rank}d") or bool(rank and graph.op_of(node, Spread))

    possible = {theirs, *(each.rank for each in layers)} == {rank} and all(map(keeps_channels, path[:-1]))
    return torch.ones(shape[-1 - rank], *[1] * rank) if possible and shape[-1 - rank] > 1 else None


def _quantize_output(graph: Graph, node: fx.Node, layer: Layer) -> None:
    if len(readers(node)) == 1 and graph.op_of(readers(node)[0], BatchNorm):
        node = readers(node)[0]
    if layer.input_bits and not all(graph.op_of(each, Quantizer) for each in readers(node)):
        quantizer = Quantizer(layer.name, nn.Parameter(torch.zeros(())), layer.input_bits)
        Rewriter(graph).insert_after(node, quantizer, role="output")


def _ends_a_layer(graph: Graph, node: fx.Node) -> bool:
    return bool(graph.op_of(node, Layer) or graph.op_of(node, BatchNorm))
