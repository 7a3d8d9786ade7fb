"""Arrays that stay on disk, so that data may be larger than memory."""

import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np

LARGE = 2**28  # bytes; anything smaller is read at once


def load_numpy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """An .npy or .npz file. Large arrays are mapped, unless they were saved compressed."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return np.load(path, "r" if path.stat().st_size >= LARGE else None, allow_pickle=False)
    with np.load(path, allow_pickle=False) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.zip.infolist()}
        return {
            name: _mapped(path, each)
            if each.compress_type == zipfile.ZIP_STORED and each.file_size >= LARGE
            else archive[name]
            for name, each in members.items()
        }


def room_for(shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    """An empty array; a large one lies in a temporary file."""
    if np.prod(shape, dtype=np.float64) * np.dtype(dtype).itemsize < LARGE:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, out=room_for((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))


def _mapped(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's own header
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, by_column, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
        if dtype.hasobject or np.prod(shape, dtype=np.float64) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is not a whole array of numbers")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if by_column else "C")
