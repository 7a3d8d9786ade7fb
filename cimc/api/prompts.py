"""Text from a prompt, on any engine."""

import time
from pathlib import Path
from typing import Any

import torch

from cimc.api.engines import EngineName, engine
from cimc.errors import CimcError
from cimc.frontend.hugging_face_generation import generate
from cimc.frontend.hugging_face_model import CompiledTransformer
from cimc.ir.decoding import takes_cache
from cimc.ir.graph import Batch
from cimc.ir.model import CompiledModel
from cimc.ops.randomness import own_randomness


def complete(
    model: CompiledModel,
    prompt: str,
    folder: Path,
    *,
    engine_name: EngineName,
    new_tokens: int,
    temperature: float,
    cache: bool,
    seed: int | None,
) -> dict[str, Any]:
    """The `text` that a build generates for a prompt, with its `tokens` and the time that they took.

    A temperature of 0 takes the likeliest token. `seed` is that of the noisy chip, and of the sampling. Only the torch
    engine has a cache.
    """
    if not (isinstance(model, CompiledTransformer) and model.can_generate() and model.main_input_name == "input_ids"):
        raise CimcError(
            f"{folder} holds no model that generates from text",
            "compile a Hugging Face language model; a build from before cimc generated must be compiled again",
        )
    if model.tokenizer is None:
        raise CimcError(
            f"{folder} holds no tokenizer", "compile a folder that has the tokenizer's files, or pass tokenizer="
        )
    ids = _token_ids(model, prompt, new_tokens)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    cache = cache and engine_name == "torch" and takes_cache(model.graph)
    options = sampling | {"max_new_tokens": new_tokens, "use_cache": cache, "attention_mask": torch.ones_like(ids)}
    options |= {"pad_token_id": model.tokenizer.pad_token_id, "return_dict_in_generate": False}
    with engine(model, engine_name, folder, seed) as flat_run, own_randomness(seed or 0):

        def run(
            inputs: Batch, **_: Any
        ) -> Any:  # one prompt has no padding, so the optional inputs keep their defaults
            return model.signature.result.fill(output.to(model.device) for output in flat_run(inputs))

        start = time.perf_counter()
        sequence = generate(model, (ids,), options, None if engine_name == "torch" else run)[0].tolist()
        seconds = time.perf_counter() - start
    tokens = sequence[1 if model.record.encoder_decoder else ids.shape[1] :]
    text = model.tokenizer.decode(sequence, skip_special_tokens=True)
    return {"text": text, "tokens": tokens, "engine": engine_name, "cache": cache, "seconds": round(seconds, 3)}


def _token_ids(model: CompiledTransformer, prompt: str, new_tokens: int) -> torch.Tensor:
    ids = model.tokenizer(prompt)["input_ids"]
    if not ids and (start := model.generation_config.bos_token_id) is not None:
        ids = [start]
    if not ids:
        raise CimcError("the prompt is empty, and the model has no token to start from", "give --prompt some text")
    limit = getattr(model.config, "max_position_embeddings", None)
    needed = max(len(ids), new_tokens) if model.record.encoder_decoder else len(ids) + new_tokens - 1
    if limit and 0 < limit < needed:
        raise CimcError(
            f"the prompt has {len(ids)} tokens and {new_tokens} are to follow, but the model has {limit} positions",
            "shorten the prompt, or lower --max-new-tokens",
        )
    return torch.tensor([ids], device=model.device)
