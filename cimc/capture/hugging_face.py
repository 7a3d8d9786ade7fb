"""Recognises a Hugging Face model, readies it for tracing, and describes it for the build."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from cimc.capture.hugging_face_losses import matching_loss
from cimc.ir.hugging_face import HuggingFace


def make_capturable(module: nn.Module) -> None:
    """Switch off the cache, checkpointing and any external attention kernel in the transformers models in `module`."""
    if "transformers" not in sys.modules:
        return
    for layer in module.modules():
        if getattr(layer, "gradient_checkpointing", False) is True:
            layer.gradient_checkpointing = False  # type: ignore[assignment]
        config = getattr(layer, "config", None)
        if isinstance(config, sys.modules["transformers"].PretrainedConfig):
            if hasattr(config, "use_cache"):
                config.use_cache = False
            if config._attn_implementation not in (None, "eager", "sdpa"):
                config._attn_implementation = "eager"


def pretrained_model(module: nn.Module) -> Any:
    """The transformers model that `module` is, or that PEFT has wrapped in it; None for any other module."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    inner = module.get_base_model() if hasattr(module, "get_base_model") else module  # type: ignore[operator]
    return inner if isinstance(inner, sys.modules["transformers.modeling_utils"].PreTrainedModel) else None


def describe(module: nn.Module, float_copy: nn.Module, example: Mapping[str, Any]) -> HuggingFace | None:
    """The record of a Hugging Face model. Its settings are those of `module`, and only `float_copy` is run."""
    if (model := pretrained_model(module)) is None:
        return None
    base = next(kind for kind in type(model).__mro__ if _is_built_in(kind))
    return HuggingFace(
        name=type(model).__name__,
        base=base.__name__,
        config=as_json(model.config),
        generation_config=as_json(model.generation_config) if model.can_generate() else None,
        main_input=model.main_input_name,
        encoder_decoder=bool(getattr(model.config, "is_encoder_decoder", False)),
        loss=matching_loss(float_copy, model.config, example),
        loss_type=getattr(model, "loss_type", None),
    )


def as_json(config: Any) -> str:
    """A model's or a generation's configuration, without the folder that it was loaded from."""
    fields = {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}
    return json.dumps(fields, default=str)


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and issubclass(kind, nn.Module)
