"""An ONNX model as a torch module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cimc.capture.tracer import Capture
from cimc.errors import CimcError
from cimc.frontend.onnx_import.batching import PerSample
from cimc.frontend.onnx_import.inputs import Input
from cimc.frontend.onnx_import.nodes import Node, Nodes
from cimc.frontend.onnx_import.operators.recurrent import RECURRENT
from cimc.frontend.onnx_import.operators.table import is_exactly
from cimc.frontend.onnx_import.sizes import as_tensor

# The file takes any batch itself; or its graph is run for each sample; or it takes one size only.
Batching = Literal["free", "per sample", "fixed"]


class OnnxModel(nn.Module):
    """Takes the file's inputs, in order or by name. Returns its one output, or a dict of them by name."""

    def __init__(self, nodes: Nodes, inputs: Sequence[Input], output_names: Sequence[str], batching: Batching) -> None:
        super().__init__()
        self.nodes, self.inputs, self.output_names, self.batching = nodes, inputs, output_names, batching
        self.specs = tuple(each.spec(any_batch=batching != "fixed") for each in inputs)
        self.notes: list[str] = []

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | dict[str, Tensor]:
        names = [spec.name for spec in self.specs]
        given = dict(zip(names, args, strict=False)) | kwargs
        if set(given) != set(names) or len(args) + len(kwargs) != len(names):
            raise CimcError(f"the model takes the inputs {', '.join(names)}", "pass each of them once")
        outputs = self.outputs([given[name] for name in names])
        return outputs[0] if len(outputs) == 1 else dict(zip(self.output_names, outputs, strict=True))

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for spec, tensor in zip(self.specs, tensors, strict=True):
            spec.check(tensor.shape)  # which also tells a capture what sizes the file fixes
        if self.batching != "per sample":
            return list(map(as_tensor, self.nodes(dict(enumerate(tensors)))))
        values: list[Any] = [
            tensor if each.batch_axis is None else PerSample.along(tensor, each.batch_axis)
            for each, tensor in zip(self.inputs, tensors, strict=True)
        ]
        samples = next(value for value in values if isinstance(value, PerSample))
        results = [samples.alike(as_tensor(result)) for result in self.nodes(dict(enumerate(values)))]
        return [result.joined(batch_axis_of(result.shape)) for result in results]

    def example(self) -> tuple[Tensor, ...]:
        """Made-up inputs, for two samples where the model takes those."""
        random = np.random.default_rng(0)
        return tuple(
            torch.from_numpy(each.made_up(each.samples if self.batching == "fixed" else 2, random))
            for each in self.inputs
        )

    def named(self, captured: Capture) -> Capture:
        """A capture of this model, with the file's names in the place of those that had to be valid in Python."""
        nodes = {path: node for path, node in self.named_modules() if isinstance(node, Node)}
        for call in captured.graph.fx.nodes:
            path, _, key = (origin := call.meta.get("origin", "")).rpartition(".")
            if origin in nodes:
                call.meta.update(origin=nodes[origin].name, owner=f"onnx.{nodes[origin].op_type}")
            elif path in nodes:
                call.meta["origin"] = f"{nodes[path].name}.{_tensor_name(nodes[path], key)}"
        signature = captured.signature
        renamed: Mapping[str, str] = dict(zip(signature.positional, (spec.name for spec in self.specs), strict=False))
        changes = {
            "positional": tuple(spec.name for spec in self.specs),
            "arguments": {renamed.get(name, name): tree for name, tree in signature.arguments.items()},
            "inputs": tuple(
                spec.model_copy(update={"name": renamed.get(spec.name, spec.name)}) for spec in signature.inputs
            ),
            "output_name": self.output_names[0] if len(self.output_names) == 1 else "output",
        }
        return replace(captured, signature=signature.model_copy(update=changes), notes=self.notes + captured.notes)


def batch_axis_of(shape: Sequence[int]) -> int | None:
    """Where the batch goes in an output that has this shape for one sample: None is a new first axis."""
    return next((axis for axis, size in enumerate(shape) if is_exactly(size, 1)), None)


def _tensor_name(node: Node, key: str) -> str:
    """A recurrent layer's tensors are named as in torch."""
    if node.op_type not in RECURRENT or not key.startswith("weights"):
        return key
    weights = node.sources[4:]
    each_way = len(weights) // (2 if node.attributes.get("direction") == "bidirectional" else 1)
    backward, place = divmod([str(source) for source in weights].index(key), each_way)
    return ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[place] + ("_reverse" if backward else "")
