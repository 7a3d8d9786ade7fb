"""What a run leaves on disk as it goes: its checkpoint, and its entries in the build's log."""

import importlib.util
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from cimc.errors import CimcError
from cimc.storage.files import replacing_file, write_file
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

    def load(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The checkpoint's record and its tensors."""
        arrays, notes = read_tensors(self.build, CHECKPOINT)
        with reading(self.checkpoint):
            record = checked_format(json.loads(notes[_RECORD]), self.checkpoint)
            return record, {key: torch.tensor(array) for key, array in arrays.items()}

    def unfinished_run(self) -> dict[str, Any] | None:
        """The record of a run that was killed or is still going, if there is one. It reads no tensor."""
        if not self.checkpoint.exists():
            return None
        with reading(path := stored(self.build, CHECKPOINT)), safe_open(path, "np") as file:
            record = checked_format(json.loads(file.metadata()[_RECORD]), path)
            return None if record["exported"] or record.get("failed") else record

    def save(self, record: dict[str, Any], tensors: dict[str, Tensor], history: Sequence[dict[str, Any]]) -> None:
        """Write the checkpoint, and then the log: the `history` of earlier runs, and this run's entries."""
        arrays = {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
        checkpoint = tensor_bytes(arrays, {_RECORD: json.dumps(record | {"format": FORMAT})})
        log = _lines([*history, *record["log"]])
        for name, content in ((CHECKPOINT, checkpoint), (LOG, log)):
            with replacing_file(self.build / name, "free some space, and go on with --resume") as file:
                file.write(content)

    def history(self) -> list[dict[str, Any]]:
        """The log without the entries of an unfinished run, whose weights never reached the build."""
        run = None
        with suppress(CimcError):  # a damaged checkpoint says nothing about the log
            run = self.unfinished_run()
        with reading(self.checkpoint):
            return self.entries()[: run.get("earlier_entries", 0) if run else None]

    def give_up_run(self, folder: Path) -> None:
        """Write the history alone into the folder that will become the build."""
        if history := self.history():
            write_file(folder / LOG, _lines(history))

    def entries(self) -> list[dict[str, Any]]:
        """The log's entries, of every run."""
        if not (self.build / LOG).exists():
            return []
        with reading(path := stored(self.build, LOG)):
            return list(map(json.loads, path.read_text(encoding="utf-8-sig").splitlines()))

    def plot(self, entry: dict[str, Any]) -> None:
        """Add an epoch's numbers to TensorBoard, where that is installed."""
        if importlib.util.find_spec("tensorboard") is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        check_inside(self.build, folder := f"{_EVENTS}/run-{entry['run']}")
        with SummaryWriter(str(self.build / folder)) as writer:
            numbers = list(entry.items())
            numbers += [(f"{key}/{layer['name']}", value) for layer in entry["layers"] for key, value in layer.items()]
            for tag, value in numbers:
                if isinstance(value, list) and value and isinstance(value[0], int):
                    writer.add_scalar(tag, sum(value) / len(value), entry["step"])
                elif isinstance(value, int | float):
                    writer.add_scalar(tag, value, entry["step"])


def _lines(entries: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
