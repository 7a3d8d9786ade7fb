"""A graph as text. The same graph always prints the same."""

from typing import Any

from torch import fx

from cimc.ir.graph import Graph
from cimc.ir.operators import name_of
from cimc.ir.values import types_of
from cimc.ops.values import ValueType


def graph_text(graph: Graph) -> str:
    lines, types = [f"graph for {graph.target.name}"], types_of(graph)
    for node in graph.fx.nodes:
        if node.op == "output":
            lines.append(f"  return {_value(node.args[0])[1:-1]}")
        elif node.op != "get_attr":
            lines += _statement(graph, node, types[node])
    return "\n".join(lines) + "\n"


def _statement(graph: Graph, node: fx.Node, value_type: ValueType) -> list[str]:
    arguments = ", ".join([*map(_value, node.args), *(f"{key}={_value(each)}" for key, each in node.kwargs.items())])
    details: list[str] = []
    if node.op == "placeholder":
        call = "input"
    elif node.op == "call_module":
        details = graph.op(node).details()
        call = " ".join([f"{graph.op(node).label()}({arguments})", *details[:1]])
    else:
        call = f"{name_of(node.target).removesuffix('.default')}({arguments})"
    if "shape" in node.meta:
        dtype = str(node.meta["dtype"]).removeprefix("torch.")
        call += f" : {value_type if dtype == 'float32' else dtype}[{'x'.join(map(str, node.meta['shape']))}]"
    if node.meta.get("origin"):
        call += f"  # {node.meta['origin']}"
    return [f"  %{node.name} = {call}", *(f"      {line}" for line in details[1:])]


def _value(value: Any) -> str:
    if isinstance(value, fx.Node):
        return f"@{value.target}" if value.op == "get_attr" else f"%{value.name}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    return str(value)
