"""Models in the Hugging Face layout, with their image processor or tokenizer. Remote code is never run."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cimc.data.text_files import DEFAULT_LENGTH
from cimc.errors import CimcError, first_line
from cimc.frontend.loaded_model import LoadedModel
from cimc.frontend.timm_backbones import without_timm
from cimc.inputs.preprocessing import Normalization, Preprocessing, Resize, Tokenizer
from cimc.inputs.specs import InputSpec

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
_EXPORT_IT = "if you trust the model, load it yourself and save it with torch.export.save"


def load_hugging_face(source: str) -> LoadedModel:
    """`source` is a folder or a name on the hub."""
    folder = Path(source)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise CimcError(f"{source} is a folder without config.json", "give a model file, or what save_pretrained wrote")
    try:
        import transformers
    except ImportError:
        raise CimcError(
            f"{source} needs transformers, which is not installed", "pip install 'transformers>=5'"
        ) from None
    try:
        with _quiet(transformers.utils.logging):
            model = _load_weights(transformers, source)
            inputs, preprocessing = _describe_inputs(transformers, source, model)
    except CimcError:
        raise
    except Exception as error:  # the hub, the file readers and the model classes each have errors of their own
        hint = (
            "save the model again" if folder.is_dir() else "check the name and the connection, or give a local folder"
        )
        raise CimcError(f"cannot load {source}: {first_line(error)}", hint) from None
    return LoadedModel(model, folder.resolve().name if folder.is_dir() else folder.name, inputs, preprocessing)


def make_capturable(module: nn.Module) -> None:
    """Switch off the key-value cache and any external attention kernel in the transformers models inside `module`."""
    if "transformers" not in sys.modules:
        return
    for layer in module.modules():
        config = getattr(layer, "config", None)
        if isinstance(config, sys.modules["transformers"].PretrainedConfig):
            if hasattr(config, "use_cache"):
                config.use_cache = False
            if config._attn_implementation not in (None, "eager", "sdpa"):
                config._attn_implementation = "eager"


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load_weights(transformers: Any, source: str) -> Any:
    fields = transformers.PretrainedConfig.get_config_dict(source)[0]
    if "quantization_config" in fields:
        raise CimcError(f"{source} is already quantized", "give the float model that it was made from")
    name = (fields.get("architectures") or ["AutoModel"])[0]
    model_class: Any = getattr(transformers, name, None)
    built_in = inspect.isclass(model_class) and issubclass(model_class, transformers.PreTrainedModel)
    if not (built_in or name == "AutoModel") or (
        "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING
    ):
        raise CimcError(f"{source} needs {name}, whose code is not part of transformers", _EXPORT_IT)
    # Always given: the config could otherwise name a kernel, which transformers would download and run.
    attention = "sdpa" if getattr(model_class, "_supports_sdpa", False) else "eager"
    options = {"attn_implementation": attention} | without_timm(transformers, fields)
    model, report = model_class.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise CimcError(
            f"{source} has no weights for {', '.join(missing[:3])}, so {name} would be partly random",
            "name the right class under architectures in config.json, or save the trained model again",
        )
    return model


def _describe_inputs(transformers: Any, source: str, model: Any) -> tuple[tuple[InputSpec, ...] | None, Preprocessing]:
    def find(file: str) -> str | None:
        return transformers.utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False)

    config, kind = model.config, type(model).__name__
    classes: tuple[str, ...] = ()
    if kind.endswith(("ForSequenceClassification", "ForImageClassification")) and config.num_labels > 1:
        classes = tuple(str(config.id2label[number]) for number in sorted(config.id2label))

    if model.main_input_name == "pixel_values":
        file = find("preprocessor_config.json")
        processor = json.loads(Path(file).read_text(encoding="utf-8-sig")) if file else None
        resize = _resize(processor) if processor else None
        size = resize.crop if resize else getattr(config, "image_size", None)
        preprocessing = Preprocessing(
            normalization=_normalization(processor) if processor else None, resize=resize, classes=classes
        )
        if size is None:
            return None, preprocessing
        shape = (1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return (InputSpec(name="pixel_values", shape=shape),), preprocessing

    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):  # Whisper's 30 seconds
        sound = InputSpec(name="input_features", shape=(1, config.num_mel_bins, 2 * config.max_source_positions))
        tokens = InputSpec(name="decoder_input_ids", dtype="int64", shape=(1, 16))
        return (sound, tokens) if config.is_encoder_decoder and not classes else (sound,), Preprocessing(
            classes=classes
        )
    if model.main_input_name != "input_ids":
        return None, Preprocessing(classes=classes)
    limit = getattr(config, "max_position_embeddings", None)
    next_token = kind.endswith(("ForCausalLM", "LMHeadModel"))
    tokenizer = None
    if any(map(find, _TOKENIZER_FILES)):  # without them, AutoTokenizer makes up an empty vocabulary
        loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        limit = min(limit or sys.maxsize, loaded.model_max_length)
        if hasattr(loaded, "backend_tokenizer"):
            pad_ids = (loaded.pad_token_id, getattr(config, "pad_token_id", None), 0)
            tokenizer = Tokenizer(
                definition=loaded.backend_tokenizer.to_str(),
                pad_id=next(pad_id for pad_id in pad_ids if pad_id is not None),
                max_length=limit if 0 < limit < sys.maxsize else None,
                next_token=next_token,
            )
    preprocessing = Preprocessing(tokenizer=tokenizer, classes=classes)
    names = ["input_ids"] if next_token else ["input_ids", "attention_mask"]
    if getattr(config, "type_vocab_size", 0) > 1 and not next_token:
        names.append("token_type_ids")
    if getattr(config, "is_encoder_decoder", False) and not classes:
        names.append("decoder_input_ids")
    length = limit if limit and 0 < limit < DEFAULT_LENGTH else DEFAULT_LENGTH
    taken = inspect.signature(model.forward).parameters
    return tuple(
        InputSpec(name=name, dtype="int64", shape=(1, length)) for name in names if name in taken
    ), preprocessing


def _normalization(processor: dict[str, Any]) -> Normalization | None:
    divisor = round(1 / processor.get("rescale_factor", 1 / 255), 6) if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return Normalization(divisor=divisor)
    if processor.get("image_mean") is None or processor.get("image_std") is None or processor.get("rescale_offset"):
        return None
    mean, std = (
        value if isinstance(value, list) else [value] for value in map(processor.get, ("image_mean", "image_std"))
    )
    return Normalization.model_validate({"divisor": divisor, "mean": mean, "std": std})


def _resize(processor: dict[str, Any]) -> Resize | None:
    def read(size: Any) -> Any:
        if isinstance(size, dict):
            return (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
        return tuple(size) if isinstance(size, list) else size

    def square(size: Any) -> tuple[int, int]:
        return (size, size) if isinstance(size, int) else size

    size = read(processor.get("size"))
    resample = processor.get("resample", 2)
    if size is None or not processor.get("do_resize", True):
        return None
    if processor.get("crop_pct") and isinstance(size, int) and size < 384:  # ConvNeXt's rule, which ResNet shares
        return Resize(size=int(size / processor["crop_pct"]), crop=square(size), resample=resample)
    if processor.get("do_center_crop") and processor.get("crop_size"):
        return Resize(size=size, crop=square(read(processor["crop_size"])), resample=resample)
    keeps_aspect = isinstance(processor["size"], dict) and not processor.get("crop_pct")
    return Resize(size=size if keeps_aspect else square(size), crop=square(size), resample=resample)
