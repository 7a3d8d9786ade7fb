"""One mode of a model, as torch exports it."""

import inspect
import random
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from cimc.capture import modes
from cimc.capture.autograd import AutogradRecorder
from cimc.capture.branches import Branches, own_line
from cimc.capture.functional import IN_PARTS, tidy
from cimc.capture.guards import Axes, AxesPinned, PinWatch
from cimc.capture.stand_ins import stand_ins
from cimc.errors import CimcError, first_line
from cimc.ir.signature import Tree
from cimc.ir.tracing import quiet_tracing, traced


class FlatCall(nn.Module):
    """The user's call, over flat tensors. It takes the backward hooks off `model`, since they cannot be traced."""

    def __init__(self, model: nn.Module, positional: list[str], given: dict[str, Tree]) -> None:
        super().__init__()
        self.model, self.positional, self.given = model, positional, given
        self.hooked: list[str] = []  # the modules that had one
        for name, part in model.named_modules():
            if part._backward_hooks or part._backward_pre_hooks:
                self.hooked.append(name or "the model")
                part._backward_hooks, part._backward_pre_hooks = OrderedDict(), OrderedDict()

    def forward(self, *tensors: Tensor) -> tuple[Tree, list[Tensor]]:
        """The output's structure, and its tensors."""
        remaining, outputs = iter(tensors), list[Tensor]()
        values = {name: tree.fill(remaining) for name, tree in self.given.items()}
        return Tree.of(self.called(values), outputs, "the model's output"), outputs

    def called(self, values: dict[str, Any]) -> Any:
        """The model's result for its arguments by name."""
        args = [values.pop(name) for name in self.positional]
        with stand_ins():
            return self.model(*args, **values)

    def names(self) -> list[str]:
        """One for each tensor."""
        return [leaf for name, tree in self.given.items() for leaf in tree.names(name)]


@dataclass
class Program:
    """The program returns the model's outputs, and then the condition of each branch."""

    exported: ExportedProgram
    free: Axes  # those that the trace began with as symbols
    result: Tree
    branches: list[tuple[str, bool]]  # the place of each, and the way that was traced
    lost_gradients: list[tuple[str, str]]  # a cause and a hint for each thing that the gradients lack
    drew_outside_torch: bool  # whether the call took random numbers from Python or NumPy


@dataclass
class _Findings:
    """An object of its own, since torch undoes what a traced call does to a module's attributes."""

    autograd: AutogradRecorder
    branches: Branches | None
    training: bool
    result: Tree | None = None
    drew_outside_torch: bool = False


class _Recorded(nn.Module):
    def __init__(self, call: FlatCall, findings: _Findings) -> None:
        super().__init__()
        self.model, self.run, self.findings = call.model, call.forward, findings

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        findings, before = self.findings, _random_states()
        findings.autograd.lost.clear()
        branches = findings.branches.traced if findings.branches else []
        branches.clear()
        watch = nullcontext() if findings.training else PinWatch(tensors)
        with findings.autograd.recording(), findings.branches or nullcontext(), watch:
            findings.result, outputs = self.run(*tensors)
            outputs = [findings.autograd.as_read(output) for output in outputs]
        findings.drew_outside_torch = _random_states() != before
        return *outputs, *(condition for _, _, condition in branches)


def _random_states() -> tuple[object, ...]:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def eval_program(call: FlatCall, example: Sequence[Tensor]) -> Program:
    """It starts with every axis free, and starts again without those that the model pins."""
    free = [[axis for axis, size in enumerate(tensor.shape) if size > 1] for tensor in example]
    while True:
        try:
            return _program(call.eval(), example, free, None)
        except AxesPinned as pinned:
            free = pinned.free


def training_program(call: FlatCall, example: Sequence[Tensor], free: Axes) -> Program:
    """Unlike eval mode, which is deployed, train mode may branch on values: the compiled model checks the way.

    `free` is that of eval mode's program, so that what the two modes share comes out as the same nodes.
    """
    try:
        return _program(call.train(), example, free, None)
    except CimcError:
        branches = _branches_taken(call, example)
        if not branches.ways:
            raise
        return _program(call, example, free, branches)


@torch.no_grad()
def _branches_taken(call: FlatCall, example: Sequence[Tensor]) -> Branches:
    branches, state = Branches(), {tensor: tensor.clone() for tensor in call.state_dict(keep_vars=True).values()}
    try:
        with branches:
            call(*(tensor.clone() for tensor in example))
    except Exception as error:  # the user's code may raise anything
        raise CimcError(f"the model does not run{_blame(error)}: {first_line(error)}", "mend its train mode") from error
    finally:
        for tensor, before in state.items():
            tensor.copy_(before)
    branches.tracing = True
    return branches


def _program(call: FlatCall, example: Sequence[Tensor], free: Axes, branches: Branches | None) -> Program:
    findings = _Findings(AutogradRecorder(trace_backward=True), branches, call.training)
    try:
        exported = _exported(_Recorded(call, findings), example, free)
    except CimcError:
        if not findings.autograd.functions:
            raise
        findings = _Findings(AutogradRecorder(trace_backward=False), branches, call.training)
        exported = _exported(_Recorded(call, findings), example, free)
    modes.mark(exported.graph, call.training)
    result: Tree = findings.result  # type: ignore[assignment]
    taken = [(place, way) for place, way, _ in branches.traced] if branches else []
    return Program(exported, free, result, taken, findings.autograd.lost, findings.drew_outside_torch)


def _exported(module: nn.Module, example: Sequence[Tensor], free: Axes) -> ExportedProgram:
    try:
        with quiet_tracing():
            program = traced(module, example, free)
    except Exception as error:
        hint = f"a graph cannot branch on values or leave torch: use torch.where, or {IN_PARTS}"
        raise CimcError(f"the model cannot be captured{_blame(error)}: {first_line(error)}", hint) from error
    tidy(program.graph)
    return program


def _blame(error: Exception) -> str:
    line = own_line(inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else [])
    return f" at {line}" if line else ""
