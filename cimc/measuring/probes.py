"""Test patterns: small tiles of known cells, and inputs of one pulse, whose answers are the ADC's own codes."""

from dataclasses import dataclass

import numpy as np

from cimc.hardware.target import AnalogTarget, code_range, held_bits
from cimc.kernels.patches import code_type
from cimc.kernels.pulses import pulse_table
from cimc.runtime import Device, TileRecord
from cimc.settings import Record

# A probe's reads: those to fit on, those that are held out, and then the first ones again.
FITTED, HELD_OUT, REPEATED = 208, 48, 64
READS = FITTED + HELD_OUT + REPEATED

_ROWS, _COLUMNS, _ARRAYS = 32, 128, 8  # at most
_OF_CELLS, _OF_NOISE = 16, 4  # how many probes
_UNCLAMPED = 0.995  # of the sums
_FAINT_ROWS = 2  # that a probe of the noise drives at once, on average


class Setting(Record):
    """Where a probe stands and with which gains, and the width of its inputs."""

    array: int
    tile: TileRecord
    input_bits: int
    signed: bool
    of_noise: bool  # faint inputs at a high gain; the others show the cells


@dataclass(frozen=True)
class Probe:
    setting: Setting
    cells: np.ndarray  # [row, column]
    codes: np.ndarray  # [read, row]

    def pulses(self, target: AnalogTarget) -> np.ndarray:
        """[read, row]."""
        setting = self.setting
        return pulse_table(target, setting.input_bits, setting.signed, setting.tile.dac_level)[0, self.codes].astype(
            float
        )

    def gain(self, target: AnalogTarget) -> float:
        """From a partial sum to the ADC's codes."""
        return self.setting.tile.adc_level / target.adc.divisor

    def answers_of(self, device: Device) -> np.ndarray:
        """[read, column]: program it, and read it."""
        setting = self.setting
        device.program(setting.array, setting.tile, self.cells)
        codes = self.codes.astype(code_type(setting.input_bits, setting.signed))
        return device.multiply(setting.array, setting.tile, codes, setting.input_bits, setting.signed)


def probes_for(target: AnalogTarget, seed: int) -> list[Probe]:
    """They lie on several arrays of the main kind, and at several heights."""
    rng = np.random.default_rng(seed)
    return [_probe(target, number, rng) for number in range(_OF_CELLS + _OF_NOISE)]


def _probe(target: AnalogTarget, number: int, rng: np.random.Generator) -> Probe:
    array, largest, of_noise = target.array, target.cell.largest, number >= _OF_CELLS
    rows, columns, arrays = min(_ROWS, array.rows_at_once), min(_COLUMNS, array.columns), min(_ARRAYS, array.per_chip)
    signed = target.encoding.inputs == "sign-magnitude"
    bits = held_bits(min(target.dac.bits + signed, target.precision.input_bits.max), signed)
    # Cells are spread as weights are, so that their mean error is the one that a network meets.
    middle, least = (largest / 2, 0) if target.encoding.cells == "offset" else (0, -largest)
    cells = np.rint(rng.normal(middle, max(largest / 2.5, 1), (rows, columns))).clip(least, largest).astype(np.int16)
    shape, top = (FITTED + HELD_OUT, rows), code_range(bits, signed)[1]
    sizes = rng.integers(1, top, shape, endpoint=True) * (rng.choice([-1, 1], shape) if signed else 1)
    density = rng.uniform(0.5, 1.5, (shape[0], 1)) * (_FAINT_ROWS / rows if of_noise else 0.65 if signed else 0.5)
    codes = sizes * (rng.random(shape) < density)
    unlimited = [level for level in target.dac.levels if not target.dac.limits(level)] or target.dac.levels[:1]
    dac_level = unlimited[0 if of_noise else -1]
    peak = np.quantile(np.abs(pulse_table(target, bits, signed, dac_level)[0, codes] @ cells), _UNCLAMPED)
    fitting = [level for level in target.adc.levels if level / target.adc.divisor * peak <= target.adc.codes[1]]
    tile = TileRecord(
        layer=f"probe {number}",
        row=0,
        rows=rows,
        column=0,
        columns=columns,
        groups=1,
        cell=0,
        part=0,
        dac_level=dac_level,
        adc_level=max(fitting, default=target.adc.levels[0]),
        copies=1,
        array_row=number // arrays % (array.rows // rows) * rows,
        cells=f"probe.{number}",
    )
    setting = Setting(array=number % arrays, tile=tile, input_bits=bits, signed=signed, of_noise=of_noise)
    return Probe(setting, cells, np.concatenate([codes, codes[:REPEATED]]))
