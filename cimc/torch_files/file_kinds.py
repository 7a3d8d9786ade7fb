"""What a file is, judged by its content: names such as `.pt` are used for half a dozen formats."""

import zipfile
from enum import Enum
from pathlib import Path

from cimc import limits
from cimc.errors import CimcError

_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class Kind(Enum):
    """Each value completes the sentence "the file is ..."."""

    PICKLE = "a torch.save file"
    SAFETENSORS = "a safetensors file"
    EXPORT = "a torch.export archive"
    OLD_EXPORT = "a torch.export archive in an old format"
    TORCHSCRIPT = "a TorchScript file"
    ONNX = "an ONNX model"
    NUMPY = "a NumPy file"
    BARE_PICKLE = "a plain pickle"
    LFS_POINTER = "a Git LFS pointer"
    TRUNCATED = "cut short or damaged"
    EMPTY = "empty"
    UNKNOWN = "in an unknown format"


def identify(path: Path) -> Kind:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise CimcError(f"cannot read {path}: {error.strerror}", "check the path and its permissions") from None
    if not head:
        return Kind.EMPTY
    # First, since it starts with a length, whose bytes may look like any other format's mark.
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        limits.READ_WHOLE.check(path.stat().st_size, path)
        return Kind.SAFETENSORS
    if head.startswith(b"PK"):
        return _identify_zip(path)
    if head.startswith(b"\x93NUMPY"):
        return Kind.NUMPY
    if head.startswith(b"\x80"):
        return Kind.PICKLE if _LEGACY_TORCH_MAGIC in head else Kind.BARE_PICKLE
    if head.startswith(b"version https://git-lfs"):
        return Kind.LFS_POINTER
    # Protobuf: field 1 is the IR version, and the producer, domain, version, description or graph follows.
    if head[0] == 0x08 and head[2:3] and head[2] in b"\x12\x1a\x22\x28\x32\x3a":
        return Kind.ONNX
    return Kind.UNKNOWN


def _identify_zip(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            unpacked = sum(each.file_size for each in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return Kind.TRUNCATED
    if all(name.endswith(".npy") for name in names):
        return Kind.NUMPY
    limits.READ_WHOLE.check(unpacked, path)
    inner = {name.partition("/")[2] for name in names}  # torch puts everything in one top folder
    if "constants.pkl" in inner:
        return Kind.TORCHSCRIPT
    if "data.pkl" in inner:
        return Kind.PICKLE
    if "serialized_exported_program.json" in names or "data/weights/model.pt" in inner:
        return Kind.OLD_EXPORT
    return Kind.EXPORT if "archive_format" in inner else Kind.UNKNOWN
