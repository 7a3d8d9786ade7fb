"""The tensors of an ONNX model that lie outside its file, since a protobuf message ends at 2 GB.

cimc reads such tensors itself and hands them to ONNX Runtime in memory, which would else open whatever file they name.
"""

import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import Message
from onnx.external_data_helper import ExternalDataInfo, set_external_data

from cimc import limits

DATA_FILE = "model.onnx.data"
_MOST_BYTES = 2e9  # of the initializers in one message, which leaves room for its nodes
_LEAST_MOVED = 1024  # bytes; ONNX Runtime wants shapes and the like in the graph itself
_ALIGNMENT = 64  # bytes


def is_too_large(model: onnx.ModelProto) -> bool:
    """Whether a model needs external data."""
    return sum(map(_bytes_of, model.graph.initializer)) > _MOST_BYTES


def move_data_out(model: onnx.ModelProto, file: BinaryIO) -> None:
    """Write the large initializers to `file`, and leave references to `DATA_FILE` in their place."""
    for tensor in model.graph.initializer:
        if len(content := tensor.raw_data) >= _LEAST_MOVED:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            set_external_data(tensor, DATA_FILE, file.tell(), len(content))
            file.write(content)
            tensor.ClearField("raw_data")


def move_data_in(model: onnx.ModelProto, locate: Callable[[str], Path]) -> None:
    """Read every external tensor into the model. `locate` gives the path for a file's name, or refuses it."""
    total = 0
    for tensor in _external_tensors(model):
        place, size = ExternalDataInfo(tensor), _bytes_of(tensor)
        path, offset = locate(place.location), place.offset or 0
        if size < 0 or offset + size > path.stat().st_size:
            raise ValueError(f"{path.name} ends before the tensor {tensor.name} does")
        limits.READ_WHOLE.check(total := total + size, path)
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(size)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def open_session(model: onnx.ModelProto, options: Any = None) -> Any:
    """A quiet session on the CPU, for a model of any size. It takes the data out of one that `is_too_large`."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    data = io.BytesIO()
    if is_too_large(model):
        move_data_out(model, data)
        options.add_external_initializers_from_files_in_memory([DATA_FILE], [data.getbuffer()], [data.tell()])
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _bytes_of(tensor: onnx.TensorProto) -> int:
    kind = ir.DataType(tensor.data_type)
    return 0 if kind == ir.DataType.STRING else -(-math.prod(tensor.dims) * kind.bitwidth // 8)


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they stand: also in attributes, branches and functions."""
    if isinstance(message, onnx.TensorProto):
        if message.external_data or message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(part)
