"""Text files as token numbers, through the tokenizer that came with the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cimc.data.text_tables import Row, read_rows
from cimc.errors import CimcError, first_line, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.settings import read_text

TEXT_SUFFIXES = (".tsv", ".csv", ".txt")
DEFAULT_LENGTH = 128  # tokens
_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def read_texts(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Padded sentences with their labels or, for a language model, windows of text with their next tokens."""
    settings = preprocessing.tokenizer
    if settings is None:
        raise CimcError(
            f"{paths[0]} is text, and the model has no tokenizer",
            "for a table of pictures, give its folder; save other data with np.savez(file, x=..., y=...)",
        )
    if specs is None:
        length = min(DEFAULT_LENGTH, settings.max_length or DEFAULT_LENGTH)
        names = ["input_ids"] if settings.next_token else ["input_ids", "attention_mask"]
        specs = [InputSpec(name=name, dtype="int64", shape=(1, length)) for name in names]
    # A single input is the token numbers, whatever it is called.
    fields = ["ids"] if len(specs) == 1 else [_ENCODING_FIELDS.get(spec.name, "") for spec in specs]
    for spec, field in zip(specs, fields, strict=True):
        if not field or len(spec.shape) != 2 or np.dtype(spec.dtype).kind == "f":
            raise CimcError(
                f"{paths[0]} is text, which cannot fill input {spec.name} ({spec.dtype} {spec.pattern()})",
                "compile with --input-shape input_ids=1,128:int64, or save the inputs as an .npz file",
            )
    tokenizer = load_tokenizer(settings)
    if settings.next_token:
        ids, labels = windows(list(map(_running_text, paths)), tokenizer, specs[0].shape[1], paths[0])
        columns = {"ids": ids, "attention_mask": np.ones_like(ids), "type_ids": np.zeros_like(ids)}
        return {spec.name: columns[field] for spec, field in zip(specs, fields, strict=True)}, labels

    rows = [row for path in paths for row in read_rows(path)]
    least, greatest = specs[0].free.get(1, (specs[0].shape[1],) * 2)
    if limits := [limit for limit in (greatest, settings.max_length) if limit]:
        tokenizer.enable_truncation(min(limits))
    encodings = tokenizer.encode_batch([row.texts if len(row.texts) == 2 else row.texts[0] for row in rows])
    length = max(least, *map(len, encodings))
    inputs = {}
    for spec, field in zip(specs, fields, strict=True):
        inputs[spec.name] = np.full((len(rows), length), settings.pad_id if field == "ids" else 0, np.int32)
        for padded, encoding in zip(inputs[spec.name], encodings, strict=True):
            padded[: len(encoding)] = getattr(encoding, field)
    return inputs, _labels(rows, preprocessing.classes)


def load_tokenizer(settings: Any) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise CimcError("reading text needs the tokenizers package", "pip install 'transformers>=5'") from None
    try:
        tokenizer = tokenizers.Tokenizer.from_str(settings.definition)
    except Exception as error:  # it has no error of its own
        raise CimcError(f"the model's tokenizer cannot be read: {first_line(error)}", "upgrade tokenizers") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _running_text(path: Path) -> str:
    return (
        read_text(path) if path.suffix.lower() == ".txt" else "\n".join(" ".join(row.texts) for row in read_rows(path))
    )


def windows(texts: list[str], tokenizer: Any, length: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The texts joined and cut into windows of tokens, and each token's successor."""
    stream = np.concatenate([np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch(texts)])
    if len(stream) <= length:
        raise CimcError(
            f"{path} has {len(stream)} tokens, and one window needs {length + 1}",
            "give more text, or compile with a shorter --input-shape, such as input_ids=1,16:int64",
        )
    end = (len(stream) - 1) // length * length
    return stream[:end].reshape(-1, length), stream[1 : end + 1].reshape(-1, length)


def _labels(rows: list[Row], classes: Sequence[str]) -> np.ndarray | None:
    if all(row.label is None for row in rows):
        return None
    numbers = {name.casefold(): number for number, name in enumerate(classes) if not name.isdecimal()}
    values: list[float] = []
    for row in rows:
        if row.label is None:
            raise CimcError(f"{row.place} has no label, and other files do", "give files of one kind")
        try:
            value = numbers[row.label.casefold()] if row.label.casefold() in numbers else float(row.label)
        except ValueError:
            hint = suggest(row.label, classes) if classes else "write decimals with a point"
            raise CimcError(
                f"{row.place}: label {row.label} is neither a number nor a class of the model", hint
            ) from None
        if classes and value not in range(len(classes)):
            raise CimcError(
                f"{row.place}: label {row.label} is not one of the model's {len(classes)} classes",
                "count classes from 0",
            )
        values.append(value)
    whole = all(row.label and row.label.isdecimal() for row in rows)
    return np.array(values, np.int64 if classes or whole else np.float32)
