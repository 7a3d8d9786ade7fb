"""When each layer's reads take place for one sample, if each starts as soon as its window of inputs is ready.

A value's times are a tensor that broadcasts to its shape, with size 1 along every axis on which they do not differ.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.nn import functional

from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import arguments, base_name
from cimc.ir.values import RESHAPES
from cimc.kernels.positions import Shifts
from cimc.ops.adapter import Adapter
from cimc.ops.average import Average
from cimc.ops.host import BatchNorm, Dropout
from cimc.ops.layer import Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.ops.training_paths import Passthrough

_POINTWISE_OPS = Quantizer, Rescale, BatchNorm, Dropout, Passthrough, Adapter
_POINTWISE = {
    "relu6",
    "hardtanh",
    "gelu",
    "silu",
    "mish",
    "elu",
    "leaky_relu",
    "hardswish",
    "hardsigmoid",
    "prelu",
    "to",
}
_KEEPING_ORDER = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_MOVING = RESHAPES | {"slice", "select", "narrow", "cat", "stack", "flip", "roll", "pad", "expand", "repeat"}
_MOVING |= {f"{stem}{rank}d" for stem in ("max_pool", "upsample_nearest") for rank in (1, 2, 3)}
_AT_ONCE = torch.zeros((), dtype=torch.float64)


@dataclass(frozen=True)
class Reading:
    """How a layer on arrays takes its windows."""

    shifts: Shifts
    replicas: int
    windows: int  # for one sample
    window_ns: float
    arrays: frozenset[int]


class Span(NamedTuple):
    start_ns: float
    end_ns: float


def timeline(graph: Graph, readings: Mapping[fx.Node, Reading], delays: Mapping[fx.Node, float]) -> dict[fx.Node, Span]:
    """The span of each layer on arrays, and of each op with a delay of its own, which waits for its whole input.

    A layer that shares an array with earlier ones waits until those have ended. The host takes no time here.
    """
    times, spans, free = dict[fx.Node, Tensor](), dict[fx.Node, Span](), dict[int, float]()
    looped = graph.loop_nodes()
    for node in graph.fx.nodes:
        if reading := readings.get(node):
            ready = times[first_input(node)].clamp(min=max(free.get(array, 0.0) for array in reading.arrays))
            times[node], spans[node] = _read(graph, node, reading, ready, node in looped)
            free |= dict.fromkeys(reading.arrays, spans[node].end_ns)
        elif node in delays:
            start = _latest(node, times)
            times[node], spans[node] = start + delays[node], Span(start.item(), start.item() + delays[node])
        else:
            times[node] = _AT_ONCE if base_name(node.target).startswith("sym_") else _on_host(graph, node, times)
    return spans


def _read(graph: Graph, node: fx.Node, reading: Reading, ready: Tensor, in_loop: bool) -> tuple[Tensor, Span]:
    """The times of a layer's outputs, and its span."""
    shifts, shape = reading.shifts, node.meta["shape"]
    rank = len(shifts.window.kernel)
    grid = list(shape[len(shape) - rank :] if rank else shape[1:-1])
    if in_loop or not grid or math.prod(shifts.reads(grid) if rank else grid) != reading.windows:
        # Each step of a loop needs the one before, so replicas serve only other samples.
        turns, start = -(-reading.windows // (1 if in_loop else reading.replicas)), ready.max()
        end = start + turns * reading.window_ns
        return end, Span(start.item(), end.item())
    given = first_input(node).meta["shape"]
    ready = ready.reshape(*[1] * (len(given) - ready.ndim), *ready.shape)
    if rank:
        needed = _windows(ready.amax(list(range(len(given) - rank))).expand(given[-rank:]), shifts, shifts.reads(grid))
    else:
        needed = ready.amax((0, -1)).expand(grid)
    ends = _in_turns(needed.flatten(), reading).view(needed.shape)
    for axis, count in enumerate(shifts.counts):
        ends = ends.repeat_interleave(count, axis).narrow(axis, 0, grid[axis])
    return ends if rank else ends[..., None], Span(ends.min().item() - reading.window_ns, ends.max().item())


def _windows(ready: Tensor, shifts: Shifts, reads: list[int]) -> Tensor:
    """When the last input of each read is there."""
    window = shifts.read_window
    for axis, count in enumerate(reads):
        taps = torch.arange(window.kernel[axis]) * window.dilation[axis] - window.padding[axis]
        places = torch.arange(count)[:, None] * window.stride[axis] + taps
        inside = (places >= 0) & (places < ready.shape[axis])
        ready = (ready.movedim(axis, -1)[..., places * inside] * inside).amax(-1).movedim(-1, axis)
    return ready


def _in_turns(needed: Tensor, reading: Reading) -> Tensor:
    """When each read ends. A replica starts one when that one's inputs are there, and its own last has ended."""
    rounds = functional.pad(needed, [0, -len(needed) % reading.replicas]).view(-1, reading.replicas)
    earlier = torch.arange(len(rounds))[:, None].double() * reading.window_ns
    return ((rounds - earlier).cummax(0).values + earlier + reading.window_ns).flatten()[: len(needed)]


def _latest(node: fx.Node, times: Mapping[fx.Node, Tensor]) -> Tensor:
    return max((times[source].max() for source in node.all_input_nodes), default=_AT_ONCE)


def _on_host(graph: Graph, node: fx.Node, times: Mapping[fx.Node, Tensor]) -> Tensor:
    """Pointwise operators, pooling and moves hand each value on as it comes. All others wait for their whole input."""
    if "shape" not in node.meta or all(times[source].numel() == 1 for source in node.all_input_nodes):
        return _latest(node, times)
    name, op = base_name(node.target), graph.op(node) if node.op == "call_module" else None

    def whole(source: fx.Node) -> Tensor:
        return times[source].expand(source.meta["shape"])

    if isinstance(op, _POINTWISE_OPS) or name in _POINTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        sources = node.all_input_nodes[: 1 if isinstance(op, Passthrough | Adapter) else None]
        return torch.stack(torch.broadcast_tensors(*(times[source] for source in sources))).amax(0)
    if name == "layer_norm":
        return whole(first_input(node)).amax(list(range(-len(arguments(node)["normalized_shape"]), 0)), keepdim=True)
    if name in _KEEPING_ORDER:
        return _shrunk(whole(first_input(node)).reshape(node.meta["shape"]))
    if not all("shape" in source.meta for source in node.all_input_nodes):
        return _latest(node, times)
    if isinstance(op, Spread):
        return _shrunk(op(whole(first_input(node))))
    if pooling := _pooling(node, op):
        return _shrunk(getattr(functional, f"max_pool{pooling[0]}d")(whole(first_input(node)), **pooling[1]))
    if name in _MOVING and not (name == "pad" and arguments(node)["value"]):
        call: Any = node.target
        return _shrunk(call(*map_arg(node.args, whole), **map_arg(node.kwargs, whole)))
    return _latest(node, times)


def _pooling(node: fx.Node, op: object) -> tuple[int, dict[str, Any]] | None:
    """The rank and the windows of an average over windows."""
    if isinstance(op, Average) and op.form == "window":
        return len(op.size), {
            "kernel_size": op.size,
            "stride": op.stride,
            "padding": op.padding,
            "ceil_mode": op.ceil_mode,
        }
    if (name := base_name(node.target)).startswith("avg_pool"):
        return int(name[-2]), {key: arguments(node)[key] for key in ("kernel_size", "stride", "padding", "ceil_mode")}
    return None


def _shrunk(times: Tensor) -> Tensor:
    if not times.numel():
        return _AT_ONCE
    for axis in range(times.ndim):
        if (times == (first := times.narrow(axis, 0, 1))).all():
            times = first
    return times.clone()
