"""Makes a compiled model round its near ties as ONNX Runtime did."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from cimc.ir.graph import Graph
from cimc.ops.quantizer import Quantizer
from cimc.runtime.program import DOMAIN

_SLACK = 1e-3  # how near a tie a value must be, as a share of its quantizer's range

# For each added output: its zero point, and whether it holds a value for each step of a loop.
Tap = tuple[int, bool]


def with_codes_as_outputs(file: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Tap]]:
    """The file with the codes of each activation as one more output. It changes `file`."""
    constants = {tensor.name: tensor for tensor in file.graph.initializer}
    taps = []

    def zero_point(node: onnx.NodeProto) -> int:
        given = node.op_type == "QuantizeLinear" and len(node.input) > 2 and node.input[2] in constants
        return int(numpy_helper.to_array(constants[node.input[2]]).flat[0]) if given else 0

    for node in file.graph.node:
        if _quantizes(node):
            file.graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
            taps.append((zero_point(node), False))
        elif node.op_type == "Scan":
            body = helper.get_node_attr_value(node, "body")
            for inner in filter(_quantizes, body.node):
                body.output.append(helper.make_empty_tensor_value_info(inner.output[0]))
                node.output.append(f"{inner.output[0]}/steps")
                file.graph.output.append(helper.make_empty_tensor_value_info(node.output[-1]))
                taps.append((zero_point(inner), True))
    return file, taps


def _quantizes(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) in ((DOMAIN, "Quantize"), ("", "QuantizeLinear"))


def codes_of(outputs: Sequence[np.ndarray], taps: Sequence[Tap]) -> list[Tensor]:
    """What each call of a quantizer gave, from the outputs that `with_codes_as_outputs` added."""
    codes: list[Tensor] = []
    for output, (zero_point, looped) in zip(outputs, taps, strict=True):
        values = torch.from_numpy(output.astype(np.float32)) - zero_point
        codes += values.unbind() if looped else [values]
    return codes


class Miss(NamedTuple):
    """A quantizer's input, in steps, of which no codes of the other engine are a fair rounding."""

    unrounded: Tensor
    excess: float  # by how many steps the nearest codes are too far off


# By quantizer and the size of its input, in the order of the calls.
Misses = dict[tuple[Quantizer, int], Miss]


class Ties:
    """A quantizer takes another engine's codes only if each is a fair rounding of its own input.

    So this can hide no fault, and needs no names to pair the two engines' values.
    """

    def __init__(self, graph: Graph, codes: Sequence[Tensor]) -> None:
        self._quantizers = {quantizer for _, quantizer in graph.calls(Quantizer) if not quantizer.is_binary}
        by_size = defaultdict(list)
        for values in codes:
            by_size[values.numel()].append(values.flatten())
        self._candidates = {size: torch.stack(values) for size, values in by_size.items() if size}

    @contextmanager
    def followed(self) -> Iterator[Misses]:
        """Round as the other engine did, and note each quantizer's first miss."""
        misses: Misses = {}
        with ExitStack() as hooks:
            for quantizer in self._quantizers:
                hooks.enter_context(quantizer.register_forward_hook(partial(self._round_alike, misses)))
            yield misses

    def _round_alike(self, misses: Misses, quantizer: Quantizer, args: tuple[Tensor], output: Tensor) -> Tensor:
        if (candidates := self._candidates.get(output.numel())) is None:
            return output
        unrounded = quantizer.in_steps(args[0]).clamp(*quantizer.codes).flatten()
        distances = (candidates - unrounded).abs_()
        nearest = distances.sum(1).argmin()
        excess = distances[nearest].max().item() - 0.5 - _SLACK * quantizer.codes[1]
        if excess <= 0:
            return candidates[nearest].view(output.shape) * quantizer.step()
        misses.setdefault((quantizer, output.numel()), Miss(unrounded, excess))
        return output
