"""Replaces one layer by a chain of two."""

from dataclasses import dataclass

import torch

from cimc.backends.authoring import Pass, Rewriter, Stage, Window


@dataclass(frozen=True)
class LowRank(Pass):
    """Factorise layers without groups through `rank` channels. It goes after `canonicalize`."""

    name = "low-rank"
    needs, leaves = Stage.CANONICAL, Stage.CANONICAL

    pattern: str
    rank: int

    def run(self, graph, context):
        rewriter = Rewriter(graph)
        for node, layer in rewriter.layers(self.pattern):
            filters, ones = layer.filters().detach(), (1,) * layer.rank
            left, values, right = torch.linalg.svd(filters.flatten(1), full_matrices=False)
            roots = values[: self.rank].sqrt()
            down = (roots[:, None] * right[: self.rank]).reshape(-1, *filters.shape[1:])
            up = (left[:, : self.rank] * roots).reshape(layer.columns, -1, *ones)
            pointwise = Window(kernel=ones, stride=ones, dilation=ones, padding=(0,) * layer.rank)
            rewriter.replace(node, layer.derived(down), layer.derived(up, layer.bias, pointwise))
