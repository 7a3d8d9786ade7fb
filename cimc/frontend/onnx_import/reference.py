"""What ONNX Runtime makes of a file, to check the import against."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from cimc.errors import CimcError, first_line
from cimc.frontend.onnx_import.inputs import Input, input_values
from cimc.frontend.onnx_import.model import OnnxModel
from cimc.runtime.external_data import open_session

Arrays = list[np.ndarray]

_TOLERANCE = 1e-3  # of an output's norm
_HALF_TOLERANCE = 3e-2  # for a file that computes in 16 bits, which the import does in 32
_NEGLIGIBLE = 1e-6  # for each value
_SORTING = ("TopK", "ArgMax", "ArgMin")
_SWAPPED = 0.1  # the share of an output that near ties may have put in another order
_HUGE = 1e30  # such as a masked score, which would hide every other difference


class Reference:
    def __init__(self, model: ir.Model, subject: str) -> None:
        self._subject = subject
        self._types = {
            value.name: value.dtype.numpy() for value in input_values(model.graph) if value.dtype is not None
        }
        halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        in_half = any(value.dtype in halves for value in model.graph.initializers.values())
        self._tolerance = _HALF_TOLERANCE if in_half else _TOLERANCE
        self._sorts = any(node.op_type in _SORTING for node in model.graph.all_nodes())
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = open_session(ir.to_proto(model), options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CimcError(
                f"ONNX Runtime cannot load {subject}: {first_line(error)}",
                "export it again, or try the newest onnxruntime",
            ) from None

    def example(self, inputs: Sequence[Input], samples: int, seed: int = 0) -> tuple[Arrays, Arrays]:
        """Made-up inputs, and the file's outputs for them. They are positive where others give NaN, as in a log."""
        random = np.random.default_rng(seed)
        arrays = [each.made_up(samples, random) for each in inputs]
        outputs = self._outputs(arrays)
        if any(np.isnan(output).any() for output in outputs):
            arrays = [np.asarray(np.abs(array)) for array in arrays]
            outputs = self._outputs(arrays)
        return arrays, outputs

    def _outputs(self, arrays: Arrays) -> Arrays:
        feed = {name: array.astype(dtype) for (name, dtype), array in zip(self._types.items(), arrays, strict=True)}
        try:
            return [np.asarray(output, np.float64) for output in self._session.run(None, feed)]
        except Exception as error:
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise CimcError(
                f"ONNX Runtime cannot run {self._subject} on inputs of shape {shapes}: {first_line(error)}",
                "give the sizes that the file leaves open with --input-shape",
            ) from None

    @torch.no_grad()
    def check(self, model: OnnxModel, inputs: Arrays, expected: Arrays) -> None:
        """Refuse a model whose outputs are not ONNX Runtime's."""
        outputs = model.outputs([torch.from_numpy(array) for array in inputs])
        for name, ours, theirs in zip(model.output_names, outputs, expected, strict=True):
            if difference := self._difference(ours.double().numpy(), theirs):
                raise CimcError(
                    f"the import of {self._subject} differs from ONNX Runtime: its output {name} {difference}",
                    "compile the PyTorch model that it came from, and please report the file",
                )

    def _difference(self, ours: np.ndarray, theirs: np.ndarray) -> str | None:
        if ours.shape != theirs.shape:
            return f"has the shape {list(ours.shape)}, not {list(theirs.shape)}"
        ordinary = np.abs(theirs) < _HUGE
        if not np.array_equal(ordinary, np.abs(ours) < _HUGE):
            return "is infinite or NaN in other places"
        errors = np.abs(ours[ordinary] - theirs[ordinary])
        if self._sorts:
            errors = np.sort(errors)[: len(errors) - int(_SWAPPED * len(errors))]
        error, size = float(np.linalg.norm(errors)), float(np.linalg.norm(theirs[ordinary]))
        allowed = self._tolerance * size + _NEGLIGIBLE * np.sqrt(ours.size)
        return f"is {error / max(size, _NEGLIGIBLE):.2%} off" if error > allowed else None
