"""Scores a compiled model against its float self, without noise and over programmed chips."""

import statistics
from pathlib import Path
from typing import Any

from cimc import engines
from cimc.builds import load_build
from cimc.errors import CimcError
from cimc.frontend.batches import Data, batch_size, batches_of
from cimc.frontend.data import Dataset
from cimc.ir.model import CompiledModel
from cimc.progress import Track, silently
from cimc.target import AnalogTarget
from cimc.training.metrics import Tally, choose_metric, main_output

_BATCH = 100


def evaluate(
    model: CompiledModel | str | Path,
    data: Data,
    trials: int = 5,
    engine: engines.EngineName = "torch",
    seed: int = 0,
    track: Track = silently,
) -> dict[str, Any]:
    """The metric in float, without noise, and on `trials` freshly programmed chips. `model` may be a build folder.

    Integer labels give accuracy or perplexity, and float labels the mean squared error. Without labels the score is
    against the float model. Where there is no noise to draw, `trials` is 0 and `mean` is the noise-free score.
    """
    folder = None if isinstance(model, CompiledModel) else Path(model)
    compiled = model if isinstance(model, CompiledModel) else load_build(model)
    data = data if isinstance(data, Dataset) or iter(data) is not data else list(data)
    size = batch_size(compiled.signature.inputs, _BATCH)
    total = -(-len(data) // size) if isinstance(data, Dataset) else None
    in_float = engines.any_batch_size(compiled, lambda batch: compiled.reference(*(each.cpu() for each in batch)))
    first = next(batches_of(data, compiled.signature, size), None)
    if first is None:
        raise CimcError("the data holds no batches", "pass a list or a DataLoader that yields at least one")
    engines.check_inputs(compiled, first[0])
    tokenizer = compiled.provenance.preprocessing.tokenizer
    metric = choose_metric(main_output(in_float(first[0])), first[1], bool(tokenizer and tokenizer.next_token))

    def score(run: engines.Run, description: str) -> float:
        tally = Tally(metric)
        for batch, labels in track(batches_of(data, compiled.signature, size), description, total):
            tally.add(main_output(run(batch)), main_output(in_float(batch)) if labels is None else labels)
        return tally.score()

    def on_chip(chip: int | None, description: str) -> float:
        with engines.engine(compiled, engine, folder, chip) as run:
            return score(run, description)

    result = {
        "metric": metric.name,
        "engine": engine,
        "noise_free": on_chip(None, "noise-free"),
        "float": score(in_float, "float"),
    }
    noisy = isinstance(compiled.graph.target, AnalogTarget) and engine != "onnx"
    scores = [on_chip(seed + trial, f"chip {trial + 1} of {trials}") for trial in range(trials * noisy)]
    return result | {
        "mean": statistics.fmean(scores) if scores else result["noise_free"],
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "trials": len(scores),
        "scores": scores,
    }
