"""What a run leaves on disk as it goes: its checkpoint and its log."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cimc.storage.files import replacing_file
from cimc.storage.formats import FORMAT, check_inside, checked_format, read_tensors, reading, stored, tensor_bytes

FOLDER = "training"
FILES = CHECKPOINT, LOG, _EVENTS = [
    f"{FOLDER}/{name}" for name in ("checkpoint.safetensors", "log.jsonl", "tensorboard")
]
_RECORD = "cimc.checkpoint"


class Journal:
    def __init__(self, build: Path) -> None:
        self.build, self.checkpoint = build, build / CHECKPOINT
        check_inside(build, _EVENTS)

    def load(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not self.checkpoint.exists():
            return None
        arrays, notes = read_tensors(self.build, CHECKPOINT)
        with reading(self.checkpoint):
            record = checked_format(json.loads(notes[_RECORD]), self.checkpoint)
            return record, {key: torch.tensor(each) for key, each in arrays.items()}

    def save(self, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Write the checkpoint, and then the log as of that checkpoint."""
        arrays = {key: each.numpy(force=True) for key, each in tensors.items()}
        checkpoint = tensor_bytes(arrays, {_RECORD: json.dumps({"format": FORMAT} | record)})
        log = "".join(json.dumps(each) + "\n" for each in record["log"]).encode()
        for name, content in ((CHECKPOINT, checkpoint), (LOG, log)):
            with replacing_file(self.build / name, "free some space, and go on with --resume") as file:
                file.write(content)

    def entries(self) -> list[dict[str, Any]]:
        """Those of the log."""
        if not (self.build / LOG).exists():
            return []
        with reading(path := stored(self.build, LOG)):
            return list(map(json.loads, path.read_text(encoding="utf-8-sig").splitlines()))

    def plot(self, entry: dict[str, Any], step: int) -> None:
        """Add an epoch's numbers to TensorBoard, where that is installed."""
        if importlib.util.find_spec("tensorboard") is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(self.build / _EVENTS)) as writer:
            numbers = list(entry.items())
            numbers += [(f"{key}/{layer['name']}", value) for layer in entry["layers"] for key, value in layer.items()]
            for tag, value in numbers:
                if isinstance(value, list) and value and isinstance(value[0], int):
                    writer.add_scalar(tag, sum(value) / len(value), step)
                elif isinstance(value, int | float):
                    writer.add_scalar(tag, value, step)
