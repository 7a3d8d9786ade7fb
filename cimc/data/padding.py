"""The padding of sequences, as their attention masks mark it."""

from collections.abc import Sequence

from torch import Tensor

from cimc.inputs.specs import InputSpec
from cimc.ir.graph import Batch

_DECODER_PREFIXES = ("decoder", "tgt")


class Padding:
    """Which inputs of a model are masks, and which others each mask speaks for."""

    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self.specs = specs
        self.masks: dict[int, list[int]] = {}
        for in_decoder in (False, True):
            side = [index for index, spec in enumerate(specs) if spec.name.startswith(_DECODER_PREFIXES) == in_decoder]
            mask = next((index for index in side if _is_mask(specs[index])), None)
            if mask is None:
                continue
            length = specs[mask].shape[1]
            sequences = [index for index in side if 1 in specs[index].free and specs[index].shape[1] == length]
            # A second axis of that length, as in a matrix of positions by positions, would have to be cut too.
            if not any(axis > 1 and specs[i].shape[axis] == length for i in side for axis in specs[i].free):
                self.masks[mask] = sequences

    def removed(self, sample: Batch, labels: Tensor | None) -> tuple[Batch, Tensor | None]:
        """A batch of one sample, without the hidden positions at its start and its end."""
        inputs = list(sample)
        labels_follow = any(spec.name.startswith(_DECODER_PREFIXES) for spec in self.specs)
        for mask, sequences in self.masks.items():
            name, length = self.specs[mask].name, sample[mask].shape[1]
            shown = _shown(name, sample[mask][0]).nonzero().flatten().tolist()
            if not shown:
                continue
            least = max(self.specs[index].free[1][0] for index in sequences)
            end = min(length, max(shown[-1] + 1, shown[0] + least))
            kept = slice(max(0, min(shown[0], end - least)), end)
            for index in sequences:
                if sample[index].shape[1] == length:
                    inputs[index] = sample[index][:, kept]
            by_position = labels is not None and labels.shape[1:2] == (length,) and not labels.is_floating_point()
            if labels is not None and by_position and labels_follow == name.startswith(_DECODER_PREFIXES):
                labels = labels[:, kept]
        return tuple(inputs), labels


def _is_mask(spec: InputSpec) -> bool:
    return spec.name.endswith("mask") and len(spec.shape) == 2 and 1 in spec.free


def _shown(name: str, mask: Tensor) -> Tensor:
    """Which positions count, by the conventions of torch.nn and of transformers."""
    additive = mask.is_floating_point() and bool((mask < 0).any())
    if additive or name.endswith(("padding_mask", "pad_mask")):
        return mask == 0
    if name.endswith(("attention_mask", "attn_mask")):
        return mask != 0
    return mask == mask[0]  # either convention may hold, and a sequence starts with what counts
