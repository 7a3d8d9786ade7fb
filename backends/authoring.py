"""The names that a backend's own pass needs. Unlike the rest of this package, importing them imports torch."""

from cimc.ir.graph import Graph, Stage
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.pipeline.manager import Context, Pass

__all__ = ["ArrayLayer", "Context", "Graph", "Layer", "Pass", "Stage"]
