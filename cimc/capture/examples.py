"""An example call for a model that comes with only shapes or a data set."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cimc import limits
from cimc.capture.shapes import given_shapes, infer_inputs
from cimc.data.dataset import Dataset
from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec

_TOKENS = 1000  # at most; the smallest embedding bounds them too


def example_call(module: nn.Module, shapes: Any, data: Dataset | None) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """Arguments go by keyword where their names are the parameters' own, and else by position."""
    if data is not None:
        specs: Sequence[InputSpec] | None = data.specs
        tensors = data.batch(np.arange(data.specs[0].shape[0]) % len(data))[0]
    else:
        specs = given_shapes(shapes) if shapes else infer_inputs(module)
        if not specs:
            raise CimcError(
                "the model leaves its input's shape open",
                "give it with --input-shape, such as --input-shape 1,3,32,32, or pass --data",
            )
        tensors = tuple(_made_up(module, spec) for spec in specs)
    names = [spec.name for spec in specs or ()]
    parameters = inspect.signature(module.forward).parameters
    return ((), dict(zip(names, tensors, strict=True))) if set(names) <= set(parameters) else (tensors, {})


def _made_up(module: nn.Module, spec: InputSpec) -> Tensor:
    limits.INPUT.check(math.prod(spec.shape), f"input {spec.name}")
    dtype = getattr(torch, spec.dtype)
    if dtype.is_floating_point:
        return torch.randn(spec.shape)
    if "mask" in spec.name or dtype == torch.bool:
        return torch.ones(spec.shape, dtype=dtype)
    tables = [layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)]
    # Token types and the like index the smallest table; the largest is the vocabulary.
    count = max(tables, default=1) if spec.name.endswith("input_ids") else min(tables, default=1)
    return torch.randint(min(count, _TOKENS), spec.shape).to(dtype)
