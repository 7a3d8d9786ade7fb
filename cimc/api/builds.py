"""Build folders: writing a compiled model with its deployment files, and loading it again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from cimc.analysis.summaries import summary
from cimc.api.export_check import check_export
from cimc.backends.registry import backend_of
from cimc.errors import CimcError, CimcWarning
from cimc.frontend.hugging_face_model import store_configs, with_interface
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Stage
from cimc.ir.lineage import extend_lineage, weights_name
from cimc.ir.model import CompiledModel, check_compiled, evaluating
from cimc.ir.model_files import read_model_files, write_model_files
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.storage import measurements
from cimc.storage.folders import replacing
from cimc.storage.formats import read_record, reading, write_record
from cimc.storage.locks import sole_writer
from cimc.training import journal


def export(model: CompiledModel, folder: str | Path, force: bool = False) -> dict[str, Any]:
    """Write a build, or replace one as a whole. Files that cimc did not write stay in it.

    Args:
        model: What `cimc.compile` or `cimc.load` returned.
        folder: A new or empty folder, or a build. While another run writes it, the call is refused.
        force: Also replace a trained build that the model does not descend from, or one with an unfinished run. A
            model descends from a build that it was loaded from or exported to, and so do its copies.

    Returns:
        The model's summary, with the `files` that were written and the name of its `weights`.
    """
    check_compiled(model, "cimc.export")
    with claimed(Path(folder), force, model):
        gives_up_run = force and descends_from(model, Path(folder)) and _holds_unfinished_run(Path(folder))
        return write_build(model, Path(folder), journal.Journal(Path(folder)).give_up_run if gives_up_run else None)


def write_build(
    model: CompiledModel, folder: Path, add_journal: Callable[[Path], None] | None = None
) -> dict[str, Any]:
    """Export into a folder that has been claimed. `add_journal` writes a run's own files, for the same swap."""
    owned = _files_of_cimc(folder)
    _check_exportable(model)
    store_configs(model)
    stored, weights = _weights_or_none(folder), extend_lineage(model)
    if weights != stored:
        owned += [measurements.FILE, journal.CHECKPOINT]
    if add_journal:
        owned += [journal.CHECKPOINT, journal.LOG]
    elif stored not in model.provenance.lineage:
        owned += journal.FILES
    with replacing(folder, owned) as fresh, evaluating(model), _on_cpu(model):
        backend_of(model).emit(model, fresh)
        check_export(model, fresh)
        write_model_files(model, fresh)
        files = [path.relative_to(fresh).as_posix() for path in fresh.rglob("*") if path.is_file()]
        written = summary(model) | {"weights": weights, "files": sorted([*files, "summary.json"])}
        write_record(fresh / "summary.json", written)
        if add_journal:
            add_journal(fresh)
    if weights != stored and (outdated := measurements.reports_in(folder)):
        # They stay, since they may be the only record of those weights' scores.
        message = f"{folder} keeps {', '.join(outdated)} of earlier weights; run their commands again for new ones"
        warnings.warn(message, CimcWarning, stacklevel=1)
    return written


@torch.inference_mode(False)  # so that it can be trained
def load_build(folder: str | Path) -> CompiledModel:
    """Load a build. That needs neither the model's code nor its file, and runs no code from the folder.

    Args:
        folder: What `cimc compile`, `cimc train` or `cimc.export` wrote.

    Returns:
        The compiled model, on the CPU and in eval mode. It descends from the build, so it may be exported over it.
    """
    model = read_model_files(Path(folder))
    if not model.provenance.lineage:
        model.provenance.lineage = [measurements.weights_in(Path(folder))]
    return with_interface(model)


def store_score(folder: Path, model: CompiledModel, result: dict[str, Any]) -> list[str]:
    """Keep a loaded model's score for the build's report, and return notes on which weights were scored."""
    weights = model.provenance.lineage[-1]
    if weights != _weights_or_none(folder):
        return [f"{folder} was replaced while it was scored, so this score is out of date and was not stored"]
    measurements.remember(folder, result, weights)
    if _holds_unfinished_run(folder):
        return [
            f"{folder} holds an unfinished run, and these are the weights from before it; "
            "if it was stopped, train --resume finishes it"
        ]
    return []


@contextmanager
def claimed(folder: Path, force: bool, model: CompiledModel | None = None) -> Iterator[None]:
    """Be a folder's one writer, or refuse at once. Without `model`, it is for one that is yet to be compiled."""
    with sole_writer(folder):
        check_replaceable(folder, force, model)
        if not force and not (model and _weights_or_none(folder) == weights_name(model)):
            refuse_unfinished_run(folder, "finish it with train --resume, or give it up with --force")
        yield


def check_replaceable(folder: Path, force: bool, model: CompiledModel | None) -> None:
    """Refuse a folder that is no build and, without `force`, a trained build that `model` does not descend from."""
    if not _files_of_cimc(folder) or force:
        return
    with reading(folder / "summary.json"):
        trained = read_record(folder, "summary.json")["trained"]
    if trained and not (model and descends_from(model, folder)):
        raise CimcError(
            f"{folder} holds a trained model, and this one does not descend from it",
            "choose another folder with -o, or replace it with --force",
        )


def refuse_unfinished_run(folder: Path, hint: str) -> None:
    run = journal.Journal(folder).unfinished_run()
    if run and run.get("step"):  # without a step, there is nothing to lose
        raise CimcError(f"{folder} holds an unfinished run", hint)


def descends_from(model: CompiledModel, folder: Path) -> bool:
    stored = _weights_or_none(folder)
    return stored is not None and (stored in model.provenance.lineage or stored == weights_name(model))


def _holds_unfinished_run(folder: Path) -> bool:
    """A damaged checkpoint counts as none."""
    with suppress(CimcError):
        return journal.Journal(folder).unfinished_run() is not None
    return False


def _weights_or_none(folder: Path) -> str | None:
    """No model descends from a folder that holds no build, or a damaged one."""
    with suppress(CimcError):
        return measurements.weights_in(folder)
    return None


def _files_of_cimc(folder: Path) -> list[str]:
    """The files of the build in a folder. A folder that a build may not take the place of is refused."""
    if Path.cwd().is_relative_to(folder.resolve()):
        raise CimcError(
            f"{folder} holds the working directory, so it cannot be replaced",
            "name a folder below it, or run from outside it",
        )
    if folder.is_file():
        raise CimcError(f"{folder} is a file", "give -o the name of a folder")
    if not folder.exists() or not {path.name for path in folder.iterdir()} - {journal.FOLDER}:
        return []
    if not ((folder / "summary.json").exists() and (folder / "graph.json").exists()):
        raise CimcError(f"{folder} is neither empty nor a build", "choose another folder with -o")
    record = read_record(folder, "summary.json")
    with reading(folder / "summary.json"):
        return list(record["files"])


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
            limit = getattr(layer.target_in(graph.target).precision, name).max
            if name == "input_bits" and isinstance(layer, ArrayLayer) and layer.centres:
                limit -= 1  # for the sign
            if quantizer and quantizer.bits > limit:
                raise CimcError(
                    f"{layer.name} has {name} = {quantizer.bits}, and {graph.target.name} takes at most {limit}",
                    "run the progressive schedule to its end before exporting",
                )
    for name, tensor in graph.state_dict().items():
        if tensor.isnan().any():
            raise CimcError(f"{name} holds NaN", "export a checkpoint from before training diverged")
