"""Where gradients flow in a captured graph: custom backwards, parts that take none, and refusals to train."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx

from cimc.capture.markers import NO_GRADIENT, WITH_GRADIENT
from cimc.ir.graph import Graph
from cimc.ir.operators import aten, base_name
from cimc.ir.rewriter import Rewriter
from cimc.ir.subgraphs import CustomGradient, steps_of
from cimc.ops.base import Op
from cimc.ops.training_paths import Refusal, StopGradient

_READ_NO_VALUES = ("sym_size", "sym_numel", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


def extract_backwards(graph: Graph) -> None:
    """Move the traced `backward` of each Function into an op, and make plain `detach` calls of `no_grad`'s markers."""
    for node in graph.fx.find_nodes(op="call_function", target=NO_GRADIENT):
        node.target = aten.detach.default
    for node in graph.fx.find_nodes(op="call_function", target=WITH_GRADIENT):
        args: Any = node.args
        results, inputs, incoming, gradients, name = args
        inside = set(incoming)
        for earlier in graph.fx.nodes:
            if earlier < node and not inside.isdisjoint(earlier.all_input_nodes):
                inside.add(earlier)
        backward = sorted(inside - set(incoming))
        used = [*(source for step in backward for source in step.all_input_nodes), *gradients]
        read = [source for source in dict.fromkeys(used) if source not in inside]
        op = CustomGradient(name, steps_of([*incoming, *read], backward, gradients), len(results))
        Rewriter(graph).redirect(node, Rewriter(graph).call(op, *results, *inputs, *read, before=node))
    graph.prune()


def fix_parts_without_gradient(graph: Graph) -> None:
    """Freeze the parameters that no gradient reaches in this graph, which is that of train mode."""
    reached = {getattr(graph.tensors, str(node.target)) for node in _reached(graph) if node.op == "get_attr"}
    for parameter in graph.tensors.parameters():
        if parameter not in reached:
            parameter.requires_grad_(False)


def mark_stops(graph: Graph) -> None:
    """Turn each `detach` that cuts a whole part off into an op, which the passes can look through."""
    reached, varying = _reached(graph), set[fx.Node]()
    for node in list(graph.fx.nodes):
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        if node.target is aten.detach.default and node in varying and _cuts_off_weights(graph, node, reached):
            stop = Rewriter(graph).call(StopGradient(node.meta["origin"]), *node.args, before=node, role="stop")
            Rewriter(graph).redirect(node, stop)
            varying.add(stop)


def _cuts_off_weights(graph: Graph, detach: fx.Node, reached: set[fx.Node]) -> bool:
    """A straight-through step does not: its `detach` lies beside a path that the gradient takes."""
    waiting, seen = [detach], {detach}
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - seen
        if any(source.op == "get_attr" and getattr(graph.tensors, str(source.target)).ndim > 1 for source in sources):
            return True
        seen |= sources
        waiting += sources - reached
    return False


def _reached(graph: Graph) -> set[fx.Node]:
    """The nodes to which a gradient can flow from the outputs."""
    reached = {graph.fx.output_node()}
    for node in reversed(graph.fx.nodes):
        if node not in reached or node.target is aten.detach.default or base_name(node.target) in _READ_NO_VALUES:
            continue
        if custom := graph.op_of(node, CustomGradient):
            reached.update(node.args[custom.result_count :][: custom.input_count])
        elif not graph.op_of(node, StopGradient):
            reached.update(node.all_input_nodes)
    return reached


@contextmanager
def gradients_everywhere(graph: Graph) -> Iterator[None]:
    """Let gradients into the parts that the model keeps fixed, to measure how much their errors matter."""
    stops = list(graph.every(StopGradient))
    for stop in stops:
        stop.lifted = True
    try:
        yield
    finally:
        for stop in stops:
            stop.lifted = False


def refuse_training(graph: Graph, notes: list[str], cause: str, hint: str, forward_differs: bool = False) -> None:
    """Make the graph refuse its gradients in train mode, or with `forward_differs` train mode as a whole."""
    notes.append(f"the model runs and exports, but cannot be trained: {cause}")
    for result in graph.fx.output_node().all_input_nodes:
        put_on_output(graph, result, Refusal("training", cause, hint, forward_differs))


def put_on_output(graph: Graph, result: fx.Node, op: Op, *others: fx.Node) -> None:
    """Pass one of the graph's results through an op, which may read other nodes too."""
    output = graph.fx.output_node()
    output.replace_input_with(result, Rewriter(graph).call(op, result, *others, before=output, role=op.kind))


def check_trainable(graph: Graph) -> None:
    """Refuse, before any work is done, a graph whose training would not be the model's."""
    for refusal in graph.every(Refusal):
        refusal.refuse()


def takes_gradient(graph: Graph) -> bool:
    """Whether a gradient can flow from the outputs to any input or tensor of the model."""
    return any(node.op in ("placeholder", "get_attr") for node in _reached(graph))
