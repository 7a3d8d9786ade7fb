"""A chip's driver, held to its contract."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cimc.errors import CimcError, first_line
from cimc.runtime.device import Device
from cimc.runtime.program import TileRecord

TIMEOUT = 60.0  # seconds, for one call


class Guarded:
    """Turns a driver's failure, silence or malformed answer into an error that names the array.

    Calls go to one thread of their own, since a hung call cannot be interrupted, only left behind.
    """

    def __init__(self, device: Device, timeout: float = TIMEOUT) -> None:
        self.device, self.timeout = device, timeout
        self._process = os.getpid()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()

    def __del__(self) -> None:
        self._calls.put(None)

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        self._call(f"programming array {array} ({tile.layer})", lambda: self.device.program(array, tile, cells))

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        doing = f"running array {array} ({tile.layer})"
        sums = np.asarray(self._call(doing, lambda: self.device.multiply(array, tile, codes, input_bits, signed)))
        if sums.shape != (len(codes), tile.columns) or sums.dtype.kind not in "iu":
            raise CimcError(
                f"{doing}, the driver returned {sums.dtype}{list(sums.shape)}",
                f"multiply must return integers of shape {[len(codes), tile.columns]}",
            )
        return sums.astype(np.int32, copy=False)

    def _call(self, doing: str, work: Callable[[], Any]) -> Any:
        if os.getpid() != self._process:
            raise CimcError(
                f"{doing}, the driver belongs to the process that this one was forked from",
                "load the build after the fork, with a driver of this process's own",
            )
        answers: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._calls.put((work, answers))
        try:
            result, error = answers.get(timeout=self.timeout)
        except queue.Empty:
            raise CimcError(
                f"{doing}, the driver did not answer within {self.timeout:g} s",
                "check the board and its link, or raise the timeout",
            ) from None
        if error:
            raise CimcError(
                f"{doing}, the driver failed: {first_line(error)}", "check the board and its link"
            ) from error
        return result


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        try:
            call[1].put((call[0](), None))
        except BaseException as error:  # a driver may raise anything, or exit
            call[1].put((None, error))
        del call  # it holds the guard, which could then never end this thread
