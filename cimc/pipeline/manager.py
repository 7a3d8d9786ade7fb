"""Runs passes in order, and verifies the graph after each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ir.verification import verify


@dataclass
class Context:
    """What passes may use besides the graph, which holds the target."""

    example: Batch
    batches: list[Batch]  # for calibration
    labels: list[Tensor | None]  # one entry a batch
    guessed: bool = False  # whether the batches were made up
    reference: Graph | None = None  # the float model, from `canonicalize` on
    notes: list[str] = field(default_factory=list)


class Pass(ABC):
    """A rewrite. Subclasses are frozen dataclasses whose fields are their options."""

    name: ClassVar[str]
    needs: ClassVar[Stage]
    leaves: ClassVar[Stage]

    @abstractmethod
    def run(self, graph: Graph, context: Context) -> None: ...


class Observer:
    """Watches the passes. It must not change the graph."""

    def before(self, name: str, graph: Graph, context: Context) -> None:
        """A pass is about to run."""

    def after(self, name: str, graph: Graph, context: Context) -> None:
        """A pass, or capture, has left a verified graph with shapes on its nodes."""

    def failed(self, name: str, error: Exception) -> None:
        """A pass, or the verification after it, raised an error."""


def run_passes(graph: Graph, passes: Iterable[Pass], context: Context, observers: Sequence[Observer] = ()) -> None:
    graph.annotate(context.example)
    for observer in observers:
        observer.after("capture", graph, context)
    for step in passes:
        for observer in observers:
            observer.before(step.name, graph, context)
        try:
            _run(step, graph, context)
        except Exception as error:
            for observer in observers:
                observer.failed(step.name, error)
            if isinstance(error, CimcError):
                raise CimcError(f"{step.name}: {error.message}", error.hint) from error
            raise
        for observer in observers:
            observer.after(step.name, graph, context)


def _run(step: Pass, graph: Graph, context: Context) -> None:
    if graph.stage != step.needs:
        needed, found = step.needs.name.lower(), graph.stage.name.lower()
        raise CimcError(
            f"it needs a {needed} graph, and this one is {found}", "change the order of the backend's passes"
        )
    step.run(graph, context)
    graph.stage = step.leaves
    verify(graph)
    graph.annotate(context.example)
    if graph.stage == Stage.CANONICAL:
        context.reference = copy.deepcopy(graph)
