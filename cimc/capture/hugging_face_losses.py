"""The losses of Hugging Face models. They are computed from a graph's outputs, so labels stay out of the export."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from cimc.ir.hugging_face import Loss

_LABELS = ("labels", "start_positions", "end_positions")


def loss_of(loss: Loss, outputs: Mapping[str, Any], config: Any, **labels: Any) -> Tensor:
    """transformers' own loss function of that kind. `labels` also holds options such as `num_items_in_batch`."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    if loss == "span":
        return LOSS_MAPPING["ForQuestionAnswering"](outputs["start_logits"], outputs["end_logits"], **labels)
    logits = outputs["logits"]
    labels = tree_map_only(Tensor, lambda tensor: tensor.to(logits.device).contiguous(), labels)
    if loss == "sample":
        return LOSS_MAPPING["ForSequenceClassification"](pooled_logits=logits, config=config, **labels)
    if loss == "pixels":
        ignored = config.semantic_loss_ignore_index
        return LOSS_MAPPING["ForSemanticSegmentation"](logits, **{"ignore_index": ignored} | labels)
    function = LOSS_MAPPING["ForCausalLM" if loss == "next-token" else "ForMaskedLM"]
    return function(logits, vocab_size=logits.shape[-1], **labels)


@torch.no_grad()
def matching_loss(model: nn.Module, config: Any, example: Mapping[str, Any]) -> Loss | None:
    """The loss that gives what the model itself returns for made-up labels; None for a loss of its own."""
    inputs = tree_map_only(Tensor, _two_samples, {name: example[name] for name in example if name not in _LABELS})
    # The model's code may raise anything on labels that are not meant for it.
    with suppress(Exception), torch.random.fork_rng([]):
        outputs = model.eval()(**inputs)
        for loss, labels in _candidates(outputs, config):
            with suppress(Exception):
                own = model(**inputs, **labels)
                if torch.allclose(loss_of(loss, own, copy.deepcopy(config), **labels), own["loss"], 1e-6, 0):
                    return loss
    return None


def _two_samples(tensor: Tensor) -> Tensor:
    tensor = tensor[[0, -1]] if tensor.ndim else tensor
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _candidates(outputs: Mapping[str, Any], config: Any) -> Iterator[tuple[Loss, dict[str, Tensor]]]:
    """Each loss that suits the outputs' shapes, with labels that hold different classes."""

    def classes(count: int, *shape: int) -> Tensor:
        return torch.arange(torch.Size(shape).numel()).reshape(shape) % count

    if "start_logits" in outputs:
        starts = classes(outputs["start_logits"].shape[1], 2)
        yield "span", {"start_positions": starts, "end_positions": starts.flip(0)}
        return
    logits = outputs["logits"]
    if logits.ndim == 4:
        yield "pixels", {"labels": classes(logits.shape[1], len(logits), *logits.shape[2:])}
        return
    labels = {"labels": classes(logits.shape[-1], *logits.shape[:-1])}
    if logits.ndim == 3:
        yield "next-token", labels
    elif logits.shape[1] == 1 or config.problem_type in ("regression", "multi_label_classification"):
        yield "sample", {"labels": classes(3, *logits.shape) / 2}
    elif logits.shape[1] == config.num_labels:
        yield "sample", labels
    yield "tokens", labels
