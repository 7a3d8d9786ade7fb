"""What steps have yielded. Reading a value from a GPU waits for it, so there several steps are read at once."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph

_UNREAD_STEPS = 32  # at most, on a GPU; their batches stay in memory


class DivergenceError(CimcError):
    """A loss or a gradient that is not finite. Every rank raises it at the same step."""


@dataclass
class Progress:
    """With the tensors, all that a checkpoint needs."""

    step: int = 0
    entered: str = ""  # the last stage whose setup has run
    losses: list[float] = field(default_factory=list)  # of this epoch so far
    metric: str = ""
    score: tuple[float, int] = (0.0, 0)
    direction_errors: list[dict[str, float]] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    log: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    step: int
    batch: Batch
    trained: list[Tensor]
    values: Tensor  # the sum of the metric's terms, the loss, and the size of the gradient of each of `trained`
    count: int  # of those terms


class Ledger:
    """Losses and scores on their way into `Progress`, and whether any step has diverged."""

    def __init__(self, device: torch.device) -> None:
        self.diverged = torch.zeros((), device=device)  # from 1 on, the optimizer leaves the parameters alone
        self._unread: list[_Entry] = []

    @property
    def due(self) -> bool:
        return self.diverged.is_cpu or len(self._unread) >= _UNREAD_STEPS

    @torch.no_grad()
    def add(self, step: int, graph: Graph, batch: Batch, loss: Tensor, terms: Tensor, count: int) -> None:
        """Note a step whose gradients are in place."""
        trained: list[Any] = [parameter for parameter in graph.parameters() if parameter.grad is not None]
        sizes = torch.stack([loss.float(), *torch._foreach_norm([parameter.grad for parameter in trained])])
        self.diverged = self.diverged.maximum(sizes.isfinite().all().logical_not())
        values = torch.cat([terms.view(1), sizes.double()])
        self._unread.append(_Entry(step, batch, trained, values, count))

    def read(self, graph: Graph, progress: Progress) -> None:
        """Bring `progress` up to date, or raise the error of the first step that diverged."""
        unread, self._unread = self._unread, []
        for entry in unread:
            values = entry.values.cpu()
            if not values[1:].isfinite().all():
                raise _divergence(graph, entry, values[1:].isfinite().tolist())
            progress.losses.append(values[1].item())
            progress.score = progress.score[0] + values[0].item(), progress.score[1] + entry.count


def _divergence(graph: Graph, entry: _Entry, finite: list[bool]) -> CimcError:
    if not finite[0]:
        where = _first_bad_output(graph, entry.batch)
        what = "the loss"
        cause = f"the output of {where} is not finite" if where else "every layer's output is finite"
    else:
        bad = {parameter for parameter, fine in zip(entry.trained, finite[1:], strict=True) if not fine}
        what = "its gradient"
        cause = f"the gradient of {_last_owner(graph, bad)} is not finite"
    return DivergenceError(
        f"training stopped at step {entry.step + 1}, where {what} was NaN or infinite: {cause}",
        "lower optimizer.rate in the recipe, or check the loss and the data",
    )


@torch.no_grad()
def _first_bad_output(graph: Graph, batch: Batch) -> str | None:
    found = []

    def look(node: fx.Node, results: list[Any]) -> None:
        if isinstance(value := results[0], Tensor):
            # A host operator may well yield infinities, as in an attention mask.
            bad = ~value.isfinite() if node.op == "call_module" else value.isnan()
            if bad.any():
                found.append(node.meta.get("origin") or node.name)

    graph.run_nodes([batch], observe=look)
    return found[0] if found else None


def _last_owner(graph: Graph, parameters: set[Tensor]) -> str:
    """The last layer, which the backward pass reaches first, that has one of some parameters."""
    called = [graph.op(node) for node in graph.fx.nodes if node.op == "call_module"]
    owners = (op for op in (*reversed(called), *graph.ops.values()) if parameters & set(op.parameters()))
    return next((str(op.name) for op in owners), "a host operator")
