"""The example chips. Each is only a target file."""

from pathlib import Path

from cimc.backends.base import Backend
from cimc.hardware.target import Target, target_from
from cimc.settings import read_toml


def builtin_target(name: str) -> Target:
    return target_from(read_toml(Path(__file__).with_name(f"{name}.toml")), name)


def chip_a() -> Backend:
    return Backend(builtin_target("chipA"))


def chip_b() -> Backend:
    return Backend(builtin_target("chipB"))


def chip_c() -> Backend:
    return Backend(builtin_target("chipC"))
