"""Joins a call's key-value cache, attention mask and positions to a compiled model's graph."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cimc.data.processors import import_transformers
from cimc.errors import CimcError
from cimc.ir.decoding import DecodingStep, EncoderValues, optional_inputs, takes_cache
from cimc.ir.hugging_face import HuggingFace
from cimc.ops.decoding import Cached

if TYPE_CHECKING:
    from cimc.frontend.hugging_face_model import CompiledTransformer


def cache_to_extend(given: Any, record: HuggingFace) -> Any:
    """The caller's cache, or a new one. It keeps all tokens, since a sliding window is a part of the graph's mask."""
    transformers = import_transformers("a key-value cache")
    given = transformers.DynamicCache() if given is None else given
    if record.encoder_decoder and not isinstance(given, transformers.EncoderDecoderCache):
        given = transformers.EncoderDecoderCache(given, transformers.DynamicCache())
    cache = _of_decoder(given)
    if isinstance(cache, transformers.DynamicCache) and not cache.get_seq_length():
        cache.layers = [transformers.DynamicLayer() for _ in cache.layers]
    if not isinstance(cache, transformers.DynamicCache) or any(cache.is_sliding):
        raise CimcError(
            f"the compiled model cannot go on from this {type(cache).__name__}",
            "pass no cache, an empty DynamicCache, or the one that it returned",
        )
    return given


def decoding_hooks(model: "CompiledTransformer", given: dict[str, Any], cache: Any) -> dict[str, Any]:
    """The keywords for this run of the graph. The values of its optional inputs are taken out of `given`."""
    ids, mask, positions = map(model.record.of_decoder, ("input_ids", "attention_mask", "position_ids"))
    if not takes_cache(model.graph) or ids not in given:
        return {}
    past = 0 if cache is None else cache.get_seq_length()
    _check_lengths(given[ids], given.get(mask), given.get(positions), past)
    if past:  # the longest sequence counts the earlier tokens too
        spec = next(spec for spec in model.signature.inputs if spec.name == ids)
        spec.check((len(given[ids]), past + given[ids].shape[-1]))
    supplied = {name: given.pop(name).long() for name in optional_inputs(model.graph) & given.keys()}
    if positions in supplied:
        supplied[positions] = supplied[positions].expand_as(given[ids])
    if cache is None:
        return {"visit": DecodingStep(supplied, None)} if supplied else {}
    hooks = {"visit": DecodingStep(supplied, _of_decoder(cache))}
    if not model.record.encoder_decoder:
        return hooks
    if past:
        if not hasattr(cache, "encoder_values"):
            raise CimcError("this cache was filled by another model", "pass the one that this model returned")
        return hooks | {"settled": cache.encoder_values}
    encoder = EncoderValues(model.graph, [spec.name.startswith("decoder_") for spec in model.signature.inputs])
    cache.encoder_values = encoder.known
    # Those hold the encoder's keys and values too. Whisper still looks for each sample's here.
    nothing = torch.zeros(len(given[ids]), 1, 0, 1, device=model.device)
    for layer in sorted({op.layer for op in model.graph.every(Cached)}):
        cache.cross_attention_cache.update(nothing, nothing, layer)
    return hooks | {"observe": encoder.observe}


def _of_decoder(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _check_lengths(ids: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
    if ids.ndim != 2:
        return  # the signature refuses it
    if mask is not None and mask.shape != (expected := (len(ids), past + ids.shape[1])):
        raise CimcError(
            f"the attention mask has shape {list(mask.shape)}, and these tokens need {list(expected)}",
            "give it one value for each token, with those in the cache first",
        )
    if positions is not None and positions.shape not in (ids.shape, (1, ids.shape[1])):
        raise CimcError(
            f"the positions have shape {list(positions.shape)}, and the tokens {list(ids.shape)}", "give one a token"
        )
    if positions is not None and mask is None and (positions.diff() != 1).any():
        raise CimcError(
            "the positions start again, and the compiled model cannot keep packed sequences apart",
            "pad the sequences instead, or pass an attention mask to let them see each other",
        )
