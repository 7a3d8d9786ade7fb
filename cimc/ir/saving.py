"""A graph as JSON and tensors, with no pickle and no code."""

from dataclasses import fields
from functools import cache
from typing import Any, get_args, get_type_hints

import torch
from pydantic import PositiveInt, TypeAdapter
from torch import Tensor, nn

from cimc.hardware.target import Target
from cimc.ir import subgraphs  # noqa: F401 (it defines ops that a build may name)
from cimc.ir.graph import Graph, Stage
from cimc.ir.node_records import graph_of, node_record
from cimc.ir.operators import lookup
from cimc.ir.verification import faults
from cimc.ops.base import Op, op_class


def dump_graph(graph: Graph) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The graph's record and its tensors. A tensor that several ops share is stored once."""
    keys = {op: key for key, op in graph.ops.items()}
    stored: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}

    def tensor_record(tensor: Tensor, key: str) -> dict[str, Any]:
        if stored.setdefault(id(tensor), key) == key:
            tensors[key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {
            "tensor": stored[id(tensor)],
            "trainable": tensor.requires_grad if isinstance(tensor, nn.Parameter) else None,
        }

    def field_record(op: Op, name: str) -> Any:
        value = getattr(op, name)
        if isinstance(value, Op):
            return {"op": keys[value]}
        if isinstance(value, Tensor):
            return tensor_record(value, f"ops.{keys[op]}.{name}")
        return _dumped(op, name)

    ops = {
        keys[op]: {"kind": op.kind} | {name: field_record(op, name) for name in op.field_values() if name != "target"}
        for op in graph.every(Op)
    }
    held = {key: tensor_record(getattr(graph.tensors, key), f"tensors.{key}") for key in graph.tensors.state_dict()}
    nodes = [node_record(node) for node in graph.fx.nodes]
    return {
        "stage": graph.stage.name.lower(),
        "packed": graph.packed,
        "samples": graph.samples,
        "bit_aligned": graph.mode.bit_aligned,
        "ops": ops,
        "tensors": held,
        "nodes": nodes,
    }, tensors


def restore_graph(record: dict[str, Any], tensors: dict[str, Tensor], target: Target) -> Graph:
    """The inverse of `dump_graph`. A damaged record raises LookupError, TypeError or ValueError."""
    graph = Graph(target)
    graph.stage = Stage[record["stage"].upper()]
    graph.packed = bool(record["packed"])
    graph.samples = TypeAdapter(PositiveInt).validate_python(record["samples"])

    @cache
    def tensor(key: str, trainable: bool | None) -> Tensor:
        return tensors[key] if trainable is None else nn.Parameter(tensors[key], trainable)

    def field(kind: type, name: str, value: Any) -> Any:
        if isinstance(value, dict) and "op" in value:
            value = op(value["op"])
        elif isinstance(value, dict) and "tensor" in value:
            value = tensor(value["tensor"], value["trainable"])
        if not _holds_objects(kind, name):
            return _adapter(kind, name).validate_python(value)
        hint = _hints(kind)[name]
        if not isinstance(value, hint) or (hint is Tensor and value.requires_grad):
            raise TypeError(f"the {name} of a {kind.__name__} cannot be a {type(value).__name__}")
        return value

    @cache
    def op(key: str) -> Op:
        saved = dict(record["ops"][key])
        kind: Any = op_class(saved.pop("kind"))
        values = {name: field(kind, name, value) for name, value in saved.items()}
        return kind(**values, **{each.name: target for each in fields(kind) if each.name == "target"})

    graph.ops.update({key: op(key) for key in record["ops"]})
    for key, held in record["tensors"].items():
        graph.add_tensor(key, tensor(held["tensor"], held["trainable"]))
    graph.fx = graph_of(record["nodes"], lookup)
    for node in graph.fx.find_nodes(op="get_attr"):
        if node.target not in record["tensors"]:
            raise ValueError(f"{node.target} is not a tensor of the graph")
    graph.assign_kinds()
    for fault in faults(graph):
        raise ValueError(fault)
    graph.set_mode(bit_aligned=bool(record["bit_aligned"]))
    return graph.eval()


def settings_of(op: Op) -> dict[str, Any]:
    """What training changes in an op besides its tensors, as JSON values."""
    return {name: _dumped(op, name) for name in op.trained_settings}


def checked_settings(op: Op, saved: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `settings_of`. A wrong value raises ValueError."""
    kind: type = type(op)
    return {name: _adapter(kind, name).validate_python(saved[name]) for name in op.trained_settings if name in saved}


def _dumped(op: Op, name: str) -> Any:
    kind: type = type(op)
    return None if (value := getattr(op, name)) is None else _adapter(kind, name).dump_python(value, mode="json")


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@cache
def _holds_objects(kind: type, name: str) -> bool:
    """Whether a field is a tensor or a link to an op, rather than a setting."""
    hint = _hints(kind)[name]
    return any(isinstance(each, type) and issubclass(each, Op | Tensor) for each in (hint, *get_args(hint)))


@cache
def _adapter(kind: type, name: str) -> TypeAdapter:
    return TypeAdapter(_hints(kind)[name])
