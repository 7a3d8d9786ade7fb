"""What reads of the arrays cost, from a target's figures."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cimc.hardware.target import AnalogTarget


@dataclass(frozen=True)
class Cost:
    """What an op takes on the chip for one sample."""

    conversions: float = 0
    array_reads: float = 0
    row_drives: float = 0
    energy_pj: float = 0  # of all that is counted here
    latency_ns: float = 0
    buffer_bytes: float = 0
    host_operations: float = 0


class Load(NamedTuple):
    """What one pulse through all the tiles of one replica takes. The entries may be NumPy arrays."""

    arrays: Any = 0
    reads: Any = 0  # in all those arrays together
    reads_in_turn: Any = 0  # in the busiest one
    driven_rows: Any = 0
    fetched_rows: Any = 0  # from the buffers; row copies and the reads of a shared ADC need no more
    columns: Any = 0

    @classmethod
    def of_array(cls, target: AnalogTarget, turns: list[tuple[int, int, int]]) -> "Load":
        """From the rows, the row copies and the columns of each of the tiles that take turns in one array."""
        reads = [min(columns, target.adc.columns) * target.array.phases for _, _, columns in turns]
        driven = sum(count * rows * copies for count, (rows, copies, _) in zip(reads, turns, strict=True))
        return cls(1, sum(reads), sum(reads), driven, sum(turn[0] for turn in turns), sum(turn[2] for turn in turns))

    def beside(self, other: "Load", count: int = 1) -> "Load":
        """With `count` times `other`, which works at the same time in arrays of its own."""
        total = Load(*(ours + count * theirs for ours, theirs in zip(self, other, strict=True)))
        return total._replace(reads_in_turn=max(self.reads_in_turn, other.reads_in_turn))


def window_ns(target: AnalogTarget, load: Load, input_bits: int, signed: bool) -> Any:
    """The time for all pulses of one window of inputs."""
    return len(target.pulse_places(input_bits, signed)) * load.reads_in_turn * target.cost.pulse_ns


def cost_of_windows(target: AnalogTarget, load: Load, windows: Any, input_bits: int, signed: bool) -> Cost:
    """Of that many windows, one after the other. The host multiplies each column's sum, in the rescale."""
    figures = target.cost
    pulses = windows * len(target.pulse_places(input_bits, signed))
    conversions = windows * len(target.conversion_places(input_bits, signed)) * load.columns
    reads, drives = pulses * load.reads, pulses * load.driven_rows
    fetched, products = windows * load.fetched_rows * bytes_of(input_bits), windows * load.columns
    energy = conversions * figures.conversion_pj + reads * figures.array_read_pj + drives * figures.row_drive_pj
    energy = energy + fetched * figures.buffer_pj + products * figures.host_pj
    latency = windows * window_ns(target, load, input_bits, signed)
    return Cost(conversions, reads, drives, energy, latency, fetched, products)


def bytes_of(bits: int) -> int:
    """That one value takes in a buffer or on a link."""
    return -(-bits // 8)
