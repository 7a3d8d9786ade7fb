"""An FX graph with the ops and tensors that it uses."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

from cimc.errors import CimcError, first_line
from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.node_records import graph_of, node_record
from cimc.ir.operators import any_operator, base_name, name_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.array_product import input_for_arrays
from cimc.ops.base import Op
from cimc.ops.devices import in_full_float32
from cimc.ops.execution import Chip, Mode
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.recurrent import HiddenStates, Recurrence
from cimc.ops.rescale import Rescale

Batch = tuple[Tensor, ...]
# Computes an op's node for all batches at once, from one tuple of arguments a batch.
Visitor = Callable[[fx.Node, Op, list[tuple[Any, ...]]], list[Any]]
Kind = TypeVar("Kind", bound=Op)


class Stage(IntEnum):
    """How far the passes have taken a graph."""

    CAPTURED = 0
    CANONICAL = 1
    PLANNED = 2
    QUANTIZED = 3
    LOWERED = 4
    TILED = 5
    FOLDED = 6


class Graph(nn.Module):
    """Takes a flat list of tensors and returns one. It is interpreted, so loading one generates no code.

    `call_module` nodes name entries of `ops`, and `get_attr` nodes those of `tensors`. `node.meta["origin"]` is the
    user's module that a node came from, and `annotate` adds `shape` and `dtype`.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.stage = Stage.CAPTURED
        self.packed = False  # whether small tiles share arrays
        self.samples = 1  # in the example that gave the nodes their shapes
        self.mode = Mode()
        self.fx = fx.Graph()
        self.ops = nn.ModuleDict()
        self.tensors = nn.Module()

    def __getstate__(self) -> dict[str, Any]:
        """Neither ATen operators nor a long chain of nodes can be pickled as they are."""
        nodes = [(node_record(node), node.meta) for node in self.fx.nodes]
        return super().__getstate__() | {"fx": nodes, "mode": replace(self.mode, chip=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"fx": graph_of((record for record, _ in state["fx"]), any_operator)})
        for node, (_, meta) in zip(self.fx.nodes, state["fx"], strict=True):
            node.meta = dict(meta)

    def set_mode(self, mode: Mode | None = None, **changes: Any) -> None:
        """Set how the array layers compute: a whole `Mode`, or some of its fields. Each gets its share of a chip."""
        self.mode = mode = replace(mode or self.mode, **changes)
        for index, (_, layer) in enumerate(self.calls(ArrayLayer)):
            chip = mode.chip and Chip((*mode.chip.seed, index), mode.chip.share, mode.chip.age)
            layer.mode = replace(mode, chip=chip)

    def assign_kinds(self) -> None:
        """Give each array layer, and its gains, the description of the kind of array that its plan names."""
        for layer in self.every(ArrayLayer):
            layer.target = layer.target_in(self.analog_target())
            if layer.gains:
                layer.gains.target = layer.target

    def forward(self, *inputs: Tensor, **hooks: Any) -> list[Tensor]:
        """`hooks` are keywords of `run_nodes`."""
        return self.run_nodes([inputs], **hooks)[0]

    def with_training_outputs(self, *inputs: Tensor, **hooks: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs of `forward`, and those that the model's own train mode returns."""
        outputs = self.run_nodes([inputs], every_output=True, **hooks)[0]
        count = len(self.fx.output_node().args[0])  # type: ignore[arg-type]
        return outputs[:count], outputs[count:] or outputs

    @in_full_float32
    def run_nodes(
        self,
        batches: Sequence[Batch],
        visit: Visitor | None = None,
        observe: Callable[[fx.Node, list[Any]], None] | None = None,
        every_output: bool = False,
        settled: Mapping[str, Any] | None = None,
    ) -> list[list[Tensor]]:
        """Run node by node over all batches, so that an op can be calibrated on its whole input before it runs.

        The nodes that `settled` names are not run, and have the values that it gives.
        """
        values: list[dict[fx.Node, Any]] = [{} for _ in batches]
        inputs = [iter(batch) for batch in batches]
        unread = {node: len(node.users) for node in self.fx.nodes}
        unwatched = set() if visit or observe else self.loop_nodes()
        inferring = not (visit or observe or torch.is_grad_enabled())
        for node in self.fx.nodes:
            args = [tuple(map_arg(node.args, known.__getitem__)) for known in values]
            if node.op == "output":
                break
            if node in unwatched:
                results: list[Any] = [None] * len(batches)
            elif settled and node.name in settled:
                results = [settled[node.name]] * len(batches)
            elif node.op == "placeholder":
                results = [next(remaining) for remaining in inputs]
            elif node.op == "get_attr":
                results = [getattr(self.tensors, node.target)] * len(batches)
            elif node.op == "call_module":
                op = self.op(node)
                if isinstance(op, Recurrence):
                    args = [([self.op(step) for step in self.loop(node)[1:]], *each[1:]) for each in args]
                run = self._for_inference(node, op) if inferring else op
                results = visit(node, op, args) if visit else [run(*each) for each in args]
            else:
                kwargs = [dict(map_arg(node.kwargs, known.__getitem__)) for known in values]
                if "device" in node.kwargs:
                    kwargs = [each | {"device": batch[0].device} for each, batch in zip(kwargs, batches, strict=True)]
                results = [on_host(node, each, named) for each, named in zip(args, kwargs, strict=True)]
            if observe:
                observe(node, results)
            for known, result in zip(values, results, strict=True):
                known[node] = result
            for source in node.all_input_nodes:
                unread[source] -= 1
                for known in values if not unread[source] else ():
                    del known[source]
        return [list(chain(*each) if every_output else each[0]) for each in args]

    def _for_inference(self, node: fx.Node, op: Op) -> Callable[..., Any]:
        """What runs a node's op. Codes that only arrays read need never become real values."""
        gives_codes = type(op) is Quantizer or isinstance(op, ArrayLayer | Rescale)
        if not (gives_codes and all(self.op_of(each, ArrayLayer) for each in readers(node))):
            return op
        return partial(input_for_arrays, op) if isinstance(op, Quantizer) else lambda *args: op(*args, True)

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def loop(self, end: fx.Node) -> list[fx.Node]:
        """The nodes that a recurrence runs at each step, from the one that stands for the hidden state."""
        nodes = [first_input(end)]
        while not self.op_of(nodes[0], HiddenStates):
            nodes.insert(0, first_input(nodes[0]))
        return nodes

    def loop_nodes(self) -> set[fx.Node]:
        """All nodes inside loops. Only calibration needs their values over a whole sequence."""
        return {node for end, _ in self.calls(Recurrence) for node in self.loop(end)}

    @torch.no_grad()
    def annotate(self, example: Batch) -> list[Tensor]:
        """Run one batch, and note each tensor's shape and dtype on its node, and each layer's multiplications."""

        def note(node: fx.Node, results: list[Any]) -> None:
            if isinstance(results[0], Tensor):
                node.meta.update(shape=tuple(results[0].shape), dtype=results[0].dtype)

        outputs, self.samples = self.run_nodes([example], observe=note)[0], samples_in(example)
        for node, layer in self.calls(Layer):
            layer.macs = math.prod(node.meta["shape"]) * layer.rows // self.samples
        return outputs

    def outputs_per_sample(self, node: fx.Node) -> int:
        """How many values a node gives for one sample, at the captured size."""
        return math.prod(node.meta.get("shape", ())) // self.samples

    def analog_target(self) -> AnalogTarget:
        if not isinstance(self.target, AnalogTarget):
            raise CimcError(f"{self.target.name} has no arrays", "compile for a target with an [array] table")
        return self.target

    def op(self, node: fx.Node) -> Op:
        op = self.ops[str(node.target)]
        if not isinstance(op, Op):
            raise TypeError(f"{node.target} is not a cimc op")
        return op

    def op_of(self, node: fx.Node, kind: type[Kind]) -> Kind | None:
        """The node's op, if it has one of that kind."""
        op = self.op(node) if node.op == "call_module" else None
        return op if isinstance(op, kind) else None

    def calls(self, kind: type[Kind]) -> list[tuple[fx.Node, Kind]]:
        """The nodes whose op is of a kind, in order."""
        return [(node, op) for node in self.fx.nodes if (op := self.op_of(node, kind)) is not None]

    def every(self, kind: type[Kind]) -> Iterator[Kind]:
        """The ops of a kind, also those that are only linked to."""
        return (op for op in self.ops.values() if isinstance(op, kind))

    def key_of(self, op: Op) -> str:
        return next(key for key, each in self.ops.items() if each is op)

    def add_op(self, op: Op, role: str = "") -> str:
        """Take ownership of an op, under a key made of its name and role."""
        key = free_key(f"{op.name}_{role}" if role else op.name, self.ops)
        self.ops[key] = op.train(self.training)
        return key

    def add_tensor(self, name: str, tensor: Tensor) -> str:
        key = free_key(name, self.tensors)
        if isinstance(tensor, nn.Parameter):
            self.tensors.register_parameter(key, tensor)
        else:
            self.tensors.register_buffer(key, tensor)
        return key

    def take_values_of(self, other: "Graph") -> bool:
        """Become what `other` is, and keep the same ops and parameters. False, and no change, where its ops differ."""

        def outline(graph: Graph) -> tuple[Any, ...]:
            return {key: type(op) for key, op in graph.ops.items()}, graph.state_dict().keys()

        if outline(self) != outline(other):
            return False
        values = other.to(self.device).state_dict()
        for key, tensor in self.state_dict(keep_vars=True).items():
            tensor.data, tensor.grad = values[key], None
        twins: dict[Any, Any] = {op: self.ops[key] for key, op in other.ops.items()}
        for op, twin in twins.items():
            for name, value in op.field_values().items():
                if not isinstance(value, Tensor):
                    setattr(twin, name, twins[value] if isinstance(value, Op) else value)
        self.fx, self.packed = other.fx, other.packed
        self.set_mode(bit_aligned=other.mode.bit_aligned)
        return True

    def prune(self) -> None:
        """Drop the nodes that no output needs, and the ops and tensors that no node uses."""
        for node in reversed(self.fx.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self.fx.erase_node(node)
        read = {node.target for node in self.fx.nodes if node.op == "get_attr"}
        for key in self.tensors.state_dict().keys() - read:
            delattr(self.tensors, key)
        used, pending = set[Op](), [op for _, op in self.calls(Op)]
        while pending:
            used.add(op := pending.pop())
            pending += [link for link in op.links() if link not in used]
        for key in [key for key, op in self.ops.items() if op not in used]:
            del self.ops[key]


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use a node's values, not just its size."""
    return [user for user in node.users if base_name(user.target) not in ("sym_size", "sym_numel")]


def first_input(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def samples_in(batch: Sequence[Tensor]) -> int:
    """A lone vector of floats is one sample's features."""
    first = batch[0]
    lone = first.ndim == 1 and first.is_floating_point() and len(batch) == 1
    return 1 if lone or not first.ndim else len(first)


def all_outputs(graph: Graph, batches: Sequence[Batch]) -> Tensor:
    """Every float output over some batches, as one vector."""
    with torch.no_grad():
        outputs = [each.flatten() for batch in batches for each in graph(*batch) if each.is_floating_point()]
    return torch.cat(outputs) if outputs else torch.zeros(0)


def on_host(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        where = f" in {origin}" if (origin := node.meta.get("origin")) else ""
        raise CimcError(
            f"{name_of(node.target)}{where} failed: {first_line(error)}", "check the inputs' sizes and values"
        ) from error


def free_key(name: str, owner: nn.Module) -> str:
    """A name for a new attribute of `owner`, as near to `name` as Python allows."""
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "model"
    if stem[0].isdigit():
        stem = "_" + stem
    key, count = stem, 1
    while hasattr(owner, key):
        count += 1
        key = f"{stem}_{count}"
    return key
