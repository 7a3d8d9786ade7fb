"""FX nodes as JSON values."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from pydantic import NonNegativeInt, TypeAdapter
from torch import fx

from cimc.ir.operators import name_of

_SHAPE = TypeAdapter(tuple[NonNegativeInt, ...])
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def node_record(node: fx.Node) -> dict[str, Any]:
    return {
        "name": node.name,
        "op": node.op,
        "target": name_of(node.target) if node.op == "call_function" else node.target,
        "args": encoded(node.args),
        "kwargs": {key: encoded(value) for key, value in node.kwargs.items()},
        "origin": node.meta.get("origin", ""),
        "shape": node.meta.get("shape"),
        "dtype": encoded(node.meta.get("dtype")),
    }


def graph_of(records: Iterable[dict[str, Any]], lookup: Callable[[str], Callable[..., Any]]) -> fx.Graph:
    """The inverse of `node_record`, where `lookup` finds an operator by its name."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for saved in records:
        if saved["op"] not in ("placeholder", "get_attr", "call_module", "call_function", "output"):
            raise ValueError(f"{saved['op']} is not a kind of node")
        called = lookup(saved["target"]) if saved["op"] == "call_function" else saved["target"]
        kwargs = {key: _decoded(value, nodes) for key, value in saved["kwargs"].items()}
        node = graph.create_node(saved["op"], called, tuple(_decoded(saved["args"], nodes)), kwargs, saved["name"])
        node.meta["origin"] = saved["origin"]
        if saved["shape"] is not None:
            node.meta.update(shape=_SHAPE.validate_python(saved["shape"]), dtype=_decoded(saved["dtype"], nodes))
        nodes[saved["name"]] = node
    return graph


def encoded(value: Any) -> Any:
    """An operator's argument as a JSON value."""
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, list | tuple):
        return [encoded(each) for each in value]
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
