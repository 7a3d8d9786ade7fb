"""From a module to a compiled model."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cimc import zoo
from cimc.analysis.diagnosis import diagnose
from cimc.backends.registry import TargetLike, find_backend
from cimc.capture.examples import example_call
from cimc.capture.hugging_face import pretrained_model
from cimc.capture.shapes import given_shapes
from cimc.capture.synthesis import guessed_inputs
from cimc.capture.tracer import Capture, capture
from cimc.data.batches import (
    Data,
    Labelled,
    batch_size,
    first_of,
    items_of,
    pieces,
    split_call,
)
from cimc.data.calibration_sample import CalibrationSample
from cimc.data.checks import check_folder_classes, check_sample, input_statistics
from cimc.data.dataset import Dataset
from cimc.data.sample_sets import batchable, data_before_capture
from cimc.data.samples import has_independent_rows
from cimc.emit.expressible import check_expressible
from cimc.errors import CimcError, CimcWarning, suggest
from cimc.frontend.hugging_face_inputs import tokenizer_record
from cimc.frontend.hugging_face_model import with_interface
from cimc.frontend.model_file import ModelSource, load_model
from cimc.frontend.onnx_import import OnnxModel
from cimc.frontend.peft_layers import refusing_adapters
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec, root_mean_square
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel
from cimc.ir.provenance import Provenance, StoredPipeline
from cimc.ops.host import BatchNorm, Dropout, DropoutRate
from cimc.ops.layer import Layer
from cimc.passes.rewrite.canonicalize import Canonicalize
from cimc.passes.standard import PassOptions, standard_passes
from cimc.pipeline.contexts import context_for, distance_from_float
from cimc.pipeline.manager import Observer, compiling, run_passes
from cimc.pipeline.observers import Dumper, History, Printer
from cimc.pipeline.passes import Context, Pass, Pipeline
from cimc.progress import Track, silently


def compile(
    module: nn.Module | ModelSource,
    target: TargetLike,
    example_inputs: Any = None,
    data: Data | None = None,
    *,
    input_shape: str | Sequence[int] | Sequence[str] | Sequence[InputSpec] | None = None,
    normalize: str | Preprocessing | None = None,
    tokenizer: Any = None,
    passes: Callable[[Pipeline], Sequence[Pass]] | None = None,
    dump_dir: str | Path | None = None,
    print_after: str | Sequence[str] = (),
    stop_after: str | None = None,
    seed: int = 0,
    new_task: bool = False,
    observers: Sequence[Observer] = (),
    track: Track = silently,
    **options: Any,
) -> CompiledModel:
    """Compile a copy of a model for a chip. The result is a trainable module that computes the chip's bits.

    Args:
        module: The float model. It is left untouched, and the result is in the same mode, train or eval.
            It may also be what `cimc.import_model` takes, such as the path of an ONNX file.
        target: A backend's name such as "chipA", the path of a target file, or a `cimc.backends.Backend`.
        example_inputs: One call's arguments: a tensor, a tuple, or a dict of keywords. By default, the first of `data`.
        data: What to calibrate on: a data set of PyTorch or Hugging Face, or an iterable of inputs or of
            (inputs, labels). Without it, inputs are made up.
        input_shape: Such as (1, 3, 32, 32) or "ids=1,128:int64", where there is neither an example nor data.
        normalize: How integer pictures become floats: "none", "unit", "imagenet" or "MEAN:STD". Builds remember it.
        tokenizer: A transformers tokenizer for the build to keep, so that commands take prompts and text files.
        passes: Changes the pipeline, as in `lambda standard: standard.after("canonicalize", MyPass())`.
        dump_dir: A folder that gets the IR after each pass, its diff, and the output's error against float.
        print_after: The names of passes whose IR to print.
        stop_after: The name of the last pass to run. Such a model cannot be exported.
        seed: Of calibration's random choices. The same model, data and seed give the same result.
        new_task: The data is new to the model. Else, data of a wrong scale or with shifted labels is refused.
        observers: Watch each pass, as `cimc.pipeline.observers.Timer` does.
        track: Wraps long loops, to show progress.

    Keyword Args:
        weight_bits: One width for the weights of all layers but the first and the last.
        input_bits: The same for their inputs.
        digital: Names or patterns of layers to keep on the host, in float.
        layers: Pins for single layers: a TOML file, or a dict such as `{"conv*": {"input_bits": 6}}`.
        threshold: The gradient variance ratio (LGVR) from which a layer gets the target's high widths, and
            keeps them. By default it is 1, and the search may widen layers further.
        widest_last: Whether the last layer gets the greatest widths, as the first does; true by default.
        quantize_outputs: Put a quantizer after every layer, also before adds and outputs.
        budget: One limit or a list of them: "arrays=40", "energy=2.5uJ" a sample, "throughput=25000" samples a
            second, "latency=80us", or "loss=1" in points against float.
            Without any, the mapping takes at most 10% more arrays than the plain one, and 1.5 times its energy;
            up to 3 times where that buys points of accuracy.
        copies: False gives the plain mapping: no column copies and, without a budget, the widths that LGVR plans.
        pack: Let small tiles share arrays.
        smooth: Move outlier channels from inputs into weights where that helps; true by default.
        reconstruct: Refit the weights on `data`, under the chip's noise and rounding; true by default.
        quick: For a first look: leave out the slow pass `refine`, and fit a large model to fewer samples.
        gains: How to calibrate the DAC and ADC gains: "least-error", the default, or "maximum".

    Returns:
        A `CompiledModel`, called as `module` is. See `cimc.summary`, `cimc.train` and `cimc.export`.

    Raises:
        CimcError: For a mistake in the arguments, or a model that cannot be captured or does not fit.
    """
    model_name, known = type(module).__name__, Preprocessing()
    if isinstance(module, ModelSource):
        loaded = load_model(module, zoo=zoo.architectures(), shapes=given_shapes(input_shape))
        module, model_name, input_shape, known = loaded.module, loaded.name, loaded.inputs, loaded.preprocessing
    if not isinstance(module, nn.Module):
        raise CimcError(f"cimc.compile takes an nn.Module, not a {type(module).__name__}", "load the model first")
    if any(isinstance(each, CompiledModel) for each in module.modules()):
        raise CimcError("the module is compiled already, or holds a part that is", "compile the float model as a whole")
    for name in options.keys() - PassOptions.__dataclass_fields__.keys():
        raise CimcError(f"cimc.compile has no option {name}", suggest(name, PassOptions.__dataclass_fields__))
    backend = find_backend(target)
    pipeline = Pipeline(backend.passes(standard_passes(PassOptions(**options))))
    pipeline = Pipeline(passes(pipeline)) if passes else pipeline
    printed = [print_after] if isinstance(print_after, str) else print_after
    watching = [
        *observers,
        history := History(),
        Printer(printed, print),
        *([Dumper(Path(dump_dir))] if dump_dir else []),
    ]
    wanted = {name for each in watching if isinstance(each, Printer) for name in each.names}
    names = ["capture", *(step.name for step in pipeline)]
    for name in sorted({*wanted, stop_after or "capture"} - set(names)):
        raise CimcError(f"{backend.target.name} has no pass {name}", suggest(name, names))
    preprocessing = _preprocessing(module, known, normalize, tokenizer)
    provenance = Provenance(name=model_name, backend=backend.name, preprocessing=preprocessing)
    with compiling(seed):
        if data is not None and isinstance(module, OnnxModel):
            data = batchable(data, module.specs, provenance.preprocessing)
        elif data is not None and example_inputs is None:
            data = data_before_capture(module, data, provenance.preprocessing)
        args, kwargs, data = _example(module, example_inputs, data, input_shape)
        captured = capture(module, args, kwargs, backend.target)
        captured = module.named(captured) if isinstance(module, OnnxModel) else captured
        check_expressible(captured.graph, captured.example)
        independent = has_independent_rows(captured.graph, captured.signature.inputs, captured.example)
        captured = replace(captured, signature=captured.signature.model_copy(update={"independent_rows": independent}))
        torch.default_generator.manual_seed(seed)  # whatever the data's loader has drawn
        if data is None:
            guess = _guess(captured, provenance, track)
            sample = CalibrationSample(guess, guess)
        else:
            data = batchable(data, captured.signature.inputs, provenance.preprocessing)
            sample = CalibrationSample.drawn(data, captured.signature)
            provenance.input_statistics = input_statistics(captured.signature, sample.batches)
            if not new_task:
                check_folder_classes(captured.graph, captured.signature, data)
                check_sample(
                    captured.graph, captured.signature, sample.batches, provenance.preprocessing.normalization, {}
                )
        graph, reference = captured.graph, _float_model_of(captured)
        refusal = refusing_adapters(module, backend.refusal)
        settings = {"guessed": data is None, "refusal": refusal, "notes": captured.notes, "track": track}
        context = context_for(pipeline, sample, captured.example, reference, graph.device, **settings)
        for observer in watching:
            observer.after("capture", graph, context)
        chosen = pipeline[: names.index(stop_after)] if stop_after else list(pipeline)
        run_passes(graph, track(chosen, "passes", len(chosen)), context, watching)
        if not stop_after:
            provenance.diagnosis = diagnose(graph, reference(), context.batches[:1])
        if not stop_after and data is not None:
            _record_distance(graph, context)
        refused = {layer.name: why for layer in graph.every(Layer) if layer.plan.reason and (why := refusal(layer))}
        provenance.pipeline = StoredPipeline(passes=tuple(step.stored() for step in chosen), seed=seed, refused=refused)
        provenance.notes, provenance.findings, provenance.passes = context.notes, context.findings, history.texts
        model = CompiledModel(graph, reference(), captured.signature, provenance)
    model.backend, model.passes = backend, chosen
    return _in_the_modes_of(module, with_interface(model, pretrained_model(module)))


def _preprocessing(
    module: nn.Module, known: Preprocessing, normalize: str | Preprocessing | None, tokenizer: Any
) -> Preprocessing:
    known = known.with_normalize(normalize) if isinstance(normalize, str) else normalize or known
    if tokenizer is None:
        return known
    if not hasattr(tokenizer, "model_max_length"):
        raise CimcError(
            f"tokenizer is a {type(tokenizer).__name__}", "pass what transformers.AutoTokenizer.from_pretrained returns"
        )
    return known.model_copy(update={"tokenizer": tokenizer_record(tokenizer, pretrained_model(module) or module)})


def _record_distance(graph: Graph, context: Context) -> None:
    distance, context.findings["distance"] = distance_from_float(graph, context)
    if distance.is_far:
        message = "the compiled model is far from float; see cimc diff, a larger --budget, or cimc train"
        warnings.warn(message, CimcWarning, stacklevel=3)


def _float_model_of(captured: Capture) -> Callable[[], Graph]:
    """The captured model with its layers and BatchNorm as modules. It is set apart before any pass runs."""
    captured.graph.annotate(captured.example)
    graph = copy.deepcopy(captured.graph)

    @cache
    def canonical() -> Graph:
        run_passes(graph, [Canonicalize()], Context(captured.example, [], [], lambda: copy.deepcopy(graph)))
        return graph

    return canonical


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
    if data is None and isinstance(module, OnnxModel):
        return module.example(), {}, None
    if data is None or isinstance(data, Dataset):
        return *example_call(module, input_shape, data), data
    remaining = iter(items_of(data))
    first = first_of(remaining)
    args, kwargs, _ = split_call(first, arguments=inspect.signature(module.forward).parameters)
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
