"""What a compile takes from the user's data."""

from dataclasses import dataclass, field
from typing import Self

import torch

from cimc.data.batches import Data, Labelled, calibration_cost, drawn_parts, in_batches
from cimc.data.samples import affordable
from cimc.ir.graph import Batch, samples_in
from cimc.ir.signature import Signature

_ROOM = 8  # of the passes that take one batch at a time, against those that hold all at once
_SMALL_BATCH = 16
_LEAST_TO_HOLD_OUT, _HELD_OUT = 64, 1 / 8


@dataclass(frozen=True)
class CalibrationSample:
    batches: list[Labelled]  # few enough to pass through the graph together
    more: list[Labelled]  # those and, for a large model, further ones
    held_out: list[Labelled] = field(default_factory=list)  # none of little data

    @classmethod
    def drawn(cls, data: Data, signature: Signature) -> Self:
        parts = drawn_parts(data, signature, calibration_cost(signature, _ROOM))
        enough = sum(samples_in(part.inputs) for part in parts) >= _LEAST_TO_HOLD_OUT
        fitted = len(parts) - (int(_HELD_OUT * len(parts)) if enough else 0)
        return cls(
            in_batches(affordable(parts[:fitted], calibration_cost(signature)), signature),
            in_batches(parts[:fitted], signature, _SMALL_BATCH),
            in_batches(parts[fitted:], signature, _SMALL_BATCH),
        )


def inputs_on(device: torch.device, sample: list[Labelled]) -> list[Batch]:
    """Copies, so that no pass can change the user's tensors."""
    return [tuple(tensor.to(device, copy=True) for tensor in batch) for batch, _ in sample]
