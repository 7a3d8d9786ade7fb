"""The three ways to run a compiled model, behind one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cimc import runtime
from cimc.backends.registry import backend_of
from cimc.data.batches import batch_size, batches_of
from cimc.data.dataset import Dataset
from cimc.errors import CimcError
from cimc.inputs.specs import check_guess
from cimc.ir.graph import Batch, Graph
from cimc.ir.model import CompiledModel, evaluating, programmed
from cimc.progress import Track
from cimc.runtime.host import Segment
from cimc.runtime.onnx_file import read_model

EngineName = Literal["torch", "runtime", "onnx"]
Run = Callable[[Batch], list[Tensor]]


@contextmanager
def engine(
    model: CompiledModel,
    name: EngineName,
    folder: Path | None = None,
    seed: int | None = None,
    calibration: Sequence[Batch] = (),
    age: str | float | None = None,
) -> Iterator[Run]:
    """Runs batches without noise or, given a seed, on one programmed chip. Only `torch` needs no build folder.

    With `calibration`, the runtime first corrects that chip's offsets on those batches.
    """
    if name == "torch":
        with evaluating(model), programmed(model, seed, age):
            yield on_graph(model, model.graph)
        return
    if folder is None:
        raise CimcError(f"the {name} engine runs a build", "export the model, and pass that folder")
    if name == "runtime":
        session = runtime.load(folder, backend_of(model).opened(seed), seed, None if seed is None else age)
        if calibration:
            session.calibrate(_named(model, batch) for batch in calibration)
        yield any_batch_size(model, lambda batch: list(map(torch.tensor, session.compute(_named(model, batch)))))
    elif seed is None:
        proto = read_model(folder)
        whole = Segment(proto, proto.graph.node, model.signature.output_names())
        yield any_batch_size(model, lambda batch: list(map(torch.tensor, whole.run(_named(model, batch)).values())))
    else:
        raise CimcError("model.onnx has no noise", "use the torch or the runtime engine for a noisy chip")


def distances(model: CompiledModel, folder: Path, batch: Batch) -> dict[str, float]:
    """How far the float model and each engine of a build are from the noise-free graph, relative to its outputs."""

    def flat(run: Run) -> Tensor:
        return torch.cat([each.double().flatten() for each in run(batch)])

    with engine(model, "torch") as run:
        ours = flat(run)
        found = {"float": flat(on_graph(model, model.reference))}
    names: list[EngineName] = ["runtime", "onnx"] if (folder / "program.json").exists() else ["onnx"]
    for name in names:
        with engine(model, name, folder) as run:
            found[name] = flat(run)
    return {name: ((each - ours).norm() / ours.norm().clamp(min=1e-300)).item() for name, each in found.items()}


def _named(model: CompiledModel, batch: Batch) -> dict[str, np.ndarray]:
    return {spec.name: each.cpu().numpy() for spec, each in zip(model.signature.inputs, batch, strict=True)}


def on_graph(model: CompiledModel, graph: Graph) -> Run:
    """Runs the model's graph or its float reference, on whichever device that is."""
    device = graph.device
    return any_batch_size(model, lambda batch: [each.cpu() for each in graph(*(x.to(device) for x in batch))])


def any_batch_size(model: CompiledModel, run: Run) -> Run:
    """Where the model fixes its batch size, fill up a short batch, and drop the filling's results."""
    spec = model.signature.inputs[0]

    def filled(batch: Batch) -> list[Tensor]:
        count = len(batch[0])
        if count >= spec.shape[0]:
            return run(batch)
        return [each[:count] for each in run(tuple(each[torch.arange(spec.shape[0]) % count] for each in batch))]

    return run if 0 in spec.free or not spec.shape else filled


def check_inputs(model: CompiledModel, batch: Batch) -> None:
    """Stop where calibration was a guess, and these inputs show it to be far off."""
    check_guess(model.provenance.guessed_scales, _named(model, batch))


def sample_outputs(model: CompiledModel, data: Dataset) -> dict[str, np.ndarray]:
    """The float model's outputs for the first samples, by name: they have the types and ranks of any run's."""
    batch, _ = data.batch(np.arange(model.signature.inputs[0].shape[0]) % len(data))
    with evaluating(model.reference):
        outputs = on_graph(model, model.reference)(batch)
    return {name: output.numpy() for name, output in zip(model.signature.output_names(), outputs, strict=True)}


def outputs_for(
    model: CompiledModel, data: Dataset, name: EngineName, folder: Path | None, seed: int | None, track: Track
) -> dict[str, np.ndarray]:
    """Each output by name. The data goes in batches where every output has one row a sample, and else whole."""
    first = model.signature.inputs[0]
    returned = model.graph.fx.output_node().args[0]
    by_sample = all(node.meta["shape"][:1] == first.shape[:1] for node in returned)  # type: ignore[union-attr]
    size = batch_size(model.signature.inputs, 100) if by_sample else len(data)
    results = []
    with engine(model, name, folder, seed) as run:
        for batch, _ in track(
            batches_of(replace(data, labels=None), model.signature, size), "running", -(-len(data) // size)
        ):
            check_inputs(model, batch)
            results.append([each.numpy() for each in run(batch)])
            if by_sample and len(batch[0]) > 1 and any(each.shape[:1] != batch[0].shape[:1] for each in results[-1]):
                raise CimcError("on these inputs, the model does not give one output a sample", "check their size")
    joined = [np.concatenate(parts) if by_sample else parts[0] for parts in zip(*results, strict=True)]
    return dict(zip(model.signature.output_names(), joined, strict=True))
