"""A low-rank product that the host adds to the result of a layer on arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn import functional

from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.rescale import Rescale, with_gradient
from cimc.ops.values import Codes, Fixed, ValueType

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

_WHOLE = 2**24  # float32 holds every whole number up to here


@dataclass(eq=False, repr=False)
class Adapter(Op):
    """`y + up(down(x))`, where `x` is the input of `layer`, and `y` its fixed-point result after any BatchNorm.

    In eval mode both products are of whole numbers, and the sum stays on the grid of `y`. So every engine gives the
    same bits, in whatever order it adds.
    """

    kind = "adapter"

    name: str
    layer: ArrayLayer
    rescale: Rescale  # the layer's
    down: nn.Parameter  # [rank, channel, *kernel], with the layer's stride and padding, and without its groups
    up: nn.Parameter  # [column, rank]

    @property
    def macs(self) -> int:
        """For one sample, at the captured size."""
        return self.layer.macs // self.layer.weight.numel() * (self.down.numel() + self.up.numel())

    def forward(self, y: Tensor, x: Tensor) -> Tensor:
        if self.training:
            return y + self._in_float(x).float()
        down, up, unit = self._integers()
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            narrow = self._down((x / self.layer.source.step()).round(), down).round()
            steps = (self._up(narrow.double(), up) * unit).round().float()
            exact = y + steps * self.rescale.step()
        return with_gradient(exact, y + self._in_float(x)) if torch.is_grad_enabled() else exact

    def _in_float(self, x: Tensor) -> Tensor:
        return self._up(self._down(x, self._filters()), self.up)

    def _filters(self) -> Tensor:
        """With the input's smoothing undone, as the layer's own are."""
        factors = self.layer.source.smoothing()
        return self.down if factors is None else self.down / factors

    def _down(self, x: Tensor, filters: Tensor) -> Tensor:
        if not self.layer.rank:
            return functional.linear(x, filters)
        convolve, window = getattr(functional, f"conv{self.layer.rank}d"), self.layer.window
        return convolve(x, filters, None, window.stride, window.padding, window.dilation)

    def _up(self, narrow: Tensor, weights: Tensor) -> Tensor:
        axis = self.layer.channel_axis
        return functional.linear(narrow.movedim(axis, -1), weights).movedim(-1, axis)

    @torch.no_grad()
    def _integers(self) -> tuple[Tensor, Tensor, float]:
        """Whole weights for both, as fine as exact sums allow, and what 1 of their result is in steps of `y`."""
        source, filters = self.layer.source, self._filters().double()
        room = _WHOLE // max(map(abs, source.codes)) // 2  # rounding at most doubles a weight
        down_step = filters.flatten(1).abs().sum(1).max().item() / room or 1.0
        up_step = self.up.double().abs().sum(1).max().item() / _WHOLE or 1.0
        unit = source.step().item() * down_step * up_step / self.rescale.step()
        return (filters / down_step).round().float(), (self.up.double() / up_step).round(), unit

    def result_type(self, *inputs: ValueType) -> ValueType:
        return inputs[0]

    def check(self, *inputs: ValueType) -> Iterator[str]:
        layer = self.layer
        if self.rescale is not layer.rescale or inputs != (Fixed(self.rescale), Codes(layer.source)):
            yield f"the adapter of {self.name} does not read its layer's result and input"
        filters = layer.filters()
        shape = filters.shape[1] * layer.window.groups, *filters.shape[2:]
        if self.down.shape[1:] != shape or self.up.shape != (layer.columns, len(self.down)):
            yield f"the adapter of {self.name} does not have its layer's sizes"

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        down, up, unit = self._integers()
        rank, window, codes = self.layer.rank, self.layer.window, onnx.as_codes(self.layer.source, inputs[1])
        if rank:
            geometry = {"strides": window.stride, "pads": 2 * tuple(window.padding), "dilations": window.dilation}
            narrow = onnx.Transpose(onnx.Conv(codes, down.numpy(), **geometry), perm=[0, *range(2, rank + 2), 1])
        else:
            narrow = onnx.MatMul(codes, down.T.numpy())
        wide = onnx.MatMul(onnx.Cast(onnx.Round(narrow), to=TensorProto.DOUBLE), up.T.numpy())
        # A plain Mul would be folded into the MatMul, with its factor cut to float32.
        steps = onnx.Cast(onnx.Round(onnx.Mul(onnx.Round(wide), np.float64(unit))), to=TensorProto.FLOAT)
        if rank:
            steps = onnx.Transpose(steps, perm=[0, rank + 1, *range(1, rank + 1)])
        return onnx.Add(inputs[0], onnx.Mul(steps, np.float32(self.rescale.step())))

    def program_settings(self) -> dict[str, Any]:
        steps = {"input_step": self.layer.source.step().item(), "step": self.rescale.step()}
        return dict(zip(("down", "up", "unit"), self._integers(), strict=True)) | steps | {"window": self.layer.window}

    def details(self) -> list[str]:
        return [f"rank={len(self.down)} on the host"]
