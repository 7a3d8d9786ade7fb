"""Each choice of a layer with its harm and its cost, at each width of its input."""

import math
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from cimc.analysis.costs import windows_of
from cimc.hardware.costs import Load, cost_of_windows, window_ns
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph
from cimc.kernels.positions import Shifts
from cimc.ops.array_layer import can_centre
from cimc.ops.layer import Layer
from cimc.passes.calibrate.harm import LayerHarm, Mappings
from cimc.passes.plan.choices import Choice, Freedom, choices_of, size_of

HARM, ARRAYS, ENERGY = range(3)  # the arrays of each further kind follow
IMPOSSIBLE = 1e12  # the harm and the arrays of what cannot be
MOST_REPLICAS = 4096

_WORTH_CENTRING = 0.7  # of the harm


class Pace(NamedTuple):
    """How fast every layer must be."""

    interval_ns: float = math.inf  # from one sample to the next
    span_ns: float = math.inf  # for the reads of one sample; a layer that cannot be that fast is as fast as it can


@dataclass
class Table:
    """One layer's choices, of which the first is the present one. The arrays are [input width, choice]."""

    layer: Layer
    choices: list[Choice]
    harm: np.ndarray  # IMPOSSIBLE where the kind of array does not take the width
    centred: np.ndarray  # whether centring, which costs nothing, is the better
    energy: np.ndarray
    window_ns: np.ndarray
    windows: np.ndarray  # for one sample
    arrays: np.ndarray  # of one replica
    plain_harm: float  # of the layer as it was
    # `set_pace` gives these two. The last axis of `values` has the harm, and then the costs.
    replicas: np.ndarray = field(init=False)
    values: np.ndarray = field(init=False)

    def set_pace(self, pace: Pace, kinds: list[str], counts_every_kind: bool) -> None:
        """Give each choice the replicas that it needs. `kinds` are the further ones, which ARRAYS may leave out."""
        possible, planned = self.harm < IMPOSSIBLE, self.layer.plan.replicas
        needed = np.ceil(self.windows * self.window_ns / pace.interval_ns - 1e-9)
        if math.isfinite(pace.span_ns):
            turns = np.floor(max(pace.span_ns, self.window_ns[possible].min()) / self.window_ns.clip(min=1e-9) + 1e-9)
            needed, possible = np.maximum(needed, np.ceil(self.windows / turns.clip(min=1))), possible & (turns >= 1)
        if self.layer.pins.replicas:
            possible &= needed <= max(planned, needed[possible].min())
            needed = needed * 0
        self.replicas = np.maximum(needed, planned)
        arrays = self.arrays * self.replicas
        by_kind = [arrays * np.array([choice.array_kind == kind for choice in self.choices]) for kind in kinds]
        counted = arrays if counts_every_kind else arrays - sum(by_kind)
        self.values = np.stack([self.harm, counted, self.energy, *by_kind], 2)
        self.values[~possible | (self.replicas > max(MOST_REPLICAS, planned)), :ENERGY] = IMPOSSIBLE

    def plan_at(self, width: int, choice: int) -> dict[str, Any]:
        """The fields of the layer's plan."""
        at = width, choice
        return self.choices[choice]._asdict() | {"centred": bool(self.centred[at]), "replicas": int(self.replicas[at])}


def table_of(graph: Graph, node: fx.Node, harm: LayerHarm, widths: list[int], sharing: int, freedom: Freedom) -> Table:
    """`sharing` layers have this input, and each bears a part of its harm."""
    layer, target, shape = harm.layer, graph.analog_target(), node.meta["shape"]
    choices, parts = choices_of(layer, shape[len(shape) - layer.rank :], target, freedom), []
    for kind, of_kind in groupby(choices, lambda choice: choice.array_kind):
        own, chosen = target.of_kind(kind), list(of_kind)
        windows = np.array([windows_of(graph, node, Shifts(layer.window, choice.positions)) for choice in chosen])
        parts.append(_on_one_kind(harm.on(own), chosen, windows, widths, sharing, own, freedom))
    harms, uncentred, centred, energy, window_times, windows, arrays = np.concatenate(parts, 2)
    plain_harm = uncentred[widths.index(harm.source.bits), 0]
    return Table(layer, choices, harms, centred > 0, energy, window_times, windows, arrays, plain_harm)


def _on_one_kind(
    harm: LayerHarm,
    choices: list[Choice],
    windows: np.ndarray,
    widths: list[int],
    sharing: int,
    target: AnalogTarget,
    freedom: Freedom,
) -> np.ndarray:
    """[figure, input width, choice]: the harm, that without new centring, and the other arrays of a `Table`."""
    layer, signed, widest = harm.layer, harm.source.signed, target.precision.input_bits.max
    loads, row_copies, row_tiles = zip(*(size_of(layer, choice, target) for choice in choices), strict=True)
    load, averaged = Load(*np.array(loads).T), torch.tensor(row_copies, dtype=torch.float64)
    if target.array.noisy_idle_cells:  # those between shifted kernels undo what row copies would gain
        averaged *= torch.tensor(
            [layer.rows / Shifts(layer.window, each.positions).rows(layer.rows) for each in choices]
        )
    mappings = Mappings(
        torch.tensor([choice.weight_bits for choice in choices]),
        torch.tensor([choice.column_copies for choice in choices]),
        averaged,
        torch.tensor(row_tiles),
    )
    found = []
    for bits in widths:
        ranges = harm.candidate_ranges(bits)[::2]
        of_input, harms = harm.of_input(bits, ranges)[:, None] / sharing, []
        can = freedom.centre and can_centre(target, signed) and bits < widest  # the sign needs room
        for centre in (False, True) if can else (layer.plan.centred,):
            by_range = of_input + harm.of_conversions(bits, ranges, mappings, centre)
            harms.append((by_range.amin(0) + harm.of_weights(mappings, centre)).numpy())
        centred = harms[1] < _WORTH_CENTRING * harms[0] if can else np.full(len(choices), layer.plan.centred)
        least = np.where(centred, harms[-1], harms[0])
        if bits > widest and choices[0].array_kind != layer.plan.array_kind:
            least[:] = IMPOSSIBLE
        cost = cost_of_windows(target, load, windows, bits, signed)
        # Without figures, conversions and reads stand in for energy.
        energy = (
            cost.energy_pj if target.cost.has_energy else cost.conversions + cost.array_reads * target.array.columns
        )
        found.append([least, harms[0], centred, energy, window_ns(target, load, bits, signed), windows, load.arrays])
    return np.array(found, np.float64).swapaxes(0, 1)
