"""What `--budget` says."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

from cimc.errors import CimcError

_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "": 1.0}
_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"


@dataclass(frozen=True)
class Limits:
    arrays: int | None = None
    energy_pj: float | None = None  # for one sample
    loss: float | None = None  # in points
    throughput: float | None = None  # the least, in samples a second
    latency_ns: float | None = None

    @classmethod
    def parsed(cls, texts: str | Sequence[str] | None) -> Self:
        """Of several limits of one kind, the tightest holds."""
        found: dict[str, Any] = {}
        for text in [texts] if isinstance(texts, str) else texts or ():
            name, value = _parsed(str(text))
            found[name] = (max if name == "throughput" else min)(value, found.get(name, value))
        return cls(**found)

    def texts(self) -> list[str]:
        """As `parsed` takes them."""
        forms = "arrays={}", "energy={}uJ", "loss={}", "throughput={}", "latency={}us"
        values = zip(forms, astuple(self), (1, 1e6, 1, 1, 1e3), strict=True)
        return [form.format(f"{value / unit:.12g}") for form, value, unit in values if value is not None]

    @property
    def on_time(self) -> bool:
        return self.throughput is not None or self.latency_ns is not None

    def __bool__(self) -> bool:
        return any(value is not None for value in astuple(self))


def _parsed(text: str) -> tuple[str, float]:
    words = text.strip().lower()
    if match := re.fullmatch(r"arrays *= *(\d+)", words):
        return "arrays", int(match[1])
    if match := re.fullmatch(rf"energy *= *{_NUMBER} *([pnuµμm]?)j", words):
        return "energy_pj", float(match[1]) * round(_PREFIXES[match[2]] * 1e12)
    if match := re.fullmatch(rf"latency *= *{_NUMBER} *([nuµμm]?)s", words):
        return "latency_ns", float(match[1]) * round(_PREFIXES[match[2]] * 1e9)
    if (match := re.fullmatch(rf"throughput *= *{_NUMBER} *(k?)(?:/s)?", words)) and 0 < float(match[1]) < 1e15:
        return "throughput", float(match[1]) * (1000 if match[2] else 1)
    if match := re.fullmatch(rf"loss *= *{_NUMBER} *%?", words):
        return "loss", float(match[1])
    raise CimcError(
        f"cannot read the budget {text}",
        "give arrays=N, throughput=SAMPLES a second, loss=POINTS, or with a unit energy=2.5uJ or latency=80us",
    )
