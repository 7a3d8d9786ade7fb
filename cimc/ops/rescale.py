"""The integer rescale, into which steps, gains, bias and BatchNorm fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cimc.errors import CimcError
from cimc.hardware.target import RescaleWidths, code_range
from cimc.kernels import product
from cimc.kernels.arrays import IntegerRescale
from cimc.ops import accelerator
from cimc.ops.base import Op
from cimc.ops.host import BatchNorm
from cimc.ops.memo import Memo
from cimc.ops.quantizer import Quantizer
from cimc.ops.values import Codes, Fixed, ValueType

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

_MOST_SHIFT = 36  # with 24-bit values, the offset stays below 2^61
MOST_FRACTION_BITS = 60  # either way, so that a value and its unit stay inside float32

FractionBits = Annotated[int, Field(ge=-MOST_FRACTION_BITS, le=MOST_FRACTION_BITS)]


@dataclass(eq=False, repr=False)
class Rescale(Op):
    """Takes integers to the codes of `quantizer` or, without one, to fixed point with `fraction_bits`.

    An array layer links to the rescale of its accumulators. As a node of its own, it reads a fixed-point value with
    `input_fraction_bits`. Training runs the same chain in float, with batch statistics.
    """

    kind = "rescale"
    trained_settings = ("fraction_bits", "input_fraction_bits")

    name: str
    widths: RescaleWidths
    norm: BatchNorm | None = None
    quantizer: Quantizer | None = None
    fraction_bits: FractionBits = 0
    input_fraction_bits: FractionBits | None = None

    def __post_init__(self) -> None:
        self._kept = Memo[IntegerRescale]()

    def in_float(self, x: Tensor) -> Tensor:
        x = self.norm.normalized(x) if self.norm else x
        return self.quantizer(x) if self.quantizer else x

    def step(self) -> float:
        """The real value of one unit of the output."""
        return self.quantizer.step().item() if self.quantizer else 2.0**-self.fraction_bits

    @torch.no_grad()
    def folded(self, units: Tensor, bias: Tensor | None = None) -> IntegerRescale:
        """The integers for inputs that are worth `units[part, channel]` each, from the parameters as they are now."""
        if self.quantizer and self.quantizer.is_binary:
            raise CimcError(f"the rescale of {self.name} cannot give 1-bit codes", "compile the model for that width")
        offset = units.new_zeros(1) if bias is None else bias.double()
        if self.norm:
            scale, shift = self.norm.affine()
            units, offset = units * scale, offset * scale + shift
        if self.quantizer and (factors := self.quantizer.smoothing()) is not None:
            units, offset = units * factors.flatten(), offset * factors.flatten()
        units, offset = units / self.step(), offset.expand(units.shape[1]) / self.step()
        if not (units.isfinite().all() and offset.isfinite().all()):
            raise CimcError(
                f"{self.name} has a NaN or infinite parameter", "go back to weights from before it diverged"
            )
        bits = self.widths.multiplier_bits - 1
        shift = (bits - torch.frexp(units.abs().amax(0)).exponent).clamp(bits - 30, _MOST_SHIFT)
        factor = torch.exp2(shift.double())
        multiplier = (units * factor).round().clamp(1 - 2**bits, 2**bits - 1)
        offset = (offset * factor).round().clamp(-(2.0**61) * factor.clamp(max=1), 2.0**61 * factor.clamp(max=1))
        low, high = self.quantizer.codes if self.quantizer else code_range(self.widths.value_bits, signed=True)
        return IntegerRescale(
            multiplier.int().cpu().numpy(), offset.long().cpu().numpy(), shift.cpu().numpy(), low, high
        )

    def own_integers(self) -> IntegerRescale:
        """The integers of a rescale that is a node of its own."""
        linked = self.norm.running_var if self.norm else self.quantizer.log_step if self.quantizer else torch.zeros(0)
        unit = 2.0 ** -(self.input_fraction_bits or 0)
        return self._kept.get(lambda: self.folded(linked.new_full((1, 1), unit, dtype=torch.float64)), self)

    def channel_axis(self, ndim: int) -> int | None:
        """Of a rescale that is a node of its own; None where it treats all values alike."""
        factors = self.quantizer.smoothing() if self.quantizer else None
        return 1 if self.norm else None if factors is None else ndim - factors.ndim

    def forward(self, x: Tensor, as_codes: bool = False) -> Tensor:
        """`as_codes` allows the result to be codes as integers, which saves time."""
        if self.training:
            return self.in_float(x)
        axis, integers = self.channel_axis(x.ndim), self.own_integers()
        per_unit = 2.0 ** (self.input_fraction_bits or 0)
        if axis is None:  # any axis will do, so take the one that lies last in memory
            axis = 1 if x.ndim > 2 and not x.is_contiguous() else -1
        values = x.detach().float().movedim(axis, -1).contiguous()
        if len(integers.shift) not in (1, values.shape[-1:].numel()):
            raise CimcError(f"{self.name} cannot take an input of shape {list(x.shape)}", "check the input's size")
        if accelerator.runs_on(x.device):
            exact = accelerator.rescaled_values(values, per_unit, integers, self.step())
        else:
            step = 0 if as_codes and x.is_cpu else self.step()
            rows = product.rescaled_values(values.numpy(force=True), per_unit, integers, torch.get_num_threads(), step)
            exact = torch.from_numpy(rows).to(x.device)
        exact = exact.movedim(-1, axis)
        return with_gradient(exact, self.in_float(x)) if torch.is_grad_enabled() else exact

    def result_type(self, *inputs: ValueType) -> ValueType:
        return Codes(self.quantizer) if self.quantizer else Fixed(self)

    def check(self, *inputs: ValueType) -> Iterator[str]:
        if not isinstance(inputs[0], Fixed):
            yield f"the input of the rescale of {self.name} is not fixed point"

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        axis = self.channel_axis(onnx.rank)
        whole = onnx.Round(onnx.Mul(inputs[0], np.float32(2.0 ** (self.input_fraction_bits or 0))))
        accumulators = onnx.Unsqueeze(onnx.as_int32(whole), [0])
        channels = () if axis is None else (-1, *[1] * (onnx.rank - 1 - axis))
        return onnx.in_units(self, onnx.rescaled(self, accumulators, (), channels))

    def program_settings(self) -> dict[str, Any]:
        return {"input_step": 2.0 ** -(self.input_fraction_bits or 0), "axis": self.channel_axis(0)}

    def chain(self) -> str:
        """What it folds and what it yields, for IR text."""
        result = (
            self.quantizer.details()[0] if self.quantizer else f"fixed{self.widths.value_bits}.{self.fraction_bits}"
        )
        return (f"batch_norm {self.norm.name} " if self.norm else "") + f"-> {result}"

    def details(self) -> list[str]:
        return [f"fixed{self.widths.value_bits}.{self.input_fraction_bits} {self.chain()}"]


def with_gradient(value: Tensor, path: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `path`."""
    return value + (path - path.detach()) if path.requires_grad else value
