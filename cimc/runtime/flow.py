"""The order of work: the host's nodes in segments, and between them the stages of array layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from cimc.runtime.host import Segment, inputs_of
from cimc.runtime.program import DOMAIN, Plan

# From a layer's key and its input codes to its rescaled result.
RunLayer = Callable[[str, np.ndarray], np.ndarray]


class Flow:
    """Runs the model's graph, or the body of a recurrent layer's Scan."""

    def __init__(self, model: onnx.ModelProto, graph: onnx.GraphProto, plan: Plan, run_layer: RunLayer) -> None:
        self.outputs = [each.name for each in graph.output]
        present = {key for node in graph.node for key in _keys(node)}
        schedule = list(filter(None, ([key for key in stage if key in present] for stage in plan.schedule)))
        if graph is model.graph and not present >= plan.layers.keys():
            raise ValueError("it does not hold the layers of program.json")
        stages = {key: index for index, stage in enumerate(schedule) for key in stage}
        layer_of_rescale = {layer.rescale: key for key, layer in plan.layers.items()}
        # By layer: the names that it reads, the name of its result, and what computes that.
        self._sources: dict[str, Sequence[str]] = {}
        self._results: dict[str, tuple[str, Callable[..., np.ndarray]]] = {}
        ready: dict[str, int] = {}  # after how many stages a value exists
        hosted: list[list[onnx.NodeProto]] = [[] for _ in range(len(schedule) + 1)]
        for node in graph.node:
            key = next((each for each in _keys(node) if each in stages or each in layer_of_rescale), "")
            if not key:
                stage = max((ready.get(name, 0) for name in inputs_of(node)), default=0)
                hosted[stage].append(node)
                ready |= dict.fromkeys(node.output, stage)
            elif node.op_type == "Scan":
                body = onnx.helper.get_node_attr_value(node, "body")
                self._sources[key] = node.input
                self._results[key] = node.output[1], partial(_scan, Flow(model, body, plan, run_layer), body)
                ready[node.output[1]] = stages[key] + 1
            elif key in stages:
                self._sources[key] = node.input[:1]
            else:
                self._results[layer_of_rescale[key]] = node.output[0], partial(run_layer, layer_of_rescale[key])
                ready[node.output[0]] = stages[layer_of_rescale[key]] + 1
        # A loop of several layers runs as a whole, in the place of its first.
        schedule = [[key for key in stage if key in self._sources] for stage in schedule]
        self._steps: list[tuple[Segment, Sequence[str], set[str]]] = []
        needed = set(self.outputs)
        for nodes, layers in zip(hosted[::-1], [*schedule, []][::-1], strict=True):
            kept = needed.copy()
            needed |= {name for key in layers for name in self._sources[key]}
            outputs = [name for node in nodes for name in node.output if name in needed]
            self._steps.insert(0, (Segment(model, nodes, outputs), layers, kept))
            needed |= {name for node in nodes for name in inputs_of(node)}
        direct = {*self.outputs, *(name for names in self._sources.values() for name in names)}
        self._constants = {
            each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name in direct
        }

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        values: dict[str, Any] = dict(inputs)
        for segment, layers, kept in self._steps:
            values |= segment.run(values)
            for key in layers:
                name, compute = self._results[key]
                values[name] = compute(*((values | self._constants)[each] for each in self._sources[key]))
            values = {name: value for name, value in values.items() if name in kept}
        return [(values | self._constants)[name] for name in self.outputs]


def _keys(node: onnx.NodeProto) -> Iterable[str]:
    """Of the node if it is one of cimc's, and of those inside it."""
    for attribute in node.attribute:
        if attribute.name == "key" and node.domain == DOMAIN:
            yield attribute.s.decode()
        for inner in attribute.g.node:
            yield from _keys(inner)


def _scan(flow: Flow, body: onnx.GraphProto, state: np.ndarray, gates: np.ndarray) -> np.ndarray:
    states = []
    for given in gates:
        state = flow.run({body.input[0].name: state, body.input[1].name: given})[0]
        states.append(state)
    return np.stack(states)
