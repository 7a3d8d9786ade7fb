"""Scores a compiled model against its float self, without noise and over programmed chips."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cimc.analysis.diagnosis import diagnose
from cimc.api import engines
from cimc.api.tips import add_tips
from cimc.data import batches
from cimc.data.batches import Data, Labelled, batches_of, calibration_batches, first_of, pieces
from cimc.data.checks import check_folder_classes
from cimc.data.dataset import Dataset
from cimc.data.sample_sets import data_for
from cimc.data.samples import is_divisible
from cimc.data.splits import limited, set_aside
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, age_in_seconds
from cimc.ir.graph import Batch, samples_in
from cimc.ir.model import CompiledModel, check_compiled, evaluating
from cimc.kernels.devices import check_age
from cimc.ops.randomness import own_randomness
from cimc.ops.ranks import shared_out
from cimc.progress import Track, silently
from cimc.training.chosen_metrics import MetricLike, chosen_metric
from cimc.training.stages import sample_of

_BATCH = 100


def evaluate(
    model: CompiledModel,
    data: Data,
    trials: int = 5,
    engine: engines.EngineName = "torch",
    seed: int = 0,
    build: str | Path | None = None,
    track: Track = silently,
    calibrate_chip: Data | bool | None = None,
    age: str | float | None = None,
    metric: MetricLike = "auto",
    limit: int | None = None,
    batch_size: int | None = None,
    on_score: Callable[[str, str, float], object] | None = None,
) -> dict[str, Any]:
    """Score a compiled model in float, without noise, and on freshly programmed noisy chips.

    Args:
        model: What `cimc.compile` or `cimc.load` returned.
        data: What `cimc.read_data` returned, a data set of PyTorch or Hugging Face, or an iterable of inputs or of
            (inputs, labels). Without labels, the scores are against the float model's outputs.
        trials: How many noisy chips to score on.
        engine: "torch" runs the model itself; "runtime" and "onnx" run the files in `build`. ONNX has no noise.
        seed: Of the first chip; each further chip takes the next.
        build: The folder that the model was exported to.
        track: Wraps each loop over batches, to show progress.
        calibrate_chip: Inputs on which the runtime corrects each chip's offsets. With True, or `data` itself, a fifth
            of `data` (at most 512 samples) is set aside for that, and only the rest is scored.
        age: The time since programming, in seconds or such as "1d"; by default the target's. The chip must age.
        metric: "auto" gives accuracy or perplexity for classes, and else the mean squared error. "accuracy" and
            "mse" say how to read the labels. "f1" and "perplexity" are for classes, and "cosine" is the similarity to
            the float model's output. Your own is a function `metric(output, labels)`, or a torchmetrics object.
        limit: Score only that many samples: the first ones or, of a data set sorted by class, some from all over it.
        batch_size: How many samples to run at once. An iterable's batches are cut to that size, and never joined.
        on_score: Called as each score comes, with what was scored (such as "chip 1 of 5"), the metric's name and the
            value.

    Returns:
        A dict with the `metric`'s name; its value in `float` and `noise_free`; the chips' `scores` with their `mean`
        and `std`; and `samples`, `trials`, `age`, `engine`, `labelled`, `chip_calibrated` and `set_aside`.
        `per_chip` says that the chips were calibrated, or the model tuned for one. Where there is no noise to draw,
        `trials` is 0 and `mean` is the noise-free score.
    """
    check_compiled(model, "cimc.evaluate")
    for name, count in (("limit", limit), ("batch_size", batch_size)):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise CimcError(f"{name} is {count!r}", "give a whole number of samples, or leave it out")
    chip_calibrated = calibrate_chip is not None and calibrate_chip is not False
    if chip_calibrated and engine != "runtime":
        raise CimcError("a chip is calibrated through its device interface", "use the runtime engine")
    elapsed, target = age_in_seconds(age), model.graph.target
    noisy = isinstance(target, AnalogTarget) and engine != "onnx"
    if elapsed is not None and not noisy:
        raise CimcError("without noise nothing ages", "use a target with arrays, and the torch or the runtime engine")
    if isinstance(target, AnalogTarget):
        check_age(target, elapsed)
    splits = calibrate_chip is True or calibrate_chip is data
    data = data_for(model, data, batch_size or _BATCH)
    check_folder_classes(model.reference, model.signature, data)
    chip_data = None if calibrate_chip is None or isinstance(calibrate_chip, bool) else data_for(model, calibrate_chip)
    if splits:
        chip_data, data = set_aside(data, model.signature)
    if limit:
        data = limited(data, model.signature, limit)
    scorer = Scorer(model, data, engine, Path(build) if build else None, track, metric, batch_size, on_score)
    engines.check_inputs(model, first_of(scorer.batches())[0])
    in_float, noise_free = scorer.in_float(), scorer.on_chip(None, "noise-free")
    if chip_data is not None:
        with own_randomness(seed):
            scorer.calibration = [batch for batch, _ in calibration_batches(chip_data, model.signature)]
    scores = shared_out(
        lambda trial: scorer.on_chip(seed + trial, f"chip {trial + 1} of {trials}", elapsed), trials if noisy else 0
    )
    return {
        "metric": scorer.metric.name,
        "labelled": scorer.labelled,
        "samples": scorer.samples,
        "engine": engine,
        "float": in_float,
        "noise_free": noise_free,
        "mean": statistics.fmean(scores) if scores else noise_free,
        "std": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "trials": len(scores),
        "scores": scores,
        "age": elapsed if elapsed is not None else target.device.age if isinstance(target, AnalogTarget) else 0.0,
        "chip_calibrated": chip_calibrated,
        "per_chip": chip_calibrated or model.provenance.per_chip,
        "set_aside": splits,
    }


def diff(model: CompiledModel, data: Data, track: Track = silently) -> list[dict[str, Any]]:
    """Show where a compiled model loses accuracy against float, layer by layer.

    Args:
        model: What `cimc.compile` or `cimc.load` returned.
        data: What `cimc.read_data` returned, or an iterable of batches. A random sample is used, and no labels.
        track: Wraps long loops, to show progress.

    Returns:
        A dict for each quantized layer, worst first, with its `name`, its `total` error and the error from each
        cause. An error is a root mean square, as a share of the spread of the layer's output. Where a change was tried
        and helped, `tip` has its `pins`, its `gain` as a share of the harm to the output, and its cost in `arrays` and
        `energy_pj`; `advice` says the same in words.
    """
    check_compiled(model, "cimc.diff")
    with own_randomness(0), evaluating(model):
        batches = sample_of(model, data)[:4]
        engines.check_inputs(model, batches[0])
        # Training moves the weights on purpose, so a trained layer is compared with its own unrounded ones.
        records = diagnose(model.graph, None if model.provenance.trained else model.reference, batches[:2])
        add_tips(model, records, batches, track)
    return records


class Scorer:
    """One model's metric on one set of data."""

    def __init__(
        self,
        model: CompiledModel,
        data: Data,
        engine: engines.EngineName = "torch",
        folder: Path | None = None,
        track: Track = silently,
        metric: MetricLike = "auto",
        batch_size: int | None = None,
        on_score: Callable[[str, str, float], object] | None = None,
    ) -> None:
        self.model, self.engine, self.folder, self.track = model, engine, folder, track
        self.data = data if isinstance(data, Dataset) or iter(data) is not data else list(data)
        self.calibration: list[Batch] = []
        self.on_score, self.cuts = on_score, batch_size is not None and is_divisible(model.signature)
        first = model.signature.inputs[0]
        if batch_size:
            first.check((batch_size, *first.shape[1:]))
        self.size = batch_size or batches.batch_size(model.signature.inputs, _BATCH)
        self.metric = chosen_metric(model, self.data, metric)
        self.reference = engines.on_graph(model, model.reference)
        self.labelled, self.samples = False, 0  # known after the first score

    def batches(self) -> Iterator[Labelled]:
        signature = self.model.signature
        for labelled in batches_of(self.data, signature, self.size):
            yield from pieces(labelled, signature.inputs, self.size) if self.cuts else [labelled]

    def in_float(self) -> float:
        with evaluating(self.model.reference):
            return self._score(self.reference, "float")

    def on_chip(self, seed: int | None, description: str, age: float | None = None) -> float:
        with engines.engine(self.model, self.engine, self.folder, seed, self.calibration, age) as run:
            return self._score(run, description)

    def _score(self, run: engines.Run, description: str) -> float:
        tally, self.samples = self.metric.start(), 0
        count = -(-len(self.data) // self.size) if isinstance(self.data, Dataset) else None
        for batch, labels in self.track(self.batches(), description, count):
            labels = labels.cpu() if labels is not None and self.metric.reads_labels else None
            outputs = run(batch)
            teacher = [] if labels is not None else outputs if run is self.reference else self.reference(batch)
            tally.add(outputs, labels, teacher)
            self.labelled, self.samples = labels is not None, self.samples + samples_in(batch)
        value = tally.value()
        if self.on_score:
            self.on_score(description, self.metric.name, value)
        return value
