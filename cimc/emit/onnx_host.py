"""The host's operators through torch's ONNX exporter, with an opaque node for each of cimc's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn

from cimc.emit.builder import Builder
from cimc.emit.onnx_loops import scan
from cimc.emit.substitutes import for_export
from cimc.errors import CimcError, first_line
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel
from cimc.ir.tracing import quiet_tracing, traced
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.recurrent import Recurrence
from cimc.ops.rescale import Rescale

OPSET = 21
_MOST_BYTES = 2e9  # a protobuf message ends at 2^31
_OPAQUE = "ai.cimc.opaque"

# Writes the nodes of one op, given its key and its input's name, and returns its output's name.
Expansion = Callable[[Builder, str, str], str]


class _Host(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.compiled, self.looped = graph, graph.loop_nodes()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # The clone gives each output a name of its own, even one that is an input or is returned twice.
        return tuple(each.clone() for each in self.compiled.run_nodes([inputs], self._visit)[0])

    def _visit(self, node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        key = str(node.target)
        if node in self.looped:
            return [None]
        if isinstance(op, Recurrence):
            _, gates, state = args[0]
            return [_opaque(key, (gates, state), [gates.shape[0], *state.shape])]
        if isinstance(op, ArrayLayer):
            return [_opaque(key, args[0], op.output_shape(args[0][0].shape))]
        if isinstance(op, Quantizer | Rescale):
            return [_opaque(key, args[0], args[0][0].shape)]
        if isinstance(op, Layer) and op.weight_quantizer:
            return [op.product(args[0][0], _opaque(key, (), op.filters().shape), op.bias)]
        return [op(*args[0])]


def _opaque(key: str, inputs: tuple[Tensor, ...], shape: Any) -> Tensor:
    return torch.onnx.ops.symbolic(f"{_OPAQUE}::Op", inputs, {"key": key}, dtype=torch.float32, shape=shape, version=1)


def exported(model: CompiledModel, expand: Expansion) -> onnx.ModelProto:
    """An eval-mode model as ONNX, where `expand` writes each array layer, quantizer, rescale and quantized weight."""
    if (size := _stored_bytes(model.graph)) > _MOST_BYTES:
        raise CimcError(f"model.onnx would take {size / 1e9:.1f} GB, and ONNX ends at 2", "compile the model in parts")
    proto = _converted(model)
    nodes = []
    for index, node in enumerate(proto.graph.node):
        if node.domain != _OPAQUE:
            nodes.append(node)
            continue
        key = node.attribute[0].s.decode()
        op = Builder(f"{key}/{index}/")
        if isinstance(module := model.graph.ops[key], Recurrence):
            scan(op, module.cell, node.input[0], node.input[1], partial(_loop_body, model.graph, key, expand))
        else:
            expand(op, key, node.input[0] if node.input else "")
        op.nodes[-1].output[0] = node.output[0]
        nodes += op.nodes
        proto.graph.initializer.extend(op.constants)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    # The exporter's notes hold stack traces, with the paths of the machine that compiled.
    graph = proto.graph
    parts: list[Any] = [proto, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
    proto.graph.ClearField("value_info")
    imports = [each for each in proto.opset_import if each.domain != _OPAQUE]
    proto.ClearField("opset_import")
    proto.opset_import.extend(imports)
    proto.producer_name, proto.producer_version = "cimc", ""
    return proto


def _stored_bytes(graph: Graph) -> float:
    sizes: dict[Tensor, float] = dict.fromkeys(graph.parameters(), 4)
    for layer in graph.every(Layer):
        if layer.weight_quantizer:
            bits = layer.weight_quantizer.bits
            sizes[layer.weight] = layer.target.cells(bits) if isinstance(layer, ArrayLayer) else bits / 8
    return sum(each.numel() * size for each, size in sizes.items())


def smoothed(op: Builder, quantizer: Quantizer, x: str) -> str:
    return x if (factors := quantizer.smoothing()) is None else op.Mul(x, factors.cpu().numpy())


def _loop_body(graph: Graph, key: str, expand: Expansion, op: Builder, x: str) -> str:
    end = next(node for node, _ in graph.calls(Recurrence) if node.target == key)
    for node in graph.loop(end)[1:]:
        layer = graph.op_of(node, Layer)
        if layer is None or isinstance(layer, ArrayLayer):
            x = expand(op, str(node.target), x)
        else:
            weights = (
                expand(op, str(node.target), "") if layer.weight_quantizer else layer.filters().detach().cpu().numpy()
            )
            x = op.MatMul(x, op.Transpose(weights))
            x = x if layer.bias is None else op.Add(x, layer.bias.detach().cpu().numpy())
    return x


def _converted(model: CompiledModel) -> onnx.ModelProto:
    specs = model.signature.inputs
    example = tuple(torch.ones(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs)
    try:
        with quiet_tracing(), torch.no_grad():
            program = traced(_Host(for_export(model.graph)), example, [spec.free for spec in specs])
            converted: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CimcError(
            f"ONNX cannot express the model: {first_line(cause)}",
            "compute that part with other operators, or outside the compiled model",
        ) from error
    _name_ends(converted.model.graph, [*(spec.name for spec in specs), *model.signature.output_names()])
    return converted.model_proto


def _name_ends(graph: Any, names: list[str]) -> None:
    """Give the inputs and outputs the user's names. The exporter calls values after operators, such as `cat`."""
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *inner):
        if value.name in names:
            value.name = f"host/{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
