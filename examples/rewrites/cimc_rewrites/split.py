"""Makes several layers of one."""

from dataclasses import dataclass

from cimc.backends.authoring import Pass, Rewriter, Stage


@dataclass(frozen=True)
class Split(Pass):
    """Split layers into parts, each of which is then planned on its own. It goes after `canonicalize`."""

    name = "split"
    needs, leaves = Stage.CANONICAL, Stage.CANONICAL

    pattern: str
    parts: int = 2
    along: str = "columns"  # or "rows"

    def run(self, graph, context):
        rewriter = Rewriter(graph)
        for node, _ in rewriter.layers(self.pattern):
            rewriter.split(node, self.parts, self.along)


@dataclass(frozen=True)
class SplitPlanned(Split):
    """Split layers into parts that keep the widths planned for the whole. It goes after `sensitivity`."""

    name = "split-planned"
    needs, leaves = Stage.PLANNED, Stage.PLANNED
