"""What a run leaves on disk as it goes: its checkpoint and its log."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from cimc.errors import CimcError
from cimc.formats import FORMAT, reading


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint = folder, folder / "checkpoint.safetensors"

    def load(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not self.checkpoint.exists():
            return None
        with reading(self.checkpoint), safe_open(self.checkpoint, "pt") as file:
            record = json.loads(file.metadata()["cimc.checkpoint"])
            if record["format"] != FORMAT:
                raise CimcError(
                    f"{self.checkpoint} has format {record['format']}, and this cimc reads {FORMAT}", "upgrade cimc"
                )
            return record, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118

    def save(self, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Write the checkpoint, and then the log as of that checkpoint."""
        plain = {key: each.detach().cpu().contiguous().clone() for key, each in tensors.items()}
        self._replace(self.checkpoint, save(plain, {"cimc.checkpoint": json.dumps({"format": FORMAT} | record)}))
        self._replace(self.folder / "log.jsonl", "".join(json.dumps(each) + "\n" for each in record["log"]).encode())

    def plot(self, entry: dict[str, Any], step: int) -> None:
        """Add an epoch's numbers to TensorBoard, where that is installed."""
        if importlib.util.find_spec("tensorboard") is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(self.folder / "tensorboard")) as writer:
            numbers = list(entry.items())
            numbers += [(f"{key}/{layer['name']}", value) for layer in entry["layers"] for key, value in layer.items()]
            for tag, value in numbers:
                if isinstance(value, list) and value and isinstance(value[0], int):
                    writer.add_scalar(tag, sum(value) / len(value), step)
                elif isinstance(value, int | float):
                    writer.add_scalar(tag, value, step)

    def _replace(self, path: Path, content: bytes) -> None:
        partial = path.with_name(f".{path.name}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise CimcError(
                f"cannot write {path}: {error.strerror}", "free some space, and go on with --resume"
            ) from error
