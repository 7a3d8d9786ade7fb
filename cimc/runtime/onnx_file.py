"""model.onnx as a file: with a checksum, and with no reference to any other."""

import re
import zlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from cimc.storage.formats import reading, stored

FILE = "model.onnx"
# Protobuf's fields may come in any order, so the model's doc string can end the file and speak of all before it.
# A tool that saves the model again moves that field, and the file is then taken as it is.
_SEAL = re.compile(rb"\x32\x0ecrc32 [0-9a-f]{8}")
_SEAL_BYTES = 16


def write_model(model: onnx.ModelProto, folder: Path) -> None:
    content = model.SerializeToString()
    with (folder / FILE).open("wb") as file:
        file.writelines([content, _seal(content)])


def read_model(folder: Path) -> onnx.ModelProto:
    with reading(path := stored(folder, FILE)):
        content = path.read_bytes()
        if _SEAL.fullmatch(seal := content[-_SEAL_BYTES:]) and seal != _seal(memoryview(content)[:-_SEAL_BYTES]):
            raise ValueError("its checksum is wrong")
        try:
            model = onnx.load_model_from_string(content)
        except DecodeError as error:
            raise ValueError("it is not an ONNX model") from error
        if not model.graph.output:
            raise ValueError("it has no outputs")
        _refuse_external_data(model)
    return model


def _seal(content: bytes | memoryview) -> bytes:
    return onnx.ModelProto(doc_string=f"crc32 {zlib.crc32(content):08x}").SerializeToString()


def _refuse_external_data(message: Message) -> None:
    """ONNX Runtime would read whatever file a tensor names."""
    if isinstance(message, onnx.TensorProto):
        if message.external_data or message.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(f"its tensor {message.name} refers to another file")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _refuse_external_data(part)
