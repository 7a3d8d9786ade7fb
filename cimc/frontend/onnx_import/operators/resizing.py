"""Resize and GridSample."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.table import Unsupported, is_exactly, operator

_ROUNDINGS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
}
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@operator("Resize", "rows")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """As one of torch's interpolations where there is an equal one, and else axis by axis. The batch keeps its size."""
    if keep_aspect_ratio_policy != "stretch":
        raise Unsupported(f"the aspect ratio policy {keep_aspect_ratio_policy}")
    transformation, lengths, factors = coordinate_transformation_mode, list(x.shape), list[Any]([1.0] * x.ndim)
    for index, axis in enumerate(axes or range(x.ndim)):
        if axis % x.ndim and sizes:
            lengths[axis], factors[axis] = sizes[index], None
        elif axis % x.ndim and scales:
            factor = factors[axis] = scales[index]
            lengths[axis] = x.shape[axis] * int(factor) if _is_whole(factor) else torch.sym_int(x.shape[axis] * factor)
    if x.ndim > 2 and lengths[1] == x.shape[1]:
        size: dict[str, Any] = {"size": lengths[2:]}
        if all(isinstance(factor, float) for factor in factors) and not all(map(_is_whole, factors)):
            size = {"scale_factor": factors[2:]}
        centred = transformation in ("half_pixel", "pytorch_half_pixel")
        repeats = all(map(_is_whole, factors)) and centred and nearest_mode.startswith("round")
        if mode == "nearest" and (repeats or (transformation, nearest_mode) == ("asymmetric", "floor")):
            return functional.interpolate(x, **size)
        is_torchs = mode == "linear" or (mode == "cubic" and cubic_coeff_a == (-0.5 if antialias else -0.75))
        if is_torchs and exclude_outside == antialias and (centred or transformation == "align_corners"):
            name = "bicubic" if mode == "cubic" else _LINEAR[x.ndim - 2]
            return functional.interpolate(x, **size, mode=name, align_corners=not centred, antialias=bool(antialias))
    if mode == "cubic" or antialias:
        raise Unsupported(f"{mode} interpolation in a form that torch lacks")
    for axis in range(1, x.ndim):
        if not (isinstance(factors[axis], float) and factors[axis] == 1):
            places = _places(x.shape[axis], lengths[axis], factors[axis], transformation)
            x = _sampled(x, axis, _ROUNDINGS[nearest_mode](places) if mode == "nearest" else places, mode == "linear")
    return x


def _is_whole(factor: Any) -> bool:
    return isinstance(factor, float) and factor.is_integer()


def _places(size: int, length: int, factor: float | None, transformation: str) -> Tensor:
    """Where in the input each of the result's positions lies."""
    positions = torch.arange(length, dtype=torch.float32)
    if transformation == "align_corners":
        return positions if is_exactly(length, 1) else positions * (size - 1) / (length - 1)
    offsets = {"asymmetric": (0, 0), "tf_half_pixel_for_nn": (0.5, 0), "half_pixel": (0.5, 0.5)}
    if (name := transformation.removeprefix("pytorch_")) not in offsets:
        raise Unsupported(f"the coordinate transformation {transformation}")
    before, after = offsets[name]
    return ((positions + before) * size / length if factor is None else (positions + before) / factor) - after


def _sampled(x: Tensor, axis: int, places: Tensor, linear: bool) -> Tensor:
    places = places.clamp(0, x.shape[axis] - 1)
    below = x.index_select(axis, places.floor().long())
    if not linear:
        return below
    share = (places - places.floor()).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return below + share * (x.index_select(axis, places.ceil().long()) - below)


@operator("GridSample", "rows")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, name, padding_mode, bool(align_corners))
