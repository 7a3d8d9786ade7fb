"""What an ONNX model takes, and inputs to try it on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cimc import limits
from cimc.errors import CimcError, suggest
from cimc.frontend.onnx_import.graphs import blaming, constant_of
from cimc.frontend.onnx_import.operators.table import torch_dtype
from cimc.inputs.specs import InputSpec

# What a free axis is tried at, in turn: of a sequence, and of a picture.
_USUAL_SIZES = ((128, 224), (64, 256), (32, 64), (16, 32), (8, 28), (1, 1))
_KEEPING_TOKENS = {"Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Identity", "Expand"}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int, ...]  # for one call of the file, with 1 for a free batch
    free: frozenset[int]  # the axes that the file leaves open, but for the batch's
    batch_axis: int | None  # None where the samples share the input
    tokens: int  # how many rows the smallest table has that it indexes; 0 where it indexes none

    @property
    def samples(self) -> int:
        """How many one call of the file takes."""
        return 1 if self.batch_axis is None else self.shape[self.batch_axis]

    def shape_for(self, samples: int) -> tuple[int, ...]:
        return tuple(samples if axis == self.batch_axis else size for axis, size in enumerate(self.shape))

    def spec(self, any_batch: bool) -> InputSpec:
        free = self.free | {self.batch_axis} if any_batch and self.batch_axis is not None else self.free
        shape = self.shape_for(1) if any_batch else self.shape
        return InputSpec(name=self.name, dtype=self.dtype, shape=shape, free=dict.fromkeys(sorted(free), (1, None)))

    def made_up(self, samples: int, random: np.random.Generator) -> np.ndarray:
        """An input that the samples share is the same at every call."""
        shape, random = self.shape_for(samples), np.random.default_rng(0) if self.batch_axis is None else random
        limits.INPUT.check(math.prod(shape), f"input {self.name}")
        if "mask" in self.name.lower():
            mask = np.ones(shape, self.dtype)
            if mask.ndim == 2:  # some padding
                mask[0, shape[1] - shape[1] // 4 :] = 0
            return mask
        if self.tokens or self.dtype in ("uint8", "int8"):
            return random.integers(self.tokens or 128, size=shape).astype(self.dtype)
        return random.standard_normal(shape, np.float32) if self.dtype == "float32" else np.ones(shape, self.dtype)


def input_values(graph: ir.Graph) -> list[ir.Value]:
    """Old exporters list the weights among the inputs too."""
    return [value for value in graph.inputs if value.const_value is None]


def possible_inputs(graph: ir.Graph, given: Sequence[InputSpec], subject: str) -> Iterator[list[Input]]:
    """The inputs at each size to try: the user's, and usual ones for the free axes of the others."""
    values = input_values(graph)
    names = [str(value.name) for value in values]
    if not values:
        raise CimcError(f"{subject} takes no input", "export the model with its inputs")
    shapes = {names[0]: given[0].shape} if len(given) == len(names) == 1 else {spec.name: spec.shape for spec in given}
    for name in shapes.keys() - names:
        raise CimcError(f"{subject} has no input {name}", suggest(name, names))
    declared = [_declared_sizes(value, shapes.get(str(value.name)), subject) for value in values]
    # A size that is given for one input holds for every axis of the same name.
    by_name = {
        size: number
        for name, sizes in zip(names, declared, strict=True)
        for size, number in zip(sizes, shapes.get(name, ()), strict=False)
        if size and isinstance(size, str)
    }
    tried: list[list[Input]] = []
    for usual in _USUAL_SIZES:
        inputs = []
        for name, value, sizes, batch_axis in zip(names, values, declared, _batch_axes(declared), strict=True):
            chosen = shapes.get(name) or [by_name.get(str(size), _usual_size(len(sizes), *usual)) for size in sizes]
            inputs.append(_input(value, sizes, batch_axis, chosen))
        if inputs not in tried:
            tried.append(inputs)
            yield inputs


def _usual_size(rank: int, sequence: int, picture: int) -> int:
    return sequence if rank < 4 else picture if rank == 4 else max(1, sequence // 4)


def _input(value: ir.Value, sizes: list[int | str], batch_axis: int | None, chosen: Sequence[int]) -> Input:
    with blaming(str(value.name), "input"):
        dtype = str(torch_dtype(value.dtype or ir.DataType.UNDEFINED)).removeprefix("torch.")
    free = frozenset(axis for axis, size in enumerate(sizes) if isinstance(size, str) and axis != batch_axis)
    shape = (size if isinstance(size, int) else chosen[axis] if axis in free else 1 for axis, size in enumerate(sizes))
    return Input(str(value.name), dtype, tuple(shape), free, batch_axis, _tokens(value))


def _declared_sizes(value: ir.Value, given: tuple[int, ...] | None, subject: str) -> list[int | str]:
    """A free size is its name, which may be empty."""
    if value.shape is None and given is None:
        raise CimcError(f"{subject} does not say what shape {value.name} has", "give it with --input-shape")
    dims = [""] * len(given or ()) if value.shape is None else list(value.shape)
    sizes = [dim if isinstance(dim, int) and dim > 0 else getattr(dim, "value", None) or "" for dim in dims]
    if given is not None:
        pairs = list(zip(sizes, given, strict=False))[1:]
        if len(given) != len(sizes) or any(isinstance(size, int) and size != wanted for size, wanted in pairs):
            takes = ", ".join(str(size or "?") for size in sizes)
            raise CimcError(
                f"{subject} takes {value.name} as [{takes}], and --input-shape gives {list(given)}",
                "change only the sizes that the file leaves open, or leave the option out",
            )
    return sizes


def _batch_axes(declared: list[list[int | str]]) -> list[int | None]:
    """A free axis that is named so, or else the first. With a fixed batch of 1, the first axis of size 1."""
    firsts = {sizes[0] for sizes in declared if sizes}

    def batch_axis(sizes: list[int | str]) -> int | None:
        named = [axis for axis, size in enumerate(sizes) if "batch" in str(size).lower()]
        if named or (sizes and isinstance(sizes[0], str)):
            return named[0] if named else 0
        if any(isinstance(first, str) for first in firsts):
            return None
        if 1 in firsts:
            return sizes.index(1) if 1 in sizes else None
        return 0 if len(firsts) == 1 and len(sizes) > 1 else None

    return list(map(batch_axis, declared))


def _tokens(value: ir.Value) -> int:
    counts = []
    for user, index in value.uses():
        if user.op_type == "Gather" and index == 1 and (table := constant_of(user.inputs[0])) is not None:
            counts.append(table.shape[user.attributes.get_int("axis") or 0])
        elif user.op_type in _KEEPING_TOKENS and index == 0:
            counts.append(_tokens(user.outputs[0]))
    return min(filter(None, counts), default=0)
