"""The quantizer of an activation or of a layer's weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cimc.hardware.target import Bits, code_range, held_bits
from cimc.ops import ranks
from cimc.ops.base import Op, span
from cimc.ops.plan import ColumnCopies
from cimc.ops.ranges import channel_ranges, tensor_range
from cimc.ops.rounding import RoundToSigns, RoundToSteps, Shape, step_of
from cimc.ops.values import Codes, ValueType

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

_TRACKED = 2**16  # elements of a batch that the moving average looks at


@dataclass(eq=False, repr=False)
class Quantizer(Op):
    """Rounds to codes and returns them in real units, as `code * step`.

    `log_step` is a scalar for an activation, and has one entry an output channel for weights. Once `smoothed`, it
    first multiplies each channel by its entry of `factors`, and the layers that it feeds divide their weights by that.
    """

    kind = "quantize"
    trained_settings = ("bits", "signed", "smoothed", "noise", "column_copies")

    name: str
    log_step: nn.Parameter
    bits: Bits
    signed: bool = True
    rectified: bool = False  # a ReLU comes before it or was absorbed, so it is unsigned whatever the data
    noise: float = 0.0  # the programming error of a weight, as a share of the range
    factors: Tensor | None = field(default_factory=lambda: None)  # [channel, 1, ...], wherever smoothing is possible
    smoothed: bool = False
    column_copies: ColumnCopies = 1  # a weight's code is the sum of this many, each of `bits`

    def __post_init__(self) -> None:
        # A trainer sets these, and they are not saved with the graph.
        self.momentum: float | None = None  # where set, a moving average of the range drives the step
        self.redirection = 0.0  # λ·α
        self.shape = Shape()
        self.rounds = True  # off, it only clamps

    @property
    def codes(self) -> tuple[int, int]:
        low, high = code_range(self.bits, self.signed)
        return low * self.column_copies, high * self.column_copies

    @property
    def is_binary(self) -> bool:
        """Whether its codes are only the two extremes, with no 0 between them."""
        return self.bits == 1 and self.signed

    def step(self) -> Tensor:
        return step_of(self.log_step)

    def step_for(self, x: Tensor) -> Tensor:
        """The step, shaped to divide `x`; without a gradient while the moving average drives it."""
        step = self.step() if self.momentum is None else self.step().detach()
        return step.view(-1, *[1] * (x.ndim - 1)) if step.ndim else step

    def smoothing(self) -> Tensor | None:
        return self.factors if self.smoothed else None

    def scaled(self, x: Tensor) -> Tensor:
        return x if (factors := self.smoothing()) is None else x * factors

    def in_steps(self, x: Tensor) -> Tensor:
        """An input before rounding."""
        return self.scaled(x) / self.step_for(x)

    def signs(self, x: Tensor) -> Tensor:
        """What binary codes make of a value that has been smoothed, in real units. 0 counts as positive."""
        return RoundToSigns.apply(x, self.step_for(x) * self.codes[1])

    def codes_of(self, x: Tensor) -> Tensor:
        """As floats, for a value that has been smoothed."""
        return ((self.signs(x) if self.is_binary else x) / self.step_for(x)).round().clamp(*self.codes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.scaled(x.float())
        if self.training and self.momentum is not None:
            self._track(x.detach(), self.momentum)
        step, (low, high) = self.step_for(x), self.codes
        if not self.rounds:
            return torch.clamp(x, low * step, high * step)
        if self.is_binary:
            return self.signs(x)
        return RoundToSteps.apply(x, step, low, high, self.redirection, self.shape)

    @torch.no_grad()
    def calibrate(self, values: Sequence[Tensor]) -> None:
        """Take the sign and the range that suit `values`."""
        values = [self.scaled(each) for each in values]
        if not self.log_step.ndim:
            least = min(each.min().item() for each in values)
            greatest = max(each.max().item() for each in values)
            self.signed = not self.rectified and (least < 0 or greatest == 0)
        self.set_range(self._best_range(values))

    def set_bits(self, bits: int) -> None:
        """Change the width in place. A moving average keeps its range, and a trained step scales by a power of two."""
        largest, dropped = self.codes[1], held_bits(self.bits, self.signed) - held_bits(bits, self.signed)
        self.bits = bits
        self.log_step.data += dropped * math.log(2) if self.momentum is None else math.log(largest / self.codes[1])

    def set_column_copies(self, copies: int) -> None:
        """Make the grid finer or coarser in place, keeping the range."""
        self.log_step.data += math.log(self.column_copies / copies)
        self.column_copies = copies

    def _best_range(self, values: Sequence[Tensor]) -> Tensor:
        if self.log_step.ndim:
            best = self._channel_ranges(values[0])
        elif self.is_binary:
            best = torch.stack([each.abs().sum() for each in values]).sum() / sum(each.numel() for each in values)
        else:
            best = tensor_range(values, self.codes[1], self.signed)
        # An all-zero channel still gets the cells' errors, which the finest step keeps small.
        best = best.where(best > 0, best.where(best > 0, torch.inf).min())
        return best.where(best < torch.inf, self.step().detach() * self.codes[1])

    def _channel_ranges(self, weights: Tensor) -> Tensor:
        return (
            weights.flatten(1).abs().mean(1) if self.is_binary else channel_ranges(weights, self.codes[1], self.noise)
        )

    def set_range(self, bound: Tensor) -> None:
        self.log_step.data.copy_((bound / self.codes[1]).log())

    @torch.no_grad()
    def _track(self, x: Tensor, momentum: float) -> None:
        stride = max(1, x.numel() // _TRACKED)
        bound = self.step() * self.codes[1]
        if self.log_step.ndim:
            # A large layer's channels take turns, and each makes up for the steps that it missed.
            some = slice(int(torch.randint(min(stride, len(x)), ())), None, stride)
            best = self._channel_ranges(x[some])
            bound[some] = best.lerp(bound[some], momentum**stride).where(best > 0, bound[some])
        else:
            bound = self._best_range([x[::stride] if x.ndim else x]).lerp(bound, momentum)
        ranks.average([bound])
        self.set_range(bound)

    def result_type(self, *inputs: ValueType) -> ValueType:
        return Codes(self)

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        factors = self.smoothing()
        return onnx.quantized(self, inputs[0] if factors is None else onnx.Mul(inputs[0], factors.cpu().numpy()))

    def program_settings(self) -> dict[str, Any]:
        low, high = self.codes
        return {
            "factors": self.smoothing(),
            "step": self.step().item(),
            "low": low,
            "high": high,
            "binary": self.is_binary,
        }

    def type_name(self) -> str:
        return f"{'i' if self.signed else 'u'}{self.bits}"

    def details(self) -> list[str]:
        smoothing = "" if (factors := self.smoothing()) is None else f" smoothing={span(factors)}"
        copies = f" column_copies={self.column_copies}" if self.column_copies > 1 else ""
        return [f"{self.type_name()} step={span(self.step())}{smoothing}{copies}"]
