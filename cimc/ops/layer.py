"""The one form of every product with a fixed weight."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Bits, Count
from cimc.kernels.patches import Window
from cimc.kernels.tiling import Block, blocks_of
from cimc.ops.base import Op
from cimc.ops.quantizer import Quantizer
from cimc.settings import Settings

# How the user's parameter holds the weights: (out, in, ...), (in, out), or as a transposed convolution does.
Layout = Literal["out_in", "in_out", "transposed"]


class Pins(Settings):
    """What the user fixed for a layer. Neither the passes nor training change it."""

    placed: Literal["array", "digital"] | None = None
    input_bits: Annotated[Bits | Literal["float"] | None, Field(union_mode="left_to_right")] = None
    weight_bits: Annotated[Bits | Literal["float"] | None, Field(union_mode="left_to_right")] = None
    dac_level: Count | None = None
    adc_level: Count | None = None
    copies: Count | None = None
    tile_rows: Count | None = None  # at most; shorter tiles take more arrays, and leave room for more copies


@dataclass(eq=False, repr=False)
class Layer(Op):
    """A linear layer or a convolution, in float or with quantized weights."""

    kind = "layer"

    name: str
    weight: nn.Parameter
    bias: nn.Parameter | None
    window: Window
    layout: Layout = "out_in"
    macs: int = 0  # for one sample, at the captured size
    pins: Pins = Pins()  # noqa: RUF009 (frozen)
    sensitivity: float | None = None
    input_bits: int | None = None  # the plan; during training the quantizers may be wider for a while
    weight_bits: int | None = None
    reason: str = ""  # why it stays off the arrays
    source: Quantizer | None = None  # of its input
    weight_quantizer: Quantizer | None = None
    mask: Tensor | None = field(default_factory=lambda: None)  # shaped as `weight`; 0 where a weight is pruned

    @property
    def rank(self) -> int:
        """How many spatial axes it has."""
        return len(self.window.kernel)

    @property
    def channel_axis(self) -> int:
        return -1 - self.rank

    @property
    def columns(self) -> int:
        if self.layout == "out_in":
            return self.weight.shape[0]
        return self.weight.shape[1] * self.window.groups

    @property
    def rows(self) -> int:
        """How many inputs meet in one output."""
        return self.weight.numel() // self.columns

    def blocks(self, target: AnalogTarget) -> list[Block]:
        groups = self.window.groups
        return blocks_of(self.rows, self.columns // groups, groups, target, self.pins.tile_rows)

    def filters(self) -> Tensor:
        """The weights as (out, in, ...), whatever the parameter's layout, and with the input's smoothing undone."""
        return self.as_filters(self.weight)

    def as_filters(self, weight: Tensor) -> Tensor:
        filters = self._swapped(weight if self.mask is None else weight * self.mask)
        return filters if (factors := self._smoothing()) is None else filters / factors

    @torch.no_grad()
    def set_filters(self, filters: Tensor) -> None:
        filters = filters.to(self.weight.device)
        self.weight.copy_(self._swapped(filters if (factors := self._smoothing()) is None else filters * factors))

    def _swapped(self, weights: Tensor) -> Tensor:
        """From the parameter's layout to the filters', and back."""
        if self.layout == "out_in":
            return weights
        swapped = weights.unflatten(0, (self.window.groups, -1)).transpose(1, 2).flatten(0, 1)
        return swapped.flip(list(range(2, swapped.ndim))) if self.rank else swapped

    def _smoothing(self) -> Tensor | None:
        if not self.source or (factors := self.source.smoothing()) is None:
            return None
        groups = self.window.groups
        return (
            factors if groups == 1 else factors.unflatten(0, (groups, -1)).repeat_interleave(self.columns // groups, 0)
        )

    def quantized_filters(self) -> Tensor:
        return self.weight_quantizer(self.filters()) if self.weight_quantizer else self.filters()

    def forward(self, x: Tensor) -> Tensor:
        value = self.product(x, self.quantized_filters(), self.bias)
        return value.float() if self.weight_quantizer else value  # under autocast too

    def check_input(self, x: Tensor) -> None:
        """The kernels trust these sizes."""
        channels = self.rows // math.prod(self.window.kernel) * self.window.groups
        fits = x.ndim > self.rank and x.shape[self.channel_axis] == channels
        if not fits or min(self.output_shape(x.shape)[self.channel_axis :]) < 1:
            raise CimcError(
                f"layer {self.name} cannot take an input of shape {list(x.shape)}", "check the input's size"
            )

    def product(self, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.compiler.is_exporting():  # there, comparing sizes would fix them
            self.check_input(x)
        if not self.rank:
            return functional.linear(x, filters, bias)
        convolve, window = getattr(functional, f"conv{self.rank}d"), self.window
        return convolve(x, filters, bias, window.stride, window.padding, window.dilation, window.groups)

    def product_gradients(self, grad: Tensor, x: Tensor, filters: Tensor, wanted: tuple[bool, ...]) -> tuple:
        """The gradients of `product` for its input and its filters, each only if wanted."""
        if not self.rank:
            rows = x.reshape(-1, x.shape[-1])
            grad_rows = grad.reshape(-1, grad.shape[-1])
            return grad @ filters if wanted[0] else None, grad_rows.T @ rows if wanted[1] else None
        window = self.window
        geometry = window.stride, window.padding, window.dilation, False, [0] * self.rank, window.groups
        return torch.ops.aten.convolution_backward(grad, x, filters, None, *geometry, [*wanted, False])[:2]

    def output_shape(self, shape: tuple[int, ...]) -> list[int]:
        space = shape[len(shape) - self.rank :]
        return [*shape[: self.channel_axis], self.columns, *self.window.positions(space)]

    def per_channel(self, values: Tensor) -> Tensor:
        """One value a column, shaped to meet the output."""
        return values.view(-1, *[1] * self.rank)

    def set_bits(self, input_bits: int | None = None, weight_bits: int | None = None) -> None:
        """Change the current widths in place. Layers that share this one's input quantizer change with it."""
        for quantizer, bits in ((self.source, input_bits), (self.weight_quantizer, weight_bits)):
            if quantizer and bits and bits != quantizer.bits:
                quantizer.set_bits(bits)

    def label(self) -> str:
        return f"conv{self.rank}d" if self.rank else "linear"

    def details(self) -> list[str]:
        window, words = self.window, [f"weights=[{self.columns}x{self.rows}]"]
        for name, usual in (("kernel", None), ("stride", 1), ("dilation", 1), ("padding", 0)):
            if any(size != usual for size in getattr(window, name)):
                words.append(f"{name}={'x'.join(map(str, getattr(window, name)))}")
        words += [f"groups={window.groups}"] * (window.groups > 1) + ["bias"] * (self.bias is not None)
        lines = [" ".join(words)]
        if self.sensitivity is not None:
            widths = f"input_bits={self.input_bits or 'float'} weight_bits={self.weight_bits or 'float'}"
            lines.append(f"lgvr={self.sensitivity:.3g} {widths}")
        if self.weight_quantizer:
            lines.append(f"weights: {self.weight_quantizer.details()[0]}")
        return lines + [f"digital: {self.reason}"] * bool(self.reason)


@dataclass(eq=False, repr=False)
class Spread(Op):
    """Puts zeros between and around an input's positions, which makes a transposed convolution an ordinary one."""

    kind = "spread"

    name: str
    stride: tuple[int, ...]
    margins: tuple[int, ...]  # as functional.pad takes them; a negative one crops

    def forward(self, x: Tensor) -> Tensor:
        for back, stride in enumerate(reversed(self.stride)):
            if stride > 1:
                axis = x.ndim - 1 - back
                x = functional.pad(x.unsqueeze(axis + 1), [0, 0] * back + [0, stride - 1]).flatten(axis, axis + 1)
        return functional.pad(x, self.margins) if any(self.margins) else x

    def details(self) -> list[str]:
        return [f"stride={math.prod(self.stride)} margins={list(self.margins)}"]
