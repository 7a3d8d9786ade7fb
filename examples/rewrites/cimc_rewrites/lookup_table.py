"""A new op, with its own cost and ONNX form."""

from dataclasses import dataclass

import numpy as np
import torch

from cimc.backends.authoring import Cost, Op, Pass, Rewriter, Stage


@dataclass(eq=False, repr=False)
class LookupTable(Op):
    kind = "lookup_table"
    name: str
    table: torch.Tensor  # of 256 values, for inputs from -8 in steps of 1/16

    def forward(self, x):
        index = ((x.detach().float() * 16).round().clamp(-128, 127) + 128).long()
        return self.table[index] + self.table.diff(append=self.table[-1:])[index] * 16 * (x - x.detach())

    def cost(self, outputs):
        return Cost(energy_pj=0.2 * outputs, latency_ns=outputs / 16)

    def to_onnx(self, onnx, x):
        steps = onnx.Clip(onnx.Round(onnx.Mul(x, np.float32(16))), np.float32(-128), np.float32(127))
        return onnx.Gather(self.table.numpy(), onnx.Add(onnx.CastLike(steps, 0), 128))


@dataclass(frozen=True)
class GeluToTable(Pass):
    """Compute each GELU with a table on the chip. It goes after `canonicalize`."""

    name = "gelu-to-table"
    needs, leaves = Stage.CANONICAL, Stage.CANONICAL

    def run(self, graph, context):
        for node in Rewriter(graph).operators("gelu"):
            table = torch.nn.functional.gelu(torch.arange(-128, 128) / 16)
            Rewriter(graph).replace(node, LookupTable(node.meta["origin"], table))
