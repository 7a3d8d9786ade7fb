"""The training loss: the task's own, mixed with distillation from the float model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cimc.capture.gradients import check_trainable
from cimc.data.batches import Data
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph
from cimc.ir.model import CompiledModel
from cimc.ir.subgraphs import training_parts_running
from cimc.ops.devices import sent_to
from cimc.ops.rescale import with_gradient
from cimc.training.labels import Wanted
from cimc.training.metrics import choose_metric
from cimc.training.recipe import Recipe

UserLoss = Callable[[Any, Tensor | None], Tensor]  # from the model's output, in its own structure, and the labels

_LEAST_MISMATCH = 1e-4  # blocks that are nearer to float than this have little left to say

WANTED: dict[str, Wanted] = {"auto": "auto", "cross-entropy": "classes", "mse": "values", "l1": "values"}


def widened(outputs: Sequence[Tensor]) -> list[Tensor]:
    """In float32, whatever autocast made of them."""
    return [output.float() if output.is_floating_point() else output for output in outputs]


class Objective:
    def __init__(self, model: CompiledModel, data: Data, recipe: Recipe, user_loss: UserLoss | None = None) -> None:
        check_trainable(model.graph)
        self.model, self.recipe, self.user_loss = model, recipe, user_loss
        # The labels of a user's own loss may mean anything.
        self.metric = None if user_loss else choose_metric(model, data, WANTED[recipe.loss])

    def teacher(self, batch: Batch, labels: Tensor | None, **hooks: Any) -> list[Tensor] | None:
        """The float model's outputs, where the loss has a use for them. `hooks` are those of `Graph.run_nodes`."""
        if not self.recipe.distillation.weight and labels is not None:
            return None
        with torch.no_grad():
            return widened(self.model.reference(*batch, **hooks))

    def outputs(self, graph: Graph, batch: Batch, **hooks: Any) -> tuple[list[Tensor], list[Tensor] | None]:
        """The graph's outputs; and for the user's own loss those of train mode, where the model has others there."""
        if not (self.user_loss and self.model.signature.training_result):
            return widened(graph(*batch, **hooks)), None
        with training_parts_running(graph):
            outputs, own_outputs = graph.with_training_outputs(*batch, **hooks)
        return widened(outputs), widened(own_outputs)

    def __call__(
        self,
        outputs: Sequence[Tensor],
        labels: Tensor | None,
        teacher: Sequence[Tensor] | None,
        own_outputs: Sequence[Tensor] | None = None,
        mismatch: Tensor | None = None,
    ) -> Tensor:
        """The blocks' `mismatch` adds only to the gradient, by its relative change, so that no unit matters."""
        weight = self.recipe.distillation.weight if labels is not None or self.user_loss else 1
        if teacher is None or weight == 0:
            return self._task(own_outputs or outputs, labels)
        distilled = self._distilled(outputs, labels, teacher)
        if mismatch is not None:
            strength = self.recipe.distillation.blocks * distilled.detach()
            distilled = with_gradient(distilled.detach(), distilled + strength * (mismatch + _LEAST_MISMATCH).log())
        if weight == 1:
            return distilled
        return (1 - weight) * self._task(own_outputs or outputs, labels) + weight * distilled

    def _task(self, outputs: Sequence[Tensor], labels: Tensor | None) -> Tensor:
        device = outputs[0].device
        if self.user_loss:
            result = (self.model.signature.training_result or self.model.signature.result).fill(iter(outputs))
            return _checked(self.user_loss(result, None if labels is None else sent_to(device, labels)))
        if labels is None or self.metric is None:
            raise CimcError("the data has no labels to train the float model on", "add labels, or skip the float stage")
        reading = self.metric.reading
        if reading.kind == "values":
            return (functional.l1_loss if self.recipe.loss == "l1" else functional.mse_loss)(
                *reading.values(outputs, labels)
            )
        wanted = (reading.shares if reading.kind == "shares" else reading.classes)(outputs, labels)
        return functional.cross_entropy(reading.scores(outputs), sent_to(device, wanted))

    def _distilled(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> Tensor:
        """Softened class scores where the labels are classes. Any other output is matched as it is."""
        errors = {
            index: functional.mse_loss(ours, theirs)
            for index, (ours, theirs) in enumerate(zip(outputs, teacher, strict=True))
            if ours.is_floating_point()
        }
        if labels is None or self.metric is None or self.metric.reading.kind == "values":
            return torch.stack(list(errors.values())).sum()
        reading, temperature = self.metric.reading, self.recipe.distillation.temperature
        ours, theirs = (functional.log_softmax(reading.scores(side) / temperature, 1) for side in (outputs, teacher))
        loss = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2
        for index in errors.keys() - {reading.output}:  # relative, so that no output's unit drowns the classes
            loss = loss + errors[index] / teacher[index].square().mean().clamp(min=1e-12)
        return loss


def _checked(loss: Any) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and (loss.requires_grad or not torch.is_grad_enabled())):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise CimcError(
            f"the loss function returned {found}, which cannot be trained on",
            "return one number as a tensor, without .item() or .detach()",
        )
    return loss.reshape(())
