"""Runs model.onnx, or a part of it, in ONNX Runtime."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper

from cimc.errors import CimcError, first_line

_MOST_AXES = 8


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, also from inside its branches."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


class Segment:
    """The host's nodes between two stages of arrays. Its session is made when it runs, and types are known."""

    def __init__(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        self.model, self.nodes, self.outputs = model, nodes, list(outputs)
        self._read = {name for node in nodes for name in inputs_of(node)}
        self._session: Any = None
        self._declared: list[onnx.ValueInfoProto] = []

    def run(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self.outputs:
            return {}
        try:
            declared = [_declared(name, values[name]) for name in sorted(self._read & values.keys())]
            if self._session is None or declared != self._declared:
                self._session, self._declared = self._opened(declared), declared
            feed = {each.name: values[each.name] for each in self._session.get_inputs()}
            return dict(zip(self.outputs, self._session.run(None, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CimcError(
                f"ONNX Runtime failed: {first_line(error)}", "check the inputs' sizes and values"
            ) from error

    def _opened(self, inputs: list[onnx.ValueInfoProto]) -> Any:
        graph = helper.make_graph(
            self.nodes,
            "segment",
            inputs,
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [each for each in self.model.graph.initializer if each.name in self._read],
        )
        inner = (each for node in self.nodes for attribute in node.attribute for each in attribute.g.node)
        called = {(node.op_type, node.overload) for node in (*self.nodes, *inner)}
        functions = [each for each in self.model.functions if (each.name, each.overload) in called]
        part = helper.make_model(
            graph, opset_imports=self.model.opset_import, functions=functions, ir_version=self.model.ir_version
        )
        options = onnxruntime.SessionOptions()
        # Many sessions take turns: their idle threads must not spin, nor each keep an arena of its own.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(part.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    # A short vector of integers may be a shape, and Resize must know its length.
    shape = (
        value.shape if value.dtype.kind == "i" and value.ndim == 1 and len(value) <= _MOST_AXES else [None] * value.ndim
    )
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
