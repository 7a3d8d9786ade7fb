"""Backends: a target, and the code that goes with it. Importing them does not import torch."""

from cimc.backends.base import Backend
from cimc.backends.registry import find_backend, installed_backends, read_target

__all__ = ["Backend", "find_backend", "installed_backends", "read_target"]
