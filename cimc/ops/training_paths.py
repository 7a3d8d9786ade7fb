"""Ops that leave a value as it is in eval mode, and decide what training does with it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.ops.base import Op
from cimc.ops.values import Codes, Real, ValueType


class Passthrough(Op):
    """In eval mode it returns its first input, so it changes neither the chip's bits nor the export."""

    def result_type(self, *inputs: ValueType) -> ValueType:
        return Real() if isinstance(inputs[0], Codes) else inputs[0]


@dataclass(eq=False, repr=False)
class ByMode(Passthrough):
    """Where the model's two modes meet again."""

    kind = "by_mode"

    name: str

    def forward(self, in_eval: Any, in_training: Any) -> Any:
        return in_training if self.training else in_eval


@dataclass(eq=False, repr=False)
class StopGradient(Passthrough):
    """The end of a part that takes no gradient, such as a backbone under `torch.no_grad`."""

    kind = "stop_gradient"

    name: str

    def __post_init__(self) -> None:
        self.lifted = False  # while a pass measures how much the layers before it matter

    def forward(self, x: Tensor) -> Tensor:
        return x if self.lifted else x.detach()


@dataclass(eq=False, repr=False)
class Refusal(Passthrough):
    """Stands on an output of a model whose training cimc cannot reproduce."""

    kind = "refusal"

    name: str
    cause: str
    hint: str
    forward_differs: bool  # if not, train mode computes the right values, and only their gradients are refused

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.forward_differs:
            self.refuse()
        if self.training and x.requires_grad:
            x = x.clone()
            x.register_hook(lambda _: self.refuse())
        return x

    def refuse(self) -> None:
        raise CimcError(f"the compiled model cannot be trained: {self.cause}", self.hint)

    def details(self) -> list[str]:
        return ["in train mode", self.cause]


@dataclass(eq=False, repr=False)
class TrainingBranch(Passthrough):
    """Checks that a condition in the model's train mode has the value for which it was captured."""

    kind = "training_branch"

    name: str  # the file and line
    taken: bool

    def forward(self, x: Tensor, condition: Tensor | None) -> Tensor:
        if self.training and bool(condition) != self.taken:
            raise CimcError(
                f"train mode branches at {self.name}, and the other way was captured",
                "check the inputs' values; if both ways are meant, write the branch with torch.where",
            )
        return x

    def details(self) -> list[str]:
        return [f"taken={self.taken}"]


@dataclass(eq=False, repr=False)
class TrainingSize(Passthrough):
    """Checks an input for which the model's train mode allows fewer sizes than its eval mode."""

    kind = "training_size"

    name: str
    spec: InputSpec

    def forward(self, x: Tensor, model_input: Tensor) -> Tensor:
        if self.training:
            try:
                self.spec.check(model_input.shape)
            except CimcError as error:
                raise CimcError(f"in train mode, {error.message}", error.hint) from None
        return x

    def details(self) -> list[str]:
        return [self.spec.pattern()]
