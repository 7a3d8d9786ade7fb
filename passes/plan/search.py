"""Buys the most accuracy for arrays and energy, one step at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cimc.ops.quantizer import Quantizer
from cimc.passes.plan.choices import Table

HARM, ARRAYS, ENERGY = range(3)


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
        """[input width, 3], for the present choices."""
        return np.sum([table.values[:, choice] for table, choice in zip(self.tables, self.choices, strict=True)], 0)

    def moves(self) -> np.ndarray:
        """[move, 3]: what each other width would change, and then each other choice of each layer."""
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

    def start_cheapest(self) -> None:
        self.width = 0
        self.choices = [int(np.lexsort(table.values[0].T[[HARM, ENERGY, ARRAYS]])[0]) for table in self.tables]


def total_of(groups: list[Group]) -> np.ndarray:
    """Harm, arrays and energy."""
    return sum((group.totals()[group.width] for group in groups), np.zeros(3))


def spend(groups: list[Group], limits: np.ndarray, units: np.ndarray, least_return: float) -> Iterator[np.ndarray]:
    """Make the move that takes most harm away for its cost, for as long as one fits. Yields the total after each.

    Args:
        groups: they are changed in place.
        limits: on arrays and on energy; either may be infinite.
        units: the arrays and the energy that count as one unit of cost.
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
