"""A layer's input codes, addressed so that no im2col buffer is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SLACK = 64  # elements after the codes: the C kernel reads whole vectors
_LARGEST = 2**20


@dataclass(frozen=True)
class Window:
    """A convolution's geometry. A linear layer has no spatial axes, so all its tuples are empty."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()  # zeros on both sides
    groups: int = 1

    def __post_init__(self) -> None:
        """Windows come from files too, and the kernels follow their addresses unchecked."""
        axes = self.kernel, self.stride, self.dilation, tuple(each + 1 for each in self.padding)
        if len(set(map(len, axes))) > 1 or not all(
            1 <= size <= _LARGEST for each in (*axes, [self.groups]) for size in each
        ):
            raise ValueError(f"{self} is not a convolution's geometry")

    def positions(self, space: Sequence[int]) -> list[int]:
        """The output's spatial sizes."""
        axes = zip(space, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        return [(size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, gap, pad in axes]


@dataclass(frozen=True)
class Patches:
    """Row `k` at position `p` is `codes[bases[p] + offsets[k]]`."""

    codes: np.ndarray
    bases: np.ndarray
    offsets: np.ndarray
    shape: tuple[int, ...]  # of the positions
    ids: np.ndarray | None = None  # where these are a sample: each position's number in the whole

    def sample(self, ids: np.ndarray) -> Self:
        """Some of the positions. They keep the read noise that they have in the whole."""
        return replace(self, bases=self.bases[ids], shape=(len(ids),), ids=ids.astype(np.int64))

    def matrix(self, positions: slice, rows: slice) -> np.ndarray:
        """A piece of the im2col matrix."""
        bases = self.bases[positions]
        order, runs = runs_of(self.offsets[rows])
        pieces = [sliding_window_view(self.codes, length)[bases + offset] for offset, length in runs]
        ordered = np.concatenate(pieces, axis=1)
        return ordered if isinstance(order, slice) else ordered[:, np.argsort(order)]


def runs_of(offsets: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """The order that puts rows as they lie in memory, and then the offset and length of each unbroken stretch."""
    order = slice(None) if (offsets[1:] > offsets[:-1]).all() else np.argsort(offsets)
    ordered = offsets[order]
    edges = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1] + 1) + 1, [len(ordered)]])
    return order, np.stack([ordered[edges[:-1]], edges[1:] - edges[:-1]], axis=1).astype(np.int64)


def code_type(bits: int, signed: bool) -> type[np.integer]:
    """The NumPy type in which the kernels take codes of a width."""
    return np.int32 if bits > 8 else np.int8 if signed else np.uint8


def patches_of(codes: np.ndarray, window: Window, zero_points: np.ndarray | None = None) -> Patches:
    """The patches of channels-last codes: [batch, *space, channel], or [..., channel] for a linear layer.

    `zero_points`, one a channel and of a signed type, are taken off the codes and off the padding.
    """
    rank = len(window.kernel)
    space = codes.shape[codes.ndim - 1 - rank : -1]
    leading = codes.shape[: codes.ndim - 1 - rank]
    padded = tuple(size + 2 * pad for size, pad in zip(space, window.padding, strict=True))
    shape = (*leading, *padded, codes.shape[-1])
    flat = np.zeros(math.prod(shape) + SLACK, codes.dtype if zero_points is None else zero_points.dtype)
    inside = [slice(pad, pad + size) for size, pad in zip(space, window.padding, strict=True)]
    flat[:-SLACK].reshape(shape)[(*[slice(None)] * len(leading), *inside)] = codes
    if zero_points is not None:
        line = np.tile(zero_points, padded[-1] if rank else 1)  # NumPy is slow on short rows
        flat[:-SLACK].reshape(-1, len(line))[:] -= line
    bases, offsets, positions = addresses(math.prod(leading), padded, codes.shape[-1], window)
    return Patches(flat, bases, offsets, (*leading, *positions))


@lru_cache(maxsize=64)
def addresses(
    batch: int, space: tuple[int, ...], channels: int, window: Window
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    pitch = channels * math.prod(space)
    bases = np.arange(batch, dtype=np.int64) * pitch
    taps = np.zeros(1, np.int64)
    positions = []
    for size, kernel, stride, dilation in zip(space, window.kernel, window.stride, window.dilation, strict=True):
        pitch //= size
        starts = np.arange(0, size - dilation * (kernel - 1), stride)
        bases = np.add.outer(bases, starts * pitch).ravel()
        taps = np.add.outer(taps, np.arange(kernel) * dilation * pitch).ravel()
        positions.append(len(starts))
    # Rows go by group, then kernel position, then channel.
    offsets = np.arange(channels).reshape(window.groups, 1, -1) + taps[:, None]
    return bases, offsets.ravel(), tuple(positions)
