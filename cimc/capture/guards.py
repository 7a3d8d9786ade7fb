"""The input sizes for which a capture holds."""

from pathlib import Path

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from cimc.inputs.specs import InputSpec

_TORCH = str(Path(torch.__file__).parent)
_LAYERS = str(Path(torch.nn.__file__).parent)


def input_specs(program: ExportedProgram, names: list[str], example: list[Tensor]) -> tuple[InputSpec, ...]:
    """An axis is free unless the model fixes it, or its own code branches on it by more than a bound.

    Torch's operators add guards of their own, on contiguity and on sizes of 1, which do not change the graph.
    Those of its layers count where they say that a size has become a plain number.
    """
    user_inputs = set(program.graph_signature.user_inputs)
    traced = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs]
    symbolic = [size for tensor in traced for size in tensor.shape if isinstance(size, torch.SymInt)]
    bounded: set[sympy.Symbol] = set()
    pinned: set[sympy.Symbol] = set()
    for guard in symbolic[0].node.shape_env.guards if symbolic else ():
        place = str(guard.sloc.framework_loc)
        fixes_a_size = _LAYERS in place and isinstance(guard.expr, sympy.Eq) and guard.expr.rhs.is_Integer
        if _TORCH in place and not fixes_a_size:
            continue
        condition = symbolic[0].node.shape_env.simplify(guard.expr)
        is_bound = isinstance(condition, sympy.Rel) and not isinstance(condition, sympy.Eq | sympy.Ne)
        is_bound = is_bound and all(side.is_Atom for side in condition.args) and len(condition.free_symbols) == 1
        (bounded if is_bound else pinned).update(condition.free_symbols)
    specs = []
    for name, given, tensor in zip(names, example, traced, strict=True):
        free = {}
        for axis, size in enumerate(tensor.shape):
            symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
            if symbols and not symbols & pinned:
                bounds = size.node.shape_env.bound_sympy(size.node.expr)
                greatest = int(bounds.upper) if bounds.upper.is_Integer and bounds.upper < 2**31 else None
                free[axis] = (int(bounds.lower) if symbols & bounded else 1, greatest)
        dtype = str(given.dtype).removeprefix("torch.")
        specs.append(InputSpec(name=name, dtype=dtype, shape=tuple(given.shape), free=free))
    return tuple(specs)
