"""The names that a pass or an op of your own needs. Unlike the rest of this package, importing them imports torch."""

from cimc.ir.graph import Graph, Stage
from cimc.ir.rewriter import Rewriter
from cimc.ir.values import types_of
from cimc.kernels.patches import Window
from cimc.kernels.tile_map import MappedTile, Place, TileMap
from cimc.kernels.tiling import Block
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Cost, Op
from cimc.ops.layer import Layer
from cimc.ops.values import Codes, Fixed, Real
from cimc.pipeline.passes import Context, Pass, Pipeline

__all__ = [
    "ArrayLayer",
    "Block",
    "Codes",
    "Context",
    "Cost",
    "Fixed",
    "Graph",
    "Layer",
    "MappedTile",
    "Op",
    "Pass",
    "Pipeline",
    "Place",
    "Real",
    "Rewriter",
    "Stage",
    "TileMap",
    "Window",
    "types_of",
]
