"""The path of purchases that a budget, or the lack of one, allows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cimc.analysis.costs import estimate
from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ir.mapping import arrays_in, arrays_needed, planned_placement
from cimc.passes.plan.fit import planned_layers
from cimc.passes.plan.limits import Limits
from cimc.passes.plan.search import Chosen, Group, chosen_in, spend, take, total_of
from cimc.passes.plan.tables import ARRAYS, ENERGY, HARM, IMPOSSIBLE, MOST_REPLICAS, Pace

_MORE_ARRAYS, _MORE_ENERGY = 1.1, 1.5  # without a budget: at most, against the plain mapping
# Doubling the plain mapping's arrays or energy must take away this much harm, and this share of what it started with.
_LEAST_RETURN, _LEAST_SHARE = 0.002, 0.02
# Where it takes away this much, which is some points of accuracy, energy may rise further.
_STEEP_RETURN, _MOST_ENERGY = 0.3, 3
_HALVINGS = 9  # of the range of paces, on a logarithmic scale
_QUICKEST = 2.0**-14  # of the pace that the limits name
_ROUNDING = 1 + 1e-9


class Point(NamedTuple):
    harm: float
    chosen: Chosen


class UnmetError(CimcError):
    """No mapping keeps to the limits."""


class Spending:
    """It changes the groups as it goes. `plain` has the harm and the costs of the mapping that they came with."""

    def __init__(self, graph: Graph, groups: list[Group], limits: Limits, spare_arrays: int) -> None:
        self.graph, self.groups, self.limits, self.spare_arrays = graph, groups, limits, spare_arrays
        self.target, self._planned = graph.analog_target(), chosen_in(groups)
        self._set_pace(Pace())
        self.plain = total_of(groups)
        self.plain[HARM] = sum(table.plain_harm for group in groups for table in group.tables)
        layers = [layer for layer in planned_layers(graph) if not (layer.plan.isolated or layer.plan.array_kind)]
        self._plain_arrays = arrays_needed(layers, self.target, graph.packed)

    def path(self) -> list[Point]:
        """From the cheapest mapping on, after each purchase. The last point keeps to all limits but `loss`."""
        if not self.limits:
            return min(map(self._without_limits, (False, True)), key=lambda path: path[-1].harm)
        return self._in_time_at_least_cost() if self.limits.on_time else self._at(Pace())

    def _in_time_at_least_cost(self) -> list[Point]:
        """Layers overlap, and packed ones take turns. So the slowest pace that is fast enough is found by trial."""
        limits, packed = self.limits, self.graph.packed
        interval = 1e9 / limits.throughput if limits.throughput else math.inf
        span = math.inf if limits.latency_ns is None else limits.latency_ns
        # The limits join one at a time, so that an error names the one that cannot be met.
        self._start(Pace(), replace(limits, throughput=None, latency_ns=None))
        self._start(Pace(interval), replace(limits, latency_ns=None))
        found, unaffordable, outcome, low, high = None, None, dict[str, Any](), _QUICKEST, 1.0
        for trial in range(1 + _HALVINGS if packed or math.isfinite(span) else 1):
            share = math.sqrt(low * high) if trial else 1.0
            pace = Pace(interval * share if packed else interval, span * share)
            try:
                path = self._at(pace)
            except UnmetError as error:
                low, unaffordable = share, error
            else:
                if self._in_time(outcome := self.outcome()):
                    low, found = share, (path, pace)
                else:
                    high = share
            if low == 1:
                break
        if not found:
            raise unaffordable or self._too_slow(outcome)
        self._set_pace(found[1])
        return found[0]

    def outcome(self) -> dict[str, Any]:
        """The `arrays` and the whole estimate of the present choices."""
        with self._as_plans():
            places = planned_placement(planned_layers(self.graph), self.target, self.graph.packed)
            return estimate(self.graph, places, planned=True).total | {"arrays": len(arrays_in(places))}

    def keeps_to_limits(self) -> bool:
        """Whether the present choices do, but for `loss`."""
        outcome = self.outcome()
        return self._in_time(outcome) and outcome["energy_pj"] <= (self.limits.energy_pj or math.inf) * _ROUNDING

    def _in_time(self, outcome: dict[str, Any]) -> bool:
        span = math.inf if self.limits.latency_ns is None else self.limits.latency_ns
        often = (outcome["samples_per_second"] or math.inf) * _ROUNDING >= (self.limits.throughput or 0)
        return often and outcome["latency_ns"] <= span * _ROUNDING

    def _too_slow(self, outcome: dict[str, Any]) -> UnmetError:
        hint = "ask for less, or take away pins and layers that stay digital"
        if (rate := outcome["samples_per_second"]) * _ROUNDING < (self.limits.throughput or 0):
            where = f"with the {outcome['bottleneck']} as the bottleneck"
            return UnmetError(
                f"throughput={self.limits.throughput:g} cannot be met: the most is {rate:.4g}, {where}", hint
            )
        wanted = Limits(latency_ns=self.limits.latency_ns).texts()[0]
        return UnmetError(f"{wanted} cannot be met: the least is {outcome['latency_ns'] / 1e3:.4g} us", hint)

    def _without_limits(self, cheapest: bool) -> list[Point]:
        """From the cheapest mapping, robust layers can leave their arrays to fragile ones."""
        take(self.groups, self._planned)
        for group in self.groups if cheapest else ():
            group.start_cheapest(width=0)
        arrays, energy = math.floor(_MORE_ARRAYS * self._plain_arrays), _MORE_ENERGY * self.plain[ENERGY]
        if self.spare_arrays:
            arrays = max(
                arrays, min(self._chips() * self.target.array.per_chip, self.spare_arrays * self._plain_arrays)
            )
            energy = math.inf

        def stages() -> Iterator[tuple[float, float]]:
            yield max(energy, _MOST_ENERGY * self.plain[ENERGY]), _STEEP_RETURN
            total = total_of(self.groups)
            yield max(energy, total[ENERGY]), max(_LEAST_RETURN, _LEAST_SHARE * total[HARM])

        return self._spent(min(arrays, self.target.array.most_arrays or math.inf), stages())

    def _at(self, pace: Pace) -> list[Point]:
        """The path at one pace, within the limits on arrays and energy."""
        arrays, limit = self._start(pace, self.limits), self.limits.energy_pj
        start, least_return = chosen_in(self.groups), 1e-9 * self.plain[HARM]
        if limit is None:
            return self._spent(arrays, iter([(math.inf, least_return)]))
        # The tables leave out the host and the links, and the links change with the mapping.
        room = total_of(self.groups)[ENERGY] + limit - self.outcome()["energy_pj"]
        while True:
            path = self._spent(arrays, iter([(room, least_return)]))
            if len(path) == 1 or (excess := self.outcome()["energy_pj"] - limit) <= 0:
                return path
            room = total_of(self.groups)[ENERGY] - max(excess, 1e-3 * limit)
            take(self.groups, start)

    def _start(self, pace: Pace, limits: Limits) -> float:
        """Take the cheapest mapping that has the pace, if `limits` allow it, and return the arrays that they allow."""
        self._set_pace(pace)
        for group, (width, _) in zip(self.groups, self._planned, strict=True):
            group.start_cheapest(width=width)
            if group.totals()[width, HARM] >= IMPOSSIBLE:  # the planned width is too slow
                group.start_cheapest()
        if total_of(self.groups)[HARM] >= IMPOSSIBLE:
            raise self._unmet(limits, "", f"more than {MOST_REPLICAS} replicas of a layer")
        usual = self._arrays_in_use()
        plain = usual if self.limits.on_time else self._plain_arrays
        allowed = max(usual, math.floor(_MORE_ARRAYS * plain)) if limits.loss is None else math.inf
        allowed = min(allowed if limits.arrays is None else limits.arrays, self.target.array.most_arrays or math.inf)
        most_energy, needs = math.inf if limits.energy_pj is None else limits.energy_pj, []
        for first in (ARRAYS, ENERGY):
            for group in self.groups:
                group.start_cheapest(first)
            arrays = self._arrays_in_use()
            if arrays > allowed and first == ARRAYS:
                chips = f"array.max_chips = {self.target.array.max_chips}"
                raise self._unmet(
                    limits, f"arrays={allowed}" if allowed == limits.arrays else chips, f"{arrays:.0f} arrays"
                )
            if arrays <= allowed:
                needs.append(self.outcome()["energy_pj"] if limits.energy_pj is not None else 0)
                if needs[-1] <= most_energy:
                    return allowed
        raise self._unmet(limits, Limits(energy_pj=most_energy).texts()[0], f"{min(needs) / 1e6:.4g} uJ")

    def _unmet(self, limits: Limits, broken: str, need: str) -> UnmetError:
        on_time = Limits(
            throughput=None if limits.latency_ns is not None else limits.throughput, latency_ns=limits.latency_ns
        )
        if not on_time:
            return UnmetError(
                f"{broken} cannot be met: the narrowest widths still need {need}",
                "raise the budget, or keep layers --digital",
            )
        within = f" within {broken}" if broken else ""
        return UnmetError(
            f"{on_time.texts()[0]} cannot be met{within}: at the narrowest widths it takes {need}",
            "loosen one of the limits",
        )

    def _spent(self, arrays: float, stages: Iterator[tuple[float, float]]) -> list[Point]:
        """From the present choices on. Each stage has a limit on energy, and the least return that it asks."""
        of_kinds = [kind.array.per_chip * self._chips() for _, kind in self.target.kinds]
        of_kinds = np.maximum(of_kinds, total_of(self.groups)[ENERGY + 1 :]).tolist()
        units = np.maximum([*self.plain[ARRAYS : ENERGY + 1], *of_kinds], 1)
        path = [Point(total_of(self.groups)[HARM], chosen_in(self.groups))]
        for energy, least_return in stages:
            # Small tiles that share arrays are counted only once they are placed.
            limits = np.array([math.inf if self._shares_arrays() else arrays, energy, *of_kinds])
            for total in spend(self.groups, limits, units, least_return):
                if self._shares_arrays() and self._arrays_in_use() > arrays:
                    take(self.groups, path[-1].chosen)
                    return path
                path.append(Point(total[HARM], chosen_in(self.groups)))
        return path

    def _set_pace(self, pace: Pace) -> None:
        for table in (table for group in self.groups for table in group.tables):
            table.set_pace(pace, list(dict(self.target.kinds)), counts_every_kind=self.limits.arrays is not None)

    def _chips(self) -> int:
        """That the plain mapping has in use."""
        return max(1, -(-self._plain_arrays // self.target.array.per_chip))

    def _shares_arrays(self) -> bool:
        return self.graph.packed and self.target.array.gain_scope == "tile"

    def _arrays_in_use(self) -> float:
        """Those that count: of every kind under a limit on them, and else of the main kind."""
        if not self._shares_arrays():
            return total_of(self.groups)[ARRAYS]
        with self._as_plans():
            every = self.limits.arrays is not None
            layers = [layer for layer in planned_layers(self.graph) if every or not layer.plan.array_kind]
            return arrays_needed(layers, self.target, self.graph.packed)

    @contextmanager
    def _as_plans(self) -> Iterator[None]:
        """Meanwhile, the layers' plans hold the present choices."""
        plans = {table.layer: table.layer.plan for group in self.groups for table in group.tables}
        for group in self.groups:
            for table, choice in zip(group.tables, group.choices, strict=True):
                fields = table.plan_at(group.width, choice) | {"input_bits": group.widths[group.width]}
                table.layer.plan = table.layer.plan.model_copy(update=fields)
        try:
            yield
        finally:
            for layer, plan in plans.items():
                layer.plan = plan
