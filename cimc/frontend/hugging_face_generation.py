"""Generation by transformers itself, in an empty shell of the float model whose `forward` is the compiled one."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cimc.data.processors import import_transformers
from cimc.errors import CimcError
from cimc.ir.decoding import optional_inputs, takes_cache
from cimc.ir.hugging_face import IGNORED
from cimc.ir.model import evaluating
from cimc.ops.memo import unchanging

if TYPE_CHECKING:
    from cimc.frontend.hugging_face_model import CompiledTransformer


def generate(
    model: "CompiledTransformer",
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    run: Callable[..., Any] | None = None,
) -> Any:
    """The result of the float class's `generate`. Another engine may stand for `model.run`, without a cache."""
    if not model.can_generate() or "logits" not in model.signature.result.keys:
        raise CimcError(
            f"{model.record.name} does not generate", "compile a model with a language head, such as one ForCausalLM"
        )
    if (kind := kwargs.get("cache_implementation")) not in (None, "dynamic"):
        raise CimcError(f"a compiled model has no {kind} cache", "leave out cache_implementation")
    shell = _shell(model)
    shell.generation_config = copy.deepcopy(model.generation_config)
    shell.generation_config.cache_implementation = None
    if run or not takes_cache(model.graph):
        kwargs = {**kwargs, "use_cache": False}
    _redirect(shell, model, partial(model.call_on, run) if run else model)
    with evaluating(model), unchanging():
        return shell.generate(*args, **kwargs)


def decoder_inputs_for(model: "CompiledTransformer", labels: Tensor) -> Tensor:
    """The labels, moved right by one behind the start token; or as the float class has it, if that says."""
    if hasattr(_float_class(model), "prepare_decoder_input_ids_from_labels"):
        # It reads only the configuration, and a shell takes too long to build at each step of a training.
        bare = torch.nn.Module.__new__(_float_class(model))
        torch.nn.Module.__init__(bare)
        bare.config = model.config
        return bare.prepare_decoder_input_ids_from_labels(labels)
    shifted = labels.roll(1, 1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)


def _float_class(model: "CompiledTransformer") -> Any:
    """Its name comes from a build, so only a model of transformers is taken."""
    transformers = import_transformers("generating")
    kind = getattr(transformers, model.record.base, None)
    if not (inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)):
        raise CimcError(f"this version of transformers has no model {model.record.base}", "upgrade transformers")
    if issubclass(kind, transformers.GenerationMixin):
        return kind
    return type(model.record.name, (kind, transformers.GenerationMixin), {})


def _shell(model: "CompiledTransformer") -> Any:
    """The float model without its weights: they have their shapes and their device, and take no memory."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        shell = _float_class(model)(config)
    shell.register_parameter("anchor", torch.nn.Parameter(torch.zeros(0)))  # a bare PreTrainedModel has no other
    return shell.eval()._apply(lambda tensor: torch.zeros((), device=model.device).expand(tensor.shape))


def _redirect(shell: Any, model: "CompiledTransformer", compiled: Callable[..., Any]) -> None:
    """The graph holds the encoder too, so the shell's encoder only hands its input on."""
    from transformers.modeling_outputs import BaseModelOutput

    main_input = model.main_input_name
    inputs = {*model.signature.input_names(), *optional_inputs(model.graph)}

    def forward(encoder_outputs: Any = None, **given: Any) -> Any:
        if encoder_outputs is not None:
            given[main_input] = encoder_outputs[0]
        # Without a place for them, the graph works the positions out itself.
        unused = {"cache_position", "position_ids", "decoder_position_ids"} - inputs
        if model.config.model_type == "whisper":  # whose encoder takes no notice of a mask
            unused |= {"attention_mask"} - inputs
        return compiled(**{name: value for name, value in given.items() if name not in unused})

    own_class = model.record.base != "PreTrainedModel"
    forward.__signature__ = inspect.signature(shell.forward if own_class else model.forward)  # type: ignore[attr-defined]
    shell.forward = forward
    if model.record.encoder_decoder:
        shell.get_encoder().forward = lambda **kwargs: BaseModelOutput(last_hidden_state=kwargs[main_input])
