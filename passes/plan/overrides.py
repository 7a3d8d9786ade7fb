"""The user's choices for single layers: `--layers` and `--digital`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cimc.errors import CimcError, CimcWarning, suggest
from cimc.hardware.target import LEAST_BITS, MAIN_KIND, AnalogTarget, Target
from cimc.ir.graph import Graph
from cimc.ir.rewriter import Rewriter
from cimc.ops.plan import Pins
from cimc.settings import read_toml, validated

Rules = tuple[tuple[str, Pins], ...]


def rules_in_file(path: Path, digital: Sequence[str]) -> Rules:
    if not (tables := read_toml(path)):
        raise CimcError(f"{path} is empty", "give it a table for a layer, or leave out --layers")
    return rules_from(tables, digital, str(path))


def rules_from(tables: Mapping[str, Any], digital: Sequence[str], source: str) -> Rules:
    """Patterns with their pins, in the order in which they apply."""
    rules = [
        (pattern, validated(Pins, values, f"{source}: [{pattern}]")) for pattern, values in _flat(tables, "", source)
    ]
    return (*rules, *((pattern, Pins(placed="digital")) for pattern in digital))


def _flat(table: Mapping[str, Any], prefix: str, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """TOML reads an unquoted [layer1.0.conv1] as nested tables, and it means the same as the quoted one."""
    values = {key: value for key, value in table.items() if not isinstance(value, Mapping)}
    if values and not prefix:
        key = next(iter(values))
        raise CimcError(
            f"{source}: {key} stands outside any table", 'put it under a layer\'s name or a pattern, such as ["*"]'
        )
    if prefix and not table:
        warnings.warn(f"{source}: [{prefix}] has no keys, so it pins nothing", CimcWarning, stacklevel=1)
    if values:
        yield prefix, values
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}.{key}" if prefix else key, source)


def apply_rules(rules: Rules, graph: Graph) -> None:
    """Pin each layer that a pattern matches, by its own path or that of a module around it. Later rules win."""
    patterns = {}  # the last that each layer has met
    for pattern, pins in rules:
        for _, layer in Rewriter(graph).layers(pattern):
            layer.pins = layer.pins.model_copy(update=pins.model_dump(exclude_none=True))
            patterns[layer] = pattern
    for layer, pattern in patterns.items():
        check_pins(pattern, layer.pins, graph.target)


def check_width(what: str, bits: int, name: str, target: Target) -> None:
    limit = getattr(target.precision, name).max
    if not LEAST_BITS <= bits <= limit:
        raise CimcError(f"{what} is {bits}, and {target.name} takes 1 to {limit}", f"choose a width from 1 to {limit}")


def check_pins(pattern: str, pins: Pins, target: Target) -> None:
    if isinstance(target, AnalogTarget) and pins.array_kind:
        if pins.array_kind not in (kinds := [MAIN_KIND, *dict(target.kinds)]):
            raise CimcError(
                f"{pattern}: {target.name} has no arrays of kind {pins.array_kind}", suggest(pins.array_kind, kinds)
            )
        target = target.of_kind(pins.array_kind)
    for name in ("input_bits", "weight_bits"):
        bits = getattr(pins, name)
        if bits == "float" and isinstance(target, AnalogTarget):
            raise CimcError(f'{pattern}: an array cannot take {name} = "float"', 'set placed = "digital" instead')
        if isinstance(bits, int):
            check_width(f"{pattern}: {name}", bits, name, target)
    if not isinstance(target, AnalogTarget):
        if pins.placed == "array" or pins.model_dump(
            exclude={"placed", "input_bits", "weight_bits"}, exclude_none=True
        ):
            raise CimcError(f"{pattern}: {target.name} has no arrays", "pin only widths for this target")
        return
    for name, level, levels in (("dac", pins.dac_level, target.dac.levels), ("adc", pins.adc_level, target.adc.levels)):
        if level and level not in levels:
            nearest = min(levels, key=lambda each: abs(each - (level or 0)))
            raise CimcError(f"{pattern}: {target.name} has no {name}_level {level}", f"the nearest is {nearest}")
