"""The driver. It talks to board.py over a pipe, one line of JSON each way, as it would to a serial port."""

import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np


class Driver:
    def __init__(self, target, seed):
        command = [sys.executable, Path(__file__).with_name("board.py")]
        self.board = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, self.board.kill)
        self.target, self.seed = target, seed

    def program(self, array, tile, cells):
        sigma = 0 if self.seed is None else self.target.noise.programming * self.target.cell.largest
        self._ask(
            "write", place=[array, tile.array_row, tile.array_column], cells=cells.tolist(), sigma=sigma, seed=self.seed
        )

    def multiply(self, array, tile, codes, input_bits, signed):
        """The board converts one pulse at a time. Slicing, the shift-add and the offset are the host's work."""
        gain = tile.adc_level / self.target.adc.divisor
        place = [array, tile.array_row, tile.array_column]
        codes, total = codes.astype(np.int64), 0
        for bit in range(input_bits):
            converted = self._ask(
                "read", place=place, pulses=(codes >> bit & 1).tolist(), gain=gain, top=self.target.adc.codes[1]
            )
            total += np.array(converted) * (-(2**bit) if signed and bit == input_bits - 1 else 2**bit)
        return total - np.rint(codes.sum(1, keepdims=True) * tile.zero * gain).astype(np.int64)

    def _ask(self, command, **fields):
        print(json.dumps({"command": command, **fields}), file=self.board.stdin, flush=True)
        if not (line := self.board.stdout.readline()):
            raise ConnectionError("the board closed the link")
        return json.loads(line)
