"""Running a language model's graph on new tokens only, with the keys and values of the earlier ones.

There is no second graph for this: the one that is trained and exported marks the places, so whatever a pass has made
of it also holds for generation.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from cimc.ir.graph import Graph
from cimc.ir.operators import aten
from cimc.ops.base import Op
from cimc.ops.decoding import Cached, OptionalInput


def takes_cache(graph: Graph) -> bool:
    return any(graph.every(Cached))


def optional_inputs(graph: Graph) -> set[str]:
    return {op.name for op in graph.every(OptionalInput)}


class DecodingStep:
    """One run of a graph, as its `visit`.

    Args:
        supplied: Values for its optional inputs, by name.
        cache: A transformers `Cache`, which the run extends; or None.
    """

    def __init__(self, supplied: Mapping[str, Tensor], cache: Any) -> None:
        self.supplied, self.cache = supplied, cache
        self._extended: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, node: fx.Node, op: Op, batches: list[tuple[Any, ...]]) -> list[Any]:
        (args,) = batches
        if isinstance(op, OptionalInput) and op.name in self.supplied:
            return [self.supplied[op.name]]
        if not isinstance(op, Cached) or self.cache is None:
            return [op(*args)]
        if op.layer not in self._extended:
            keys, values = args if op.part == "keys" else reversed(args)
            self._extended[op.layer] = self.cache.update(keys, values, op.layer)
        keys, values = self._extended[op.layer]
        return [keys if op.part == "keys" else values]


class EncoderValues:
    """The part of a graph that the decoder's inputs do not reach, such as an encoder. It runs at the first token only.

    Args:
        graph: The graph.
        of_decoder: For each of its inputs, whether it changes from token to token.
    """

    def __init__(self, graph: Graph, of_decoder: list[bool]) -> None:
        inputs = graph.fx.find_nodes(op="placeholder")
        changing = {node for node, changes in zip(inputs, of_decoder, strict=True) if changes}
        for node in graph.fx.nodes:
            # Tracing reads the batch size off any input, also for the encoder.
            is_batch_size = node.target is aten.sym_size.int and node.args[1] == 0 and not _is_computed(graph, node)
            follows = not changing.isdisjoint(node.all_input_nodes) and not is_batch_size
            if follows or node.op == "output" or graph.op_of(node, Cached):
                changing.add(node)
        fixed = [node for node in graph.fx.nodes if node not in changing and node.op != "placeholder"]
        self._fixed = {node.name: not changing.isdisjoint(node.users) for node in fixed}  # whether it is read later
        self.known: dict[str, Any] = {}

    def observe(self, node: fx.Node, results: list[Any]) -> None:
        if node.name in self._fixed:
            self.known[node.name] = results[0] if self._fixed[node.name] else None


def _is_computed(graph: Graph, size: fx.Node) -> bool:
    """Whether a size is that of anything but an input."""
    source = size.all_input_nodes[0]
    return source.op != "placeholder" and not graph.op_of(source, OptionalInput)
