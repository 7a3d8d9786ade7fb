"""The floor: one plain int8 product for each pulse and cell, in the fastest library that the device has."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from cimc.runtime.external_data import open_session

_TRIAL_MACS = 2**24  # of the product by which a library is chosen: without VNNI, torch takes seconds for a real one

Product = Callable[[], Any]


def fastest_product(positions: int, rows: int, columns: int, device: torch.device) -> Product:
    """A product of [positions, rows] by [rows, columns] bytes, whose right side is laid out beforehand."""
    if device.type != "cpu":
        return _in_torch(positions, rows, columns, device)
    tried = min(positions, max(32, _TRIAL_MACS // (rows * columns)))

    def seconds(library: Callable[..., Product]) -> float:
        return min(timeit.repeat(library(tried, rows, columns, device), timer=time.perf_counter, number=1, repeat=4))

    return min(_in_torch, _in_onnx_runtime, key=seconds)(positions, rows, columns, device)


def session_of(model: onnx.ModelProto) -> Any:
    """ONNX Runtime on as many threads as torch has. They do not spin, which would slow the next contestant."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return open_session(model, options)


def _in_torch(positions: int, rows: int, columns: int, device: torch.device) -> Product:
    if device.type != "cpu":  # there, torch._int_mm takes more than 16 rows and multiples of 8
        positions, rows, columns = max(positions, 17), -(-rows // 8) * 8, -(-columns // 8) * 8
    left = torch.ones(positions, rows, dtype=torch.int8, device=device)
    right = torch.ones(columns, rows, dtype=torch.int8, device=device).T
    return lambda: torch._int_mm(left, right)


def _in_onnx_runtime(positions: int, rows: int, columns: int, device: torch.device) -> Product:
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["left", "right"], ["sums"])],
        "floor",
        [helper.make_tensor_value_info("left", TensorProto.UINT8, [positions, rows])],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, [positions, columns])],
        [numpy_helper.from_array(np.ones((rows, columns), np.int8), "right")],
    )
    session = session_of(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)]))
    inputs = {"left": np.ones((positions, rows), np.uint8)}
    return lambda: session.run(None, inputs)
