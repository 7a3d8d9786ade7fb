"""A model file with its data and its shapes, ready to compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from cimc import zoo
from cimc.api import compiler
from cimc.backends.registry import TargetLike
from cimc.capture.shapes import given_shapes
from cimc.data.batches import batch_size
from cimc.data.dataset import Dataset, load_data
from cimc.errors import CimcError
from cimc.frontend.model_file import ModelSource, load_model
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.ir.model import CompiledModel, check_compiled, evaluating


@dataclass(frozen=True)
class Source:
    name: str
    module: nn.Module
    inputs: tuple[InputSpec, ...] | None
    preprocessing: Preprocessing
    data: Dataset | None
    carried: bool  # the data is the model file's own sample


def open_source(
    model: str,
    *,
    code: Path | None = None,
    arch: str | None = None,
    data: Sequence[Path] = (),
    input_shape: Sequence[str] = (),
    normalize: str | None = None,
) -> Source:
    """What the user gives wins over what the file says."""
    loaded = load_model(model, code=code, arch=arch, zoo=zoo.architectures(), shapes=given_shapes(input_shape))
    inputs = loaded.inputs
    preprocessing = loaded.preprocessing.with_normalize(normalize) if normalize else loaded.preprocessing
    sample = loaded.sample
    if sample and inputs and [each.shape[1:] for each in inputs] == [each.shape[1:] for each in sample.specs]:
        sample = Dataset(sample.inputs, sample.labels, inputs, preprocessing)
    else:
        sample = None
    dataset = load_data(data, inputs, preprocessing) if data else sample
    return Source(loaded.name, loaded.module, inputs, preprocessing, dataset, carried=bool(sample and not data))


def compile_source(source: Source, target: TargetLike, **options: Any) -> CompiledModel:
    model = compiler.compile(
        source.module, target, data=source.data, input_shape=source.inputs, normalize=source.preprocessing, **options
    )
    model.provenance.name = source.name
    if source.carried:
        model.provenance.calibration = "sample"
    return model


def import_model(model: ModelSource, input_shape: str | Sequence[int] | Sequence[str] | None = None) -> nn.Module:
    """The float model of a file, as a module in eval mode that you can call, train, wrap and compile.

    Args:
        model: A file or a name that `cimc compile` takes without further options, such as an ONNX or TorchScript
            file; or an `onnx.ModelProto`. No code of the file is run.
        input_shape: For an ONNX model with free sizes, those at which to check it against ONNX Runtime.
    """
    return load_model(model, zoo=zoo.architectures(), shapes=given_shapes(input_shape)).module


def read_data(model: CompiledModel, *paths: str | Path) -> Dataset:
    """Read data files, and prepare them as the model's build remembers: normalised, resized or tokenised.

    Args:
        model: What `cimc.compile` or `cimc.load` returned.
        paths: One or more files of arrays (.npz, .npy, safetensors, `torch.save`), folders of pictures, text
            files (.tsv, .csv, .txt), Parquet files or saved Hugging Face data sets.
            They are checked against the model's inputs, and joined.

    Returns:
        A data set for `cimc.train`, `cimc.evaluate`, `cimc.diff` and `cimc.sweep`. It has a length, and
        `batch(indices)` gives those samples' inputs and labels.
    """
    check_compiled(model, "cimc.read_data")
    data = load_data([Path(each) for each in paths], model.signature.inputs, model.provenance.preprocessing)
    _check_size(model, data, paths[0])
    return data


def _check_size(model: CompiledModel, data: Dataset, path: str | Path) -> None:
    """An axis can be free and still not take every size, as where a picture is flattened into a linear layer."""
    specs, graph = model.signature.inputs, model.reference
    batch = data.batch(np.arange(batch_size(specs, 2)) % len(data))[0]
    for spec, given in zip(specs, batch, strict=True):
        if given.shape[1:] != spec.shape[1:]:
            try:
                with evaluating(graph):
                    graph(*(each.to(graph.device) for each in batch))
            except CimcError as error:
                raise CimcError(
                    f"{path} has samples of shape {list(given.shape[1:])}, and on those {error.message}",
                    f"it was compiled for samples of shape {list(spec.shape[1:])}",
                ) from error
            return
