"""From a module and an example call to a graph."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils.flop_counter import FlopCounterMode

from cimc import limits
from cimc.capture import modes
from cimc.capture.functional import functional, tidy
from cimc.capture.guards import input_specs
from cimc.capture.recurrences import SplitRecurrences
from cimc.errors import CimcError, first_line
from cimc.hardware.target import Target
from cimc.ir.graph import Batch, Graph, samples_in
from cimc.ir.operators import arguments, base_name
from cimc.ir.signature import Constant, Signature, Tree
from cimc.ir.tracing import quiet_tracing, traced


@dataclass(frozen=True)
class Capture:
    graph: Graph
    signature: Signature
    example: Batch
    notes: list[str]


class _FlatCall(nn.Module):
    """The user's call, over flat tensors."""

    def __init__(self, model: nn.Module, positional: list[str], given: dict[str, Tree]) -> None:
        super().__init__()
        self.model, self.positional, self.given = model, positional, given

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.traced(tensors)[1]

    def traced(self, tensors: Sequence[Tensor]) -> tuple[Tree, tuple[Tensor, ...]]:
        remaining, outputs = iter(tensors), list[Tensor]()
        values = {name: tree.fill(remaining) for name, tree in self.given.items()}
        args = [values.pop(name) for name in self.positional]
        with SplitRecurrences():
            result = self.model(*args, **values)
        return Tree.of(result, outputs, "the model's output"), tuple(outputs)


def capture(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> Capture:
    """Capture a float32 copy of `module` in both modes, with every axis free that the model leaves free."""
    model = _float_copy(module)
    parameters = inspect.signature(model.forward).parameters
    positional = [name for name, each in parameters.items() if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    positional += [f"arg{index}" for index in range(len(positional), len(args))]
    found: list[Tensor] = []
    values = dict(zip(positional, args, strict=False)) | dict(kwargs)
    given = {name: Tree.of(value, found, f"the argument {name}") for name, value in values.items()}
    if not found:
        raise CimcError("the example inputs hold no tensor", "pass the tensors of one call of the model")
    call = _FlatCall(model, positional[: len(args)], given).eval()
    with FlopCounterMode(display=False) as counter:
        example, result = _working_example(call, [_plain(each) for each in found])
    macs = counter.get_total_flops() // 2 // samples_in(example)
    program = _exported(call, example)
    specs = input_specs(program, [each for name, tree in given.items() for each in tree.names(name)], example)
    program, notes = _with_training_mode(call, example, program)
    defaults = {
        name: Tree(kind="constant", value=each.default)
        for name, each in parameters.items()
        if name not in given and isinstance(each.default, Constant)
    }
    signature = Signature(
        positional=tuple(positional), arguments=given | defaults, result=result, inputs=specs, macs=macs
    )
    with quiet_tracing():
        return Capture(_graph_of(functional(program), target), signature, tuple(example), notes)


def check_size(module: nn.Module, subject: str) -> None:
    """With strides of 0, a small file holds tensors of any size, which the first copy would spell out."""
    tensors = *module.parameters(), *module.buffers(), *_attributes(module)
    limits.PARAMETERS.check(sum(each.numel() for each in tensors if not nn.parameter.is_lazy(each)), subject)


def _attributes(module: nn.Module) -> list[Tensor]:
    """The tensors that are neither parameters nor buffers."""
    return [each for part in module.modules() for each in vars(part).values() if isinstance(each, Tensor)]


def _plain(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _float_copy(module: nn.Module) -> nn.Module:
    check_size(module, "the model")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise CimcError("the model has lazy layers without weights", "call it once, or load its weights, first")
    # Pruning and weight_norm leave computed weights as attributes, which deepcopy refuses.
    model = copy.deepcopy(module, {id(each): each.detach().clone() for each in _attributes(module) if not each.is_leaf})
    model = model.to("cpu").float()
    for name, tensor in model.state_dict().items():
        # Masks are often buffers of -inf.
        if isinstance(tensor, Tensor) and (tensor.isnan().any() or (tensor.isinf().any() and "mask" not in name)):
            raise CimcError(
                f"{name} holds NaN or infinite values", "compile a checkpoint from before training diverged"
            )
    return model


@torch.no_grad()
def _working_example(call: _FlatCall, given: list[Tensor]) -> tuple[list[Tensor], Tree]:
    """A batch of one would freeze the batch size, so it is doubled where the model can take that."""
    doubled = [torch.cat([each, each]) if each.ndim > 1 and len(each) == 1 else each for each in given]
    examples = [doubled, given]
    if any(each.shape == (1,) for each in given) and all(each.shape[:1] in ((), (1,)) for each in given):
        # Such as one id a sample.
        examples.insert(0, [torch.cat([each, each]) if each.ndim else each for each in given])
    for example in examples:
        try:
            return example, call.traced([each.clone() for each in example])[0]
        except CimcError:
            raise
        except Exception as error:  # the user's code may raise anything
            failure = error
    shapes = " and ".join(str(list(each.shape)) for each in given)
    raise CimcError(
        f"the model does not run on an input of shape {shapes}: {first_line(failure)}",
        "give --input-shape, or example inputs, as the model takes them, with the batch first",
    ) from failure


def _exported(call: _FlatCall, example: list[Tensor]) -> ExportedProgram:
    free = [[axis for axis, size in enumerate(each.shape) if size > 1] for each in example]
    try:
        with quiet_tracing():
            program = traced(call, example, free)
    except Exception as error:
        hint = "a graph cannot branch on values or leave torch: use torch.where, or move that code out of forward"
        raise CimcError(f"the model cannot be captured{_blame(error)}: {first_line(error)}", hint) from error
    tidy(program.graph)
    return program


def _blame(error: Exception) -> str:
    """The innermost line of the user's own code."""
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    own = [
        each for each in frames if not re.match(r"(torch|cimc|contextlib)\b", each.frame.f_globals.get("__name__", ""))
    ]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _with_training_mode(
    call: _FlatCall, example: list[Tensor], program: ExportedProgram
) -> tuple[ExportedProgram, list[str]]:
    """The train capture where it adds only dropout and BatchNorm to the eval one; else the eval one and a note."""
    notes = []
    if any(base_name(node.target) in modes.DROPOUTS and node.args[1] and node.args[2] for node in program.graph.nodes):
        notes.append("the model drops values in eval mode too; the compiled model does so in train mode only")
    try:
        training = _exported(call.train(), example)
        difference = modes.first_difference(program.graph, training.graph)
        fault = f"differs from eval mode at {difference}" if difference else ""
    except CimcError:
        fault = "cannot be captured"
    if fault:
        notes.append(f"train mode {fault}; both modes use the eval graph, with its dropout and BatchNorm")
    chosen = program if fault else training
    modes.mark(chosen.graph, from_training=not fault)
    return chosen, notes


def _graph_of(program: ExportedProgram, target: Target) -> Graph:
    graph = Graph(target).eval()
    inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    state = program.state_dict | program.constants
    copies: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        if node.op == "output":
            kinds = (spec.kind for spec in program.graph_signature.output_specs)
            graph.fx.output(
                [copies[each] for each, kind in zip(node.args[0], kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
            )
        elif node.op == "placeholder" and inputs[node.name].kind == InputKind.USER_INPUT:
            copies[node] = graph.fx.placeholder(f"x{sum(each.op == 'placeholder' for each in copies.values())}")
        elif node.op == "placeholder":
            path = str(inputs[node.name].target)
            tensor = state[inputs[node.name].target]
            tensor = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
            copies[node] = graph.fx.create_node("get_attr", graph.add_tensor(_user_path(path), tensor))
            copies[node].meta = {"origin": _user_path(path)}
        else:
            copies[node] = graph.fx.node_copy(node, copies.__getitem__)
            path, kind = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
            copies[node].meta = {"origin": _user_path(path), "owner": str(kind)}
            if base_name(node.target) == "scaled_dot_product_attention" and arguments(node)["dropout_p"]:
                given = arguments(copies[node])
                copies[node].meta["dropout"] = given.pop("dropout_p")
                copies[node].args = tuple(given.pop(name) for name in ("query", "key", "value"))
                copies[node].kwargs = given
    graph.prune()
    return graph


def _user_path(path: str) -> str:
    return re.sub(r"^model\.?", "", path)
