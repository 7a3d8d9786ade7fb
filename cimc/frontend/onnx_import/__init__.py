"""ONNX files as torch modules, which compile and train as any other does."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from cimc.errors import CimcError
from cimc.frontend.hugging_face_inputs import saved_tokenizer
from cimc.frontend.loaded_model import LoadedModel
from cimc.frontend.onnx_import.constants import fold_constants, scale_to_one_sample
from cimc.frontend.onnx_import.inputs import Input, input_values, possible_inputs
from cimc.frontend.onnx_import.layers import gather_layers
from cimc.frontend.onnx_import.model import Batching, OnnxModel, batch_axis_of
from cimc.frontend.onnx_import.nodes import NodeBuilder
from cimc.frontend.onnx_import.quantization import remove_rounding
from cimc.frontend.onnx_import.reading import fill_in_defaults, opset_of, read_onnx
from cimc.frontend.onnx_import.reference import Arrays, Reference
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

__all__ = ["OnnxModel", "load_onnx"]

_CHECKED_SAMPLES = 3


def load_onnx(source: Path | onnx.ModelProto, shapes: Sequence[InputSpec] = ()) -> LoadedModel:
    """Import a model, and check it against ONNX Runtime.

    Args:
        source: the file, with any external data beside it; or a model in memory, which is left untouched.
        shapes: sizes for the axes that the file leaves open.
    """
    subject, name = (str(source), source.stem) if isinstance(source, Path) else ("the ONNX model", "model")
    file = read_onnx(source, subject)
    graph, opset = file.graph, opset_of(file)
    fill_in_defaults(file)
    fold_constants(graph, opset)
    was_quantized = remove_rounding(graph)
    candidates = list(possible_inputs(graph, shapes, subject))
    reference = Reference(file, subject)
    inputs, example = _first_that_runs(reference, candidates)
    fold_constants(graph, opset)
    gather_layers(graph)

    def build(batching: Batching) -> OnnxModel:
        if batching == "per sample" and (samples := max(each.samples for each in inputs)) > 1:
            scale_to_one_sample(graph, samples)
        nodes = NodeBuilder(input_values(graph), opset).nodes(graph)
        return OnnxModel(nodes, inputs, [str(value.name) for value in graph.outputs], batching).eval()

    model = _with_any_batch(build, reference, inputs, example)
    if was_quantized:
        model.notes.append("the file is quantized: its weights were taken as they are, and its activations unrounded")
    return LoadedModel(model, name, model.specs, _preprocessing(source, inputs))


def _preprocessing(source: Path | onnx.ModelProto, inputs: list[Input]) -> Preprocessing:
    """Optimum saves a text model's tokenizer beside the file, and the hub's models have it one folder up."""
    if isinstance(source, Path) and inputs[0].name == "input_ids" and importlib.util.find_spec("transformers"):
        folder = source.parent.parent if source.parent.name == "onnx" else source.parent
        if (folder / "tokenizer.json").is_file():
            return Preprocessing(tokenizer=saved_tokenizer(folder))
    return Preprocessing()


def _first_that_runs(
    reference: Reference, candidates: Iterable[list[Input]]
) -> tuple[list[Input], tuple[Arrays, Arrays]]:
    failures = []
    for inputs in candidates:
        try:
            return inputs, reference.example(inputs, max(each.samples for each in inputs))
        except CimcError as error:
            failures.append(error)
    raise failures[0]


def _with_any_batch(
    build: Callable[[Batching], OnnxModel], reference: Reference, inputs: list[Input], example: tuple[Arrays, Arrays]
) -> OnnxModel:
    """The checked model. Its batch stays fixed only where no other size could be shown to give the file's results."""
    try:
        batch = reference.example(inputs, _CHECKED_SAMPLES)
    except CimcError:  # the file fixes its batch: in its inputs, or only in its constants
        pass
    else:
        reference.check(model := build("free"), *batch)
        return model
    reference.check(fixed := build("fixed"), *example)
    if any(each.batch_axis is not None for each in inputs):
        with suppress(CimcError):
            reference.check(model := build("per sample"), *_several_samples(reference, inputs, example))
            return model
    fixed.notes.append("the file's graph could not be run for each sample alone, so the batch size stays the file's")
    return fixed


def _several_samples(
    reference: Reference, inputs: list[Input], example: tuple[Arrays, Arrays]
) -> tuple[Arrays, Arrays]:
    """A batch, with the outputs that the file gives for each of its samples."""
    if any(each.samples > 1 for each in inputs):
        return example
    calls = [reference.example(inputs, 1, seed) for seed in range(_CHECKED_SAMPLES)]
    given, found = (zip(*side, strict=True) for side in zip(*calls, strict=True))
    batch = [
        arrays[0] if each.batch_axis is None else np.concatenate(arrays, each.batch_axis)
        for each, arrays in zip(inputs, given, strict=True)
    ]
    outputs = [
        np.stack(arrays) if (axis := batch_axis_of(arrays[0].shape)) is None else np.concatenate(arrays, axis)
        for arrays in found
    ]
    return batch, outputs
