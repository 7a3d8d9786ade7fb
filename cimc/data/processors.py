"""A Hugging Face model's image processor and tokenizer: kept in a build as data, and run by transformers itself."""

import base64
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cimc.errors import CimcError, first_line
from cimc.inputs.preprocessing import ImageProcessor, Normalization, Tokenizer

_BINARY_SUFFIXES = (".model", ".spm")  # SentencePiece's
_TEXT_SUFFIXES = (".json", ".txt", ".codes")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by number of channels


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise CimcError(
            f"{purpose} needs transformers, which is not installed", "pip install 'transformers>=5'"
        ) from None
    return transformers


def tokenizer_files(tokenizer: Any) -> dict[str, str]:
    """What `save_pretrained` writes, less chat templates, which are code."""
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).iterdir()):
            if path.suffix in _BINARY_SUFFIXES:
                files[path.name] = base64.b64encode(path.read_bytes()).decode()
            elif path.suffix == ".json":  # without its indentation, which is half of it
                files[path.name] = json.dumps(json.loads(path.read_bytes()), ensure_ascii=False, separators=(",", ":"))
            elif path.suffix in _TEXT_SUFFIXES:
                files[path.name] = path.read_text(encoding="utf-8")
    return files


def load_tokenizer(record: Tokenizer) -> Any:
    """The transformers tokenizer of a record. It can pad, even where the model's own has no token for that."""
    transformers = import_transformers("reading text")
    with _blaming("tokenizer"), tempfile.TemporaryDirectory() as folder:
        for name, text in (record.files or {"tokenizer.json": record.definition}).items():
            Path(folder, name).write_bytes(base64.b64decode(text) if name.endswith(_BINARY_SUFFIXES) else text.encode())
        if record.files:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_file=str(Path(folder, "tokenizer.json")), padding_side="right", truncation_side="right"
            )
        if tokenizer.pad_token_id != record.pad_id:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(record.pad_id)
    return tokenizer


def load_processor(record: ImageProcessor) -> Any:
    transformers = import_transformers("reading this model's pictures")
    with _blaming("image processor"):
        kind = getattr(transformers, record.kind)
        if not (isinstance(kind, type) and ("ImageProcessor" in kind.__name__)):
            raise TypeError(f"{record.kind} is no image processor")
        return kind(**json.loads(record.settings))


def processed(processor: Any, picture: Image.Image) -> np.ndarray:
    """The model's input for one picture, without the batch axis."""
    with _blaming("image processor"):
        return processor(picture, return_tensors="pt")["pixel_values"][0].float().numpy()


def measured_normalization(processor: Any, channels: int, side: int) -> Normalization | None:
    """What a processor does to single pixels, read off pictures of one colour. None unless it is scale and shift.

    This serves for arrays of pixels, and for the runtime, which has neither torch nor transformers.
    """

    def result(colour: np.ndarray) -> np.ndarray:
        values = processed(processor, Image.new(MODES[channels], (side, side), tuple(colour.tolist())))
        return values[:, values.shape[1] // 2, values.shape[2] // 2].astype(np.float64)

    black, white = result(np.zeros(channels, int)), result(np.full(channels, 255))
    if len(black) != channels or not (white > black).all():
        return None
    colour = np.array([40, 120, 220, 170][:channels])
    recovered = (result(colour) - black) / (white - black) * 255
    order = np.abs(recovered[:, None] - colour).argmin(1)
    if np.abs(recovered - colour[order]).max() > 0.1:
        return None
    divisor = 1.0 if np.allclose(white - black, 255) and np.allclose(black, 0) else 255.0
    std = 255 / divisor / (white - black)
    return Normalization(
        divisor=divisor,
        mean=tuple((-black * std).round(7).tolist()),
        std=tuple(std.round(7).tolist()),
        order=() if (order == np.arange(channels)).all() else tuple(order.tolist()),
    )


@contextmanager
def _blaming(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers has no error of its own
        raise CimcError(
            f"the model's {part} failed: {first_line(error)}",
            "install the packages that it needs, or upgrade transformers",
        ) from None
