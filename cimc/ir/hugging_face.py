"""What a build remembers of a Hugging Face model, and the conventions of its calls."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn import functional

from cimc.settings import Record

CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed the argument
IGNORED = -100  # a label that does not count

# `next-token` shifts its labels by one, and `tokens` does not. A `sample` has one class, several, or values to match.
Loss = Literal["next-token", "tokens", "sample", "span", "pixels"]
_ClassName = Annotated[str, Field(pattern=r"^[^\W\d]\w*$")]


def _is_an_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError("a configuration must be a JSON object")
    return text


_Configuration = Annotated[str, AfterValidator(_is_an_object)]


class HuggingFace(Record):
    name: _ClassName  # of the model's class
    base: _ClassName  # the nearest class that is part of transformers
    config: _Configuration
    generation_config: _Configuration | None = None  # None where the model does not generate
    main_input: str
    encoder_decoder: bool = False
    loss: Loss | None = None  # the one that gave the float model's own loss; None where none did
    loss_type: str | None = None  # transformers' word for it, which its Trainer reads

    def of_decoder(self, name: str) -> str:
        """The argument that has this role on the side that generates, such as `decoder_input_ids`."""
        return f"decoder_{name}" if self.encoder_decoder else name

    def label_names(self) -> tuple[str, ...]:
        """The arguments that go to the loss, and not into the graph."""
        if self.loss is None:
            return ()
        return ("start_positions", "end_positions") if self.loss == "span" else ("labels",)

    def without_idle(self, given: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
        """Leave out the arguments that the graph has no input for, where they would change nothing."""
        return {name: value for name, value in given.items() if name in inputs or not self._is_idle(name, value)}

    def _is_idle(self, name: str, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return value is None or (value is False and name.startswith("output_"))
        if name.endswith("attention_mask") and value.ndim == 2:
            # No token sees the padding that follows it.
            causal = self.generation_config is not None and name == self.of_decoder("attention_mask")
            return bool((value.long().diff() <= 0).all() if causal else value.all())
        return False

    def of_batch(self, given: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
        """What the graph takes of a collator's batch."""
        return self.without_idle({name: given[name] for name in given if name not in self.label_names()}, inputs)

    def next_tokens(self, inputs: Mapping[str, Tensor], labels: Tensor | None) -> Tensor | None:
        """Labels as cimc's own loops take them. transformers labels a token with itself, and shifts in the loss."""
        ids = inputs.get("input_ids")
        if self.loss != "next-token" or labels is None or ids is None or labels.shape != ids.shape:
            return labels
        is_unshifted = ((labels == ids) | (labels == IGNORED)).all()
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if is_unshifted else labels
