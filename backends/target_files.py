"""A target from the tables of a file or of a sweep, which may change those of another."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cimc.backends import cost_laws
from cimc.backends.error_tables import read_error_table, read_retention_table
from cimc.errors import CimcError
from cimc.hardware.target import MAIN_KIND, AnalogTarget, Target, target_from
from cimc.kernels.devices import device_model
from cimc.settings import merged, validated


def with_measured_tables(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With the points of the CSV files that the `[device]` tables name in place of those names."""
    values, device = dict(values), values.get("device")
    if isinstance(device, dict) and isinstance(device.get("table"), str):
        device = device | {"model": device.get("model", "table"), "table": read_error_table(folder / device["table"])}
    if isinstance(device, dict) and isinstance(device.get("retention"), str):
        device = device | {"retention": read_retention_table(folder / device["retention"])}
    if isinstance(kinds := values.get("kinds"), dict):
        values["kinds"] = {
            name: with_measured_tables(kind, folder) if isinstance(kind, dict) else kind for name, kind in kinds.items()
        }
    return values | ({} if device is None else {"device": device})


def changed_target(base: Target | None, changes: dict[str, Any], source: str, named: Callable[[str], Target]) -> Target:
    """`base` with some of its values changed. Cost figures that `changes` do not give follow the arrays and the ADC.

    Args:
        base: Without one, `changes` are the whole target.
        changes: Tables as a target file has them.
        source: What errors name as the place of the fault.
        named: Finds the target that a kind of array names as its own base.
    """
    changes = dict(changes)
    kinds, cost, sheet = changes.pop("kinds", {}), changes.get("cost"), None
    if isinstance(cost, dict) and "data_sheet" in cost:
        sheet = validated(cost_laws.DataSheet, cost["data_sheet"], f"{source}: cost.data_sheet")
        changes["cost"] = {key: value for key, value in cost.items() if key != "data_sheet"}
    target = target_from(
        _laid_over(base.model_dump(mode="json", exclude={"kinds"}), changes) if base else changes, source
    )
    if not isinstance(target, AnalogTarget):
        if kinds:
            raise CimcError(f"{source}: {target.name} has no arrays, and so no kinds of them", "leave out [kinds]")
        return target
    device_model(target.device.model)
    if isinstance(base, AnalogTarget):
        target = cost_laws.following(base, target, given=changes.get("cost", ()))
    if sheet:
        target = cost_laws.meeting(target, sheet, changes["cost"], source)
    return _with_kinds(target, dict(base.kinds) if isinstance(base, AnalogTarget) else {}, kinds, source, named)


def _with_kinds(
    main: AnalogTarget, known: dict[str, AnalogTarget], changes: Any, source: str, named: Callable[[str], Target]
) -> Target:
    """A new kind starts from its `base`, or else from the main kind. The whole chip has one rescale."""
    if not (isinstance(changes, dict) and all(isinstance(table, dict) for table in changes.values())):
        raise CimcError(f"{source}: kinds must hold a table for each kind of array", "head one as in [kinds.sram]")
    if MAIN_KIND in changes:
        raise CimcError(f"{source}: {MAIN_KIND} is the name of the chip's own arrays", "give the kind another name")
    kinds = {}
    for name in known | changes:
        own = {"name": name} | changes.get(name, {})
        base = named(str(own.pop("base"))) if "base" in own else known.get(name, main)
        kind = changed_target(base, own, f"{source}: kinds.{name}", named).model_dump(mode="json")
        kinds[name] = kind if "rescale" in own else kind | {"rescale": main.rescale.model_dump()}
    return target_from(main.model_dump(mode="json") | {"kinds": kinds}, source) if kinds else main


def _laid_over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A new device model replaces the base's account of programming errors, and new thresholds its ADC's values.

    Programming noise that `changes` give beside the model still comes on top of it.
    """
    device, adc = changes.get("device"), changes.get("adc")
    if isinstance(device, dict) and "model" in device and "device" in base:
        if device["model"] != base["device"]["model"]:
            base = merged(base, {"device": {"table": [], "parameters": []}})
        if device["model"] != "ideal":
            base = merged(base, {"noise": {"programming": 0.0}})
    if isinstance(adc, dict) and "thresholds" in adc and "adc" in base:
        base = merged(base, {"adc": {"values": []}})
    return merged(base, changes)
