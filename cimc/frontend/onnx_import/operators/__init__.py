"""ONNX's operators, as torch functions that a capture can trace at any size."""

from cimc.frontend.onnx_import.operators import (  # noqa: F401 (each registers its operators)
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    resizing,
    windows,
)
from cimc.frontend.onnx_import.operators.table import OPERATORS, Operator, Unsupported

__all__ = ["OPERATORS", "Operator", "Unsupported"]
