"""Ops that differ between training and evaluation, and so cannot be plain ATen calls."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.errors import CimcError
from cimc.ops.base import Op
from cimc.ops.values import Codes, Real, ValueType


@dataclass(eq=False, repr=False)
class BatchNorm(Op):
    kind = "batch_norm"
    trained_settings = ("frozen",)

    name: str
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor
    running_var: Tensor
    momentum: float
    eps: float
    frozen: bool = False  # keeps to its running statistics in train mode too
    two_step: bool = False  # evaluates as a multiply and an add, which round the same in every engine

    def __post_init__(self) -> None:
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, x: Tensor) -> Tensor:
        if self.two_step and not self.training:
            scale, shift = (each.float().view(-1, *[1] * (x.ndim - 2)) for each in self.affine())
            return x * scale + shift
        return self.normalized(x)

    def normalized(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == x.shape[1]:
            raise CimcError(
                f"BatchNorm {self.name} cannot take statistics from one sample", "train on batches of two or more"
            )
        return functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training, self.momentum, self.eps
        )

    def affine(self) -> tuple[Tensor, Tensor]:
        """The scale and shift of evaluation, in float64."""
        scale = 1 / (self.running_var.double() + self.eps).sqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = -self.running_mean * scale
        return scale, shift if self.bias is None else shift + self.bias

    def program_settings(self) -> dict[str, Any]:
        return dict(zip(("scale", "shift"), (each.float() for each in self.affine()), strict=True))

    def details(self) -> list[str]:
        return [f"channels={len(self.running_mean)}" + (" frozen" if self.frozen else "")]


DropoutForm = Literal["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"]


@dataclass(eq=False, repr=False)
class Dropout(Op):
    kind = "dropout"

    name: str
    rate: float
    form: DropoutForm = "dropout"

    def forward(self, x: Tensor) -> Tensor:
        return getattr(torch, self.form)(x, self.rate, True) if self.training else x

    def result_type(self, *inputs: ValueType) -> ValueType:
        """It does nothing in eval mode. In train mode it would take codes off their grid."""
        return Real() if isinstance(inputs[0], Codes) else inputs[0]

    def details(self) -> list[str]:
        return [f"rate={self.rate:g}"]


@dataclass(eq=False, repr=False)
class DropoutRate(Op):
    """The rate argument of an op with dropout inside, such as attention."""

    kind = "dropout_rate"

    name: str
    rate: float

    def forward(self) -> float:
        return self.rate if self.training else 0.0

    def details(self) -> list[str]:
        return [f"rate={self.rate:g}"]
