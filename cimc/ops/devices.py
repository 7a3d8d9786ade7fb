"""Choosing a torch device, and working on it without waiting for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from cimc.errors import CimcError

Method = TypeVar("Method", bound=Callable[..., Any])


def available_device(name: str | torch.device) -> torch.device:
    """The device of that name, if this machine has it and it can compute the chip's bits."""
    try:
        device = torch.zeros(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CimcError(f"the device {name} is not available", "use --device cpu") from error
    try:
        torch.zeros(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise CimcError(
            f"the device {name} has no float64, in which cimc computes its steps and rescales", "use --device cpu"
        ) from error
    return device


def in_full_float32(method: Method) -> Method:
    """For a method of an object with a `device`: while it runs, float32 products keep all their digits.

    By default cuDNN rounds them to TF32, and that moves codes.
    """

    @wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _full_float32(self.device):
            return method(self, *args, **kwargs)

    return cast(Method, wrapped)


@contextmanager
def _full_float32(device: torch.device) -> Iterator[None]:
    backends: Any = torch.backends
    if device.type == "cpu":
        settings = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    else:
        settings = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    narrow = [(setting, setting.fp32_precision) for setting in settings if setting.fp32_precision in ("tf32", "bf16")]
    for setting, _ in narrow:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in narrow:
            setting.fp32_precision = precision


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """From pageable memory, a copy to a GPU would wait for all the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def narrow_gradients(device: torch.device, precision: str) -> torch.autocast:
    """bfloat16 for the products of the backward pass and of the host. The arrays' forward pass stays exact."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, precision == "bfloat16" or (precision == "auto" and native))
