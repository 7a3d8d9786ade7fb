"""Build folders: writing a compiled model with its deployment files, and loading it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cimc.analysis.summaries import summary
from cimc.backends import Backend
from cimc.backends.registry import backend_for
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Stage
from cimc.ir.model import CompiledModel, check_compiled, evaluating
from cimc.ir.model_files import read_model_files, write_model_files
from cimc.ops.layer import Layer
from cimc.storage import measurements
from cimc.storage.folders import replacing
from cimc.storage.formats import read_record, reading, write_record
from cimc.training import journal


def export(model: CompiledModel, folder: str | Path, force: bool = False) -> dict[str, Any]:
    """Write a build, or replace one as a whole, and return its summary.

    Without `force`, a model that was never trained does not replace a trained build.
    """
    check_compiled(model, "cimc.export")
    folder = Path(folder)
    owned = check_destination(folder, force or model.provenance.trained)
    _check_exportable(model)
    with (
        replacing(folder, owned if model.provenance.trained else [*owned, *journal.FILES]) as fresh,
        evaluating(model),
        _on_cpu(model),
    ):
        backend_of(model).emit(model, fresh)
        write_model_files(model, fresh)
        files = [each.relative_to(fresh).as_posix() for each in fresh.rglob("*") if each.is_file()]
        written = summary(model) | {"files": sorted([*files, "summary.json"])}
        write_record(fresh / "summary.json", written)
    return written


@torch.inference_mode(False)  # so that it can be trained
def load_build(folder: str | Path) -> CompiledModel:
    """The compiled model of a build, in eval mode. It needs neither the model's code nor its file."""
    return read_model_files(Path(folder))


def backend_of(model: CompiledModel) -> Backend:
    if model.backend is not None:
        return model.backend
    return backend_for(model.provenance.backend, model.graph.target)


def check_destination(folder: Path, force: bool) -> list[str]:
    """Refuse a folder that a build may not replace, and return the files in it that cimc wrote."""
    if Path.cwd().is_relative_to(folder.resolve()):
        raise CimcError(
            f"{folder} holds the working directory, so it cannot be replaced",
            "name a folder below it, or run from outside it",
        )
    if folder.is_file():
        raise CimcError(f"{folder} is a file", "give -o the name of a folder")
    if not folder.exists() or not {each.name for each in folder.iterdir()} - ({journal.FOLDER} if force else set()):
        return []
    if not ((folder / "summary.json").exists() and (folder / "graph.json").exists()):
        raise CimcError(f"{folder} is neither empty nor a build", "choose another folder with -o")
    old = read_record(folder, "summary.json")
    with reading(folder / "summary.json"):
        if not force and (old["trained"] or (folder / journal.CHECKPOINT).exists()):
            raise CimcError(
                f"{folder} holds a trained model", "choose another folder with -o, or replace it with --force"
            )
        return [*old["files"], measurements.FILE]


@contextmanager
def _on_cpu(model: CompiledModel) -> Iterator[None]:
    device = model.graph.device
    try:
        model.cpu()
        yield
    finally:
        model.to(device)


def _check_exportable(model: CompiledModel) -> None:
    graph = model.graph
    if graph.stage < (Stage.FOLDED if isinstance(graph.target, AnalogTarget) else Stage.QUANTIZED):
        raise CimcError("the model has not been through all the passes", "compile it without stop_after")
    for _, layer in graph.calls(Layer):
        for name, quantizer in (("input_bits", layer.source), ("weight_bits", layer.weight_quantizer)):
            limit = getattr(graph.target.precision, name).max
            if quantizer and quantizer.bits > limit:
                raise CimcError(
                    f"{layer.name} has {name} = {quantizer.bits}, and {graph.target.name} takes at most {limit}",
                    "run the progressive schedule to its end before exporting",
                )
    for name, tensor in graph.state_dict().items():
        if tensor.isnan().any():
            raise CimcError(f"{name} holds NaN", "export a checkpoint from before training diverged")
