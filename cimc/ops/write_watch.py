"""Tells, without reading a tensor, that nothing has written to it.

torch counts no writes through `.data`. But before it hands out a writable address, it takes the copy-on-write flag off
a storage. A storage that was flagged, and still is, has therefore kept its values. It shares them with no other
storage, so a write copies nothing and the memory stays where it is.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_marks: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()
_ALONE = 2, 1  # the holders of a lone tensor's storage, and of the tensor; each has a Python object among them


def mark_of(tensor: Tensor) -> object | None:
    """The object that `watch` gave for a tensor's storage, for as long as nothing can have written to it."""
    if not _is_plain(tensor) or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        return None
    return _marks.get(tensor.untyped_storage())


def watch(tensor: Tensor) -> object | None:
    """Start to watch a tensor, and return its mark. None is for one that could change behind torch's back."""
    if (mark := mark_of(tensor)) or not _is_plain(tensor):
        return mark
    storage = tensor.untyped_storage()
    # Another holder may be a NumPy array, which has the address already.
    holders = torch._C._storage_Use_Count(storage._cdata), tensor._use_count()  # type: ignore[attr-defined]
    if holders != _ALONE or storage.is_shared():
        return None
    try:
        with torch.no_grad():
            torch._lazy_clone(tensor)
    except RuntimeError:  # memory that torch did not allocate, such as an array's or a file's
        return None
    _marks[storage] = object()
    return mark_of(tensor)


def _is_plain(tensor: Tensor) -> bool:
    """On a GPU, the replay of a CUDA graph writes without asking for an address."""
    return tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)
