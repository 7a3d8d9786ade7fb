"""Captures a model that generates so that one graph serves both whole sequences and new tokens with a cache.

The model is traced with an attention mask that is longer than its tokens, and with a cache that only marks where the
earlier keys and values would join. The graph so has the number of earlier tokens as a free size, which is 0 in a
plain call.
"""

import inspect
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx

from cimc.capture.hugging_face import pretrained_model
from cimc.capture.markers import CACHED, OPTIONAL_INPUT
from cimc.capture.programs import FlatCall
from cimc.errors import CimcError, first_line
from cimc.inputs.specs import InputSpec
from cimc.ir.decoding import DecodingStep
from cimc.ir.graph import Graph
from cimc.ir.hugging_face import CACHE_NAMES, HuggingFace
from cimc.ir.operators import aten
from cimc.ir.signature import Signature, Tree
from cimc.ops.decoding import Cached, OptionalInput

_PAST = 2  # tokens in the traced cache; a size of 0 or 1 would be fixed
_TRIED = 6  # tokens, in the trials of the float model and of the graph


class CachingCall(FlatCall):
    """The user's call with a cache, an attention mask and positions.

    Raises:
        CimcError: Here and in each method, where the model does not lend itself to this.
    """

    def __init__(self, plain: FlatCall, record: HuggingFace, example: Sequence[Tensor]) -> None:
        self.ids, self.mask, self.positions = map(record.of_decoder, ("input_ids", "attention_mask", "position_ids"))
        super().__init__(plain.model, plain.positional, plain.given | {self.mask: Tree(kind="tensor")})
        self.hooked, self.record = plain.hooked, record
        self.example = dict(zip(plain.names(), example, strict=True))
        parameters = inspect.signature(pretrained_model(self.model).forward).parameters
        self.cache = next((name for name in CACHE_NAMES if name in parameters), "")
        if not self.cache or self.mask not in parameters:
            raise CimcError("its forward takes no cache, or no attention mask")
        if self.ids not in self.example or self.positions in self.example or self.example[self.ids].shape[1] < 2:
            raise CimcError(f"that needs two or more {self.ids} in the example, and no {self.positions}")
        self.layers = _attention_layers(pretrained_model(self.model).config)
        self.takes_positions = self.positions in parameters and self._counts_positions_from_0()

    def called(self, values: dict[str, Any]) -> Any:
        count, length = values[self.ids].shape[1], values[self.mask].shape[1]
        added = {self.cache: self._marking_cache(length - count, length), "use_cache": True}
        if self.takes_positions:
            default = torch.arange(length - count, length).expand_as(values[self.ids])
            added[self.positions] = OPTIONAL_INPUT(default, self.positions)
        # Given a mask, transformers would copy shared keys and values for each head: the whole cache, at every token.
        with patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: True):
            output = super().called(values | added)
        return type(output)(**{name: value for name, value in output.items() if name not in CACHE_NAMES})

    def traced_example(self) -> list[Tensor]:
        """The example's first tokens count as earlier ones, so that the whole is no longer than the model allows."""
        length = max(self.example[self.ids].shape[1], 2 + _PAST)
        tensors = self._tokens(self.example, slice(0, length - _PAST))
        tensors[self.mask] = self._full_mask(length)
        return [tensors[name].clone() for name in self.names()]

    def finish(self, graph: Graph, signature: Signature) -> tuple[InputSpec, ...]:
        """Turn the markers into ops, check the graph against the model, and return the specs of the user's inputs."""
        specs = {spec.name: spec for spec in signature.inputs}
        lengths = [specs[name].free.get(1, (0, 0)) for name in (self.ids, self.mask)]
        if any(least != 1 for least, _ in lengths):
            raise CimcError("its code depends on the number of tokens")
        most = min((greatest for _, greatest in lengths if greatest), default=None)
        specs[self.ids] = specs[self.ids].model_copy(update={"free": specs[self.ids].free | {1: (1, most)}})
        if self.mask not in self.example:
            self._make_mask_optional(graph)
        for node in list(graph.fx.nodes):
            if node.target is CACHED:
                op = Cached(node.meta["origin"], *node.args[3:])
                _become(node, graph.add_op(op, op.part), node.args[:2])
            elif node.target is OPTIONAL_INPUT:
                _become(node, graph.add_op(OptionalInput(node.args[1])), node.args[:1])
        graph.prune()
        self._check(graph, signature.result.names(""))
        return tuple(specs[name].model_copy(update={"shape": tuple(x.shape)}) for name, x in self.example.items())

    def _marking_cache(self, past: int, length: int) -> Any:
        import transformers

        class Marking(transformers.DynamicLayer):
            def __init__(self, index: int) -> None:
                super().__init__()
                self.index = index

            def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
                all_keys = CACHED(keys, values, length, self.index, "keys")
                return all_keys, CACHED(values, keys, length, self.index, "values")

            def get_seq_length(self) -> int:
                return past

        class Forgetful(transformers.DynamicCache):
            """The encoder's keys and values are computed in the graph, as without a cache."""

            def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
                return keys, values

        cache = transformers.DynamicCache()
        cache.layers = [Marking(index) for index in range(self.layers)]
        return transformers.EncoderDecoderCache(cache, Forgetful()) if self.record.encoder_decoder else cache

    def _make_mask_optional(self, graph: Graph) -> None:
        inputs = dict(zip(self.names(), graph.fx.find_nodes(op="placeholder"), strict=True))
        with graph.fx.inserting_after(list(inputs.values())[-1]):
            ones = graph.fx.call_function(aten.ones_like.default, (inputs[self.ids],), {"dtype": torch.int64})
        with graph.fx.inserting_after(ones):
            mask = graph.fx.call_module(graph.add_op(OptionalInput(self.mask)), (ones,))
        for node in (ones, mask):
            node.meta = {"origin": "", "owner": "", "type": (2, torch.int64)}
        inputs[self.mask].replace_all_uses_with(mask)
        graph.fx.erase_node(inputs[self.mask])

    def _counts_positions_from_0(self) -> bool:
        """Other models work their positions out from the mask or the tokens, and are left to do so."""
        tensors = self._padded_trial()
        positions = torch.arange(tensors[self.ids].shape[1]).expand_as(tensors[self.ids])
        return _is_close(self._float_logits(tensors | {self.positions: positions}), self._float_logits(tensors))

    @torch.no_grad()
    def _check(self, graph: Graph, output_names: list[str]) -> None:
        """Tracing takes sizes for larger than 1, so try a call without a past, and then one with a single token."""
        import transformers

        tensors, cache = self._padded_trial(), transformers.DynamicCache()
        length = tensors[self.ids].shape[1]
        expected = self._float_logits(tensors)
        for tokens in (slice(0, length - 1), slice(length - 1, length)):
            step = self._tokens(tensors, tokens) | {self.mask: tensors[self.mask][:, : tokens.stop]}
            outputs = graph(*(step[name] for name in self.example), visit=DecodingStep(step, cache))
        same_outputs = len(outputs) == len(output_names)
        if not (same_outputs and _is_close(outputs[output_names.index("logits")][:, -1], expected[:, -1])):
            raise CimcError("with one, its graph does not give the model's own results")

    def _padded_trial(self) -> dict[str, Tensor]:
        """A few tokens of the example, of which the first is padding."""
        tensors = self._tokens(self.example, slice(0, _TRIED))
        tensors[self.mask] = self._full_mask(tensors[self.ids].shape[1])
        tensors[self.mask][:, 0] = 0
        return tensors

    @torch.no_grad()
    def _float_logits(self, tensors: dict[str, Tensor]) -> Tensor:
        values = {name: tree.fill(map(tensors.__getitem__, tree.names(name))) for name, tree in self.given.items()}
        added = {self.positions: tensors[self.positions]} if self.positions in tensors else {}
        try:
            return FlatCall.called(self.eval(), values | added)["logits"]
        except Exception as error:  # the model's code may raise anything
            raise CimcError(f"it gives no logits for a padded sequence: {first_line(error)}") from error

    def _full_mask(self, length: int) -> Tensor:
        return self.example.get(self.mask, self.example[self.ids].long()).new_ones(len(self.example[self.ids]), length)

    def _tokens(self, tensors: dict[str, Tensor], tokens: slice) -> dict[str, Tensor]:
        """Cut each input that has one value for each of the decoder's tokens."""
        shape, prefix = tensors[self.ids].shape, self.record.of_decoder("")
        return {
            name: x[:, tokens] if name.startswith(prefix) and x.shape == shape else x for name, x in tensors.items()
        }


def _attention_layers(config: Any) -> int:
    import transformers

    try:
        layers = transformers.DynamicCache(config=config).layers
    except (AttributeError, KeyError) as error:
        raise CimcError(f"its config does not describe a cache: {first_line(error)}") from error
    if not all(isinstance(layer, transformers.DynamicLayer) for layer in layers):
        raise CimcError("it keeps another state than keys and values")
    return len(layers)


def _become(node: fx.Node, key: str, args: tuple[Any, ...]) -> None:
    node.op, node.target, node.args = "call_module", key, args


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-4 * theirs.norm())
