"""The host's operators through torch's ONNX exporter, with an opaque node for each of cimc's own."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from cimc.emit.builder import Builder
from cimc.emit.substitutes import for_export
from cimc.emit.writer import OnnxWriter
from cimc.errors import CimcError, first_line
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel
from cimc.ir.tracing import quiet_tracing, traced
from cimc.ops.base import Op
from cimc.ops.layer import Layer

OPSET = 21
_OPAQUE = "ai.cimc.opaque"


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
        if op.writes_onnx():
            tensors = tuple(argument for argument in args[0] if isinstance(argument, Tensor))
            return [_opaque(key, tensors, op.output_shape(*(tensor.shape for tensor in tensors)))]
        if isinstance(op, Layer) and op.weight_quantizer:
            return [_quantized_product(op, args[0][0], _opaque(key, (), op.filters().shape))]
        return [op(*args[0])]


def _quantized_product(layer: Layer, x: Tensor, filters: Tensor) -> Tensor:
    """A linear layer is always a Gemm: ONNX Runtime rounds the input of a MatMul with packed weights to 8 bits."""
    if layer.rank or x.ndim == 2:
        return layer.product(x, filters, layer.bias)
    return layer.product(x.reshape(-1, layer.rows), filters, layer.bias).reshape(layer.output_shape(x.shape))


def _opaque(key: str, inputs: tuple[Tensor, ...], shape: Any) -> Tensor:
    return torch.onnx.ops.symbolic(f"{_OPAQUE}::Op", inputs, {"key": key}, dtype=torch.float32, shape=shape, version=1)


def exported(model: CompiledModel, writer: OnnxWriter) -> onnx.ModelProto:
    """An eval-mode model as ONNX, where the ops that have a form of their own write it with `writer`."""
    host = _converted(model)
    opaque = [node for node in host.graph if node.domain == _OPAQUE]
    by_key = {node.target: node for node, _ in model.graph.calls(Op)}
    parts = {
        node.outputs[0].name: _expanded(writer, by_key[node.attributes["key"].as_string()], node) for node in opaque
    }
    host.opset_imports.pop(_OPAQUE, None)
    proto = ir.to_proto(host)
    nodes = [
        new for old in proto.graph.node for new in (parts[old.output[0]].nodes if old.domain == _OPAQUE else [old])
    ]
    del proto.graph.node[:], proto.graph.value_info[:]
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(constant for part in parts.values() for constant in part.constants)
    return proto


def _expanded(writer: OnnxWriter, node: fx.Node, opaque: ir.Node) -> Builder:
    """The nodes and constants that take the place of an opaque node."""
    inputs, output = [str(value.name) for value in opaque.inputs if value], str(opaque.outputs[0].name)
    part = writer.branch(f"{node.target}/{output}/")
    layer = writer.graph.op_of(node, Layer)
    result = part.weights(layer) if layer and not layer.writes_onnx() else part.write(node, *inputs)
    if not part.nodes or part.nodes[-1].output[0] != result:
        part.Identity(result)
    part.nodes[-1].output[0] = output
    return part


def _converted(model: CompiledModel) -> ir.Model:
    specs = model.signature.inputs
    example = tuple(torch.ones(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs)
    try:
        with quiet_tracing(), torch.no_grad():
            program = traced(_Host(for_export(model.graph)), example, [spec.free for spec in specs])
            host = in_onnx(program)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CimcError(
            f"ONNX cannot express the model: {first_line(cause)}",
            "compute that part with other operators, or outside the compiled model",
        ) from error
    host.producer_name, host.producer_version = "cimc", None
    _name_ends(host.graph, [*(spec.name for spec in specs), *model.signature.output_names()])
    _drop_notes(host)
    return host


def in_onnx(program: ExportedProgram) -> ir.Model:
    """What torch's exporter makes of a program."""
    with ExitStack() as stack:
        # At every export, onnxscript parses the source of all its operators again, which takes half a second.
        with suppress(ImportError, AttributeError):  # a torch that asks for them elsewhere is only slower
            library = importlib.import_module("torch.onnx._internal._lazy_import").onnxscript_apis
            operators = _once(library.get_torchlib_ops)
            stack.enter_context(patch.object(library, "get_torchlib_ops", lambda: operators))
        converted: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    return converted.model


@cache
def _once(function: Callable[[], Any]) -> Any:
    return function()


def _drop_notes(host: ir.Model) -> None:
    """The exporter's notes hold stack traces, with the paths of the machine that compiled."""
    ClearMetadataAndDocStringPass()(host)
    for value in (*host.graph.inputs, *host.graph.outputs, *host.graph.initializers.values()):
        value.metadata_props.clear()


def _name_ends(graph: ir.Graph, names: list[str]) -> None:
    """Give the inputs and outputs the user's names. The exporter calls values after operators, such as `cat`."""
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *inner):
        if value.name in names:
            value.name = f"host/{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
