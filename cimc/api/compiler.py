"""From a module to a compiled model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cimc.analysis.diagnosis import diagnose
from cimc.backends.registry import TargetLike, find_backend
from cimc.capture.examples import example_call
from cimc.capture.synthesis import guessed_inputs
from cimc.capture.tracer import Capture, capture
from cimc.data.batches import (
    Data,
    Labelled,
    batch_size,
    calibration_batches,
    first_of,
    items_of,
    pieces,
    split_call,
)
from cimc.data.checks import check_folder_classes, check_sample, input_statistics
from cimc.data.dataset import Dataset
from cimc.data.samples import has_independent_rows
from cimc.errors import CimcError, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec, root_mean_square
from cimc.ir.model import CompiledModel
from cimc.ir.provenance import Provenance
from cimc.ops.host import BatchNorm, Dropout, DropoutRate
from cimc.ops.randomness import own_randomness
from cimc.passes.standard import PassOptions, standard_passes
from cimc.pipeline.manager import Context, Observer, run_passes
from cimc.pipeline.observers import Dumper, History, Printer
from cimc.progress import Track, silently


def compile(
    module: nn.Module,
    target: TargetLike,
    example_inputs: Any = None,
    data: Data | None = None,
    *,
    input_shape: str | Sequence[int] | Sequence[str] | Sequence[InputSpec] | None = None,
    normalize: str | Preprocessing | None = None,
    dump_dir: str | Path | None = None,
    print_after: str | Sequence[str] = (),
    stop_after: str | None = None,
    seed: int = 0,
    new_task: bool = False,
    observers: Sequence[Observer] = (),
    track: Track = silently,
    **options: Any,
) -> CompiledModel:
    """Compile a copy of `module` for a target. The result is in the same mode as `module`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; without it, the first batch of
    `data` serves. `options` are those of `PassOptions`: weight_bits, input_bits, digital, layers and so on.
    Data of a wrong scale or with shifted labels is refused, unless `new_task` says that it is new to the model.
    """
    if not isinstance(module, nn.Module):
        raise CimcError(f"cimc.compile takes an nn.Module, not a {type(module).__name__}", "load the model first")
    if any(isinstance(each, CompiledModel) for each in module.modules()):
        raise CimcError("the module is compiled already, or holds a part that is", "compile the float model as a whole")
    for name in options.keys() - PassOptions.__dataclass_fields__.keys():
        raise CimcError(f"cimc.compile has no option {name}", suggest(name, PassOptions.__dataclass_fields__))
    backend = find_backend(target)
    passes = backend.passes(standard_passes(PassOptions(**options), backend.refusal))
    printed = [print_after] if isinstance(print_after, str) else print_after
    watching = [
        *observers,
        history := History(),
        Printer(printed, print),
        *([Dumper(Path(dump_dir))] if dump_dir else []),
    ]
    wanted = {name for each in watching if isinstance(each, Printer) for name in each.names}
    names = ["capture", *(each.name for each in passes)]
    for name in sorted({*wanted, stop_after or "capture"} - set(names)):
        raise CimcError(f"{backend.target.name} has no pass {name}", suggest(name, names))
    preprocessing = Preprocessing().with_normalize(normalize) if isinstance(normalize, str) else normalize
    provenance = Provenance(
        name=type(module).__name__, backend=backend.name, preprocessing=preprocessing or Preprocessing()
    )
    with own_randomness(seed), torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        args, kwargs, data = _example(module, example_inputs, data, input_shape)
        captured = capture(module, args, kwargs, backend.target)
        independent = has_independent_rows(captured.graph, captured.signature.inputs, captured.example)
        captured = replace(captured, signature=captured.signature.model_copy(update={"independent_rows": independent}))
        torch.default_generator.manual_seed(seed)  # whatever the data's loader has drawn
        sample = _guess(captured, provenance, track) if data is None else calibration_batches(data, captured.signature)
        if data is not None and not new_task:
            check_folder_classes(captured.graph, captured.signature, data)
            check_sample(captured.graph, captured.signature, sample, provenance.preprocessing.normalization, {})
        provenance.input_statistics = {} if data is None else input_statistics(captured.signature, sample)
        batches = [tuple(each.cpu().clone() for each in batch) for batch, _ in sample]
        context = Context(
            captured.example,
            batches,
            [None if each is None else each.cpu() for _, each in sample],
            guessed=data is None,
            notes=captured.notes,
        )
        chosen = passes[: names.index(stop_after)] if stop_after else passes
        run_passes(captured.graph, track(chosen, "passes", len(chosen)), context, watching)
        if not stop_after:
            provenance.diagnosis = diagnose(captured.graph, context.reference, batches[:1])
    provenance.notes, provenance.passes = context.notes, history.texts
    model = CompiledModel(captured.graph, context.reference or captured.graph, captured.signature, provenance)
    model.backend = backend
    return _in_the_modes_of(module, model)


def _in_the_modes_of(module: nn.Module, model: CompiledModel) -> CompiledModel:
    """Also a single BatchNorm or dropout that was put in eval mode stays so, until the next `train()`."""
    resting = {name for name, each in module.named_modules() if not each.training}
    for op in model.train(module.training).graph.ops.values():
        if isinstance(op, BatchNorm | Dropout | DropoutRate) and op.name in resting:
            op.eval()
    return model


def _example(
    module: nn.Module, given: Any, data: Data | None, input_shape: Any
) -> tuple[Sequence[Any], Mapping[str, Any], Data | None]:
    """One call's arguments, and the data, which may have been looked into."""
    if isinstance(given, Mapping):
        return (), given, data
    if given is not None:
        return given if isinstance(given, tuple | list) else (given,), {}, data
    if data is None or isinstance(data, Dataset):
        return *example_call(module, input_shape, data), data
    remaining = iter(items_of(data))
    first = first_of(remaining)
    args, kwargs, _ = split_call(first)
    return args, kwargs, chain([first], remaining) if isinstance(data, Iterator) else data


def _guess(captured: Capture, provenance: Provenance, track: Track) -> list[Labelled]:
    specs = captured.signature.inputs
    free = all(0 in spec.free and spec.shape[0] == specs[0].shape[0] for spec in specs)
    inputs, provenance.calibration = guessed_inputs(
        captured.graph, captured.example, free, captured.signature.macs, track
    )
    floats = {spec.name: each for spec, each in zip(specs, inputs, strict=True) if each.is_floating_point()}
    provenance.guessed_scales = {name: root_mean_square(np.asarray(each)) for name, each in floats.items()}
    return list(pieces((inputs, None), specs, batch_size(specs, 64)))
