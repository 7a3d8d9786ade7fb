"""The `budget` pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import arrays_needed
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.plan import MOST_COLUMN_COPIES
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.calibrate.harm import harms_of
from cimc.passes.plan.choices import Freedom, has_energy, input_widths, table_of
from cimc.passes.plan.fit import planned_layers
from cimc.passes.plan.limits import Limits
from cimc.passes.plan.search import ARRAYS, ENERGY, HARM, Group, spend, total_of
from cimc.pipeline.passes import Context, Pass

_MORE_ARRAYS, _MORE_ENERGY = 1.1, 1.5  # without a budget: at most, against the plain mapping
_DEFAULT_COPIES = 16  # each takes time to simulate
# Doubling the plain mapping's arrays or energy must take away this much harm, and this share of what it started with.
_LEAST_RETURN, _LEAST_SHARE = 0.002, 0.02
# Where it takes away this much, which is some points of accuracy, energy may rise further.
_STEEP_RETURN, _MOST_ENERGY = 0.3, 3
_TRIALS = 4  # whole compiles, to meet a limit on the loss

Chosen = list[tuple[int, list[int]]]  # for each group: its width, and its layers' choices


@dataclass(frozen=True)
class Budget(Pass):
    """Spend idle cells, arrays and energy where they take away most measured harm: on widths, tiles and copies.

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
        if self.limits.energy_pj is not None and not has_energy(target):
            raise CimcError(f"{target.name} has no energy figures", "add a [cost] table to the target")
        groups = _groups(graph, context, target, self._freedom(graph, target, finished))
        if not groups:
            return
        plain = total_of(groups)
        plain[HARM] = sum(table.plain_harm for group in groups for table in group.tables)
        limits = self._limits(graph, target, plain)
        # From the cheapest mapping, robust layers can leave their arrays to fragile ones.
        planned = _chosen(groups)
        for group in groups:
            group.start_cheapest()
        if self.limits:
            _check_affordable(graph, groups, limits)
        path = self._path(graph, groups, plain, limits)
        if not self.limits:
            _take(groups, planned)
            path = min(self._path(graph, groups, plain, limits), path, key=lambda path: path[-1][0])
        index = len(path) - 1 if self.limits.loss is None else self._within_loss(graph, context, groups, path)
        _take(groups, path[index][1])
        _apply(graph, groups, budgeted=bool(self.limits), finished=finished)
        context.findings["budget"] = _finding(plain, total_of(groups), target)

    def _path(
        self, graph: Graph, groups: list[Group], plain: np.ndarray, limits: np.ndarray
    ) -> list[tuple[float, Chosen]]:
        """The harm and the choices, from the present ones on and after each purchase."""
        path = [(total_of(groups)[HARM], _chosen(groups))]
        for total in self._spending(graph, groups, plain, limits):
            if _shares_arrays(graph) and _arrays(graph, groups) > limits[0]:
                break
            path.append((total[HARM], _chosen(groups)))
        return path

    def _spending(
        self, graph: Graph, groups: list[Group], plain: np.ndarray, limits: np.ndarray
    ) -> Iterator[np.ndarray]:
        # Small tiles that share arrays are counted only once they are placed.
        arrays, units = math.inf if _shares_arrays(graph) else limits[0], np.maximum(plain[1:], 1)
        least_return = 1e-9 * plain[HARM]
        if not self.limits:
            yield from spend(
                groups, np.array([arrays, max(limits[1], _MOST_ENERGY * plain[ENERGY])]), units, _STEEP_RETURN
            )
            least_return = max(_LEAST_RETURN, _LEAST_SHARE * total_of(groups)[HARM])
        yield from spend(groups, np.array([arrays, max(limits[1], total_of(groups)[ENERGY])]), units, least_return)

    def _freedom(self, graph: Graph, target: AnalogTarget, finished: bool) -> Freedom:
        most = MOST_COLUMN_COPIES if self.limits or self.spare_arrays else _DEFAULT_COPIES
        # With one gain for a whole array, tiles can be packed only as long as their gains stay equal.
        needs_room = graph.packed and not _shares_arrays(graph)
        copies = (self.copies or self.spare_arrays) and target.array.max_copies != 1 and not needs_room
        return Freedom(
            economise=bool(self.limits),
            rewidth=not finished,
            centre=self.copies and not finished,
            most_copies=most if copies else 1,
        )

    def _limits(self, graph: Graph, target: AnalogTarget, plain: np.ndarray) -> np.ndarray:
        """On arrays and on energy."""
        layers = [layer for layer in planned_layers(graph) if not layer.plan.isolated]
        arrays, energy = arrays_needed(layers, target, graph.packed), math.inf
        allowed: float = math.floor(_MORE_ARRAYS * arrays)
        if self.limits.arrays is not None:
            allowed = self.limits.arrays
        elif self.limits.loss is not None:
            allowed = math.inf
        elif self.spare_arrays and not self.limits:
            whole_chips = -(-arrays // target.array.per_chip) * target.array.per_chip
            allowed = max(allowed, min(whole_chips, self.spare_arrays * arrays))
        if self.limits.energy_pj is not None:
            energy = self.limits.energy_pj
        elif not (self.limits or self.spare_arrays):
            energy = _MORE_ENERGY * plain[ENERGY]
        return np.array([min(allowed, target.array.most_arrays or math.inf), energy])

    def _within_loss(
        self, graph: Graph, context: Context, groups: list[Group], path: list[tuple[float, Chosen]]
    ) -> int:
        """The first point of the path that a trial finds within the loss. Each trial corrects the next guess."""
        wanted, harms = self.limits.loss or 0.0, np.array([harm for harm, _ in path])
        failing, meeting, losses = -1, len(path), dict[int, float]()
        index = min(int(np.searchsorted(-harms, -0.02 * wanted)), len(path) - 1)
        for trial in context.track(range(_TRIALS + 1), "trying mappings", _TRIALS + 1):
            _take(groups, path[index][1])
            _apply(graph, groups, budgeted=True, finished=False)
            losses[index] = context.try_out(self, graph).points_lost
            failing, meeting = (failing, index) if losses[index] <= wanted else (index, meeting)
            if meeting - failing == 1 or (trial >= _TRIALS - 1 and meeting < len(path)):
                break
            # Small errors cost points in proportion to their harm.
            guess = np.searchsorted(-harms, -harms[index] * np.clip(0.9 * wanted / max(losses[index], 1e-9), 0.1, 4))
            index = int(np.clip(guess, failing + 1, meeting - 1)) if trial < _TRIALS - 1 else len(path) - 1
        if meeting == len(path):
            raise CimcError(
                f"no mapping keeps to loss={wanted:g}: the best one loses {min(losses.values()):.2g} points",
                "allow more loss, arrays or energy; or leave loss= out, and train the build",
            )
        return meeting


def _groups(graph: Graph, context: Context, target: AnalogTarget, freedom: Freedom) -> list[Group]:
    """At their present widths and choices."""
    groups = []
    by_input = harms_of(graph, context.batches)
    for quantizer, every in context.track(by_input.items(), "measuring harm", len(by_input)):
        if harms := [harm for harm in every if harm.layer.weight_quantizer]:
            widths = input_widths([harm.layer for harm in every], target, freedom)
            tables = [table_of(harm, widths, len(harms), target, freedom) for harm in harms]
            ranges = [harms[0].input.ranges[harms[0].candidate_ranges(bits)[1]].item() for bits in widths]
            groups.append(Group(quantizer, widths, ranges, tables, widths.index(quantizer.bits), [0] * len(tables)))
    return groups


def _chosen(groups: list[Group]) -> Chosen:
    return [(group.width, list(group.choices)) for group in groups]


def _take(groups: list[Group], chosen: Chosen) -> None:
    for group, (width, choices) in zip(groups, chosen, strict=True):
        group.width, group.choices = width, list(choices)


def _shares_arrays(graph: Graph) -> bool:
    return graph.packed and graph.analog_target().array.gain_scope == "tile"


def _arrays(graph: Graph, groups: list[Group]) -> int:
    """How many the present choices take."""
    layers = planned_layers(graph)
    plans = [layer.plan for layer in layers]
    for group in groups:
        for table, choice in zip(group.tables, group.choices, strict=True):
            table.layer.plan = table.layer.plan.model_copy(update=table.choices[choice]._asdict())
    needed = arrays_needed(layers, graph.analog_target(), graph.packed)
    for layer, plan in zip(layers, plans, strict=True):
        layer.plan = plan
    return needed


def _check_affordable(graph: Graph, groups: list[Group], limits: np.ndarray) -> None:
    arrays, energy = _arrays(graph, groups), total_of(groups)[ENERGY]
    if arrays > limits[0] or energy > limits[1]:
        least = f"{arrays} arrays" if arrays > limits[0] else f"{energy / 1e6:.4g} uJ"
        raise CimcError(f"the narrowest widths still need {least}", "raise the budget, or keep layers --digital")


def _apply(graph: Graph, groups: list[Group], budgeted: bool, finished: bool) -> None:
    """Write the choices into the plans, and bring the quantizers and the tiles into line."""
    for group in groups:
        if not finished and group.source.bits != group.widths[group.width]:
            group.source.set_bits(group.widths[group.width])
            group.source.set_range(torch.tensor(group.ranges[group.width]))
        for table, index in zip(group.tables, group.choices, strict=True):
            layer, before = table.layer, table.layer.plan
            centred = bool(table.centred[group.width, index])
            layer.replan(**table.choices[index]._asdict(), centred=centred, budgeted=budgeted)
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
    names = {"harm": HARM, "tiles": ARRAYS} | ({"energy_pj": ENERGY} if has_energy(target) else {})
    return {
        mapping: {name: float(f"{values[index]:.6g}") for name, index in names.items()}
        for mapping, values in (("plain", plain), ("chosen", chosen))
    }
