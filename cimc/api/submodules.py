"""Compiling some submodules of a model whose other code cannot be captured."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cimc.api import compiler
from cimc.backends.registry import TargetLike, find_backend
from cimc.capture.tracer import copy_of
from cimc.data.batches import Data, first_of
from cimc.data.sample_sets import data_before_capture
from cimc.data.submodule_calls import Caller, call_as_compile_does, recorded_calls, shuffled_items
from cimc.errors import CimcError, first_line, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops.randomness import own_randomness


def compile_submodules(
    module: nn.Module,
    names: str | Sequence[str] | Mapping[str, Mapping[str, Any]],
    target: TargetLike,
    data: Data,
    *,
    call: Caller = call_as_compile_does,
    seed: int = 0,
    **options: Any,
) -> nn.Module:
    """A copy of a model in which the named submodules are compiled. All else stays the model's own Python code.

    Args:
        module: The float model. It is left untouched.
        names: Submodules, as `named_modules` calls them, or patterns such as "blocks.*". A dict gives each its own
            options, as in `{"backbone": {}, "head": {"weight_bits": 8}}`.
        target: As for `cimc.compile`. Each submodule is mapped, and held to any budget, by itself.
        data: Inputs of the whole model, as for `cimc.compile`. Each submodule is calibrated on what reaches it.
        call: Runs the model on one item of `data`, where that is neither inputs nor (inputs, labels):
            `lambda model, batch: model(batch[0])`.
        seed: Of the choice of samples, and of calibration.
        options: Keywords of `cimc.compile`, for all the submodules. Layer names in them start below the submodule.

    Returns:
        A model of the class of `module`, whose named submodules are each a `CompiledModel`.

    Raises:
        CimcError: For a name that is unknown or never called, or a submodule that cannot be compiled or replaced.
    """
    if not isinstance(module, nn.Module):
        raise CimcError(f"the model is a {type(module).__name__}, not an nn.Module", "load the model first")
    backend = find_backend(target)
    chosen = _chosen(module, [names] if isinstance(names, str) else names)
    model = copy_of(module)
    parts = {name: model.get_submodule(name) for name in chosen}
    with own_randomness(seed):
        items = shuffled_items(data_before_capture(module, data, Preprocessing()))
        first = first_of(items)
        calls = recorded_calls(model, parts, chain([first], items), call)
    for name, part in parts.items():
        # What reaches a submodule is the model's own doing, so it is not searched for mistakes of scale.
        settings: dict[str, Any] = {"seed": seed, "new_task": True} | options | dict(chosen[name])
        if folder := settings.get("dump_dir"):
            settings["dump_dir"] = Path(folder) / name
        try:
            compiled = compiler.compile(part, backend, data=calls.pop(name), **settings)
        except CimcError as error:
            raise CimcError(f"{name}: {error.message}", error.hint) from error
        compiled.provenance.name = f"{type(module).__name__}.{name}"
        _replace(model, part, compiled)
    _check_runs(model, first, call)
    return model


def _chosen(module: nn.Module, patterns: Sequence[str] | Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each submodule's own options. Of those that lie inside each other, the outermost is taken."""
    known = {name: part for name, part in module.named_modules(remove_duplicate=False) if name}
    if not patterns:
        raise CimcError("no submodule is named", suggest("", known))
    found: dict[str, Mapping[str, Any]] = {}
    for pattern in patterns:
        matches = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
        # A pattern passes over what has no weights, such as the activations in a Sequential.
        matches = [name for name in matches if name == pattern or list(known[name].parameters())]
        if not matches:
            raise CimcError(f"the model has no submodule {pattern}", suggest(pattern, known))
        found |= dict.fromkeys(matches, patterns[pattern] if isinstance(patterns, Mapping) else {})
    outermost = [name for name in found if not any(name.startswith(f"{other}.") for other in found)]
    return {name: found[name] for name in {known[name]: name for name in outermost}.values()}


def _replace(model: nn.Module, part: nn.Module, compiled: CompiledModel) -> None:
    """Under each of its names. The model may read a submodule's settings, such as `out_channels`."""
    for name, value in vars(part).items():
        if not (name.startswith("_") or isinstance(value, Tensor) or hasattr(compiled, name)):
            setattr(compiled, name, value)
    compiled.to(next(part.parameters(), torch.zeros(0)).device)
    for name in [name for name, each in model.named_modules(remove_duplicate=False) if each is part]:
        model.set_submodule(name, compiled)


def _check_runs(model: nn.Module, item: Any, call: Caller) -> None:
    try:
        with evaluating(model):
            call(model, item)
    except Exception as error:  # the user's code may raise anything
        raise CimcError(
            f"the model does not run with its submodules compiled: {first_line(error)}",
            "a compiled submodule can only be called; name smaller ones where the model reaches inside",
        ) from error
