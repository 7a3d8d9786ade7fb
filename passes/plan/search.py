"""Buys the most accuracy for arrays and energy, one step at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cimc.ops.quantizer import Quantizer
from cimc.passes.plan.tables import ARRAYS, ENERGY, HARM, IMPOSSIBLE, Table

Chosen = list[tuple[int, list[int]]]  # for each group: its width, and its layers' choices


@dataclass
class Group:
    """Layers that share an input, with the indices of its width and of each layer's choice."""

    source: Quantizer
    widths: list[int]
    ranges: list[float]  # that suit each width
    tables: list[Table]
    width: int
    choices: list[int]

    def totals(self) -> np.ndarray:
        """[input width, harm and costs], for the present choices."""
        return np.sum([table.values[:, choice] for table, choice in zip(self.tables, self.choices, strict=True)], 0)

    def moves(self) -> np.ndarray:
        """[move, harm and costs]: what each other width would change, and then each other choice of each layer."""
        totals = self.totals()
        by_layer = (
            table.values[self.width] - table.values[self.width, choice]
            for table, choice in zip(self.tables, self.choices, strict=True)
        )
        return np.concatenate([totals - totals[self.width], *by_layer])

    def make(self, move: int) -> None:
        if move < len(self.widths):
            self.width = move
            return
        move -= len(self.widths)
        for index, table in enumerate(self.tables):
            if 0 <= move < len(table.choices):
                self.choices[index] = move
            move -= len(table.choices)

    def start_cheapest(self, first: int = ARRAYS, width: int | None = None) -> None:
        """Take the least of the `first` cost, then of the other, on the planned kinds of array. At any or one width."""
        order, options = [first, ARRAYS + ENERGY - first, HARM], []
        for index in range(len(self.widths)) if width is None else [width]:
            choices, total = [], np.zeros(len(order))
            for table in self.tables:
                stays = np.array([choice.array_kind == table.layer.plan.array_kind for choice in table.choices])
                possible = stays & (table.values[index, :, HARM] < IMPOSSIBLE)
                values = np.where(possible[:, None], table.values[index][:, order], IMPOSSIBLE)
                choices.append(int(np.lexsort(values.T[::-1])[0]))
                total += values[choices[-1]]
            options.append((total.tolist(), index, choices))
        _, self.width, self.choices = min(options)


def total_of(groups: list[Group]) -> np.ndarray:
    """The harm and the costs."""
    return np.sum([group.totals()[group.width] for group in groups], 0)


def chosen_in(groups: list[Group]) -> Chosen:
    return [(group.width, list(group.choices)) for group in groups]


def take(groups: list[Group], chosen: Chosen) -> None:
    for group, (width, choices) in zip(groups, chosen, strict=True):
        group.width, group.choices = width, list(choices)


def spend(groups: list[Group], limits: np.ndarray, units: np.ndarray, least_return: float) -> Iterator[np.ndarray]:
    """Make the move that takes most harm away for its cost, for as long as one fits. Yields the total after each.

    Args:
        groups: they are changed in place.
        limits: on each cost; any may be infinite.
        units: how much of each cost counts as one unit.
        least_return: the harm that a unit must take away to be worth spending.
    """
    total, moves = total_of(groups), [group.moves() for group in groups]
    starts = np.cumsum([0, *map(len, moves)])
    every = np.concatenate(moves)
    while True:
        room, gains, costs = limits - total[1:], -every[:, HARM], every[:, 1:]
        worthwhile = (costs <= room).all(1) & (gains > least_return * (costs / units).sum(1).clip(min=1e-3))
        if not worthwhile.any():
            return
        # What is running out gets dearer.
        prices = (costs / np.where(np.isfinite(room), np.maximum(room, 1e-9 * units), 4 * units)).sum(1)
        best = int(np.where(worthwhile, gains / prices.clip(min=1e-9), -1).argmax())
        index = int(np.searchsorted(starts, best, "right")) - 1
        total = total + every[best]
        groups[index].make(best - starts[index])
        every[starts[index] : starts[index + 1]] = groups[index].moves()
        yield total
