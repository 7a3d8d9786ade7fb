"""Swaps one host operator for another."""

from dataclasses import dataclass

import torch

from cimc.backends.authoring import Pass, Rewriter, Stage


@dataclass(frozen=True)
class GeluToRelu(Pass):
    """Replace each GELU by a ReLU, which needs no host. It goes after `canonicalize`."""

    name = "gelu-to-relu"
    needs, leaves = Stage.CANONICAL, Stage.CANONICAL

    def run(self, graph, context):
        rewriter = Rewriter(graph)
        for node in rewriter.operators("gelu"):
            rewriter.replace(node, torch.ops.aten.relu.default)
