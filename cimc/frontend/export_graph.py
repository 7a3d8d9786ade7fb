"""The nodes of an export archive's JSON, as an FX graph of ATen operators and size arithmetic only."""

import keyword
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._export.serde import serialize

DTYPES: dict[Any, torch.dtype] = serialize._SERIALIZE_TO_TORCH_DTYPE

_SIZE_OPERATORS = "add sub mul floordiv truediv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift getitem"
_SIZE_FUNCTIONS = {
    **{f"_operator.{name}": getattr(operator, name) for name in _SIZE_OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "ite", "max", "min", "not")},
    "torch._sym_sqrt": torch.sym_sqrt,
}
_GUARDS = ("torch.ops.aten._assert_", "torch.ops.aten.sym_constrain_range")
FILE_OPERATORS = ("from_file", "save")
_NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"


class Unsupported(Exception):
    """Completes the sentence "the archive holds ..."."""


def tagged(union: dict[str, Any]) -> tuple[str, Any]:
    """The format writes a choice as an object with one key."""
    ((kind, value),) = union.items()
    return kind, value


def identifier(name: str) -> str:
    """Check a name that FX will paste into the source of `forward`."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise Unsupported(f"the name {name!r}")
    return name


@dataclass
class GraphReader:
    graph: fx.Graph
    values: dict[str, Any]  # by their names in the archive

    def read(self, serialized: dict[str, Any]) -> list[Any]:
        """Append the nodes, and return the outputs."""
        for node in serialized["nodes"]:
            if node["target"] in (_NO_GRAD, _AUTOCAST):
                self._inline(node)
            elif not node["target"].startswith(_GUARDS):
                self._call(node)
        return [self._argument(output) for output in serialized["outputs"]]

    def _call(self, node: dict[str, Any]) -> None:
        function = _function(node["target"])
        given = {item["name"]: item["arg"] for item in node["inputs"]}
        args, kwargs = [], {}
        for item in node["inputs"]:
            value = self._argument(item["arg"])
            # An archive is frozen in the mode it was exported in, and the model must come out in eval mode.
            batch_statistics = "as_none" in given.get("running_mean", {})
            if item["name"] in ("train", "training") and not batch_statistics:
                value = False
            elif item["name"] == "dropout_p":
                value = 0.0
            if item["kind"] == 2:
                kwargs[identifier(item["name"])] = value
            else:
                args.append(value)
        counts_batches = function is torch.ops.aten.add_.Tensor and str(args[0].target).endswith("num_batches_tracked")
        result = args[0] if counts_batches else self.graph.call_function(function, tuple(args), kwargs)
        if len(node["outputs"]) == 1:
            self._bind(node["outputs"][0], result)
        else:
            self._bind_items(node["outputs"], result)

    def _inline(self, node: dict[str, Any]) -> None:
        """Unwrap a `no_grad` or `autocast` block, whose inputs are its settings, its body, then its operands."""
        arguments = [item["arg"] for item in node["inputs"]]
        at = next(index for index, argument in enumerate(arguments) if "as_graph" in argument)
        body = arguments[at]["as_graph"]["graph"]
        inner = GraphReader(self.graph, {})
        for parameter, operand in zip(body["inputs"], arguments[at + 1 :], strict=True):
            inner._bind(parameter, self._argument(operand))
        detached = node["target"] == _NO_GRAD and not arguments[0]["as_bool"]
        for output, result in zip(node["outputs"], inner.read(body), strict=False):
            if detached and "as_tensor" in output:
                result = self.graph.call_function(torch.ops.aten.detach.default, (result,))
            self._bind(output, result)

    def _bind(self, output: dict[str, Any], result: Any) -> None:
        kind, value = tagged(output)
        if kind == "as_tensors":
            self._bind_items([{"as_tensor": item} for item in value], result)
        elif isinstance(value, dict) and (name := value.get("name", value.get("as_name"))):
            self.values[name] = result

    def _bind_items(self, outputs: list[dict[str, Any]], result: fx.Node) -> None:
        for index, output in enumerate(outputs):
            self._bind(output, self.graph.call_function(operator.getitem, (result, index)))

    def _argument(self, argument: dict[str, Any]) -> Any:
        kind, value = tagged(argument)
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return self.values[value["name"]]
            case "as_name":
                return self.values[value]
            case "as_int" | "as_bool" | "as_string" | "as_ints" | "as_bools" | "as_strings" | "as_int_lists":
                return value
            case "as_float":
                return float(value)  # infinities are written as words
            case "as_floats":
                return [float(item) for item in value]
            case "as_tensors":
                return [self.values[item["name"]] for item in value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(value)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self._argument(item) for item in value]
            case "as_scalar_type":
                return torch.float32 if DTYPES[value].is_floating_point else DTYPES[value]  # as the weights will be
            case "as_layout":
                return serialize._SERIALIZE_TO_TORCH_LAYOUT[value]
            case "as_memory_format":
                return serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT[value]
            case "as_device":
                return torch.device("cpu")
        raise Unsupported(f"an argument of the kind {kind.removeprefix('as_')}")


def _function(target: str) -> Any:
    if target in _SIZE_FUNCTIONS:
        return _SIZE_FUNCTIONS[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    function = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if not isinstance(function, torch._ops.OpOverload) or name in FILE_OPERATORS:
        raise Unsupported(f"the operator {target}")
    return function
