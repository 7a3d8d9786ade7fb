"""What a Hugging Face model takes, as its own processor and tokenizer say."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from cimc.data.processors import MODES, load_processor, measured_normalization, processed, tokenizer_files
from cimc.data.text_files import DEFAULT_LENGTH
from cimc.errors import CimcError, first_line
from cimc.inputs.preprocessing import ImageProcessor, Preprocessing, Tokenizer
from cimc.inputs.specs import InputSpec

Inputs = tuple[tuple[InputSpec, ...] | None, Preprocessing]

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PROBE_SIDES = 256, 384  # pixels


def describe_inputs(transformers: Any, source: str, model: Any) -> Inputs:
    """The model's inputs, or None where nothing gives their shapes; and how data becomes them."""
    config = model.config
    classes: tuple[str, ...] = ()
    classifies = "ForSequenceClassification" in (kind := type(model).__name__) or "ForImageClassification" in kind
    if classifies and config.num_labels > 1:
        classes = tuple(str(config.id2label[number]) for number in sorted(config.id2label))
    if model.main_input_name == "pixel_values" or "ForImageClassification" in kind:
        return _picture_inputs(transformers, source, model, classes)
    if model.main_input_name == "input_ids":
        return _text_inputs(transformers, source, model, classes)
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):  # Whisper's 30 seconds
        inputs = [InputSpec(name="input_features", shape=(1, config.num_mel_bins, 2 * config.max_source_positions))]
        if config.is_encoder_decoder and not classes:
            inputs.append(InputSpec(name="decoder_input_ids", dtype="int64", shape=(1, 16)))
        return tuple(inputs), Preprocessing(classes=classes)
    return None, Preprocessing(classes=classes)


def _picture_inputs(transformers: Any, source: str, model: Any, classes: tuple[str, ...]) -> Inputs:
    config = getattr(model.config, "encoder", None) or model.config
    timm_settings = getattr(config, "pretrained_cfg", None)
    channels = timm_settings["input_size"][0] if timm_settings else getattr(config, "num_channels", 3)
    size = getattr(config, "image_size", None)
    shape = None if size is None else (channels, *((size, size) if isinstance(size, int) else size))
    preprocessing = Preprocessing(classes=classes)
    if channels in MODES and (timm_settings or _has_any(transformers, source, _PROCESSOR_FILES)):
        loaded = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        settings = json.dumps(
            {"pretrained_cfg": timm_settings} if timm_settings else json.loads(loaded.to_json_string())
        )
        record = ImageProcessor(kind=type(loaded).__name__, settings=settings)
        processor = load_processor(record)  # as a build will have it
        small, large = (processed(processor, Image.new(MODES[channels], (side, side))).shape for side in _PROBE_SIDES)
        if len(small) == 3:  # and not the frames of a video, or the crops of a picture
            normalization = measured_normalization(processor, channels, _PROBE_SIDES[1])
            record = record.model_copy(update={"normalization": normalization})
            preprocessing = Preprocessing(normalization=normalization, processor=record, classes=classes)
            shape = small if small == large else shape
    return None if shape is None else (InputSpec(name=model.main_input_name, shape=(1, *shape)),), preprocessing


def _text_inputs(transformers: Any, source: str, model: Any, classes: tuple[str, ...]) -> Inputs:
    config = model.config
    limit = getattr(config, "max_position_embeddings", None)
    next_token = _predicts_next_token(model)
    record, with_types = None, getattr(config, "type_vocab_size", 0) > 1
    if _has_any(transformers, source, _TOKENIZER_FILES):  # without them, AutoTokenizer makes up an empty vocabulary
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        record = tokenizer_record(tokenizer, model)
        limit = record.max_length
        with_types = "token_type_ids" in tokenizer.model_input_names
    names = ["input_ids"] if next_token else ["input_ids", "attention_mask"]
    if with_types and not next_token:
        names.append("token_type_ids")
    if getattr(config, "is_encoder_decoder", False) and not classes:
        names.append("decoder_input_ids")
    length = limit if limit and 0 < limit < DEFAULT_LENGTH else DEFAULT_LENGTH
    taken = inspect.signature(model.forward).parameters
    inputs = tuple(InputSpec(name=name, dtype="int64", shape=(1, length)) for name in names if name in taken)
    return inputs, Preprocessing(tokenizer=record, classes=classes)


def tokenizer_record(tokenizer: Any, model: Any) -> Tokenizer:
    """A transformers tokenizer as a build keeps it, for that model."""
    config = getattr(model, "config", None)
    limit = getattr(config, "max_position_embeddings", None)
    limit = min(limit if limit and limit > 0 else sys.maxsize, tokenizer.model_max_length)
    pad_ids = (tokenizer.pad_token_id, getattr(config, "pad_token_id", None), 0)
    return Tokenizer(
        files=tokenizer_files(tokenizer),
        pad_id=next(pad_id for pad_id in pad_ids if pad_id is not None),
        max_length=limit if 0 < limit < sys.maxsize else None,
        next_token=_predicts_next_token(model),
    )


def saved_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer in a folder, for a model that is not one of transformers'."""
    import transformers

    try:
        return tokenizer_record(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), None)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise CimcError(f"cannot read the tokenizer in {folder}: {first_line(error)}", "mend or remove it") from None


def _predicts_next_token(model: Any) -> bool:
    return any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(model).__mro__)


def _has_any(transformers: Any, source: str, files: tuple[str, ...]) -> bool:
    return any(
        transformers.utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False) for file in files
    )
