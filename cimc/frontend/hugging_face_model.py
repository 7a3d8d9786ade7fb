"""A compiled Hugging Face model, with the interface that its users and their tools expect."""

import copy
import dataclasses
import importlib.util
import inspect
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from cimc.capture.hugging_face import as_json
from cimc.capture.hugging_face_losses import loss_of
from cimc.data.processors import import_transformers, load_tokenizer
from cimc.errors import CimcError, CimcWarning, first_line
from cimc.frontend.hugging_face_cache import cache_to_extend, decoding_hooks
from cimc.frontend.hugging_face_generation import decoder_inputs_for, generate
from cimc.ir.decoding import optional_inputs, takes_cache
from cimc.ir.hugging_face import CACHE_NAMES, HuggingFace
from cimc.ir.model import CompiledModel

_LOSS_OPTIONS = ("num_items_in_batch", "shift_labels", "ignore_index")


class CompiledTransformer(CompiledModel):
    """A compiled Hugging Face model: it has `config` and `generate`, and takes `labels` and a key-value cache.

    Each model's class is a subclass with the float model's name and the arguments of its `forward`, since that is how
    the tools of transformers find out what a model is.
    """

    _keys_to_ignore_on_save = None  # Trainer reads it

    @property
    def record(self) -> HuggingFace:
        return self.signature.hugging_face  # type: ignore[return-value]

    @cached_property
    def config(self) -> Any:
        """The float model's configuration. Changes are saved with the build, and do not reach the graph."""
        transformers, fields = import_transformers("a model's config"), json.loads(self.record.config)
        with _reading("config"):
            known = fields.get("model_type") in transformers.CONFIG_MAPPING
            kind = transformers.CONFIG_MAPPING[fields["model_type"]] if known else transformers.PretrainedConfig
            # Always given: the fields could otherwise name a kernel, which transformers would download and run.
            return kind.from_dict(fields, attn_implementation="eager")

    @cached_property
    def generation_config(self) -> Any:
        """The defaults of `generate`; None where the model does not generate."""
        if self.record.generation_config is None:
            return None
        transformers = import_transformers("generating")
        with _reading("generation_config"):
            return transformers.GenerationConfig.from_dict(json.loads(self.record.generation_config))

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that the build holds; None where it has none."""
        record = self.provenance.preprocessing.tokenizer
        return None if record is None else load_tokenizer(record)

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def main_input_name(self) -> str:
        return self.record.main_input

    @property
    def loss_type(self) -> str | None:
        return self.record.loss_type

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Whether the loss divides by `num_items_in_batch`. If not, Trainer averages over accumulated batches."""
        return self.record.loss in ("next-token", "tokens")

    def can_generate(self) -> bool:
        return self.record.generation_config is not None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with all its arguments, on the chip's arithmetic.

        It always runs in eval mode. For a noisy chip, call it inside `cimc.programmed`.
        """
        return generate(self, args, kwargs)

    def activation_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Trainer calls this where it is told to save memory. The training is the same without."""
        warnings.warn("a compiled model does no gradient checkpointing", CimcWarning, stacklevel=2)

    gradient_checkpointing_enable = activation_checkpointing_enable  # its name in earlier versions of transformers

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """What an encoder-decoder's decoder reads while it is to predict `labels`."""
        return decoder_inputs_for(self, labels)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_on(self.run, *args, **kwargs)

    def call_on(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`forward`, where `run` stands for `self.run`."""
        given = {name: value for name, value in self.signature.named(args, kwargs).items() if value is not None}
        labels = self._take_labels(given)
        as_tuple = not given.pop("return_dict", True)
        kept = 0 if self._was_in_example("logits_to_keep") else given.pop("logits_to_keep", 0)
        cache = self._take_cache(given)
        self._add_defaults(given, labels, cache)
        hooks = decoding_hooks(self, given, cache)
        given = self.record.without_idle(given, self.signature.input_names())
        output = run(self.signature.flatten((), given), **hooks)
        if not isinstance(output, Mapping):
            return output
        fields = dict(output)
        if isinstance(kept, Tensor) or kept:
            fields["logits"] = fields["logits"][:, kept if isinstance(kept, Tensor) else slice(-kept, None)]
        if labels and self.record.loss:
            fields = {"loss": loss_of(self.record.loss, fields, self.config, **labels)} | fields
        if cache is not None:
            fields[_cache_field(output)] = cache
        output = type(output)(**fields)
        return tuple(output.values()) if as_tuple else output

    def _was_in_example(self, name: str) -> bool:
        """Whether the example gave an argument, which is then a part of the graph."""
        tree = self.signature.arguments.get(name)
        return bool(tree and (tree.kind != "constant" or tree.value))

    def _take_labels(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the loss; none without labels."""
        options = {name: given.pop(name) for name in _LOSS_OPTIONS if name in given}
        if "labels" in given and self.record.loss is None and not self._was_in_example("labels"):
            raise CimcError(
                f"{self.record.name} has none of the usual losses, so the compiled model takes no labels",
                "compute the loss from its outputs, or compile with labels among the example inputs",
            )
        labels = {name: given.pop(name) for name in self.record.label_names() if name in given}
        return labels | options if labels and len(labels) == len(self.record.label_names()) else {}

    def _take_cache(self, given: dict[str, Any]) -> Any:
        """The cache that this call extends and returns, if any."""
        caches = [given.pop(name) for name in CACHE_NAMES if name in given]
        wanted = given.pop("use_cache", None)
        if self.training or not takes_cache(self.graph):
            if caches and caches[0].get_seq_length():
                cause, hint = (
                    ("in train mode", "call eval()") if self.training else ("at all", "see its summary's notes")
                )
                raise CimcError(f"the compiled model takes no key-value cache {cause}", hint)
            return None
        if caches or wanted or (wanted is None and self._caches_by_default()):
            return cache_to_extend(caches[0] if caches else None, self.record)
        return None

    def _caches_by_default(self) -> bool:
        """Without `config`, so that a plain call needs no transformers."""
        if "config" in vars(self):
            return bool(getattr(self.config, "use_cache", False))
        return bool(json.loads(self.record.config).get("use_cache") and importlib.util.find_spec("transformers"))

    def _add_defaults(self, given: dict[str, Any], labels: Mapping[str, Any], cache: Any) -> None:
        """Inputs that the graph needs, and that a call of the float model may leave out."""
        if "labels" in labels and self._was_in_example("decoder_input_ids") and "decoder_input_ids" not in given:
            given["decoder_input_ids"] = decoder_inputs_for(self, labels["labels"])
        for prefix in ("", "decoder_"):
            if (ids := given.get(f"{prefix}input_ids")) is None:
                continue
            past = cache.get_seq_length() if cache is not None and prefix == self.record.of_decoder("") else 0
            mask = f"{prefix}attention_mask"
            if self._was_in_example(mask) or (past and mask in optional_inputs(self.graph)):
                given.setdefault(mask, ids.new_ones(len(ids), past + ids.shape[1]))
        if self._was_in_example("token_type_ids") and "input_ids" in given:
            given.setdefault("token_type_ids", torch.zeros_like(given["input_ids"]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find the subclass by its name."""
        return _blank, (self.record.name, self.signature.forward_signature()), self.__getstate__()


def with_interface(model: CompiledModel, float_model: Any = None) -> CompiledModel:
    """Make a compiled Hugging Face model a `CompiledTransformer`, in place. Any other model stays as it is.

    `float_model` lends it its configuration, whose class a build can restore only if it is part of transformers.
    """
    if record := model.signature.hugging_face:
        model.__class__ = _class_for(record.name, model.signature.forward_signature())
        if float_model is not None:
            model.config = copy.deepcopy(float_model.config)
    return model


def store_configs(model: CompiledModel) -> None:
    """Put what the user has made of `config` and `generation_config` into the record that a build saves."""
    if isinstance(model, CompiledTransformer):
        used = {name: as_json(each) for name in ("config", "generation_config") if (each := vars(model).get(name))}
        model.signature = model.signature.model_copy(update={"hugging_face": model.record.model_copy(update=used)})


@cache
def _class_for(name: str, signature: inspect.Signature) -> type[CompiledTransformer]:
    def forward(self: CompiledTransformer, *args: Any, **kwargs: Any) -> Any:
        return CompiledTransformer.forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    members = {"forward": forward, "__qualname__": f"CompiledTransformer[{name}]", "__module__": __name__}
    return type(name, (CompiledTransformer,), members | {"__doc__": CompiledTransformer.__doc__})


def _blank(name: str, signature: inspect.Signature) -> CompiledTransformer:
    return object.__new__(_class_for(name, signature))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each configuration checks its fields in its own way
        raise CimcError(
            f"transformers cannot read the model's {name}: {first_line(error)}",
            "install the version of transformers that it was compiled with",
        ) from None


def _cache_field(output: Any) -> str:
    fields = {field.name for field in dataclasses.fields(output)} if dataclasses.is_dataclass(output) else set()
    return next((name for name in CACHE_NAMES if name in fields), CACHE_NAMES[0])
