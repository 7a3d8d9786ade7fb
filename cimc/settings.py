"""Validated settings files: targets, layer rules and recipes all read this way."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from cimc import limits
from cimc.errors import CimcError, first_line, suggest


class Record(BaseModel):
    """A part of a file. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Settings(Record):
    """A table of a settings file."""

    model_config = ConfigDict(allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def read_text(path: Path, limit: limits.Limit = limits.READ_WHOLE) -> str:
    try:
        limit.check(path.stat().st_size, path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CimcError(f"cannot read {path}: {error.strerror}", "check the path and its permissions") from error
    except UnicodeDecodeError as error:
        raise CimcError(f"{path} is not UTF-8 text", "save it as UTF-8") from error


def delimiter_of(header: str) -> str:
    """Of a table of numbers, from its first line."""
    return max(",;\t", key=header.count)


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    text = read_text(path, limits.SETTINGS)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "correct that line"
        if place := re.search(r"at line (\d+)", str(error)):  # its repr shows what an editor hides
            hint += ", which reads " + repr(text.split("\n")[int(place[1]) - 1][:100])
        raise CimcError(f"{path} is not valid TOML: {first_line(error)}", hint) from error


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def nested(dotted_key: str, value: Any) -> dict[str, Any]:
    """The tables that give one key, such as `adc.bits`, a value."""
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def differences(theirs: Any, ours: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, their value and ours, wherever two sets of tables differ."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key, value in theirs.items():
            yield from differences(value, ours.get(key), f"{path}.{key}".lstrip("."))
    elif theirs != ours:
        yield path, theirs, ours


def validated(kind: type[S], values: Any, source: str) -> S:
    """`values` as settings of `kind`, or an error that names the first wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        # Where a key takes one of several types, pydantic adds the one that it tried.
        key = ".".join(
            str(part) for part in fault["loc"] if not re.match(r"constrained-|literal\[|function-|bool$", str(part))
        )
        if fault["type"] == "extra_forbidden":
            hint = suggest(str(fault["loc"][-1]), _table_at(kind, fault["loc"][:-1]).model_fields)
            raise CimcError(f"{source}: unknown key {key}", hint) from None
        if fault["type"] == "missing":
            raise CimcError(f"{source}: {key} is missing", f"add {key}") from None
        reason = fault["msg"].removeprefix("Value error, ")
        if isinstance(fault["input"], dict):
            raise CimcError(f"{source}: {key + ': ' if key else ''}{reason}", "change those values") from None
        raise CimcError(f"{source}: {key} is {fault['input']!r}: {reason}", f"correct {key}") from None


def _table_at(kind: type[BaseModel], path: tuple[int | str, ...]) -> type[BaseModel]:
    for key in path:
        if isinstance(key, str) and key in kind.model_fields:
            annotation = kind.model_fields[key].annotation
            options = [annotation, *get_args(annotation)]
            kind = next((each for each in options if isinstance(each, type) and issubclass(each, BaseModel)), kind)
    return kind
