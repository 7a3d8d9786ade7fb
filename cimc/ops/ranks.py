"""Work that the processes of `torch.distributed` share. With one process, all of this does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from cimc.ops.devices import available_device

_commands: list[object] = []  # not empty while a command runs on every rank, and not just perhaps on this one


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if count() > 1 else 0


def leads() -> bool:
    """Whether this process is the one that writes and prints."""
    return not (rank() or int(os.environ.get("RANK", 0) if "TORCHELASTIC_RUN_ID" in os.environ else 0))


@contextmanager
def joined(device: str) -> Iterator[torch.device]:
    """Join the other ranks where torchrun started this process, and yield its own device."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or count() > 1:
        yield available_device(device)
        return
    place = available_device(f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if place.type == "cuda" else "gloo")
    _commands.append(place)
    try:
        yield place
    finally:
        _commands.pop()
        distributed.destroy_process_group()


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Give each tensor its mean over the ranks, in place and in one exchange."""
    if count() > 1 and tensors:
        flat = torch.cat([each.flatten().to(tensors[0].device) for each in tensors])
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.div_(count()).split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def gathered(value: Any) -> list[Any]:
    """Every rank's value."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def follow_leader(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        held = tensor.detach().contiguous()
        distributed.broadcast(held, 0)
        tensor.data.copy_(held)


def shared_out(work: Callable[[int], float], total: int) -> list[float]:
    """`work` of each number below `total`. In a command under torchrun, each rank does its share."""
    if not _commands:
        return list(map(work, range(total)))
    shares = gathered(list(map(work, range(rank(), total, count()))))
    return [shares[index % count()][index // count()] for index in range(total)]
