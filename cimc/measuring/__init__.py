"""From measurements to a target: test patterns, a chip's answers to them, and the errors that explain those."""

from cimc.measuring.files import measure, write_patterns
from cimc.measuring.fitted_target import fit

__all__ = ["fit", "measure", "write_patterns"]
