"""The deployment IR: what to program into which array, and what to do with the results."""

import math
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Bits, code_range
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.kernels.arrays import IntegerRescale
from cimc.kernels.patches import Window
from cimc.kernels.tiling import Block, Tile
from cimc.settings import Record
from cimc.storage.formats import read_record, read_tensors, reading, tensor_bytes, write_record

DOMAIN = "ai.cimc"  # of the custom operators in model.onnx


class TileRecord(Record):
    """A part of a layer's matrix. Its `copies` stand one below the other from `array_row`, and get the same inputs.

    Its `columns` hold `column_copies` forms of the same outputs side by side, each with a `part` of its own.
    """

    layer: str
    row: NonNegativeInt
    rows: PositiveInt
    column: NonNegativeInt
    columns: PositiveInt
    groups: PositiveInt  # along its diagonal; the cells between them are unused
    cell: NonNegativeInt  # which digit of the weights it holds, from the least significant
    part: NonNegativeInt  # which row of the rescale's multipliers applies
    dac_level: PositiveInt
    adc_level: PositiveInt
    copies: PositiveInt
    column_copies: PositiveInt = 1
    zero: NonNegativeInt = 0  # with offset-coded cells, the value that stands for a weight of 0
    array_row: NonNegativeInt = 0
    array_column: NonNegativeInt = 0
    cells: str  # the key of its [rows, columns] tensor

    def overlaps(self, other: Self) -> bool:
        return all(
            one.array_row < two.array_row + two.rows * two.copies and one.array_column < two.array_column + two.columns
            for one, two in ((self, other), (other, self))
        )

    @property
    def width(self) -> int:
        """How many of the layer's outputs it serves."""
        return self.columns // self.column_copies

    def parts(self, cells: int) -> list[int]:
        """The part of each column copy, in a layer whose weights take that many cells."""
        return list(range(self.part, self.part + self.column_copies * cells, cells))

    def alone(self) -> list[Tile]:
        """Its column copies as the kernels take them, apart from its layer."""
        blocks = (Block(0, self.rows, first, self.width, 0) for first in range(0, self.columns, self.width))
        return [Tile(block, 0, 0, self.dac_level, self.adc_level, self.copies, self.zero) for block in blocks]


class ArrayRecord(Record):
    index: NonNegativeInt
    chip: NonNegativeInt
    tiles: tuple[TileRecord, ...]


class LayerRecord(Record):
    name: str
    window: Window
    rows: PositiveInt  # of one group
    columns: PositiveInt
    input_bits: Bits
    signed: bool
    weight_bits: Bits
    column_copies: PositiveInt = 1  # in all arrays together
    input_step: float
    input_factors: str | None = None  # the key of what each channel is multiplied by before it is quantized
    zero_points: str | None = None  # the key of what is taken off each channel's codes, after the padding with zeros
    rescale: str


class RescaleRecord(Record):
    """Its tensors are `KEY.multiplier`, `KEY.offset` and `KEY.shift`."""

    name: str
    low: int
    high: int
    step: float  # the real value of one unit of the result


class Plan(Record):
    """program.json. Layers and rescales go by the `key` attribute of their nodes in model.onnx."""

    target: AnalogTarget
    backend: str  # the name of its entry point, if it has one
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]
    preprocessing: Preprocessing
    guessed_scales: dict[str, float]
    layers: dict[str, LayerRecord]
    arrays: tuple[ArrayRecord, ...]
    rescales: dict[str, RescaleRecord]
    schedule: tuple[tuple[str, ...], ...]  # stages of layers; a stage needs only those before it


@dataclass(frozen=True)
class Program:
    plan: Plan
    tensors: dict[str, np.ndarray]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (folder / "model.onnx").exists() and not (folder / "program.json").exists():
            raise CimcError(
                f"{folder} has no program for arrays",
                "its target is digital: run its model.onnx, with cimc run or eval --engine onnx",
            )
        record = read_record(folder, "program.json")
        del record["format"]
        with reading(folder / "program.json"):
            plan = Plan.model_validate(record)
        program = cls(plan, read_tensors(folder, "program.safetensors")[0])
        with reading(folder / "program.json"):
            program.check()
        return program

    def write(self, folder: Path) -> None:
        write_record(folder / "program.json", self.plan.model_dump(mode="json"))
        (folder / "program.safetensors").write_bytes(tensor_bytes(self.tensors))

    def tiles(self) -> dict[str, list[tuple[int, TileRecord]]]:
        """Each layer's tiles, with their arrays."""
        found: dict[str, list[tuple[int, TileRecord]]] = {key: [] for key in self.plan.layers}
        for array in self.plan.arrays:
            for tile in array.tiles:
                found[tile.layer].append((array.index, tile))
        return found

    def rescale(self, key: str) -> IntegerRescale:
        multiplier, offset, shift = (self.tensors[f"{key}.{name}"] for name in ("multiplier", "offset", "shift"))
        return IntegerRescale(multiplier, offset, shift, self.plan.rescales[key].low, self.plan.rescales[key].high)

    def check(self) -> None:
        """Raise ValueError for what the target's arrays cannot hold, before any device sees it."""
        target = self.plan.target
        if sorted(key for stage in self.plan.schedule for key in stage) != sorted(self.plan.layers):
            raise ValueError("the schedule does not list each layer once")
        for array in self.plan.arrays:
            for one, other in combinations(array.tiles, 2):
                if one.overlaps(other):
                    raise ValueError(f"two tiles of array {array.index} overlap")
                differ = (one.dac_level, one.adc_level) != (other.dac_level, other.adc_level)
                if differ and target.array.gain_scope == "array":
                    raise ValueError(f"the tiles of array {array.index} do not share its gains")
        for key, tiles in self.tiles().items():
            layer = self.plan.layers[key]
            rescale = self.rescale(layer.rescale)
            if {rescale.multiplier.shape[1:], rescale.offset.shape, rescale.shift.shape} != {(layer.columns,)}:
                raise ValueError(f"the rescale of {layer.name} does not have one entry a column")
            channels = layer.rows // math.prod(layer.window.kernel) * layer.window.groups
            if layer.zero_points:
                points, greatest = self.tensors[layer.zero_points], code_range(layer.input_bits, layer.signed)[1]
                if points.shape != (channels,) or not (layer.signed and 0 <= points.min() <= points.max() <= greatest):
                    raise ValueError(f"the zero points of {layer.name} do not suit its input")
            covered: np.ndarray = np.zeros(rescale.multiplier.shape, int)
            for index, tile in tiles:
                cells = self.tensors[tile.cells]
                fits = (
                    cells.shape == (tile.rows, tile.columns)
                    and -target.cell.largest <= cells.min() <= cells.max() <= target.cell.largest
                    and tile.column + tile.width <= layer.columns
                    and tile.columns % tile.column_copies == 0
                    and tile.cell == tile.part % target.cells(layer.weight_bits)
                    and tile.rows % tile.groups == tile.width % tile.groups == 0
                    and tile.row + tile.rows <= layer.rows * layer.window.groups
                    and tile.array_row + tile.rows * tile.copies <= target.array.rows
                    and tile.array_column + tile.columns <= target.array.columns
                    and tile.dac_level in target.dac.levels
                    and tile.adc_level in target.adc.levels
                )
                if not fits:
                    raise ValueError(f"array {index} cannot hold its tile of {layer.name}")
                covered[tile.parts(target.cells(layer.weight_bits)), tile.column : tile.column + tile.width] += 1
            if (covered != 1).any():
                raise ValueError(f"the tiles of {layer.name} do not cover it")
