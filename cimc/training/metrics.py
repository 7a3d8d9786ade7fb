"""How a model's outputs are scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.data.batches import Data, batch_size, batches_of, first_of
from cimc.data.dataset import Dataset
from cimc.errors import CimcError
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops.devices import sent_to
from cimc.training.labels import Reading, Wanted, has_classes, main_output, read_labels

_JUDGED_SAMPLES = 64
_JUDGED_LABELS = 2**24  # elements
_LEAST_RECONSTRUCTED = 64  # values a sample; with fewer, a classifier may well have as many classes as features


@dataclass(frozen=True)
class Metric:
    """Accuracy, perplexity or mse. Without labels, it is agreement or mse against the float model's output."""

    name: str
    reading: Reading
    labelled: bool

    @property
    def rises(self) -> bool:
        """Whether more is better."""
        return self.name in ("accuracy", "agreement")

    @torch.no_grad()
    def summed(
        self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor] = ()
    ) -> tuple[Tensor, int]:
        """The sum of one batch's terms, and how many count. `teacher` is needed where there are no labels."""
        reading = self.reading
        if (labels is not None) != self.labelled:
            raise CimcError("some batches have labels, and others none", "give all of them labels, or none")
        if self.name == "mse":
            ours, wanted = reading.values(outputs, teacher[reading.output] if labels is None else labels)
            return (ours - wanted).square().double().sum(), ours.numel()
        scores = reading.scores(outputs)
        if labels is None:
            return (scores.argmax(1) == reading.scores(teacher).argmax(1)).double().sum(), len(scores)
        classes = reading.classes(outputs, labels)
        sent = sent_to(scores.device, classes)
        terms = scores.argmax(1) == sent if self.rises else functional.cross_entropy(scores, sent, reduction="none")
        return terms.double().sum(), int((classes >= 0).sum())

    def score(self, total: float, count: int) -> float:
        mean = total / max(count, 1)
        return math.exp(min(mean, 700)) if self.name == "perplexity" else mean


def choose_metric(model: CompiledModel, data: Data, wanted: Wanted = "auto") -> Metric:
    """From the float model's outputs for one batch."""
    size, order, every = batch_size(model.signature.inputs, _JUDGED_SAMPLES), None, None
    if isinstance(data, Dataset):
        order = np.linspace(0, len(data) - 1, size).astype(int)  # from all over, since data is often sorted by class
        every = None if data.labels is None else torch.tensor(data.labels[:: 1 + data.labels.size // _JUDGED_LABELS])
    batch, labels = first_of(batches_of(data, model.signature, size, order))
    graph = model.reference
    with evaluating(graph):
        outputs = graph(*(tensor.to(graph.device) for tensor in batch))
    if labels is None:
        index = main_output(outputs)
        reconstructs = wanted == "auto" and any(_is_reconstruction(outputs[index], given) for given in batch)
        if wanted == "values" or reconstructs or not has_classes(outputs[index]):
            return Metric("mse", Reading("values", index), labelled=False)
        return Metric("agreement", Reading("numbers", index), labelled=False)
    reading = read_labels(graph, outputs, labels.cpu(), wanted, every)
    tokenizer, record = model.provenance.preprocessing.tokenizer, model.signature.hugging_face
    next_token = (tokenizer and tokenizer.next_token) or (record and record.loss == "next-token")
    name = "mse" if reading.kind == "values" else "perplexity" if next_token else "accuracy"
    return Metric(name, reading, labelled=True)


def _is_reconstruction(output: Tensor, given: Tensor) -> bool:
    """Whether an output looks like an autoencoder's."""
    return given.is_floating_point() and output.shape == given.shape and output.shape[-1] >= _LEAST_RECONSTRUCTED
