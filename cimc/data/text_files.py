"""Text files as token numbers, through the tokenizer that came with the model."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from cimc.data.processors import load_tokenizer
from cimc.data.text_tables import Row, read_rows
from cimc.errors import CimcError, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.settings import read_text

TEXT_SUFFIXES = (".tsv", ".csv", ".txt")
DEFAULT_LENGTH = 128  # tokens
TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids")


def read_texts(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Padded sentences with their labels or, for a language model, windows of text with their next tokens."""
    encoder = TextEncoder(paths[0], specs, preprocessing)
    if encoder.settings.next_token:
        return encoder.running_text(list(map(_running_text, paths)))
    rows = [row for path in paths for row in read_rows(path)]
    return encoder.samples([row.texts for row in rows]), _labels(rows, preprocessing.classes)


class TextEncoder:
    """Turns texts into a model's inputs. `source` names where they come from, in messages."""

    def __init__(self, source: Path | str, specs: Sequence[InputSpec] | None, preprocessing: Preprocessing) -> None:
        settings = preprocessing.tokenizer
        if settings is None:
            raise CimcError(
                f"{source} is text, and the model has no tokenizer",
                "give tokens in a column input_ids, a table of pictures by its folder, "
                "and other data as np.savez(file, x=..., y=...) saves it",
            )
        if specs is None:
            length = min(DEFAULT_LENGTH, settings.max_length or DEFAULT_LENGTH)
            names = ["input_ids"] if settings.next_token else ["input_ids", "attention_mask"]
            specs = [InputSpec(name=name, dtype="int64", shape=(1, length)) for name in names]
        # A single input is the token numbers, whatever it is called.
        self.fields = {spec.name: "input_ids" if len(specs) == 1 else spec.name for spec in specs}
        for spec in specs:
            if self.fields[spec.name] not in TOKEN_FIELDS or len(spec.shape) != 2 or np.dtype(spec.dtype).kind == "f":
                raise CimcError(
                    f"{source} is text, which cannot fill input {spec.name} ({spec.dtype} {spec.pattern()})",
                    "compile with --input-shape input_ids=1,128:int64, or save the inputs as an .npz file",
                )
        self.source, self.settings, self.first, self.tokenizer = source, settings, specs[0], load_tokenizer(settings)

    def running_text(self, texts: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Windows of the compiled length, and each token's successor."""
        ids, labels = windows(texts, self.tokenizer, self.first.shape[1], self.source)
        columns = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {name: columns[field] for name, field in self.fields.items()}, labels

    def samples(self, texts: list[tuple[str, ...]]) -> dict[str, np.ndarray]:
        """One padded row for each text or pair of texts."""
        least, greatest = self.first.free.get(1, (self.first.shape[1],) * 2)
        limit = min((limit for limit in (greatest, self.settings.max_length) if limit), default=None)
        columns = _padded(self.tokenizer, texts, least, limit)
        return {name: columns[field] for name, field in self.fields.items()}


def _padded(tokenizer: Any, texts: list[tuple[str, ...]], least: int, limit: int | None) -> dict[str, np.ndarray]:
    """Texts or pairs of them, cut at `limit` tokens, and padded to the longest and to at least `least`."""
    encoded: dict[str, list[list[int]]] = {field: [] for field in TOKEN_FIELDS}
    for _, alike in groupby(texts, len):
        encoding = tokenizer(
            *map(list, zip(*alike, strict=True)),
            truncation=limit is not None,
            max_length=limit,
            return_attention_mask=True,
            return_token_type_ids=True,
            verbose=False,
        )
        for field in TOKEN_FIELDS:
            encoded[field] += encoding[field]
    length = max(least, *map(len, encoded["input_ids"]))
    padded = tokenizer.pad(encoded, padding="max_length", max_length=length, return_attention_mask=True, verbose=False)
    return {field: np.array(padded[field], np.int32) for field in TOKEN_FIELDS}


def _running_text(path: Path) -> str:
    return (
        read_text(path) if path.suffix.lower() == ".txt" else "\n".join(" ".join(row.texts) for row in read_rows(path))
    )


def windows(texts: list[str], tokenizer: Any, length: int, path: Path | str) -> tuple[np.ndarray, np.ndarray]:
    """The texts joined and cut into windows of tokens, and each token's successor."""
    stream = np.concatenate([np.array(ids, np.int32) for ids in tokenizer(texts, verbose=False)["input_ids"]])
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
