"""A whole model as it was, to go back to."""

import copy
from typing import Any

from torch import Tensor

from cimc.ir.model import CompiledModel


class Snapshot:
    """Holds what a state dict does not: the structure, every setting, the provenance and the float model.

    Going back keeps the very modules and parameters, so the user's references and optimizers stay valid.
    """

    def __init__(self, model: CompiledModel) -> None:
        modules = [*model.modules(), *model.reference.modules()]
        tensors = [tensor for root in (model, model.reference) for tensor in (*root.parameters(), *root.buffers())]
        hooks = [value for module in modules for name, value in vars(module).items() if name.endswith("_hooks")]
        not_copied: dict[int, Any] = {
            id(thing): thing for thing in (*modules, *tensors, *hooks, model.backend, model.passes)
        }
        self._attributes = [(module, copy.deepcopy(module.__getstate__(), not_copied)) for module in modules]
        self._values: list[tuple[Tensor, Tensor]] = [
            (tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors
        ]

    def restore(self) -> None:
        for module, attributes in self._attributes:
            module.__setstate__(attributes)
        for tensor, value in self._values:
            tensor.data = value.to(tensor.device, copy=True)
