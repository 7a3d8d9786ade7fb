"""The one form of every product with a fixed weight."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Target
from cimc.kernels.patches import Window
from cimc.kernels.positions import Shifts
from cimc.kernels.tile_map import TileMap
from cimc.kernels.tiling import Block, blocks_of
from cimc.ops.base import Op
from cimc.ops.plan import LayerPlan, Pins
from cimc.ops.quantizer import Quantizer
from cimc.ops.values import Codes, ValueType
from cimc.settings import validated

# How the user's parameter holds the weights: (out, in, ...), (in, out), or as a transposed convolution does.
Layout = Literal["out_in", "in_out", "transposed"]
AnyTarget = TypeVar("AnyTarget", bound=Target)


@dataclass(eq=False, repr=False)
class Layer(Op):
    """A linear layer or a convolution, in float or with quantized weights."""

    kind = "layer"
    trained_settings = ("plan",)

    name: str
    weight: nn.Parameter
    bias: nn.Parameter | None
    window: Window
    layout: Layout = "out_in"
    macs: int = 0  # for one sample, at the captured size
    pins: Pins = Pins()  # noqa: RUF009 (frozen)
    plan: LayerPlan = LayerPlan()  # noqa: RUF009 (frozen)
    source: Quantizer | None = None  # of its input
    weight_quantizer: Quantizer | None = None
    mask: Tensor | None = field(default_factory=lambda: None)  # shaped as `weight`; 0 where a weight is pruned
    rewritten: bool = False  # a pass made it from the user's layer `name`, so the float model has no such layer

    @property
    def input_bits(self) -> int | None:
        """The planned width of its input; None is float. Setting it replaces the plan, and the search keeps to it."""
        return self.plan.input_bits

    @input_bits.setter
    def input_bits(self, bits: int | None) -> None:
        self.replan(input_bits=bits, fixed=sorted({*self.plan.fixed, "input_bits"}))

    @property
    def weight_bits(self) -> int | None:
        """The planned width of its weights; None is float. Setting it replaces the plan, and the search keeps to it."""
        return self.plan.weight_bits

    @weight_bits.setter
    def weight_bits(self, bits: int | None) -> None:
        self.replan(weight_bits=bits, fixed=sorted({*self.plan.fixed, "weight_bits"}))

    def replan(self, **changes: Any) -> None:
        """Replace the plan by one with some fields changed."""
        self.plan = validated(LayerPlan, self.plan.model_dump() | changes, f"the plan of {self.name}")

    def derived(self, filters: Tensor, bias: Tensor | None = None, window: Window | None = None) -> "Layer":
        """A new layer that stands for this one, or for a part of it: it has the same name, pins and plan.

        Args:
            filters: its weights, as [out, in / groups, *kernel].
            bias: one value for each output, or None.
            window: its geometry, where that differs from this layer's.
        """
        trainable = self.weight.requires_grad
        weight = nn.Parameter(filters.detach().clone(memory_format=torch.contiguous_format), trainable)
        own_bias = None if bias is None else nn.Parameter(bias.detach().clone(), trainable)
        return Layer(self.name, weight, own_bias, window or self.window, pins=self.pins, plan=self.plan, rewritten=True)

    def prune(self, keep: Tensor) -> None:
        """Hold at zero, in calibration, training and the cells, every weight where `keep` is false.

        `keep` is shaped as `filters()`.
        """
        mask = self._swapped(keep.to(self.weight.dtype)).contiguous()
        self.mask = mask if self.mask is None else mask * self.mask

    def kept(self) -> Tensor | None:
        """The pruning mask, shaped as `filters()`."""
        return None if self.mask is None else self._swapped(self.mask)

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

    def target_in(self, target: AnyTarget) -> AnyTarget:
        """The description of the kind of array that its plan puts it on."""
        return cast(AnyTarget, target.of_kind(self.plan.array_kind)) if isinstance(target, AnalogTarget) else target

    def planned_tiles(self, target: AnalogTarget) -> TileMap:
        """The usual tile map for its plan, without places."""
        plan, target = self.plan, self.target_in(target)
        copies, shifts = (plan.column_copies, self.pins.copies or plan.row_copies), Shifts(self.window, plan.positions)
        abreast = target.cells_abreast(plan.weight_bits or 1)
        return TileMap.of(self.blocks(target), target, *copies, shifts, plan.replicas, abreast)

    def blocks(self, target: AnalogTarget) -> list[Block]:
        """How its plan cuts its matrix."""
        groups, target = self.window.groups, self.target_in(target)
        abreast = target.cells_abreast(self.plan.weight_bits or 1)
        return blocks_of(self.rows, self.columns // groups, groups, target, self.plan.tile_rows, abreast)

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

    def check(self, *inputs: ValueType) -> Iterator[str]:
        if self.source and self.source.log_step.ndim:
            yield f"the input of {self.name} has more than one step"
        if self.source and inputs[0] != Codes(self.source):
            yield f"the input of {self.name} does not come from its quantizer"
        if self.weight_quantizer and self.weight_quantizer.log_step.shape != (self.columns,):
            yield f"{self.name} does not have one weight step a column"
        if self.mask is not None and self.mask.shape != self.weight.shape:
            yield f"the mask of {self.name} is not shaped as its weights"

    def output_shape(self, *shapes: Sequence[int]) -> list[int]:
        shape = shapes[0]
        space = shape[len(shape) - self.rank :]
        return [*shape[: self.channel_axis], self.columns, *self.window.positions(space)]

    def times_constant(self, filters: Tensor, values: Tensor) -> Tensor:
        """Each column's product with an input that has one value a channel at every position, padding included."""
        by_channel = filters.reshape(self.window.groups, -1, filters.shape[1], math.prod(self.window.kernel)).sum(3)
        return (by_channel * values.view(self.window.groups, 1, -1)).sum(2).flatten()

    def per_channel(self, values: Tensor) -> Tensor:
        """One value a column, shaped to meet the output."""
        return values.view(-1, *[1] * self.rank)

    def set_bits(self, input_bits: int | None = None, weight_bits: int | None = None) -> None:
        """Change the current widths in place. Layers that share this one's input quantizer change with it."""
        for quantizer, bits in ((self.source, input_bits), (self.weight_quantizer, weight_bits)):
            if quantizer and bits and bits != quantizer.bits:
                quantizer.set_bits(bits)

    def program_settings(self) -> dict[str, Any]:
        return {"filters": self.quantized_filters(), "bias": self.bias, "window": self.window}

    def label(self) -> str:
        return f"conv{self.rank}d" if self.rank else "linear"

    def details(self) -> list[str]:
        window, words = self.window, [f"weights=[{self.columns}x{self.rows}]"]
        for name, usual in (("kernel", None), ("stride", 1), ("dilation", 1), ("padding", 0)):
            if any(size != usual for size in getattr(window, name)):
                words.append(f"{name}={'x'.join(map(str, getattr(window, name)))}")
        if window.groups > 1:
            words.append(f"groups={window.groups}")
        if self.bias is not None:
            words.append("bias")
        if self.mask is not None:
            words.append(f"pruned={1 - self.mask.mean().item():.0%}")
        lines = [" ".join(words)]
        if self.plan.sensitivity is not None:
            widths = f"input_bits={self.input_bits or 'float'} weight_bits={self.weight_bits or 'float'}"
            lines.append(f"lgvr={self.plan.sensitivity:.3g} {widths}")
            if self.plan.tile_rows:
                lines[-1] += f" tile_rows={self.plan.tile_rows}"
            if self.plan.centred:
                lines[-1] += " centred"
            if self.plan.column_copies > 1:
                lines[-1] += f" column_copies={self.plan.column_copies}"
            if self.plan.positions:
                lines[-1] += f" positions={'x'.join(map(str, self.plan.positions))}"
            if self.plan.replicas > 1:
                lines[-1] += f" replicas={self.plan.replicas}"
            if self.plan.array_kind:
                lines[-1] += f" array_kind={self.plan.array_kind}"
        if self.weight_quantizer:
            lines.append(f"weights: {self.weight_quantizer.details()[0]}")
        if self.plan.reason:
            lines.append(f"digital: {self.plan.reason}")
        return lines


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

    def result_type(self, *inputs: ValueType) -> ValueType:
        return inputs[0]

    def details(self) -> list[str]:
        return [f"stride={math.prod(self.stride)} margins={list(self.margins)}"]
