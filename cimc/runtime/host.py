"""Runs model.onnx, or a part of it, in ONNX Runtime."""

import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper

from cimc.errors import CimcError, first_line
from cimc.runtime.external_data import open_session

_MOST_AXES = 8
_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()


def _close_sessions() -> None:
    """A forked process has none of a session's threads, and would wait for ever for them to end."""
    for segment in list(_segments):
        segment.close()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_close_sessions)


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
        _segments.add(self)

    def close(self) -> None:
        """Drop the session. The next run makes a new one."""
        self._session = None

    def run(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self.outputs:
            return {}
        try:
            declared = [_declared(name, values[name]) for name in sorted(self._read & values.keys())]
            session = self._session
            if session is None or declared != self._declared:
                session = self._opened(declared)
                self._session, self._declared = session, declared
            feed = {spec.name: values[spec.name] for spec in session.get_inputs()}
            return dict(zip(self.outputs, session.run(None, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CimcError(
                f"ONNX Runtime failed: {first_line(error)}", "check the inputs' sizes and values"
            ) from error

    def _opened(self, inputs: list[onnx.ValueInfoProto]) -> Any:
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "segment", inputs, outputs)
        inner = (nested for node in self.nodes for attribute in node.attribute for nested in attribute.g.node)
        called = {(node.op_type, node.overload) for node in (*self.nodes, *inner)}
        functions = [function for function in self.model.functions if (function.name, function.overload) in called]
        part = helper.make_model(
            graph, opset_imports=self.model.opset_import, functions=functions, ir_version=self.model.ir_version
        )
        # Only now, since protobuf may copy a graph by serialising it.
        part.graph.initializer.extend(tensor for tensor in self.model.graph.initializer if tensor.name in self._read)
        options = onnxruntime.SessionOptions()
        # Many sessions take turns: their idle threads must not spin, nor each keep an arena of its own.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        return open_session(part, options)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    # A short vector of integers may be a shape, and Resize must know its length.
    shape = (
        value.shape if value.dtype.kind == "i" and value.ndim == 1 and len(value) <= _MOST_AXES else [None] * value.ndim
    )
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
