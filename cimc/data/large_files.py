"""Arrays that stay on disk, so that data may be larger than memory."""

import math
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from cimc import limits
from cimc.errors import CimcError

LARGE = 2**28  # bytes; anything smaller is read at once


def load_numpy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """An .npy or .npz file. Large arrays are mapped, unless they were saved compressed."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return _array(file, path.stat().st_size, path, 0)
    with zipfile.ZipFile(path) as archive:
        starts = {each: _start(path, each) for each in archive.infolist()}
        limits.READ_WHOLE.check(sum(each.file_size for each, start in starts.items() if start is None), "it")
        arrays = {}
        for member, start in starts.items():
            with archive.open(member) as content:
                arrays[member.filename.removesuffix(".npy")] = _array(content, member.file_size, path, start)
        return arrays


def room_for(shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    """An empty array; a large one lies in a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    folder = tempfile.gettempdir()
    if size < LARGE:
        return np.empty(shape, dtype)
    if size > shutil.disk_usage(folder).free:  # writing to a mapped file on a full disk would kill the process
        raise CimcError(
            f"the data takes {size / 1e9:.1f} GB, and {folder} has less room", "set TMPDIR to a larger disk"
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, out=room_for((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))


def rows_of(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """A copy of some rows, made without holding them all in memory."""
    rows = room_for((len(indices), *array.shape[1:]), array.dtype)
    step = max(1, LARGE // 16 // max(1, array[:1].nbytes))
    for start in range(0, len(indices), step):
        rows[start : start + step] = array[indices[start : start + step]]
    return rows


def _start(path: Path, member: zipfile.ZipInfo) -> int | None:
    """Where a member's bytes lie in the archive, unless they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's own header
        return sum(struct.unpack("<HH", file.read(4))) + file.tell()


def _array(file: IO[bytes], size: int, path: Path, start: int | None) -> np.ndarray:
    """The array in `size` bytes of .npy, whose header is checked before any memory is taken."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which only pickle could load")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"an array of shape {list(shape)} is cut short")
    if size >= LARGE and start is not None:
        return np.memmap(path, dtype, "r", start + file.tell(), shape, "F" if by_column else "C")
    file.seek(0)
    return npy.read_array(file)
