"""The input sizes for which a capture holds."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from cimc.inputs.specs import InputSpec

_TORCH = str(Path(torch.__file__).parent)
_LAYERS = str(Path(torch.nn.__file__).parent)

Axes = list[list[int]]  # some of each input's


class AxesPinned(BaseException):
    """Ends a trace that should start again with only the axes `free`. The model's code must not catch it."""

    def __init__(self, free: Axes) -> None:
        super().__init__()
        self.free = free


class PinWatch(TorchFunctionMode):
    """Raises `AxesPinned` as soon as the traced code has branched on a size of `inputs` in a way that pins it.

    Such an axis cannot stay free, but torch would go on with its symbol. Where sizes are divided and padded again and
    again, as for the windows of a Swin transformer, that takes minutes.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.shapes, self.shape_env = [tuple(tensor.shape) for tensor in inputs], _shape_env(inputs)
        self.guards_seen = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.shape_env and (guards := self.shape_env.guards[self.guards_seen :]):
            self.guards_seen += len(guards)
            _, pinned = _restricted(self.shape_env, guards)
            if any(_symbols(size) & pinned for shape in self.shapes for size in shape):
                raise AxesPinned([_free_axes(shape, pinned) for shape in self.shapes])
        return func(*args, **(kwargs or {}))


def input_specs(program: ExportedProgram, names: list[str], example: list[Tensor]) -> tuple[InputSpec, ...]:
    """An axis is free unless the model fixes it, or its own code branches on it by more than a bound."""
    user_inputs = set(program.graph_signature.user_inputs)
    traced = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs]
    shape_env = _shape_env(traced)
    bounded, pinned = _restricted(shape_env, shape_env.guards if shape_env else ())
    specs = []
    for name, given, tensor in zip(names, example, traced, strict=True):
        free = {}
        for axis in _free_axes(tensor.shape, pinned):
            size = tensor.shape[axis]
            bounds = shape_env.bound_sympy(size.node.expr)
            greatest = int(bounds.upper) if bounds.upper.is_Integer and bounds.upper < 2**31 else None
            free[axis] = (int(bounds.lower) if _symbols(size) & bounded else 1, greatest)
        dtype = str(given.dtype).removeprefix("torch.")
        specs.append(InputSpec(name=name, dtype=dtype, shape=tuple(given.shape), free=free))
    return tuple(specs)


def _restricted(shape_env: Any, guards: Iterable[Any]) -> tuple[set[sympy.Symbol], set[sympy.Symbol]]:
    """The symbols that these guards bound, and those that they pin.

    Torch's operators add guards of their own, on contiguity and on sizes of 1, which do not change the graph.
    Those of its layers count where they say that a size has become a plain number.
    """
    bounded: set[sympy.Symbol] = set()
    pinned: set[sympy.Symbol] = set()
    for guard in guards:
        place = str(guard.sloc.framework_loc)
        fixes_a_size = _LAYERS in place and isinstance(guard.expr, sympy.Eq) and guard.expr.rhs.is_Integer
        if _TORCH in place and not fixes_a_size:
            continue
        condition = shape_env.simplify(guard.expr)
        is_bound = isinstance(condition, sympy.Rel) and not isinstance(condition, sympy.Eq | sympy.Ne)
        is_bound = is_bound and all(side.is_Atom for side in condition.args) and len(condition.free_symbols) == 1
        (bounded if is_bound else pinned).update(condition.free_symbols)
    return bounded, pinned


def _shape_env(tensors: Sequence[Tensor]) -> Any:
    """What torch knows of traced tensors' sizes; None where all are plain numbers."""
    sizes: Iterable[Any] = (size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt))
    return next((size.node.shape_env for size in sizes), None)


def _symbols(size: Any) -> set[sympy.Symbol]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def _free_axes(shape: Sequence[Any], pinned: set[sympy.Symbol]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if _symbols(size) and not _symbols(size) & pinned]
