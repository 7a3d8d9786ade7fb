"""Average pooling and means of fixed-point values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from cimc.ops.base import Op
from cimc.ops.rescale import FractionBits, with_gradient
from cimc.ops.values import Fixed, ValueType


@dataclass(eq=False, repr=False)
class Average(Op):
    """An integer sum, then the rescale by one over the count. The count may follow the input's size.

    `mean` reduces `axes`. `adaptive` pools the last axes to `size`, and `window` pools them with kernels of `size`.
    """

    kind = "average"
    trained_settings = ("fraction_bits",)

    name: str
    form: Literal["mean", "adaptive", "window"]
    multiplier_bits: Annotated[int, Field(ge=4, le=24)]
    fraction_bits: FractionBits = 0
    axes: tuple[NonNegativeInt, ...] = ()
    keepdim: bool = False
    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    ceil_mode: bool = False
    count_padding: bool = True

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.in_float(x)
        exact = self.in_integers(x.detach().float())
        return with_gradient(exact, self.in_float(x)) if x.requires_grad else exact

    def in_float(self, x: Tensor) -> Tensor:
        if self.form == "mean":
            return x.mean(self.axes, self.keepdim)
        if self.form == "adaptive":
            return getattr(functional, f"adaptive_avg_pool{len(self.size)}d")(x, self.size)
        pool = getattr(functional, f"avg_pool{len(self.size)}d")
        return pool(x, self.size, self.stride, self.padding, self.ceil_mode, self.count_padding)

    def in_integers(self, x: Tensor) -> Tensor:
        """Plain operators on whole numbers in float64, so that ONNX export needs nothing special."""
        total = (x * 2.0**self.fraction_bits).round().double()
        count = total.new_ones(())
        if self.form == "mean":
            for axis in self.axes:
                count = count * x.shape[axis]
            total = total.sum(self.axes, self.keepdim)
        for index in range(len(self.size)):
            axis = x.ndim - len(self.size) + index
            starts, ends, sizes = self._windows(index, x.shape[axis], x.device)
            running = functional.pad(total.cumsum(axis), [0, 0] * (x.ndim - 1 - axis) + [1, 0])
            total = running.index_select(axis, ends) - running.index_select(axis, starts)
            count = count[..., None] * sizes.double()
        # 2^shift is the least power of two at or above the count, times what fills the multiplier's width.
        powers = total.new_tensor([2.0**bit for bit in range(31)])
        divisor = (((count[..., None] > powers).double() * powers).sum(-1) + 1) * 2.0 ** (self.multiplier_bits - 2)
        multiplier = (divisor / count + 0.5).floor()
        return (total * multiplier / divisor + 0.5).floor().float() * 2.0**-self.fraction_bits

    def _windows(self, index: int, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        size = self.size[index]
        if self.form == "adaptive":
            edges = torch.arange(size, device=device) * length
            starts, ends = edges // size, (edges + length + size - 1) // size
            return starts, ends, ends - starts
        stride, padding = self.stride[index], self.padding[index]
        # With `ceil_mode`, a window may overhang the padding, as long as it starts inside the input.
        last = length + (min(padding - size + stride, 0) - 1 if self.ceil_mode else padding - size)
        # torch.export cannot always solve for the length of an arange that has a step.
        starts = torch.arange((last + padding) // stride + 1, device=device) * stride - padding
        ends = (starts + size).clamp(max=length + padding)
        inside = starts.clamp(min=0), ends.clamp(max=length)
        return *inside, ends - starts if self.count_padding else inside[1] - inside[0]

    def result_type(self, *inputs: ValueType) -> ValueType:
        return Fixed(self)

    def check(self, *inputs: ValueType) -> Iterator[str]:
        if not isinstance(inputs[0], Fixed):
            yield f"the input of the average {self.name} is not fixed point"
        shape = inputs[0].shape
        known = set(self.axes) if shape is None else set(self.axes) & set(range(len(shape)))
        if len(known) != len(self.axes) or bool(self.size) == (self.form == "mean"):
            yield f"the axes of {self.name} do not suit its input"

    def details(self) -> list[str]:
        extent = f"axes={list(self.axes)}" if self.form == "mean" else f"{self.form}={list(self.size)}"
        return [f"{extent} fraction_bits={self.fraction_bits}"]
