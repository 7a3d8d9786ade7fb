"""The modules of a TorchScript file as torch modules, with the same names for their parts."""

import ast
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from cimc.errors import CimcError
from cimc.frontend.export_graph import Unsupported
from cimc.frontend.torchscript.archive import Code, Stored
from cimc.frontend.torchscript.functions import Number
from cimc.frontend.torchscript.interpreter import Instance, Interpreter, Scripted


@dataclass(frozen=True)
class _Own:
    """Stands for a module's tensor or submodule, which a capture or a copy replaces."""

    name: str


class ScriptModule(nn.Module, Scripted):
    def __init__(self, code: Code, class_name: str) -> None:
        super().__init__()
        self._code, self.class_name = code, class_name
        self._attributes: dict[str, Any] = {}

    def attribute(self, name: str) -> Any:
        if name == "training":
            return self.training
        if name not in self._attributes:
            return self._code.class_value(self.class_name, name)
        return tree_map_only(_Own, lambda own: getattr(self, own.name), self._attributes[name])

    def forward(self, interpreter: Interpreter, method: ast.FunctionDef, /, *args: Any, **kwargs: Any) -> Any:
        return interpreter.run(method, self, *args, **kwargs)


class ModuleBuilder:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._parameters: dict[Tensor, nn.Parameter] = {}

    def model(self, stored: Stored, constants: tuple[Any, ...]) -> ScriptModule:
        """The whole model, whose `forward` has the file's arguments."""
        if not (method := self._code.method(stored.class_name, "forward")):
            raise Unsupported("a module without a forward")

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            interpreter = Interpreter(self._code, self, self.constants, self.training)
            try:
                result = interpreter.run(method, self, *args, **kwargs)
            except Unsupported as error:
                raise refusal("the TorchScript file", error) from None
            return tree_map_only(Number, Number.tensor, result)

        forward.__signature__ = _signature(method)  # type: ignore[attr-defined]
        model = self._module(stored, {"forward": forward})
        holder = ScriptModule(self._code, "CONSTANTS")
        numbers = [Number(each.item()) if isinstance(each, Tensor) and not each.ndim else each for each in constants]
        self._fill(holder, {f"c{index}": value for index, value in enumerate(numbers)}, [], [])
        model.add_module("constants", holder)
        return model

    def _module(self, stored: Stored, members: dict[str, Any]) -> ScriptModule:
        # The class's name tells a later pass that this is, say, a Linear, whose path names the layer.
        module = type(stored.class_name.rpartition(".")[2], (ScriptModule,), members)(self._code, stored.class_name)
        parameters, buffers = (
            self._code.class_value(stored.class_name, key) for key in ("__parameters__", "__buffers__")
        )
        self._fill(module, _state_of(stored), parameters, buffers)
        return module

    def _fill(self, module: ScriptModule, state: dict[str, Any], parameters: list[str], buffers: list[str]) -> None:
        keys: dict[Any, _Own] = {}  # a recurrent layer has its parameters in a list too

        def adopt(name: str, value: Tensor | Stored) -> Any:
            if isinstance(value, Stored) and self._code.base(value.class_name) != "Module":
                return Instance(value.class_name, _state_of(value))
            if value not in keys:
                key = name
                while hasattr(module, key) or key == "constants":
                    key += "_"
                if isinstance(value, Stored):
                    module.add_module(key, self._module(value, {}))
                elif name in parameters:
                    parameter = self._parameters.setdefault(value, nn.Parameter(value.detach(), value.requires_grad))
                    module.register_parameter(key, parameter)
                else:
                    module.register_buffer(key, value.detach(), persistent=name in buffers)
                keys[value] = _Own(key)
            return keys[value]

        for name in sorted(state, key=lambda name: name not in parameters):
            module._attributes[name] = tree_map_only((Tensor, Stored), partial(adopt, name), state[name])


def _state_of(stored: Stored) -> dict[str, Any]:
    if not isinstance(stored.state, dict):
        raise Unsupported(f"a {stored.class_name.rpartition('.')[2]} that restores its state by code of its own")
    return stored.state


def _signature(method: ast.FunctionDef) -> inspect.Signature:
    """A default that is no plain value shows as None."""
    names, given = [parameter.arg for parameter in method.args.args], method.args.defaults
    defaults = [default.value if isinstance(default, ast.Constant) else None for default in given]
    pairs = zip(names, [inspect.Parameter.empty] * (len(names) - len(given)) + defaults, strict=True)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind, default=default) for name, default in pairs])


def refusal(subject: object, error: Unsupported) -> CimcError:
    return CimcError(
        f"{subject} holds {error}, which cimc does not load",
        "trace or script the float model, without that part; or pass its state dict, with --code and --arch",
    )
