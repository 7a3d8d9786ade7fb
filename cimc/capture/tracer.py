"""From a module and an example call to a graph."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cimc import limits
from cimc.capture.caching import CachingCall
from cimc.capture.conversion import graph_from
from cimc.capture.gradients import mark_stops
from cimc.capture.guards import input_specs
from cimc.capture.hugging_face import describe, make_capturable
from cimc.capture.modes import settle_chance
from cimc.capture.programs import FlatCall, eval_program
from cimc.capture.train_mode import add_train_mode
from cimc.errors import CimcError, first_line
from cimc.hardware.target import Target
from cimc.ir.graph import Batch, Graph, samples_in
from cimc.ir.signature import Constant, Signature, Tree


@dataclass(frozen=True)
class Capture:
    graph: Graph
    signature: Signature
    example: Batch
    notes: list[str]


def capture(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> Capture:
    """Capture a float32 copy of `module` in both modes, with every axis free that the model leaves free."""
    model = _float_copy(module)
    parameters = inspect.signature(model.forward).parameters
    positional = [
        name for name, parameter in parameters.items() if parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
    positional += [f"arg{index}" for index in range(len(positional), len(args))]
    found: list[Tensor] = []
    values = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if record := describe(module, model, values):
        left_to_the_call = {*record.label_names(), "use_cache"} & kwargs.keys()
        values = {name: value for name, value in values.items() if name not in left_to_the_call}
    given = {name: Tree.of(value, found, f"the argument {name}") for name, value in values.items()}
    if not found:
        raise CimcError("the example inputs hold no tensor", "pass the tensors of one call of the model")
    call = FlatCall(model, positional[: len(args)], given).eval()
    with _frozen(model), FlopCounterMode(display=False) as counter:
        example, result = _working_example(call, [_plain(tensor) for tensor in found])
    defaults = {
        name: Tree(kind="constant", value=parameter.default)
        for name, parameter in parameters.items()
        if name not in given and isinstance(parameter.default, Constant)
    }
    signature = Signature(
        positional=tuple(positional),
        arguments=given | defaults,
        result=result,
        inputs=(),
        macs=counter.get_total_flops() // 2 // samples_in(example),
        hugging_face=record,
    )
    if not (record and record.generation_config):
        return _traced(call, example, signature, target)
    try:
        caching = CachingCall(call, record, example)
        captured = _traced(caching, caching.traced_example(), signature, target)
        specs = caching.finish(captured.graph, captured.signature)
        return replace(captured, signature=captured.signature.model_copy(update={"inputs": specs}), example=(*example,))
    except CimcError as error:
        captured = _traced(call, example, signature, target)
        captured.notes.append(f"the model generates without a key-value cache: {error.message}")
        return captured


def _traced(call: FlatCall, example: list[Tensor], signature: Signature, target: Target) -> Capture:
    """Both modes of a call. The signature gains what tracing finds out."""
    program = eval_program(call, example)
    signature = signature.model_copy(update={"inputs": input_specs(program.exported, call.names(), example)})
    graph = graph_from(program.exported, target)
    notes = settle_chance(graph)
    training_result = add_train_mode(graph, signature, call, example, program.free, notes)
    mark_stops(graph)
    return Capture(graph, signature.model_copy(update={"training_result": training_result}), tuple(example), notes)


def check_size(module: nn.Module, subject: str) -> None:
    """With strides of 0, a small file holds tensors of any size, which the first copy would spell out."""
    tensors = *module.parameters(), *module.buffers(), *_attributes(module)
    limits.PARAMETERS.check(sum(tensor.numel() for tensor in tensors if not nn.parameter.is_lazy(tensor)), subject)


def _attributes(module: nn.Module) -> list[Tensor]:
    """The tensors that are neither parameters nor buffers."""
    return [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]


def _plain(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def copy_of(module: nn.Module) -> nn.Module:
    """Pruning and weight_norm leave computed weights as attributes, which deepcopy alone refuses."""
    computed = {id(tensor): tensor.detach().clone() for tensor in _attributes(module) if not tensor.is_leaf}
    return copy.deepcopy(module, computed)


def _float_copy(module: nn.Module) -> nn.Module:
    check_size(module, "the model")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise CimcError("the model has lazy layers without weights", "call it once, or load its weights, first")
    model = copy_of(module).to("cpu").float()
    make_capturable(model)
    for norm in model.modules():
        # A cumulative average cannot be traced, and after a long training would not follow the chip's errors.
        if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.momentum is None:
            norm.momentum = 0.1
    for name, tensor in model.state_dict().items():
        # Masks are often buffers of -inf.
        if isinstance(tensor, Tensor) and (tensor.isnan().any() or (tensor.isinf().any() and "mask" not in name)):
            raise CimcError(
                f"{name} holds NaN or infinite values", "compile a checkpoint from before training diverged"
            )
    return model


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Without gradients, torch's counter fails on a view of a trainable parameter that is passed to a module."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    yield
    for parameter in trainable:
        parameter.requires_grad_(True)


@torch.no_grad()
def _working_example(call: FlatCall, given: list[Tensor]) -> tuple[list[Tensor], Tree]:
    """A batch of one would freeze the batch size, so it is doubled where the model can take that."""
    doubled = [torch.cat([x, x]) if x.ndim > 1 and len(x) == 1 else x for x in given]
    examples = [doubled, given]
    if any(x.shape == (1,) for x in given) and all(x.shape[:1] in ((), (1,)) for x in given):
        # Such as one id a sample.
        examples.insert(0, [torch.cat([x, x]) if x.ndim else x for x in given])
    for example in examples:
        try:
            return example, call(*(tensor.clone() for tensor in example))[0]
        except CimcError:
            raise
        except Exception as error:  # the user's code may raise anything
            failure = error
    shapes = " and ".join(str(list(tensor.shape)) for tensor in given)
    raise CimcError(
        f"the model does not run on an input of shape {shapes}: {first_line(failure)}",
        "give --input-shape, or example inputs, as the model takes them, with the batch first",
    ) from failure
