"""Device models: what becomes of a conductance when it is programmed, and as it ages."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.metadata import entry_points

import numpy as np

from cimc.errors import CimcError, first_line, suggest
from cimc.hardware.target import AnalogTarget, DevicePhysics, age_text

# From target conductances as shares of the greatest, and an age in seconds, to the conductances just after
# programming and at that age. An entry point in the group `cimc.devices` names such a function.
DeviceModel = Callable[[np.ndarray, float, np.random.Generator, DevicePhysics], tuple[np.ndarray, np.ndarray]]

_PCM_GREATEST, _PCM_FIRST_READ, _PCM_READ_TIME = 25.0, 20.0, 250e-9  # µS, s, s
_TYPICAL_CELL = 0.27  # as a share of full scale
_RRAM_GREATEST = 40.0  # µS
_RRAM_SIGMA = {1.0: (0.348, 16.030, -43.853, 45.393, -16.815), 86400.0: (0.701, 22.086, -50.773, 47.095, -16.458)}


def ideal(
    wanted: np.ndarray, age: float, rng: np.random.Generator, device: DevicePhysics
) -> tuple[np.ndarray, np.ndarray]:
    return wanted, wanted


def pcm(
    wanted: np.ndarray, age: float, rng: np.random.Generator, device: DevicePhysics
) -> tuple[np.ndarray, np.ndarray]:
    """Phase-change memory as fitted by Nandakumar et al. (2019): programming noise, drift and 1/f noise."""
    setting, drifting, reading = rng.standard_normal((3, *wanted.shape), dtype=np.float32)
    fresh = np.maximum(wanted + (0.26348 + wanted * (1.9650 - 1.1731 * wanted)) / _PCM_GREATEST * setting, 0)
    log = np.log(np.maximum(wanted, 1e-7))
    exponent = np.abs(
        np.clip(0.0244 - 0.0155 * log, 0.049, 0.1) + np.clip(-0.0059 - 0.0125 * log, 0.008, 0.045) * drifting
    )
    drifted = fresh * np.exp(-exponent * math.log1p(age / _PCM_FIRST_READ))
    spread = math.sqrt(math.log((age + _PCM_FIRST_READ + _PCM_READ_TIME) / (2 * _PCM_READ_TIME)))
    flicker = np.minimum(0.0088 / np.maximum(fresh, 1e-7) ** 0.65, 0.2) * spread
    return fresh, np.maximum(drifted * (1 + flicker * reading), 0)


def rram(
    wanted: np.ndarray, age: float, rng: np.random.Generator, device: DevicePhysics
) -> tuple[np.ndarray, np.ndarray]:
    """RRAM as fitted to Wan et al. (2022) after a second and a day. Between them sigma follows the log of the age."""
    early, late = (np.polynomial.polynomial.polyval(wanted, each) / _RRAM_GREATEST for each in _RRAM_SIGMA.values())
    sigma = early + (late - early) * np.interp(math.log(max(age, 1)), np.log(list(_RRAM_SIGMA)), [0, 1])
    draw = rng.standard_normal(wanted.shape, dtype=np.float32)
    return np.maximum(wanted + early * draw, 0), np.maximum(wanted + sigma * draw, 0)


def table(
    wanted: np.ndarray, age: float, rng: np.random.Generator, device: DevicePhysics
) -> tuple[np.ndarray, np.ndarray]:
    """Measured errors, interpolated between the points."""
    conductance, sigma, mean = np.array(device.table).T
    errors = np.interp(wanted, conductance, mean) + np.interp(wanted, conductance, sigma) * rng.standard_normal(
        wanted.shape
    )
    return (programmed := np.maximum(wanted + errors, 0)), programmed


def _retention_errors(wanted: np.ndarray, age: float, rng: np.random.Generator, device: DevicePhysics) -> np.ndarray:
    """Measured ones, interpolated in the conductance and in the logarithm of the age. They start from none."""
    points = np.array(device.retention)
    ages = np.unique([0, *points[:, 0]])
    errors, draw = np.zeros(wanted.shape), rng.standard_normal(wanted.shape, dtype=np.float32)
    for index, measured in enumerate(ages):
        _, conductance, sigma, mean = points[points[:, 0] == measured].T
        share = np.interp(math.log1p(age), np.log1p(ages), np.arange(len(ages)) == index)
        if share and len(conductance):
            errors += share * (np.interp(wanted, conductance, mean) + np.interp(wanted, conductance, sigma) * draw)
    return errors


@cache
def device_model(name: str) -> DeviceModel:
    built_in: dict[str, DeviceModel] = {each.__name__: each for each in (ideal, pcm, rram, table)}
    if name in built_in:
        return built_in[name]
    plug_ins = entry_points(group="cimc.devices")
    if name not in plug_ins.names:
        raise CimcError(f"there is no device model {name}", suggest(name, [*built_in, *plug_ins.names]))
    try:
        return plug_ins[name].load()
    except Exception as error:  # a plug-in may raise anything
        raise CimcError(f"the device model {name} failed to load: {first_line(error)}", "repair its package") from error


def ages(device: DevicePhysics) -> bool:
    """Whether time changes such devices. A plug-in's model can only be asked."""
    wanted, model = np.linspace(0, 1, 64, dtype=np.float32), device_model(device.model)
    young, old = (model(wanted, age, np.random.default_rng(0), device)[1] for age in (0.0, 1e11))
    return bool(device.retention) or not np.array_equal(young, old)


def check_age(target: AnalogTarget, age: float | None) -> None:
    """Refuse an age that would pass for a test of ageing, and change nothing or rest on no measurement."""
    devices = [target.device, *(kind.device for _, kind in target.kinds)]
    if age and age > (greatest := min(device.greatest_age for device in devices)):
        raise CimcError(
            f"the retention table of {target.name} ends at {age_text(greatest)}", "ask for an age within the table"
        )
    if age not in (None, target.device.age) and not any(map(ages, devices)):
        raise CimcError(
            f"{target.name} does not age: its device model is {target.device.model}",
            'leave out the age, or use a target whose device.model ages, such as "pcm" or "rram"',
        )


def physical_cells(
    cells: np.ndarray, target: AnalogTarget, age: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Cells as their devices hold them at an age, in cell units; and the factor that makes up for their drift."""
    device, largest = target.device, target.cell.largest
    paired = target.encoding.cells == "differential"
    wanted = np.maximum(np.stack([cells, -cells] if paired else [cells]), 0).astype(np.float32) / largest
    states = np.stack(device_model(device.model)(wanted, age, rng, device))
    if device.retention:
        states[1] = np.maximum(states[1] + _retention_errors(wanted, age, rng, device), 0)
    if device.stuck_low or device.stuck_high:
        fate = rng.random(wanted.shape, dtype=np.float32)
        states = np.where(fate < device.stuck_low, 0, np.where(fate >= 1 - device.stuck_high, 1, states))
    fresh, aged = (states[:, 0] - states[:, 1] if paired else states[:, 0]) * largest
    # The probes drive one row at a time, so their outputs are the cells themselves.
    before, now = float(np.abs(fresh).sum()), float(np.abs(aged).sum())
    return aged, before / now if device.drift_compensation and now else 1.0


@lru_cache(maxsize=64)
def cell_error(target: AnalogTarget) -> float:
    """The root mean square of a typical cell's error at the target's age, in cell units."""
    largest = target.cell.largest
    sigma = largest * math.hypot(target.noise.programming, target.noise.short_term * math.sqrt(_TYPICAL_CELL))
    if not target.device.changes_cells:
        return sigma
    rng = np.random.default_rng(0)
    cells = np.rint(np.abs(rng.normal(0, largest / 3, 4096)).clip(max=largest))
    held, compensation = physical_cells(cells, target, target.device.age, rng)
    return math.hypot(sigma, np.sqrt(np.square(held * compensation - cells).mean()))
