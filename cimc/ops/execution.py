"""How array layers compute. `Graph.set_mode` sets it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Chip:
    """One layer's share of a programmed chip: the seed of its cells' errors, and its stream of read noise."""

    seed: tuple[int, ...]
    share: float = 1.0  # of the target's noise
    age: float | None = None  # in seconds; None is the target's
    reads: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.reads = np.random.default_rng([*self.seed, 1])


@dataclass(frozen=True)
class Mode:
    """With torch's own train and eval modes, this gives four ways to compute a product:

    - ideal: not `bit_aligned`, in eval mode. The plain product of the codes.
    - noisy codes: not `bit_aligned`, in train mode. The same with a normal error on each weight, as QAT has it.
    - bit-aligned: the chip's arithmetic; without noise in eval mode, and on a fresh chip at every call in train mode.
    - on a chip: the chip's arithmetic, with the errors of that one `chip`.
    """

    bit_aligned: bool = False
    noise_share: float = 1.0  # of the target's noise, in train mode
    chip: Chip | None = None
    sees_clamping: bool = False  # in the backward pass, a conversion that clamped returns no gradient
