"""What `--budget` says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cimc.errors import CimcError

_PICOJOULES = {"pj": 1, "nj": 1e3, "uj": 1e6, "µj": 1e6, "μj": 1e6, "mj": 1e9, "j": 1e12}
_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"


@dataclass(frozen=True)
class Limits:
    arrays: int | None = None
    energy_pj: float | None = None  # for one sample
    loss: float | None = None  # in points

    @classmethod
    def parsed(cls, texts: str | Sequence[str] | None) -> Self:
        """Of several limits of one kind, the tightest holds."""
        found: dict[str, list[float]] = {"arrays": [], "energy": [], "loss": []}
        for text in [texts] if isinstance(texts, str) else texts or ():
            words = str(text).strip().lower()
            if match := re.fullmatch(r"arrays *= *(\d+)", words):
                found["arrays"].append(int(match[1]))
            elif match := re.fullmatch(rf"energy *= *{_NUMBER} *([pnuµμm]?j)", words):
                found["energy"].append(float(match[1]) * _PICOJOULES[match[2]])
            elif match := re.fullmatch(rf"loss *= *{_NUMBER} *%?", words):
                found["loss"].append(float(match[1]))
            else:
                raise CimcError(
                    f"cannot read the budget {text}",
                    "give arrays=N, loss=POINTS, or energy=X with a unit, such as 2.5uJ",
                )
        arrays, energy, loss = (min(values, default=None) for values in found.values())
        return cls(None if arrays is None else int(arrays), energy, loss)

    def __bool__(self) -> bool:
        return (self.arrays, self.energy_pj, self.loss) != (None, None, None)
