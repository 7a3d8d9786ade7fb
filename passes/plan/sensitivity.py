"""The `sensitivity` pass."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.analysis.distance import are_probabilities
from cimc.capture.gradients import gradients_everywhere
from cimc.errors import CimcError
from cimc.hardware.target import MAIN_KIND, Widths
from cimc.ir.graph import Graph, Stage
from cimc.ops.layer import Layer
from cimc.ops.plan import Pins
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.plan.overrides import Rules, apply_rules, check_width
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class Sensitivity(Pass):
    """Measure each layer's gradient variance ratio (LGVR), and plan its widths. Changes no values.

    before: %y = linear(%x) weights=[20x36]
    after:  %y = linear(%x) weights=[20x36]
                lgvr=1.7 input_bits=6 weight_bits=4
    """

    name = "sensitivity"
    needs, leaves = Stage.CANONICAL, Stage.PLANNED

    threshold: float | None = None  # None is 1, and lets the search widen layers
    input_bits: int | None = None  # pinned for every layer but the first and the last
    weight_bits: int | None = None
    widest_last: bool = True
    rules: Rules = ()

    def run(self, graph: Graph, context: Context) -> None:
        layers = [layer for _, layer in graph.calls(Layer)]
        for name in ("input_bits", "weight_bits"):
            if getattr(self, name) is not None:
                check_width("--" + name.replace("_", "-"), getattr(self, name), name, graph.target)
        if math.isnan(self.threshold or 0):
            raise CimcError("the threshold is not a number", "give an LGVR, such as 1")
        widest = self._widest(layers)
        inner = [layer for layer in layers if layer not in widest]
        if (self.input_bits or self.weight_bits) and not inner:
            context.notes.append("the chosen widths apply to no layer: the first and the last need --layers")
        chosen = Pins(input_bits=self.input_bits, weight_bits=self.weight_bits).model_dump(exclude_none=True)
        for layer in inner:
            layer.pins = layer.pins.model_copy(update=chosen)
        apply_rules(self.rules, graph)
        for layer, ratio in zip(layers, _variance_ratios(graph, layers, context), strict=True):
            pins = layer.pins
            reason = "kept digital by the user" if pins.placed == "digital" else context.refusal(layer) or ""
            layer.replan(sensitivity=ratio, reason=reason)
            if not reason:
                layer.replan(array_kind=None if pins.array_kind == MAIN_KIND else pins.array_kind)
                precision = layer.target_in(graph.target).precision
                layer.replan(
                    input_bits=self._width(precision.input_bits, ratio, layer in widest, pins.input_bits),
                    weight_bits=self._width(precision.weight_bits, ratio, layer in widest, pins.weight_bits),
                    fixed=() if self.threshold is None else ("input_bits", "weight_bits"),
                    tile_rows=pins.tile_rows,
                    column_copies=pins.column_copies or 1,
                    positions=_pinned_positions(layer),
                    replicas=pins.replicas or 1,
                )

    def refit(self, graph: Graph, context: Context) -> None:
        """For a target with other widths: each layer's move as far as its planned ones do."""
        layers = [layer for _, layer in graph.calls(Layer)]
        widest = self._widest(layers)
        for layer, name in itertools.product(layers, ("input_bits", "weight_bits")):
            if (bits := getattr(layer, name)) and not getattr(layer.pins, name):
                widths = [
                    getattr(layer.target_in(each.target).precision, name) for each in (context.previous or graph, graph)
                ]
                old, new = (self._width(each, layer.plan.sensitivity or 0, layer in widest, None) for each in widths)
                layer.replan(**{name: min(max(min(2, new or 2), bits + (new or bits) - (old or bits)), widths[1].max)})
        for layer in layers:
            if layer.source:
                layer.replan(input_bits=max(other.input_bits or 0 for other in layers if other.source is layer.source))
            layer.set_bits(layer.input_bits, layer.weight_bits)
            if layer.weight_quantizer:
                layer.weight_quantizer.noise = weight_noise(layer, graph.target)

    def _widest(self, layers: list[Layer]) -> set[Layer]:
        """The first and the last, with all that a pass has made of the same layer."""
        ends = layers[:1] + layers[-1:] if self.widest_last else layers[:1]
        names = {layer.name for layer in ends if layer.rewritten}
        return {*ends, *(layer for layer in layers if layer.rewritten and layer.name in names)}

    def _width(self, widths: Widths, ratio: float, widest: bool, pinned: int | str | None) -> int | None:
        if pinned:
            return pinned if isinstance(pinned, int) else None
        if widest:
            return widths.max
        threshold = 1 if self.threshold is None else self.threshold
        return widths.high if ratio >= threshold else widths.low


def _pinned_positions(layer: Layer) -> tuple[int, ...]:
    """A linear layer has no neighbouring outputs, so a pattern for convolutions may match it too."""
    positions = layer.pins.positions
    if not (positions and layer.rank):
        return ()
    if len(positions) != layer.rank:
        raise CimcError(
            f"{layer.name} has {layer.rank} spatial axes, and is pinned to the positions {list(positions)}",
            "give one count for each axis",
        )
    return positions


@torch.enable_grad()
def _variance_ratios(graph: Graph, layers: list[Layer], context: Context) -> list[float]:
    variances = torch.zeros(len(layers), dtype=torch.float64)
    with gradients_everywhere(graph), stand_ins(layers) as probes:
        for batch, labels in zip(context.batches, context.labels, strict=True):
            loss = task_loss([each for each in graph(*batch) if each.requires_grad], labels)
            if probes and loss is not None:
                gradients = torch.autograd.grad(loss, probes, allow_unused=True, materialize_grads=True)
                variances += torch.stack([each.double().var(correction=0) for each in gradients]).nan_to_num(0, 0)
    return (variances / variances.mean() if variances.any() else variances + 1).tolist()


@contextmanager
def stand_ins(layers: list[Layer]) -> Iterator[list[nn.Parameter]]:
    """A parameter of its own for each layer's weights, so that tied and frozen ones get a gradient for each layer."""
    own = [layer.weight for layer in layers]
    try:
        for layer in layers:
            layer.weight = nn.Parameter(layer.weight.detach())
        yield [layer.weight for layer in layers]
    finally:
        for layer, weight in zip(layers, own, strict=True):
            layer.weight = weight


def task_loss(outputs: list[Tensor], labels: Tensor | None) -> Tensor | None:
    """The task's loss; without labels, on labels drawn from the model's own softmax, or a random projection."""
    if not outputs:
        return None
    first = outputs[0]
    if labels is not None and labels.is_floating_point() and labels.shape == first.shape:
        return functional.mse_loss(first, labels)
    if first.ndim == 2 and first.shape[1] > 1 and len(outputs) == 1 and first.isfinite().all():
        if are_probabilities(first):
            first = first.clamp(min=torch.finfo(first.dtype).tiny).log()
        classes = labels is not None and labels.shape == first.shape[:1] and not labels.is_floating_point()
        if labels is None or not classes or labels.min() < 0 or labels.max() >= first.shape[1]:
            labels = torch.multinomial(first.detach().softmax(1), 1)[:, 0]
        return functional.cross_entropy(first, labels.long())
    return torch.stack([(each * torch.randn_like(each)).mean() for each in outputs]).sum()
