"""Where a compiled model loses its accuracy, layer by layer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from cimc.hardware.target import Adc
from cimc.ir.graph import Batch, Graph
from cimc.ir.inspection import Unrounded
from cimc.ir.values import layer_in, norm_after
from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches, patches_of
from cimc.kernels.programming import programmed
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer

CAUSES = ("weight_rounding", "input_rounding", "adc_clamping", "adc_rounding", "noise")
SUM_EDGES = np.linspace(-2, 2, 33)  # of the histogram of partial sums, where the ADC's range ends at 1
_SAMPLED_OUTPUTS = 2**15


@torch.no_grad()
def diagnose(graph: Graph, reference: Graph | None, batches: Sequence[Batch]) -> list[dict[str, Any]]:
    """For each quantized layer, worst first: the root mean square of each error, as a share of its output's spread.

    Every layer gets the input that it would without any rounding, so it is blamed for its own errors alone.
    Without `reference`, the unrounded weights are the graph's own.
    """
    found, unrounded = [], _WithFloatWeights(graph, reference)

    def visit(node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        if isinstance(op, Layer) and (op.source or op.weight_quantizer):
            found.append(_layer(graph, node, op, unrounded.filters(node, op), [arguments[0] for arguments in args]))
        return unrounded.visit(node, op, args)

    graph.run_nodes(batches, visit)
    return sorted(found, key=lambda record: -record["total"])


class _WithFloatWeights(Unrounded):
    def __init__(self, graph: Graph, reference: Graph | None) -> None:
        super().__init__(graph)
        self.reference = reference

    def filters(self, node: fx.Node, layer: Layer) -> Tensor:
        original = layer_in(self.reference, node, layer) if self.reference else None
        return layer.as_filters((original or layer).weight)

    def normalized(self, norm: BatchNorm, x: Tensor) -> Tensor:
        """The graph's own statistics have been corrected for the chip, and do not suit the float weights."""
        original = getattr(self.reference.ops, self.graph.key_of(norm), None) if self.reference else None
        return (original if isinstance(original, BatchNorm) else norm).normalized(x)

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        return layer.product(x, self.filters(node, layer), layer.bias)


def _layer(graph: Graph, node: fx.Node, layer: Layer, filters: Tensor, inputs: list[Tensor]) -> dict[str, Any]:
    x = torch.cat([each for each in inputs if each.shape[1:] == inputs[0].shape[1:]])
    rng = np.random.default_rng(0)
    floats = patches_of(x.movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
    ids = rng.permutation(len(floats.bases))[: max(64, _SAMPLED_OUTPUTS // layer.columns)]
    rows = rounded = torch.from_numpy(floats.sample(ids).matrix(slice(None), slice(None)))
    if layer.source:
        codes = patches_of(layer.source.codes_of(x).movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
        rounded = torch.from_numpy(codes.sample(ids).matrix(slice(None), slice(None))) * layer.source.step().item()

    def times(inputs: Tensor, weights: Tensor) -> np.ndarray:
        matrix = weights.movedim(1, -1).reshape(layer.window.groups, -1, layer.rows).cpu()
        return (
            (inputs.unflatten(1, (layer.window.groups, -1)).transpose(0, 1) @ matrix.mT)
            .transpose(0, 1)
            .flatten(1)
            .numpy()
        )

    quantized = layer.quantized_filters()
    stages = [times(rows, filters), times(rows, quantized), times(rounded, quantized)]
    record = {}
    if isinstance(layer, ArrayLayer) and layer.mode.bit_aligned:
        arrays, sample = layer.arrays(), layer.patches(x).sample(ids)
        stages += _on_chip(layer, arrays, sample, rng)
        record = {"partial_sums": _histogram(arrays, sample)}
    norm = norm_after(graph, node)
    weight = norm.affine()[0].cpu().numpy() if norm else 1.0
    spread = max(float(np.std((stages[0] - stages[0].mean(0) * bool(norm)) * weight)), 1e-30)

    def size(error: np.ndarray) -> float:
        # BatchNorm's statistics have been corrected for what shifts a whole channel on every chip.
        return float(np.sqrt(np.square((error - error.mean(0) * bool(norm)) * weight).mean())) / spread

    order = ("weight_rounding", "input_rounding", "adc_rounding", "adc_clamping")
    errors = dict.fromkeys(CAUSES, 0.0) | {
        cause: size(after - before) for cause, before, after in zip(order, stages, stages[1:], strict=False)
    }
    if len(stages) > len(order):
        errors["noise"] = float(np.sqrt(np.square((stages[-1] - stages[-2]) * weight).mean())) / spread
    cause = max(errors, key=errors.__getitem__)
    total = float(np.hypot(size(stages[min(len(order), len(stages) - 1)] - stages[0]), errors["noise"]))
    return {
        "name": layer.name,
        "key": str(node.target),
        "total": total,
        **errors,
        "cause": cause,
        **record,
    }


def _on_chip(layer: ArrayLayer, arrays: Arrays, sample: Patches, rng: np.random.Generator) -> list[np.ndarray]:
    """The layer with an ADC that never clamps, with the real one, and with noise too."""
    target = arrays.target
    units = layer.units(arrays.tiles).astype(np.float32)
    endless = target.model_copy(update={"adc": _endless(target.adc)})
    chips = (
        (replace(arrays, target=endless), product.QUIET),
        (arrays, product.QUIET),
        (programmed(arrays, layer.rows, rng), ReadNoise.drawn(target, rng)),
    )
    share = layer.share_of_zero_points()
    offset = 0 if share is None else share.float().cpu().numpy()
    return [product.weighted(chip, sample, units, noise, torch.get_num_threads()) + offset for chip, noise in chips]


def _endless(adc: Adc) -> Adc:
    """With the same codes, and further ones on either side."""
    if not adc.thresholds:
        return adc.model_copy(update={"bits": 24, "signed": True})
    low, *_, high = results = adc.results()
    beyond = [round((high - low) * (1.05**step - 1)) + step for step in range(1, 60)]
    below, above = [low - each for each in reversed(beyond)], [high + each for each in beyond]
    edges = [[(one + other) / 2 for one, other in pairwise(side)] for side in ([*below, low], [high, *above])]
    thresholds = *edges[0], *adc.thresholds, *edges[1]
    return adc.model_copy(update={"thresholds": thresholds, "values": (*below, *results, *above)})


def _histogram(arrays: Arrays, sample: Patches) -> list[float]:
    few = sample.ids[: max(8, _SAMPLED_OUTPUTS // (arrays.columns * arrays.parts))] if sample.ids is not None else ()
    sample = replace(sample, bases=sample.bases[: len(few)], ids=None)
    sums = product.probed(arrays, sample, product.QUIET, torch.get_num_threads())[0]
    sums *= arrays.gains() / max(map(abs, arrays.target.adc.codes))
    return (np.histogram(sums.clip(SUM_EDGES[0], SUM_EDGES[-1]), SUM_EDGES)[0] / sums.size).round(5).tolist()
