"""model.onnx as a file: with a checksum, and with no reference to any file but the model.onnx.data beside it."""

import re
import zlib
from functools import cache, partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from cimc.runtime.external_data import DATA_FILE, is_too_large, move_data_in, move_data_out
from cimc.storage.formats import reading, stored

FILE = "model.onnx"
# Protobuf's fields may come in any order, so the model's doc string can end the file and speak of all before it.
# A tool that saves the model again moves that field, and the file is then taken as it is.
_SEAL = re.compile(rb"\x32\x0ecrc32 [0-9a-f]{8}")
_SEAL_BYTES = 16
_DATA_CHECKSUM = "cimc.data_crc32"  # a key of the model's metadata
_READ_AT_ONCE = 2**24  # bytes


def write_model(model: onnx.ModelProto, folder: Path) -> None:
    """Write model.onnx. Past 2 GB, the model's large tensors are taken out of it and go into model.onnx.data."""
    if is_too_large(model):
        with (folder / DATA_FILE).open("wb") as file:
            move_data_out(model, file)
        model.metadata_props.add(key=_DATA_CHECKSUM, value=_checksum(folder / DATA_FILE))
    content = model.SerializeToString()
    with (folder / FILE).open("wb") as file:
        file.writelines([content, _seal(content)])


def read_model(folder: Path) -> onnx.ModelProto:
    """A build's model.onnx, with all of its tensors in memory."""
    with reading(path := stored(folder, FILE)):
        content = path.read_bytes()
        sealed = bool(_SEAL.fullmatch(seal := content[-_SEAL_BYTES:]))
        if sealed and seal != _seal(memoryview(content)[:-_SEAL_BYTES]):
            raise ValueError("its checksum is wrong")
        try:
            model = onnx.load_model_from_string(content)
        except DecodeError as error:
            raise ValueError("it is not an ONNX model") from error
        if not model.graph.output:
            raise ValueError("it has no outputs")
        checksums = {entry.value for entry in model.metadata_props if sealed and entry.key == _DATA_CHECKSUM}
        move_data_in(model, cache(partial(_data_file, folder, checksums)))
    return model


def _data_file(folder: Path, checksums: set[str], name: str) -> Path:
    if name != DATA_FILE:
        raise ValueError(f"a tensor refers to another file than {DATA_FILE}")
    with reading(path := stored(folder, DATA_FILE)):
        if checksums and _checksum(path) not in checksums:
            raise ValueError("its checksum is wrong")
    return path


def _seal(content: bytes | memoryview) -> bytes:
    return onnx.ModelProto(doc_string=f"crc32 {zlib.crc32(content):08x}").SerializeToString()


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_READ_AT_ONCE):
            value = zlib.crc32(block, value)
    return f"{value:08x}"
