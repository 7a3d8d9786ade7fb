"""A graph as JSON and tensors, with no pickle and no code."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from itertools import chain
from typing import Any, get_args, get_type_hints

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from cimc.hardware.target import Target
from cimc.ir.graph import Graph, Stage, first_input
from cimc.ir.node_records import graph_of, node_record
from cimc.ir.operators import lookup
from cimc.ir.subgraphs import CustomGradient, TrainingOnly
from cimc.ir.verification import faults
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.average import Average
from cimc.ops.base import Op
from cimc.ops.gains import Gains
from cimc.ops.host import BatchNorm, Dropout, DropoutRate
from cimc.ops.layer import Layer, Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.recurrent import HiddenStates, Recurrence
from cimc.ops.rescale import Rescale
from cimc.ops.training_paths import ByMode, Refusal, StopGradient, TrainingBranch, TrainingSize

_OPS = (
    ArrayLayer,
    Average,
    BatchNorm,
    Dropout,
    DropoutRate,
    Gains,
    HiddenStates,
    Layer,
    Quantizer,
    Recurrence,
    Rescale,
    Spread,
    *(ByMode, CustomGradient, Refusal, StopGradient, TrainingBranch, TrainingOnly, TrainingSize),
)
_KINDS: dict[str, Any] = {kind.kind: kind for kind in _OPS}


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
        return None if value is None else _adapter(_KINDS[op.kind], name).dump_python(value, mode="json")

    ops = {
        keys[op]: {"kind": op.kind} | {name: field_record(op, name) for name in op.field_values() if name != "target"}
        for op in graph.every(Op)
    }
    held = {key: tensor_record(getattr(graph.tensors, key), f"tensors.{key}") for key in graph.tensors.state_dict()}
    nodes = [node_record(node) for node in graph.fx.nodes]
    return {
        "stage": graph.stage.name.lower(),
        "packed": graph.packed,
        "ops": ops,
        "tensors": held,
        "nodes": nodes,
    }, tensors


def restore_graph(record: dict[str, Any], tensors: dict[str, Tensor], target: Target) -> Graph:
    """The inverse of `dump_graph`. A damaged record raises LookupError, TypeError or ValueError."""
    graph = Graph(target)
    graph.stage = Stage[record["stage"].upper()]
    graph.packed = bool(record["packed"])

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
        kind = _KINDS[saved.pop("kind")]
        values = {name: field(kind, name, value) for name, value in saved.items()}
        return kind(**values, **{each.name: target for each in fields(kind) if each.name == "target"})

    graph.ops.update({key: op(key) for key in record["ops"]})
    for key, held in record["tensors"].items():
        graph.add_tensor(key, tensor(held["tensor"], held["trainable"]))
    graph.fx = graph_of(record["nodes"], lookup)
    for node in graph.fx.find_nodes(op="get_attr"):
        if node.target not in record["tensors"]:
            raise ValueError(f"{node.target} is not a tensor of the graph")
    for fault in chain(faults(graph), _shape_faults(graph)):
        raise ValueError(fault)
    return graph.eval()


def _shape_faults(graph: Graph) -> Iterator[str]:
    for node, layer in graph.calls(Layer):
        if tuple(layer.output_shape(first_input(node).meta["shape"])) != node.meta["shape"]:
            yield f"the geometry of {layer.name} does not give its output's shape"
    for node, average in graph.calls(Average):
        axes = set(range(len(first_input(node).meta["shape"]))) & set(average.axes)
        if len(axes) != len(average.axes) or bool(average.size) == (average.form == "mean"):
            yield f"the axes of {average.name} do not suit its input"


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
