"""From a file to a graph of the operators that cimc knows."""

from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from cimc import limits
from cimc.errors import CimcError, first_line
from cimc.frontend.onnx_import.graphs import input_at, node_name, rewrite
from cimc.frontend.onnx_import.operators import OPERATORS
from cimc.frontend.onnx_import.quantization import REWRITTEN
from cimc.runtime.external_data import move_data_in
from cimc.runtime.program import DOMAIN

_FIRST_OPSET = 11
_STANDARD = ("", "ai.onnx")
# ONNX Runtime's quantizer writes these for types that old opsets lack.
_AS_STANDARD = {("com.microsoft", "QuantizeLinear"), ("com.microsoft", "DequantizeLinear")}
_KNOWN = OPERATORS.keys() - {"Linear"} | {"Constant", "If"} | REWRITTEN


def read_onnx(source: Path | onnx.ModelProto, subject: str) -> ir.Model:
    """The model with all its tensors in memory, its functions inlined, and its nodes in order."""
    try:
        proto = onnx.ModelProto()
        if isinstance(source, Path):
            limits.READ_WHOLE.check(source.stat().st_size, source)
            proto.ParseFromString(source.read_bytes())
        else:
            proto.CopyFrom(source)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs, or no opset")
        if any(opset.domain == DOMAIN for opset in proto.opset_import):
            raise CimcError(f"{subject} is compiled for a chip already", "give the float model, or the build's folder")
        move_data_in(proto, partial(_data_file, source, subject))
        proto = _upgraded(proto, subject)
        model = ir.from_proto(proto)
        ir.passes.Sequential(common.InlinePass(), common.TopologicalSortPass(), common.RemoveUnusedNodesPass())(model)
    except (DecodeError, ValueError, TypeError, LookupError, RuntimeError, OSError) as error:
        cause = error.__cause__ or error
        raise CimcError(f"{subject} is cut short or damaged: {first_line(cause)}", "copy or export it again") from None
    _refuse_unknown_operators(model.graph, subject)
    return model


def _upgraded(proto: onnx.ModelProto, subject: str) -> onnx.ModelProto:
    opset = next((opset.version for opset in proto.opset_import if opset.domain in _STANDARD), _FIRST_OPSET)
    try:
        return proto if opset >= _FIRST_OPSET else onnx.version_converter.convert_version(proto, _FIRST_OPSET)
    except Exception as error:  # the converter's errors share no narrower base
        raise CimcError(
            f"{subject} has opset {opset}, and cannot be converted to {_FIRST_OPSET}: {first_line(error)}",
            "export it again with a later opset",
        ) from None


def opset_of(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in _STANDARD)


def _data_file(source: Path | onnx.ModelProto, subject: str, name: str) -> Path:
    """External data must lie in the model's folder or below. The hub's cache links both files into another one."""
    if not isinstance(source, Path):
        raise CimcError(f"{subject} was loaded without its external data", "pass the path of its file instead")
    path, folders = source.parent / name, (source.parent.resolve(), source.resolve().parent)
    if Path(name).anchor or ".." in Path(name).parts or not any(map(path.resolve().is_relative_to, folders)):
        raise CimcError(f"{subject} refers to {name}, which is outside its folder", "put its data beside it")
    if not path.is_file():
        raise CimcError(f"{subject} keeps its weights in {name}, which is missing", f"copy it to {path}")
    return path


def _refuse_unknown_operators(graph: ir.Graph, subject: str) -> None:
    unknown: dict[str, ir.Node] = {}
    for node in graph.all_nodes():
        is_standard = node.domain in _STANDARD or (node.domain, node.op_type) in _AS_STANDARD
        if not (is_standard and node.op_type in _KNOWN):
            unknown.setdefault(node.op_type if is_standard else f"{node.domain}.{node.op_type}", node)
    if not unknown:
        return
    if any(name.startswith(("QLinear", "com.microsoft.")) for name in unknown):
        hint = "give the file from before ONNX Runtime optimised or quantized it, or one quantized in the QDQ format"
    else:
        hint = "cut the model off before that node, as onnx.utils.extract_model does, or export it without that part"
    listed = ", ".join(f"{name} (node {node_name(node)})" for name, node in list(unknown.items())[:8])
    raise CimcError(f"{subject} uses operators that cimc does not import: {listed}", hint)


def fill_in_defaults(model: ir.Model) -> None:
    """Make each node say what its operator would else have to know from the opset, or from another value's type."""
    for node in model.graph.all_nodes():
        other = input_at(node, 2 if node.op_type == "QuantizeLinear" else 1)
        other_type = other and (other.const_value.dtype if other.const_value is not None else other.dtype)
        if node.op_type in ("Softmax", "LogSoftmax") and opset_of(model) < 13:
            node.attributes.setdefault("axis", ir.AttrInt64("axis", 1))
        elif node.op_type == "QuantizeLinear" and other_type:
            node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", int(other_type))
        elif node.op_type == "CastLike" and other_type:
            rewrite(node, "Cast", node.inputs[:1], to=int(other_type))
