"""The error that a user can fix."""

import difflib
from collections.abc import Iterable


class CimcError(Exception):
    """A mistake in the input. The message names the cause, and the hint the fix."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class CimcWarning(UserWarning):
    """Something was left out, and the work went on without it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the valid word nearest to `word`, or else lists them."""
    valid = list(choices)
    nearest = difflib.get_close_matches(word, valid, n=1)
    if nearest:
        return f"did you mean {nearest[0]}?"
    return "choose from " + ", ".join(valid[:12]) + (", ..." if len(valid) > 12 else "")


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit a short message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:240] if lines else type(error).__name__
