"""The three ways to run a compiled model, behind one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from cimc import runtime
from cimc.builds import backend_of
from cimc.errors import CimcError
from cimc.inputs import check_guess
from cimc.ir.graph import Batch
from cimc.ir.model import CompiledModel, evaluating, programmed
from cimc.runtime.host import Segment, read_model

EngineName = Literal["torch", "runtime", "onnx"]
Run = Callable[[Batch], list[Tensor]]


@contextmanager
def engine(
    model: CompiledModel, name: EngineName, folder: Path | None = None, seed: int | None = None
) -> Iterator[Run]:
    """Runs batches without noise or, given a seed, on one programmed chip. Only `torch` needs no build folder."""
    if name == "torch":
        with evaluating(model), nullcontext() if seed is None else programmed(model, seed):
            device = next(model.parameters(), torch.zeros(0)).device
            yield any_batch_size(
                model, lambda batch: [each.cpu() for each in model.graph(*(x.to(device) for x in batch))]
            )
        return
    if folder is None:
        raise CimcError(f"the {name} engine runs a build", "export the model, and pass that folder")
    names, outputs = [spec.name for spec in model.signature.inputs], model.signature.output_names()
    if name == "runtime":
        compute = runtime.load(folder, backend_of(model).device(seed), seed).compute
    elif seed is None:
        proto = read_model(folder / "model.onnx")
        whole = Segment(proto, proto.graph.node, outputs)
        compute = lambda inputs: list(whole.run(dict(inputs)).values())  # noqa: E731
    else:
        raise CimcError("model.onnx has no noise", "use the torch or the runtime engine for a noisy chip")
    yield any_batch_size(
        model,
        lambda batch: list(
            map(torch.tensor, compute({key: x.cpu().numpy() for key, x in zip(names, batch, strict=True)}))
        ),
    )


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
    named = {spec.name: each.cpu().numpy() for spec, each in zip(model.signature.inputs, batch, strict=True)}
    check_guess(model.provenance.guessed_scales, named)
