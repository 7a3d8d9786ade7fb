"""Choosing a torch device, and working on it without waiting for it."""

import torch
from torch import Tensor

from cimc.errors import CimcError


def available_device(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CimcError(f"the device {name} is not available", "use --device cpu") from error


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
