"""Stops data that does not suit the float model, before a build is made from it or trained on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from cimc.data.batches import Data, Labelled, batch_size, calibration_batches
from cimc.data.dataset import Dataset
from cimc.data.evidence import Score, is_untrained, main_outputs, norm_distance, score_on
from cimc.data.mistakes import Mistake, possible_mistakes, statistics_of
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Normalization
from cimc.inputs.specs import InputStatistics
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel
from cimc.ir.signature import Signature
from cimc.ops.randomness import own_randomness

_OTHERWISE = "if the data is right, and new to the model, say so with --new-task (new_task=True in Python)"
_MACS = 1e11  # for each scoring of the float model
_NORM_FAR, _NORM_NEAR = 0.8, 0.3  # see `norm_distance`


def check_sample(
    graph: Graph,
    signature: Signature,
    sample: Sequence[Labelled],
    normalization: Normalization | None,
    calibrated: Mapping[str, InputStatistics],
) -> None:
    """Refuse a wrong scale, a double normalisation or shifted labels, naming the likely cause.

    Data on which the model merely does badly passes: a mistake counts only where undoing it clearly helps, or where
    the values are far from those that the model is known to take.

    Args:
        graph: the float model.
        signature: its signature.
        sample: some of the data, as `calibration_batches` gives it.
        normalization: the model's, if known.
        calibrated: by name, the float inputs as the build was calibrated on them.
    """
    batches, trained = _affordable(sample, signature), not is_untrained(graph)
    score = score_on(graph, batches) if trained else None
    distance = norm_distance(graph, batches) if trained else None
    if score and score.has_classes:
        _check_labels(score)
    floats = dict(_float_inputs(signature, batches))
    for index, values in floats.items():
        name = signature.inputs[index].name
        pixels = normalization if len(floats) == 1 else None
        judged = [
            (mistake, *_judged(mistake, graph, _undone(batches, index, mistake), score, distance))
            for mistake in possible_mistakes(values, pixels, calibrated.get(name))
            if trained or mistake.gross
        ]
        # Where several conventions would do better than this one, the best of them is the model's.
        proven = [entry for entry in judged if entry[1]]
        if proven:
            mistake, evidence, _ = min(proven, key=lambda entry: (not entry[0].evidence, entry[2]))
            raise CimcError(
                f"input {name} probably {mistake.cause}: it has {statistics_of(values)}; {'; '.join(evidence)}",
                f"scale it as the model was trained (--normalize applies only to integers); {_OTHERWISE}",
            )


def check_training_data(
    model: CompiledModel, data: Data, scored: Sequence[Labelled], new_task: bool, plain_labels: bool
) -> None:
    """`check_sample` for a run's data, and for the batches that will judge the run.

    Args:
        model: the model to train. It remembers the statistics of the first real data that it gets.
        data: the training data, which must be readable twice.
        scored: the held-out or validation batches.
        new_task: whether the float model is to learn this data, and so cannot judge it.
        plain_labels: false where a loss of the user's own may read anything into the labels.
    """
    graph, signature, known = model.reference, model.signature, model.provenance
    with own_randomness(0):
        sample = calibration_batches(data, signature)
    if not new_task:
        if plain_labels:
            check_folder_classes(graph, signature, data)
        for batches in (sample, scored):
            batches = [(batch, labels if plain_labels else None) for batch, labels in batches]
            check_sample(graph, signature, batches, known.preprocessing.normalization, known.input_statistics)
    if new_task or not known.input_statistics:
        known.input_statistics = input_statistics(signature, sample)


def check_folder_classes(graph: Graph, signature: Signature, data: Data | None) -> None:
    """Classes that follow from the order of subfolders shift where one is missing."""
    if not (isinstance(data, Dataset) and data.ordered_folders):
        return
    output = main_outputs(graph, [data.batch(np.arange(batch_size(signature.inputs, 2)) % len(data))])[0]
    if output.ndim == 2 and data.ordered_folders != (classes := max(2, output.shape[1])):
        raise CimcError(
            f"the pictures lie in {data.ordered_folders} subfolders, and the model has {classes} classes",
            "give each class a subfolder, even an empty one, or name the subfolders by class number",
        )


def input_statistics(signature: Signature, sample: Sequence[Labelled]) -> dict[str, InputStatistics]:
    """Of each float input, by name."""
    return {signature.inputs[index].name: statistics_of(values) for index, values in _float_inputs(signature, sample)}


def _judged(
    mistake: Mistake, graph: Graph, undone: Sequence[Labelled], score: Score | None, distance: float | None
) -> tuple[list[str], float]:
    """The evidence for a mistake, or none if anything speaks against it; and how badly the undone data still fits."""
    evidence, misfit = [mistake.evidence] if mistake.evidence else [], 0.0
    if distance is not None and distance < _NORM_NEAR:
        return [], misfit
    if distance is not None and distance > _NORM_FAR:
        misfit = norm_distance(graph, undone) or 0.0
        if misfit < _NORM_NEAR:
            evidence.append("with that undone, it has the statistics that the first BatchNorm was trained on")
    could_gain = score is not None and (score.accuracy() < 0.92 if score.has_classes else score.error() > 0.05)
    if score and (evidence or could_gain) and (after := score_on(graph, undone)):
        if score.beats(after):
            return [], misfit
        if after.is_good() and after.beats(score):
            evidence.append(f"the float model scores {score} on it, and {after} with that undone")
        misfit += 1 - after.accuracy() if after.has_classes else after.error()
    return evidence, misfit


def _check_labels(score: Score) -> None:
    options = [(cause, replace(score, labels=labels)) for cause, labels in _relabellings(score)]
    best = max((after.accuracy() for _, after in options), default=0)
    for cause, after in options:  # the simplest of those that explain about as much as any
        if after.accuracy() >= max(best - 0.05, score.accuracy() + 0.15) and after.is_good() and after.beats(score):
            raise CimcError(
                f"the labels are {cause}: it scores {score} on them, and {after} with that undone",
                f"count classes from 0, in the order of the model's outputs; {_OTHERWISE}",
            )


def _relabellings(score: Score) -> Iterator[tuple[str, torch.Tensor]]:
    labels, answers, classes = score.labels, score.outputs.argmax(1), score.outputs.shape[1]
    if labels.min() < -1 or labels.max() > classes:
        return
    if classes == 2 and labels.min() >= 0 and labels.max() <= 1:
        yield "the opposite of the float model's classes", 1 - labels
        return
    yield "one more than the float model's classes", (labels - 1) % classes
    yield "one less than the float model's classes", (labels + 1) % classes
    if len(labels) < 8 * len(labels.unique()):  # with fewer, some order fits by chance
        return
    pairs, counts = torch.stack([labels, answers], 1).unique(dim=0, return_counts=True)
    meant: dict[int, int] = {}
    for label, answer in pairs[counts.argsort(descending=True, stable=True)].tolist():
        if label not in meant and answer not in meant.values():
            meant[label] = answer
    moved = [f"{label} is its {answer}" for label, answer in sorted(meant.items()) if label != answer]
    listed = ", ".join(moved[:3]) + (", ..." if len(moved) > 3 else "")
    renumbered = torch.tensor([meant.get(label, -1) for label in labels.tolist()])
    yield f"numbered in another order than the float model's classes ({listed})", renumbered


def _affordable(sample: Sequence[Labelled], signature: Signature) -> Sequence[Labelled]:
    per_value = signature.macs / max(1, math.prod(signature.inputs[0].shape[1:]))
    spent = np.cumsum([batch[0].numel() * per_value for batch, _ in sample])
    return sample[: int(np.searchsorted(spent, _MACS)) + 1]


def _float_inputs(signature: Signature, sample: Sequence[Labelled]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each one's place, and its values in the batches that are shaped like the first. Masks are no measurements."""
    for index, first in enumerate(sample[0][0]):
        if first.is_floating_point() and first.ndim and first.numel() and "mask" not in signature.inputs[index].name:
            values = torch.cat([batch[index].cpu() for batch, _ in sample if batch[index].shape[1:] == first.shape[1:]])
            if values.isfinite().all():
                yield index, values


def _undone(batches: Sequence[Labelled], index: int, mistake: Mistake) -> list[Labelled]:
    return [
        ((*batch[:index], mistake.undo(batch[index].cpu()), *batch[index + 1 :]), labels) for batch, labels in batches
    ]
