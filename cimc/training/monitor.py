"""What the log says of each layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.ir.graph import Batch, Graph
from cimc.ir.inspection import Inspection
from cimc.kernels import product
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.training.redirection import Redirection

_POSITIONS = 256


class _ClampRates(Inspection):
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
        if isinstance(layer, ArrayLayer) and layer.mode.bit_aligned:
            arrays, patches = layer.arrays(), layer.patches(inputs[0])
            sample = patches.sample(np.random.default_rng(0).integers(len(patches.bases), size=_POSITIONS))
            sums = product.probed(arrays, sample, product.QUIET, torch.get_num_threads())[0]
            adc, sums = layer.target.adc, sums * arrays.gains()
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
                    "kl": divergences.get(str(node.target)),
                    "lambda": strengths[quantizer],
                    "dac_levels": [tile.dac_level for tile in tiles],
                    "adc_levels": [tile.adc_level for tile in tiles],
                    "input_clamp_rate": clamps.rates.get(layer.source),
                    "weight_clamp_rate": clamps.rates.get(layer.weight_quantizer),
                    "adc_clamp_rate": clamps.rates.get(layer),
                }
            )
    return records
