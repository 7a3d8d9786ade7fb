"""A graph as JSON and tensors, with no pickle and no code."""

import math
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter
from torch import Tensor, fx, nn

from cimc.ir.graph import Graph, Stage
from cimc.ir.operators import lookup, name_of
from cimc.ir.verification import verify
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.average import Average
from cimc.ops.base import Op
from cimc.ops.gains import Gains
from cimc.ops.host import BatchNorm, Dropout, DropoutRate
from cimc.ops.layer import Layer, Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.target import Target

_OPS = (ArrayLayer, Average, BatchNorm, Dropout, DropoutRate, Gains, Layer, Quantizer, Rescale, Spread)
_KINDS: dict[str, Any] = {kind.kind: kind for kind in _OPS}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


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
        return None if value is None else _adapter(type(op), name).dump_python(value, mode="json")

    ops = {
        keys[op]: {"kind": op.kind}
        | {each.name: field_record(op, each.name) for each in fields(op) if each.name != "target"}  # type: ignore[arg-type]
        for op in graph.every(Op)
    }
    held = {key: tensor_record(getattr(graph.tensors, key), f"tensors.{key}") for key in graph.tensors.state_dict()}
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "target": name_of(node.target) if node.op == "call_function" else node.target,
            "args": _encoded(node.args),
            "kwargs": {key: _encoded(value) for key, value in node.kwargs.items()},
            "origin": node.meta.get("origin", ""),
            "shape": node.meta.get("shape"),
            "dtype": _encoded(node.meta.get("dtype")),
        }
        for node in graph.fx.nodes
    ]
    return {"stage": graph.stage.name.lower(), "ops": ops, "tensors": held, "nodes": nodes}, tensors


def restore_graph(record: dict[str, Any], tensors: dict[str, Tensor], target: Target) -> Graph:
    """The inverse of `dump_graph`. A damaged record raises LookupError, TypeError or ValueError."""
    graph = Graph(target)
    graph.stage = Stage[record["stage"].upper()]

    @cache
    def tensor(key: str, trainable: bool | None) -> Tensor:
        return tensors[key] if trainable is None else nn.Parameter(tensors[key], trainable)

    def field(kind: type, name: str, value: Any) -> Any:
        if isinstance(value, dict) and "op" in value:
            return op(value["op"])
        if isinstance(value, dict) and "tensor" in value:
            return tensor(value["tensor"], value["trainable"])
        return None if value is None else _adapter(kind, name).validate_python(value)

    @cache
    def op(key: str) -> Op:
        saved = dict(record["ops"][key])
        kind = _KINDS[saved.pop("kind")]
        values = {name: field(kind, name, value) for name, value in saved.items()}
        return kind(**values, **{each.name: target for each in fields(kind) if each.name == "target"})

    graph.ops.update({key: op(key) for key in record["ops"]})
    for key, held in record["tensors"].items():
        graph.add_tensor(key, tensor(held["tensor"], held["trainable"]))
    nodes: dict[str, fx.Node] = {}
    for saved in record["nodes"]:
        if saved["op"] not in ("placeholder", "get_attr", "call_module", "call_function", "output"):
            raise ValueError(f"{saved['op']} is not a kind of node")
        if saved["op"] == "get_attr" and saved["target"] not in record["tensors"]:
            raise ValueError(f"{saved['target']} is not a tensor of the graph")
        called = lookup(saved["target"]) if saved["op"] == "call_function" else saved["target"]
        kwargs = {key: _decoded(value, nodes) for key, value in saved["kwargs"].items()}
        node = graph.fx.create_node(saved["op"], called, tuple(_decoded(saved["args"], nodes)), kwargs, saved["name"])
        node.meta["origin"] = saved["origin"]
        if saved["shape"] is not None:
            node.meta.update(shape=tuple(saved["shape"]), dtype=_decoded(saved["dtype"], nodes))
        nodes[saved["name"]] = node
    verify(graph)
    return graph.eval()


@cache
def _adapter(kind: type, name: str) -> TypeAdapter:
    return TypeAdapter(get_type_hints(kind)[name])


def _encoded(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, list | tuple):
        return [_encoded(each) for each in value]
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "cpu"}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decoded(value: Any, nodes: dict[str, fx.Node]) -> Any:
    match value:
        case list():
            return [_decoded(each, nodes) for each in value]
        case {"node": name}:
            return nodes[name]
        case {"torch": name} if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return vars(torch)[name]
        case {"device": "cpu"}:
            return torch.device("cpu")
        case {"float": text}:
            return float(text)
        case dict():
            raise ValueError(f"{value} is not an argument")
    return value
