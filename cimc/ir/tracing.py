"""The setting in which torch traces a model, for capture and for ONNX export."""

import gc
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import config as fx_config


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Silence the tracers, whose warnings are about their own insides, and keep attention's projections visible."""
    fast = torch.backends.mha.get_fastpath_enabled()
    silenced = logging.root.manager.disable
    torch.backends.mha.set_fastpath_enabled(False)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), _without_overhead():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        logging.disable(silenced)


@contextmanager
def _without_overhead() -> Iterator[None]:
    """Spare a trace the stack of each node, which cimc drops, and the garbage collector's sweeps.

    A trace makes millions of small objects and no real tensors, and each sweep visits all that torch has imported.
    """
    collecting, without_stacks = gc.isenabled(), getattr(fx_config, "do_not_emit_stack_traces", False)
    gc.disable()
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = without_stacks
        if collecting:
            gc.enable()


def traced(module: nn.Module, example: Sequence[Tensor], free: Sequence[Collection[int]]) -> ExportedProgram:
    """The module as torch exports it, with the `free` axes of each input left free where the module allows."""

    def export(axes: Sequence[Collection[int]]) -> ExportedProgram:
        shapes = tuple(dict.fromkeys(each, Dim.AUTO) for each in axes)
        return torch.export.export(module, tuple(each.clone() for each in example), dynamic_shapes=(shapes,))

    try:
        return export(free)
    except NotImplementedError:
        # torch cannot solve for a size that is rounded down twice and then flattened, which all but fixes it anyway.
        return export([{0} & set(each) for each in free])
