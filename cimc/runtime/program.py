"""The deployment IR: what to program into which array, and what to do with the results."""

import math
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Bits, code_range
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.kernels.adc import shift_add_weights
from cimc.kernels.arrays import IntegerRescale
from cimc.kernels.patches import Window
from cimc.kernels.positions import Shifts
from cimc.kernels.tiling import Block, Tile
from cimc.settings import Record
from cimc.storage.formats import FORMAT, read_record, read_tensors, reading, tensor_bytes, write_record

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
    replica: NonNegativeInt = 0
    shifts: Shifts | None = None  # where it holds shifted kernels, between which cells are unused
    shares_read: bool = False  # it is read at once with the digit before it, which stands beside it
    adc_levels: tuple[PositiveInt, ...] = ()  # in place of `adc_level`: for each pulse, or for each of its columns
    shift_add: tuple[int, ...] = ()  # with a level for each pulse: what takes the place of each one's place value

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
        tiles, gains = [], (self.dac_level, self.adc_level, self.copies)
        for first in range(0, self.columns, self.width):
            levels = self.adc_levels if self.shift_add else self.adc_levels[first : first + self.width]
            tiles.append(Tile(Block(0, self.rows, first, self.width, 0), 0, 0, *gains, self.zero, adc_levels=levels))
        return tiles


class ArrayRecord(Record):
    index: NonNegativeInt
    chip: NonNegativeInt
    kind: str | None = None  # one of the target's `kinds`; None is the main one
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
    array_kind: str | None = None
    positions: tuple[PositiveInt, ...] = ()  # neighbouring outputs that one read gives, along each axis
    read_window: Window | None = None  # the window that the tiles' rows get; None is `window`
    replicas: PositiveInt = 1

    @property
    def shifts(self) -> Shifts:
        return Shifts(self.window, self.positions)


class RescaleRecord(Record):
    """Its tensors are `KEY.multiplier`, `KEY.offset` and `KEY.shift`."""

    name: str
    low: int
    high: int
    step: float  # the real value of one unit of the result


class Operation(Record):
    """One step of the dataflow. Its result goes by its `name`."""

    name: str
    op: str
    inputs: tuple[str, ...]
    arguments: dict[str, Any]
    shape: tuple[NonNegativeInt, ...] | None  # at the captured size; None for a number or a list
    dtype: str | None
    step: float | None  # where its values are whole multiples of one


class Timing(Record):
    """One layer's reads for the first sample, at the captured size."""

    reads: NonNegativeInt
    read_ns: float  # for all pulses of one window, through all tiles of one replica
    start_ns: float
    end_ns: float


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
    operations: tuple[Operation, ...] = ()  # each after those that it reads
    results: tuple[str, ...] = ()  # the operation that gives each output
    timing: dict[str, Timing] = Field(default_factory=dict)


def program_schema() -> dict[str, Any]:
    """The JSON Schema of program.json."""
    schema = Plan.model_json_schema(mode="serialization")
    schema["properties"] = {"format": {"type": "integer", "minimum": 1, "maximum": FORMAT}} | schema["properties"]
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "program.json"}
    return schema | heading | {"required": ["format", *schema["required"]]}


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
        plan = self.plan
        if sorted(key for stage in plan.schedule for key in stage) != sorted(plan.layers):
            raise ValueError("the schedule does not list each layer once")
        for array in plan.arrays:
            kinds = {array.kind, *(plan.layers[tile.layer].array_kind for tile in array.tiles)}
            if kinds != {plan.target.chip_and_kind(array.index)[1]}:
                raise ValueError(f"array {array.index} is not of the kind that its tiles need")
            if any(one.overlaps(other) for one, other in combinations(array.tiles, 2)):
                raise ValueError(f"two tiles of array {array.index} overlap")
            target = plan.target.of_kind(array.kind)
            if len({target.shared_gains(tile.dac_level, tile.adc_level) for tile in array.tiles}) > 1:
                raise ValueError(f"the tiles of array {array.index} do not share its gains")
        for key, tiles in self.tiles().items():
            self._check_layer(plan.layers[key], tiles)

    def _check_layer(self, layer: LayerRecord, tiles: list[tuple[int, TileRecord]]) -> None:
        target, rescale = self.plan.target.of_kind(layer.array_kind), self.rescale(layer.rescale)
        if {rescale.multiplier.shape[1:], rescale.offset.shape, rescale.shift.shape} != {(layer.columns,)}:
            raise ValueError(f"the rescale of {layer.name} does not have one entry a column")
        if (layer.read_window or layer.window) != layer.shifts.read_window:
            raise ValueError(f"the read_window of {layer.name} does not give its positions")
        channels = layer.rows // math.prod(layer.window.kernel) * layer.window.groups
        if layer.zero_points:
            points, greatest = self.tensors[layer.zero_points], code_range(layer.input_bits, layer.signed)[1]
            if points.shape != (channels,) or not (layer.signed and 0 <= points.min() <= points.max() <= greatest):
                raise ValueError(f"the zero points of {layer.name} do not suit its input")
        if layer.replicas > len(tiles) or layer.shifts.count > target.array.columns:
            raise ValueError(f"the tiles of {layer.name} do not cover it")
        covered = np.zeros((layer.replicas, len(rescale.multiplier), layer.columns * layer.shifts.count), int)
        for index, tile in tiles:
            if not (_suits_layer(tile, layer, target) and _suits_array(tile, self.tensors[tile.cells], target)):
                raise ValueError(f"array {index} cannot hold its tile of {layer.name}")
            covered[
                tile.replica, tile.parts(target.cells(layer.weight_bits)), tile.column : tile.column + tile.width
            ] += 1
        if (covered != 1).any():
            raise ValueError(f"the tiles of {layer.name} do not cover it")


def _suits_layer(tile: TileRecord, layer: LayerRecord, target: AnalogTarget) -> bool:
    shifts, places = layer.shifts, target.conversion_places(layer.input_bits, layer.signed)
    own_levels = {"tile": 0, "pulse": len(places), "column": tile.columns}[target.adc.gain_per]
    return (
        tile.column + tile.width <= layer.columns * shifts.count
        and tile.columns % tile.column_copies == 0
        and tile.cell == tile.part % target.cells(layer.weight_bits)
        and tile.rows % tile.groups == tile.width % tile.groups == 0
        and tile.row + tile.rows <= shifts.rows(layer.rows) * layer.window.groups
        and tile.shifts == (shifts if shifts.count > 1 else None)
        and len(tile.adc_levels) == own_levels
        and bool(tile.shift_add) == (target.adc.gain_per == "pulse")
        and (not tile.shift_add or list(tile.shift_add) == shift_add_weights(tile.alone()[0], places, target.adc))
    )


def _suits_array(tile: TileRecord, cells: np.ndarray, target: AnalogTarget) -> bool:
    return (
        cells.shape == (tile.rows, tile.columns)
        and -target.cell.largest <= cells.min() <= cells.max() <= target.cell.largest
        and tile.rows * tile.copies <= target.array.rows_at_once
        and tile.array_row + tile.rows * tile.copies <= target.array.rows
        and tile.array_column + tile.columns <= target.array.columns
        and tile.dac_level in target.dac.levels
        and {tile.adc_level, *tile.adc_levels} <= set(target.adc.levels)
    )
