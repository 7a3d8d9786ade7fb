"""How far the blocks of a running graph are from the float model's. A block is a layer with its BatchNorm."""

from typing import Any

import torch
from torch import Tensor, fx

from cimc.ir.graph import Graph
from cimc.ir.inspection import Inspection
from cimc.ir.values import norm_after, rescale_of
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer


class Blocks(Inspection):
    """Run the graph with this `visit`, and `found` has each block's output by the key of its last op."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.found: dict[str, Tensor] = {}
        self._keys = {op: key for key, op in graph.ops.items()}

    def unrounded(self, node: fx.Node, values: list[Tensor]) -> None:
        op, rescale = self.graph.op(node), rescale_of(self.graph, node)
        last = rescale.norm if rescale and rescale.norm else op
        if isinstance(last, BatchNorm) or (isinstance(last, Layer) and not norm_after(self.graph, node)):
            self.found[self._keys[last]] = values[0]

    def mismatch(self, wanted: "Blocks") -> Tensor:
        """The mean over the blocks that both graphs have.

        For each it is like the relative squared error, except that shrinking a noisy value does not lower it.
        """
        pairs = [(ours, wanted.found[key]) for key, ours in self.found.items() if key in wanted.found]
        errors = [_Mismatch.apply(ours.float(), theirs.float()) for ours, theirs in pairs if ours.shape == theirs.shape]
        return torch.stack(errors).mean() if errors else torch.zeros((), device=self.graph.device)


class _Mismatch(torch.autograd.Function):
    """`2 (1 - cosine) + log²(ratio of the norms)`. Autograd's own gradient would sweep the tensors ten times."""

    @staticmethod
    def forward(ctx: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        size, wanted = (torch.linalg.vector_norm(each) + 1e-12 for each in (ours, theirs))
        cosine, log_ratio = (ours * theirs).sum() / (size * wanted), (size / wanted).log()
        ctx.save_for_backward(ours, theirs, 2 * (cosine + log_ratio) / size**2, -2 / (size * wanted))
        return 2 * (1 - cosine) + log_ratio.square()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ours, theirs, of_ours, of_theirs = ctx.saved_tensors
        return (ours * (grad * of_ours)).addcmul_(theirs, grad * of_theirs), None
