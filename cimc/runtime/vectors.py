"""Test vectors: for each tile, some inputs and what a faultless array answers. They hold no user's data."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from cimc.hardware.target import code_range
from cimc.kernels.patches import code_type
from cimc.runtime.device import Device, Simulator
from cimc.runtime.guard import TIMEOUT, Guarded
from cimc.runtime.program import LayerRecord, Program, TileRecord
from cimc.storage.formats import read_tensors, reading, tensor_bytes

FILE = "vectors.safetensors"
_DENSITIES = (0.02, 0.05, 0.1, 0.25, 0.5, 1.0)  # whatever the gain, some of these neither clamp nor vanish


def write_vectors(program: Program, folder: Path) -> None:
    tensors = {}
    for key, tiles in program.tiles().items():
        layer, device = program.plan.layers[key], Simulator(program.plan.target)
        for array, tile in tiles:
            codes = tensors[_inputs_key(layer, tile)] = _inputs(tile.rows, layer.input_bits, layer.signed)
            device.program(array, tile, program.tensors[tile.cells])
            tensors[tile.cells] = device.multiply(array, tile, codes, layer.input_bits, layer.signed)
    (folder / FILE).write_bytes(tensor_bytes(tensors))


def verify(
    folder: str | Path, device: Device | None = None, tolerance: float = 0.0, timeout: float = TIMEOUT
) -> dict[str, Any]:
    """Program a build onto a device and replay its vectors. The default device is the ideal simulator.

    A tile differs where its error's root mean square is above `tolerance` times that of the right answer.
    """
    folder = Path(folder)
    program = Program.read(folder)
    guarded = Guarded(device or Simulator(program.plan.target), timeout)
    tiles = [(array, tile, program.plan.layers[tile.layer]) for array in program.plan.arrays for tile in array.tiles]
    stored = read_tensors(folder, FILE)[0]
    with reading(folder / FILE):
        cases = [(stored[_inputs_key(layer, tile)], stored[tile.cells]) for _, tile, layer in tiles]
    for array, tile, _ in tiles:
        guarded.program(array.index, tile, program.tensors[tile.cells])
    differing = []
    for (array, tile, layer), (codes, wanted) in zip(tiles, cases, strict=True):
        found = guarded.multiply(array.index, tile, codes, layer.input_bits, layer.signed).astype(np.float64)
        with reading(folder / FILE):
            error = float(np.linalg.norm(found - wanted) / max(1.0, float(np.linalg.norm(wanted))))
        if error > tolerance:
            where = {"rows": [tile.row, tile.row + tile.rows], "columns": [tile.column, tile.column + tile.width]}
            differing.append({"array": array.index, "chip": array.chip, "layer": layer.name, **where, "error": error})
    return {"passed": not differing, "arrays": len(program.plan.arrays), "tiles": len(tiles), "differing": differing}


def _inputs_key(layer: LayerRecord, tile: TileRecord) -> str:
    return f"inputs.{tile.rows}.{'i' if layer.signed else 'u'}{layer.input_bits}"


@lru_cache(maxsize=16)
def _inputs(rows: int, bits: int, signed: bool) -> np.ndarray:
    rng, shape = np.random.default_rng(rows), (len(_DENSITIES), rows)
    driven = rng.random(shape).argsort(1) < np.ceil(np.array(_DENSITIES)[:, None] * rows)
    return (rng.integers(*code_range(bits, signed), shape, endpoint=True) * driven).astype(code_type(bits, signed))
