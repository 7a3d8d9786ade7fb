"""From a program that torch exported to a graph of cimc's."""

import re

from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from cimc.capture.functional import functional
from cimc.capture.gradients import extract_backwards
from cimc.hardware.target import Target
from cimc.ir.graph import Graph
from cimc.ir.operators import arguments, aten, base_name
from cimc.ir.tracing import quiet_tracing


def graph_from(program: ExportedProgram, target: Target) -> Graph:
    """The graph shares the program's parameters.

    Besides `origin`, a call's `meta` has `owner`, the class of its module, and `type`, the rank and dtype of its
    result. That of a tensor says whether it is a `parameter`, or a `literal` that `forward` wrote out.
    """
    with quiet_tracing():
        program = functional(program)
    graph = Graph(target).eval()
    inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    state = program.state_dict | program.constants
    copies: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        if node.op == "output":
            kinds = (spec.kind for spec in program.graph_signature.output_specs)
            graph.fx.output(
                [
                    copies[result]
                    for result, kind in zip(node.args[0], kinds, strict=True)
                    if kind == OutputKind.USER_OUTPUT
                ]
            )
        elif node.op == "placeholder" and inputs[node.name].kind == InputKind.USER_INPUT:
            copies[node] = graph.fx.placeholder(f"x{sum(copied.op == 'placeholder' for copied in copies.values())}")
        elif node.op == "placeholder":
            path = str(inputs[node.name].target)
            copies[node] = _tensor_node(graph, _user_path(path), state[path])
        elif node.target is aten.clone.default:  # nothing changes in place any more, and strides do not matter
            copies[node] = copies[node.args[0]]
        else:
            copies[node] = graph.fx.node_copy(node, copies.__getitem__)
            _describe(copies[node])
    extract_backwards(graph)
    return graph


def _tensor_node(graph: Graph, path: str, tensor: Tensor) -> fx.Node:
    parameter = isinstance(tensor, nn.Parameter)
    node = graph.fx.create_node("get_attr", graph.add_tensor(path, tensor if parameter else tensor.detach()))
    node.meta = {"origin": path, "parameter": parameter, "literal": "lifted_tensor" in path}
    return node


def _describe(node: fx.Node) -> None:
    """Replace torch's notes on a call by cimc's, and take attention's dropout out of its arguments."""
    path, owner = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
    value = node.meta.get("val")
    result_type = (value.ndim, value.dtype) if isinstance(value, Tensor) else None
    node.meta = {"origin": _user_path(path), "owner": str(owner), "type": result_type}
    if base_name(node.target) == "scaled_dot_product_attention":
        given = arguments(node)
        if rate := given.pop("dropout_p"):
            node.meta["dropout"] = rate
        node.args = tuple(given.pop(name) for name in ("query", "key", "value"))
        node.kwargs = given


def _user_path(path: str) -> str:
    """Nodes that torch itself adds have a path outside the model."""
    return "" if path.startswith("_empty_nn_module_stack") else re.sub(r"^model\.?", "", path)
