"""The `budget` pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph, Stage
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.plan import MOST_COLUMN_COPIES
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.calibrate.harm import harms_of
from cimc.passes.plan.choices import Freedom, input_widths
from cimc.passes.plan.limits import Limits
from cimc.passes.plan.search import Group, take, total_of
from cimc.passes.plan.spending import Point, Spending, UnmetError
from cimc.passes.plan.tables import ARRAYS, ENERGY, HARM, table_of
from cimc.pipeline.passes import Context, Pass

_DEFAULT_COPIES = 16  # each takes time to simulate
_TRIALS = 4  # whole compiles, to meet a limit on the loss
_CHECKED_POINTS = 48  # of a path, against limits on time


@dataclass(frozen=True)
class Budget(Pass):
    """Spend idle cells, arrays and energy where they take away most measured harm: on widths, tiles and copies.

    Under a limit on time, layers first get the replicas and the positions in one read that it needs.

    before: lgvr=0.7 input_bits=4 weight_bits=4
    after:  lgvr=0.7 input_bits=5 weight_bits=4 column_copies=8
    """

    name = "budget"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    limits: Limits = Limits()  # noqa: RUF009 (frozen)
    copies: bool = True
    spare_arrays: int = 0  # without limits: let a tile have up to this many arrays, on the chips that are in use anyway

    def run(self, graph: Graph, context: Context) -> None:
        if self.limits or self.copies or self.spare_arrays:
            self._search(graph, context, graph.analog_target(), finished=False)

    def refit(self, graph: Graph, context: Context) -> None:
        """Weights that must stay keep their widths, and gain copies only from spare arrays."""
        if self.spare_arrays and not self.limits:
            self._search(graph, context, graph.analog_target(), finished=True)

    def _search(self, graph: Graph, context: Context, target: AnalogTarget, finished: bool) -> None:
        if self.limits.energy_pj is not None and not target.cost.has_energy:
            raise CimcError(f"{target.name} has no energy figures", "add a [cost] table to the target")
        if self.limits.on_time and not target.cost.pulse_ns:
            raise CimcError(f"{target.name} has no figure for time", "give cost.pulse_ns in the target")
        groups = _groups(graph, context, target, self._freedom(graph, target, finished))
        if not groups:
            return
        spending = Spending(graph, groups, self.limits, self.spare_arrays)
        path = spending.path()
        take(groups, (path[-1] if self.limits.loss is None else self._within_loss(context, spending, path)).chosen)
        context.findings["budget"] = _finding(spending.plain, total_of(groups), target)
        _apply(graph, groups, budgeted=bool(self.limits), finished=finished)

    def _freedom(self, graph: Graph, target: AnalogTarget, finished: bool) -> Freedom:
        most = MOST_COLUMN_COPIES if self.limits or self.spare_arrays else _DEFAULT_COPIES
        # With one gain for a whole array, tiles can be packed only as long as their gains stay equal.
        needs_room = graph.packed and target.array.gain_scope == "array"
        copies = (self.copies or self.spare_arrays) and target.array.max_copies != 1 and not needs_room
        return Freedom(
            economise=bool(self.limits),
            rewidth=not finished,
            centre=self.copies and not finished,
            shift=self.limits.on_time or self.limits.energy_pj is not None,
            most_copies=most if copies else 1,
        )

    def _within_loss(self, context: Context, spending: Spending, path: list[Point]) -> Point:
        """The first point of the path that a trial finds within the loss. Each trial corrects the next guess."""
        graph, groups = spending.graph, spending.groups

        def allowed(point: Point) -> bool:
            take(groups, point.chosen)
            return spending.keeps_to_limits()

        if self.limits.on_time:
            path = [*filter(allowed, path[: -1 : -(-len(path) // _CHECKED_POINTS)]), path[-1]]
        wanted, harms = self.limits.loss or 0.0, np.array([point.harm for point in path])
        failing, meeting, losses = -1, len(path), dict[int, float]()
        index = min(int(np.searchsorted(-harms, -0.02 * wanted)), len(path) - 1)
        for trial in context.track(range(_TRIALS + 1), "trying mappings", _TRIALS + 1):
            take(groups, path[index].chosen)
            _apply(graph, groups, budgeted=True, finished=False)
            losses[index] = context.try_out(self, graph).points_lost
            failing, meeting = (failing, index) if losses[index] <= wanted else (index, meeting)
            if meeting - failing == 1 or (trial >= _TRIALS - 1 and meeting < len(path)):
                break
            # Small errors cost points in proportion to their harm.
            guess = np.searchsorted(-harms, -harms[index] * np.clip(0.9 * wanted / max(losses[index], 1e-9), 0.1, 4))
            index = int(np.clip(guess, failing + 1, meeting - 1)) if trial < _TRIALS - 1 else len(path) - 1
        if meeting == len(path):
            raise UnmetError(
                f"no mapping keeps to loss={wanted:g}: the best one loses {min(losses.values()):.2g} points",
                "allow more loss, arrays or energy; or leave loss= out, and train the build",
            )
        return path[meeting]


def _groups(graph: Graph, context: Context, target: AnalogTarget, freedom: Freedom) -> list[Group]:
    """At their present widths and choices."""
    groups, nodes = [], {layer: node for node, layer in graph.calls(Layer)}
    by_input = harms_of(graph, context.batches)
    for quantizer, every in context.track(by_input.items(), "measuring harm", len(by_input)):
        if harms := [harm for harm in every if harm.layer.weight_quantizer]:
            widths = input_widths([harm.layer for harm in every], target, freedom)
            tables = [table_of(graph, nodes[harm.layer], harm, widths, len(harms), freedom) for harm in harms]
            ranges = [harms[0].input.ranges[harms[0].candidate_ranges(bits)[1]].item() for bits in widths]
            groups.append(Group(quantizer, widths, ranges, tables, widths.index(quantizer.bits), [0] * len(tables)))
    return groups


def _apply(graph: Graph, groups: list[Group], budgeted: bool, finished: bool) -> None:
    """Write the choices into the plans, and bring the quantizers and the tiles into line."""
    for group in groups:
        if not finished and group.source.bits != group.widths[group.width]:
            group.source.set_bits(group.widths[group.width])
            group.source.set_range(torch.tensor(group.ranges[group.width]))
        for table, index in zip(group.tables, group.choices, strict=True):
            layer, before = table.layer, table.layer.plan
            layer.replan(**table.plan_at(group.width, index), budgeted=budgeted)
            for sharing in (other for other in graph.every(Layer) if other.source is layer.source):
                sharing.replan(input_bits=group.widths[group.width])
            follow_plan(layer, graph)
            if isinstance(layer, ArrayLayer) and layer.plan != before:
                layer.tile_map = None
    if not finished:
        for layer in graph.every(Layer):
            if layer.weight_quantizer:
                layer.weight_quantizer.calibrate([layer.filters()])


def follow_plan(layer: Layer, graph: Graph) -> None:
    """Give a layer's weight quantizer the planned width and copies, keeping its range."""
    if layer.weight_quantizer and layer.weight_bits:
        layer.weight_quantizer.set_bits(layer.weight_bits)
        layer.weight_quantizer.set_column_copies(layer.plan.column_copies)
        layer.weight_quantizer.noise = weight_noise(layer, graph.target)


def _finding(plain: np.ndarray, chosen: np.ndarray, target: AnalogTarget) -> dict[str, Any]:
    names = {"harm": HARM, "tiles": ARRAYS} | ({"energy_pj": ENERGY} if target.cost.has_energy else {})
    return {
        mapping: {name: float(f"{values[index]:.6g}") for name, index in names.items()}
        for mapping, values in (("plain", plain), ("chosen", chosen))
    }
