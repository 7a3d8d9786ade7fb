"""The target that a chip's answers show, how well it predicts those that were held out, and its file."""

from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from cimc.backends.registry import find_backend, with_changes
from cimc.hardware.target import AnalogTarget, Target
from cimc.kernels.adc import converted
from cimc.measuring.estimates import Regression, Repeats, cell_errors, mean_and_spread, read_noise, regression_of
from cimc.measuring.files import Patterns
from cimc.measuring.probes import FITTED, HELD_OUT, Probe
from cimc.runtime import Simulator
from cimc.settings import merged, nested
from cimc.storage.files import refuse_foreign, write_file

MARK = "# Written by cimc fit."
_HELD_OUT = slice(FITTED, FITTED + HELD_OUT)

Measured = tuple[Probe, np.ndarray, Regression]


def fit(folder: str | Path, output: str | Path | None = None, force: bool = False) -> dict[str, Any]:
    """Fit a chip's gains, offsets, noise and stuck cells to its answers, and write its target file.

    Args:
        folder: Test patterns whose table of answers has been filled in.
        output: Where to write the target file, if anywhere.
        force: Replace a file that this function did not write.

    Returns:
        The `fitted` values by their dotted keys, and those of the `data_sheet`. `held_out` has root mean squares in ADC
        codes, on the reads that were not fitted to: how far the answers are from a faultless array's as `measured`,
        as the `fitted` target and as the `data_sheet` expect it; and what the estimates of each cell and column leave
        `unexplained`. `stuck_cells` lists those found, each with its array, row and column.
    """
    patterns = Patterns.read(Path(folder))
    nominal, answers = patterns.target, patterns.answers(Path(folder))
    measured = [
        (probe, own, regression_of(probe, own, nominal)) for probe, own in zip(patterns.probes, answers, strict=True)
    ]
    values, stuck = _estimates(measured, nominal)
    changes: dict[str, Any] = {"device": {"model": "ideal"}}  # the fitted sigma stands for all that programming does
    for key, value in values.items():
        changes = merged(changes, nested(key, value))
    fitted = with_changes(nominal, changes, "the fit")
    if output:
        if not force:
            refuse_foreign(Path(output), MARK.encode(), "choose another name with -o, or add --force")
        write_file(Path(output), _target_file(fitted, patterns.backend, changes))
    before = nominal.model_dump()
    return {
        "fitted": values,
        "data_sheet": {key: before[table][name] for key in values for table, name in [key.split(".")]},
        "held_out": _held_out_errors(measured, nominal, fitted),
        "stuck_cells": stuck,
        "replaced_model": None if nominal.device.model == "ideal" else nominal.device.model,
    }


def _estimates(measured: list[Measured], target: AnalogTarget) -> tuple[dict[str, float], list[dict[str, int]]]:
    """The values of the target's keys, and the stuck cells."""
    loud = [each for each in measured if not each[0].setting.of_noise]
    faint = [each for each in measured if each[0].setting.of_noise]
    usable = np.concatenate([regression.usable for _, _, regression in loud])

    def of_columns(name: str) -> np.ndarray:
        return np.concatenate([getattr(regression, name) for _, _, regression in loud])[usable]

    cells = np.concatenate([probe.cells.T for probe, _, _ in loud])[usable]
    errors = cell_errors(cells, of_columns("slopes"), of_columns("slope_variances"), target)
    shift, offset = mean_and_spread(of_columns("offsets"), of_columns("offset_variances"))
    largest_read = (target.adc.codes[1] - target.adc.codes[0]) / faint[0][0].gain(target)
    read, short_term = read_noise(Repeats(faint, target, errors.gain), Repeats(loud, target, errors.gain), largest_read)
    values = {
        "adc.divisor": target.adc.divisor / errors.gain,
        "device.adc_gain": min(errors.gain_spread, 1),
        "device.adc_shift": shift,
        "device.adc_offset": offset,
        "noise.programming": min(errors.programming / target.cell.largest, 1),
        "noise.read": read,
        "noise.short_term": short_term,
        "device.stuck_low": errors.stuck_low,
        "device.stuck_high": errors.stuck_high,
    }
    rounded = {key: float(f"{value:.4g}") for key, value in values.items()}
    stuck, width = [], loud[0][0].cells.shape[1]
    for column, row in np.argwhere(errors.stuck).tolist():
        number, own_column = divmod(int(np.flatnonzero(usable)[column]), width)
        setting = loud[number][0].setting
        stuck.append({"array": setting.array, "row": setting.tile.array_row + row, "column": own_column})
    return rounded | ({"adc.divisor": target.adc.divisor} if errors.gain == 1 else {}), stuck


def _held_out_errors(measured: list[Measured], nominal: AnalogTarget, fitted: Any) -> dict[str, float]:
    chips = {"fitted": Simulator(fitted, seed=0), "data_sheet": Simulator(nominal, seed=0)}
    errors: dict[str, list[np.ndarray]] = {name: [] for name in ("measured", *chips, "unexplained")}
    for probe, answers, regression in measured:
        known, faultless = ~np.isnan(answers[_HELD_OUT]), probe.answers_of(Simulator(nominal))
        found = {"measured": answers} | {name: probe.answers_of(chip) for name, chip in chips.items()}
        for name, codes in found.items():
            errors[name].append((codes - faultless)[_HELD_OUT][known])
        predicted = converted(regression.analog.astype(np.float32), nominal.adc)
        errors["unexplained"].append((answers - predicted)[_HELD_OUT][known & regression.usable])
    squares = {name: np.square(np.concatenate(parts), dtype=float) for name, parts in errors.items()}
    return {name: float(np.sqrt(values.mean())) for name, values in squares.items() if len(values)}


def _target_file(target: Target, backend: str, fitted: dict[str, Any]) -> str:
    """Its base is the backend, whose driver it so keeps. It names what differs, and all that was fitted."""
    values = target.model_dump(mode="json", exclude={"name", "description"}, exclude_none=True)
    base = find_backend(backend).target.model_dump(mode="json") if backend else {}
    own = merged(_differing(values, base), fitted)
    if own.keys() & {"array", "cost"} or own["adc"].keys() != {"divisor"}:  # else the figures would be scaled again
        own["cost"] = values["cost"]
    return f"{MARK}\n" + tomli_w.dumps(({"base": backend} if backend else {}) | own)


def _differing(values: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = _differing(value, base.get(key) or {})
        if value not in ({}, None, base.get(key)):
            found[key] = value
    return found
