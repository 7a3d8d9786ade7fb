"""Changes a layer's weights for good."""

from dataclasses import dataclass

from cimc.backends.authoring import Pass, Rewriter, Stage


@dataclass(frozen=True)
class Prune(Pass):
    """Hold the smallest weights of some layers at zero. It goes after `canonicalize`."""

    name = "prune"
    needs, leaves = Stage.CANONICAL, Stage.CANONICAL

    pattern: str
    share: float = 0.5

    def run(self, graph, context):
        for _, layer in Rewriter(graph).layers(self.pattern):
            sizes = layer.filters().detach().abs()
            order = sizes.flatten().argsort().argsort().view(sizes.shape)
            layer.prune(keep=order >= self.share * sizes.numel())
