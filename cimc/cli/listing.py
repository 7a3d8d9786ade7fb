"""`cimc targets`, `cimc passes` and `cimc new-backend`."""

import inspect
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cimc.backends import find_backend, installed_backends
from cimc.backends.scaffold import write_backend
from cimc.cli.display import Json, show_json, show_table
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Target, Widths, age_text
from cimc.kernels.devices import ages


def targets_command(
    names: Annotated[
        list[str] | None, Argument(help="Targets or TOML files to check and show.", show_default="all")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the installed targets."""
    targets, broken = [], {}
    for name in names or installed_backends():
        try:
            targets.append(find_backend(name).target)
        except CimcError as error:
            if names:
                raise
            broken[name] = error.message
    if as_json:
        show_json({"targets": [each.model_dump(mode="json") for each in targets], "broken": broken})
    else:
        rows = [
            *(row for target in targets for row in _rows(target)),
            *([name, *["-"] * 7, message] for name, message in broken.items()),
        ]
        show_table(["target", "arrays", "cell", "pulse", "ADC", "weights", "inputs", "errors", ""], rows)


def _rows(target: Target) -> list[list[str]]:
    """One for each kind of array."""
    kinds = target.kinds if isinstance(target, AnalogTarget) else ()
    return [_row(target), *([f"{target.name}: {name}", *_row(kind)[1:-1], ""] for name, kind in kinds)]


def _row(target: Target) -> list[str]:
    chip, errors = ["-"] * 4, "-"
    if isinstance(target, AnalogTarget):
        chip = [
            f"{target.array.rows}x{target.array.columns}",
            f"±{target.cell.largest}",
            f"{target.dac.bits} bit",
            f"{target.adc.bits} bit",
        ]
        errors = _errors(target)
    return [
        target.name,
        *chip,
        _widths(target.precision.weight_bits),
        _widths(target.precision.input_bits),
        errors,
        target.description,
    ]


def _errors(target: AnalogTarget) -> str:
    """Every error that is in force."""
    device = target.device
    shares = {"programming": target.noise.programming, "stuck low": device.stuck_low, "stuck high": device.stuck_high}
    shares["short-term"] = target.noise.short_term
    figures = {"read": target.noise.read, "IR drop": device.ir_drop}
    figures |= {"ADC offset": device.adc_offset, "ADC shift": device.adc_shift}
    errors = []
    if device.model != "ideal":
        errors.append(f"{device.model} at {age_text(device.age)}" if ages(device) else device.model)
    if device.retention:
        errors.append(f"retention up to {age_text(device.greatest_age)}")
    errors += [f"{name} {share * 100:g}%" for name, share in shares.items() if share]
    errors += [f"{name} {figure:g}" for name, figure in figures.items() if figure]
    if device.adc_gain:
        errors.append(f"ADC gain {device.adc_gain * 100:g}%")
    return ", ".join(errors) or "none"


def _widths(widths: Widths) -> str:
    return f"{widths.low or 'float'}/{widths.high}/{widths.max}"


def passes_command(target: Annotated[str, Option(help="Whose passes.")] = "chipA", as_json: Json = False) -> None:
    """List the passes in the order in which they run."""
    from cimc.passes.standard import PassOptions, standard_passes

    backend = find_backend(target)
    passes = backend.passes(standard_passes(PassOptions()))
    rows = [("capture", "Trace the model to an FX graph, in train and in eval mode.")]
    rows += [(each.name, (inspect.getdoc(each) or "").partition("\n")[0]) for each in passes]
    if as_json:
        show_json({"passes": [{"name": name, "description": text} for name, text in rows]})
    else:
        show_table(["pass", ""], rows)


def new_backend_command(
    name: Annotated[str, Argument(help="What --target will take.")],
    output: Annotated[Path | None, Option("-o", "--output", show_default="NAME")] = None,
    as_json: Json = False,
) -> None:
    """Write a working backend package to start from."""
    folder = output or Path(name)
    files = write_backend(name, folder)
    if as_json:
        show_json({"output": str(folder), "files": files})
    else:
        path = shlex.quote(os.path.join(".", folder))  # noqa: PTH118 (without the dot, pip looks for the name on PyPI)
        print(f"wrote {folder}: {', '.join(files)}\nnext: pip install --editable {path} pytest && pytest {path}")
