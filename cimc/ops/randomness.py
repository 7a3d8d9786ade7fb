"""Using torch's random numbers without disturbing the caller's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the CPU's generator for a while."""
    with forked_randomness(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        yield


def forked_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Leave the random state of the CPU and of one device as it was, without waking any other GPU."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def reseed(*numbers: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]))
