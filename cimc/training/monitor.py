"""What the log says of each layer, and which layer to blame for a NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from cimc.ir.graph import Batch, Graph
from cimc.ir.sweep import Sweep
from cimc.kernels import product
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.training.redirection import Redirection

_POSITIONS = 256


class _ClampRates(Sweep):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.rates: dict[Any, float] = {}

    def quantizer(self, quantizer: Quantizer, inputs: list[Tensor]) -> None:
        steps = quantizer.in_steps(inputs[0])
        # What an unsigned quantizer cuts off below 0 is the ReLU's doing.
        self.rates[quantizer] = (
            ((steps.abs() if quantizer.signed else steps) > quantizer.codes[1] + 0.5).float().mean().item()
        )

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        if layer.weight_quantizer:
            self.quantizer(layer.weight_quantizer, [layer.filters()])
        if isinstance(layer, ArrayLayer) and layer.bit_aligned:
            arrays, patches = layer.arrays(), layer.patches(inputs[0])
            sample = patches.sample(np.random.default_rng(0).integers(len(patches.bases), size=_POSITIONS))
            sums, adc = product.probed(arrays, sample, product.QUIET, torch.get_num_threads())[0], layer.target.adc
            for tile in arrays.tiles:
                sums[:, :, tile.part, tile.column_slice] *= tile.adc_level / adc.divisor
            self.rates[layer] = float(((np.rint(sums) < adc.codes[0]) | (np.rint(sums) > adc.codes[1])).mean())


def layer_records(
    graph: Graph, batches: Sequence[Batch], divergences: dict[str, float], rgr: Redirection
) -> list[dict[str, Any]]:
    """Widths, KL, λ, gains and clamp rates of each quantized layer. The graph is in eval mode."""
    clamps = _ClampRates(graph)
    clamps.run(batches[:1])
    strengths = dict(zip(rgr.quantizers, rgr.strengths.tolist(), strict=True))
    records = []
    for node, layer in graph.calls(Layer):
        if quantizer := layer.weight_quantizer or layer.source:
            tiles = layer.tiles() if isinstance(layer, ArrayLayer) else []
            records.append(
                {
                    "name": layer.name,
                    "input_bits": layer.source and layer.source.bits,
                    "weight_bits": layer.weight_quantizer and layer.weight_quantizer.bits,
                    "kl": divergences[str(node.target)],
                    "lambda": strengths[quantizer],
                    "dac_levels": [tile.dac_level for tile in tiles],
                    "adc_levels": [tile.adc_level for tile in tiles],
                    "input_clamp_rate": clamps.rates.get(layer.source),
                    "weight_clamp_rate": clamps.rates.get(layer.weight_quantizer),
                    "adc_clamp_rate": clamps.rates.get(layer),
                }
            )
    return records


@torch.no_grad()
def first_not_finite(graph: Graph, batch: Batch) -> str | None:
    """The first layer whose output is NaN or infinite on a batch."""
    found = []

    def look(node: fx.Node, results: list[Any]) -> None:
        value = results[0]
        # A host operator may well yield infinities, as in an attention mask.
        if isinstance(value, Tensor) and (
            not value.isfinite().all() if node.op == "call_module" else value.isnan().any()
        ):
            found.append(node.meta.get("origin") or node.name)

    graph.sweep([batch], observe=look)
    return found[0] if found else None


def first_bad_gradient(graph: Graph) -> str | None:
    """The last layer, which the backward pass reaches first, with a gradient that is NaN or infinite."""
    gradients = [each.grad for each in graph.parameters() if each.grad is not None]
    if torch.nn.utils.get_total_norm(gradients).isfinite():
        return None
    owners = [*reversed([graph.op(node) for node in graph.fx.nodes if node.op == "call_module"]), *graph.ops.values()]
    bad = (
        op
        for op in owners
        if any(each.grad is not None and not each.grad.norm().isfinite() for each in op.parameters())
    )
    return next((str(op.name) for op in bad), "a host operator")
