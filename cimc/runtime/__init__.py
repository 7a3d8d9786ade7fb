"""The hardware runtime: programs a device from a build's deployment IR, and runs it. It imports no torch."""

from cimc.runtime.device import Device, Simulator
from cimc.runtime.program import Program, TileRecord
from cimc.runtime.session import Session, load
from cimc.runtime.vectors import verify

__all__ = ["Device", "Program", "Session", "Simulator", "TileRecord", "load", "verify"]
