"""The training loss: the task's own, mixed with distillation from the float model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cimc.errors import CimcError
from cimc.ir.graph import Batch
from cimc.ir.model import CompiledModel
from cimc.ops.devices import sent_to
from cimc.training.metrics import by_class, like, main_output
from cimc.training.recipe import Recipe

UserLoss = Callable[[Any, Tensor | None], Tensor]  # from the model's output, in its own structure, and the labels


def widened(outputs: Sequence[Tensor]) -> list[Tensor]:
    """In float32, whatever autocast made of them."""
    return [each.float() if each.is_floating_point() else each for each in outputs]


@dataclass(frozen=True)
class Objective:
    model: CompiledModel
    recipe: Recipe
    own: UserLoss | None = None

    def teacher(self, batch: Batch, labels: Tensor | None) -> list[Tensor] | None:
        """The float model's outputs, where the loss has a use for them."""
        if not self.recipe.distillation.weight and labels is not None:
            return None
        with torch.no_grad():
            return widened(self.model.reference(*batch))

    def __call__(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor] | None) -> Tensor:
        weight = 0 if teacher is None else self.recipe.distillation.weight if labels is not None or self.own else 1
        loss = (1 - weight) * self._task(outputs, labels) if weight < 1 else 0
        return loss + weight * self._distilled(outputs, labels, teacher) if weight and teacher else loss  # type: ignore[return-value]

    def _task(self, outputs: Sequence[Tensor], labels: Tensor | None) -> Tensor:
        if self.own:
            return self.own(
                self.model.signature.result.fill(iter(outputs)),
                None if labels is None else sent_to(outputs[0].device, labels),
            )
        if labels is None:
            raise CimcError("the data has no labels to train the float model on", "add labels, or skip the float stage")
        output, kind = main_output(outputs), self.recipe.loss
        if kind == "cross-entropy" and labels.is_floating_point():
            return functional.cross_entropy(output, like(output, labels))
        if kind == "cross-entropy" or (kind == "auto" and not labels.is_floating_point()):
            return functional.cross_entropy(by_class(output, labels), sent_to(output.device, labels).long())
        return (functional.l1_loss if kind == "l1" else functional.mse_loss)(output, like(output, labels))

    def _distilled(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> Tensor:
        """Softened class scores where the labels are classes. Any other output is matched as it is."""
        ours, theirs = main_output(outputs), main_output(teacher)
        if labels is None or labels.is_floating_point() or self.own or self.recipe.loss in ("mse", "l1"):
            pairs = [(one, other) for one, other in zip(outputs, teacher, strict=True) if one.is_floating_point()]
            return torch.stack([functional.mse_loss(*pair) for pair in pairs]).sum()
        temperature = self.recipe.distillation.temperature
        ours, theirs = (functional.log_softmax(by_class(each, labels) / temperature, 1) for each in (ours, theirs))
        return functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1).mean() * temperature**2
