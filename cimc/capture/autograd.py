"""While a model is traced, puts into the graph what it tells autograd: `no_grad`, and the `backward` of a Function."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from cimc.capture.markers import INCOMING, NO_GRADIENT, WITH_GRADIENT

_NEEDS_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class _Context(FunctionCtx):
    """The `ctx` of a Function whose two passes are traced one after the other."""

    to_save: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


class AutogradRecorder(TorchFunctionMode):
    """A tensor that was made without gradients gets a marker where code with gradients first reads it.

    Attributes:
        functions: the names of the Functions that the model applied.
        lost: what the graph does not carry, each as a cause and a hint.
    """

    def __init__(self, trace_backward: bool) -> None:
        super().__init__()
        self.trace_backward = trace_backward
        self.functions: list[str] = []
        self.lost: list[tuple[str, str]] = []
        self._without_gradient = WeakIdKeyDictionary()  # to the tensor's marked copy, once there is one
        self._in_function = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        thread, original = threading.get_ident(), vars(torch._C._FunctionBase)["apply"]

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(function, *args, **kwargs)
            return self._apply(function, args, kwargs)

        # Tensors made in inference mode cannot be traced, and to the gradient it is the same as no_grad.
        with (
            patch.object(_SingleLevelFunction, "apply", classmethod(apply)),
            patch.object(torch._C, "_InferenceMode", lambda on: torch.no_grad() if on else torch.enable_grad()),
            self,
        ):
            yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():  # the markers take the place of torch's own record
                return func(*args)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise NotImplementedError("it assigns to a tensor's data")
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        if func is Tensor.register_hook:
            self.lost.append(("forward puts a hook on a tensor's gradient", "use an autograd.Function in its place"))
            return None
        if func in _NEEDS_AUTOGRAD and self._in_function:
            raise NotImplementedError("it runs autograd itself")
        args, kwargs = tree_map_only(Tensor, self.as_read, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not torch.is_grad_enabled():
            self._note_results(func, result, tree_leaves((args, kwargs)))
        return result

    def as_read(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for `tensor` from here on."""
        if tensor not in self._without_gradient:
            return tensor
        if self._without_gradient[tensor] is None and torch.is_grad_enabled():
            del self._without_gradient[tensor]  # the marker itself reads the tensor as it is
            self._without_gradient[tensor] = NO_GRADIENT(tensor)
        marked = self._without_gradient[tensor]
        return tensor if marked is None else marked

    def _note_results(self, func: Callable[..., Any], result: Any, inputs: list[Any]) -> None:
        for tensor in filter(_is_float, tree_leaves(result)):
            if not any(tensor is source for source in inputs):
                self._without_gradient[tensor] = None
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and result is inputs[0])
        if in_place and not self._in_function and inputs[0] not in self._without_gradient and inputs[0].requires_grad:
            cause = f"forward changes a tensor by {name} under no_grad, which autograd does not see"
            self.lost.append((cause, "write it as x + (changed - x).detach()"))

    def _apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is CheckpointFunction:  # it saves memory, and leaves the gradient as it is
            return args[0](*args[2:])
        args = tuple(self.as_read(arg) if isinstance(arg, Tensor) else arg for arg in args)
        context, needed = _Context(), torch.is_grad_enabled()
        context.needs_input_grad = tuple(needed and _is_float(arg) for arg in args)
        with self._inside_function():
            if function.setup_context is _SingleLevelFunction.setup_context:
                result = function.forward(context, *args, **kwargs)
            else:
                result = function.forward(*args, **kwargs)
                function.setup_context(context, args, result)
        if not any(context.needs_input_grad):
            return result
        self.functions.append(function.__name__)
        if not self.trace_backward:
            cause = f"the backward of {function.__name__} cannot be captured"
            self.lost.append((cause, "write it with torch operators alone, and without branches on values"))
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        results = self._with_gradient(function, context, args, results)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _with_gradient(self, function: Any, context: _Context, args: tuple[Any, ...], results: list[Any]) -> list[Any]:
        places = [
            place
            for place, result in enumerate(results)
            if _is_float(result) and not any(result is fixed for fixed in context.non_differentiable)
        ]
        if not places:
            return results
        with self._inside_function():
            given = [torch.zeros_like(result) if isinstance(result, Tensor) else None for result in results]
            for place in places:
                given[place] = INCOMING(results[place])
            # A backward may change its gradients in place.
            returned = function.backward(
                context, *(gradient if gradient is None else gradient.clone() for gradient in given)
            )
            returned = returned if isinstance(returned, tuple) else (returned,)
            pairs = [pair for pair in zip(args, returned, strict=False) if all(map(_is_float, pair))]
            marked = WITH_GRADIENT(
                [results[place] for place in places],
                [source for source, _ in pairs],
                [given[place] for place in places],
                [gradient for _, gradient in pairs],
                function.__name__,
            )
        for place, result in zip(places, marked, strict=True):
            results[place] = result
            del self._without_gradient[result]
        return results

    @contextmanager
    def _inside_function(self) -> Iterator[None]:
        before, self._in_function = self._in_function, True
        try:
            with torch.no_grad():
                yield
        finally:
            self._in_function = before


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
