"""Runs passes in order, and verifies the graph after each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ir.verification import verify
from cimc.ops.randomness import own_randomness
from cimc.pipeline.passes import Context, Pass


class Observer:
    """Watches the passes. It must not change the graph."""

    def before(self, name: str, graph: Graph, context: Context) -> None:
        """A pass is about to run."""

    def after(self, name: str, graph: Graph, context: Context) -> None:
        """A pass, or capture, has left a verified graph with shapes on its nodes."""

    def failed(self, name: str, error: Exception) -> None:
        """A pass, or the verification after it, raised an error."""


@contextmanager
def compiling(seed: int) -> Iterator[None]:
    """The settings under which the same model and data give the same graph, whatever the caller's are."""
    with own_randomness(seed), torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def run_passes(graph: Graph, passes: Iterable[Pass], context: Context, observers: Sequence[Observer] = ()) -> None:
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
        raise CimcError(f"it needs a {needed} graph, and this one is {found}", "change the order of the passes")
    step.run(graph, context)
    graph.stage = step.leaves
    graph.prune()
    graph.set_mode()  # new layers take the graph's
    verify(graph)
    graph.annotate(context.example)
