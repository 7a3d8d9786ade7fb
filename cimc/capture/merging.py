"""Merges the capture of a model's train mode into that of its eval mode.

The two are aligned as two texts are. A node that both have is kept once, and where its inputs differ, a `ByMode` op
picks them. What only train mode has goes into `TrainingOnly` ops. Any alignment gives both modes their own results;
a good one lets train mode use the chip's layers.
"""

import json
import operator
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

from cimc.capture.constants import Constants
from cimc.capture.markers import BATCH_NORM, DROPOUT
from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import name_of
from cimc.ir.rewriter import Rewriter
from cimc.ir.subgraphs import TrainingOnly, steps_of
from cimc.ops.training_paths import ByMode


class Merge:
    """Adds train mode to `graph`, which holds eval mode. `training` is used up."""

    def __init__(self, graph: Graph, training: Graph) -> None:
        self.graph, self.training = graph, training
        self._merged: dict[fx.Node, fx.Node] = {}  # from the nodes of `training` to those of `graph`
        self._training_only: set[fx.Node] = set()
        self._choices: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._constants = Constants(graph)
        self._share_inputs_and_tensors()
        self._merge_nodes()

    def results(self) -> list[fx.Node]:
        """The nodes of `graph` that hold train mode's outputs."""
        outputs: Any = self.training.fx.output_node().args[0]
        return [self._merged[node] for node in outputs]

    def choice(self, in_eval: fx.Node, in_training: fx.Node, before: fx.Node) -> fx.Node:
        """A node that has the value of one node in eval mode, and of the other in train mode."""
        if self._without_dropout(in_training) is in_eval:
            return in_training
        if (in_eval, in_training) not in self._choices:
            op = ByMode(in_training.meta.get("origin", ""))
            self._choices[in_eval, in_training] = Rewriter(self.graph).call(
                op, in_eval, in_training, before=before, role="by_mode"
            )
        return self._choices[in_eval, in_training]

    def finish(self) -> None:
        """Wrap each run of train mode's own nodes in an op. Call it when the graph's outputs are final."""
        self.graph.prune()
        runs = [list(run) for own, run in groupby(self.graph.fx.nodes, self._training_only.__contains__) if own]
        for run in runs:
            self._wrap(run)
        self.graph.prune()

    def weights_on_host(self) -> list[str]:
        """The names of the weights that eval mode uses, and that train mode also reads in its own part."""
        read = (node for node in self.graph.fx.nodes if node.op == "get_attr" and node.meta["parameter"])
        return [
            node.meta["origin"]
            for node in read
            if getattr(self.graph.tensors, node.target).ndim > 1
            and {user in self._training_only for user in node.users} == {False, True}
        ]

    def _share_inputs_and_tensors(self) -> None:
        inputs = (graph.fx.find_nodes(op="placeholder") for graph in (self.training, self.graph))
        self._merged.update(zip(*inputs, strict=True))
        known = {node: getattr(self.graph.tensors, node.target) for node in self.graph.fx.find_nodes(op="get_attr")}
        by_origin: dict[Any, list[fx.Node]] = {}
        for node in known:
            by_origin.setdefault("" if node.meta["literal"] else node.meta["origin"], []).append(node)
        for node in self.training.fx.find_nodes(op="get_attr"):
            tensor = getattr(self.training.tensors, node.target)
            candidates = by_origin.get("" if node.meta["literal"] else node.meta["origin"], [])
            twin = next((other for other in candidates if _same(known[other], tensor)), None)
            if twin is None:
                with self.graph.fx.inserting_before(next(iter(self.graph.fx.nodes))):
                    twin = self.graph.fx.create_node("get_attr", self.graph.add_tensor(node.meta["origin"], tensor))
                twin.meta = dict(node.meta)
            elif node.meta["literal"]:
                candidates.remove(twin)
            self._merged[node] = twin

    def _merge_nodes(self) -> None:
        ours, theirs = (
            [node for node in graph.fx.nodes if node.op.startswith("call")] for graph in (self.graph, self.training)
        )
        keys = [self._key(self.graph, node) for node in ours], [self._key(self.training, node) for node in theirs]
        partners = {
            theirs[block.b + index]: ours[block.a + index]
            for block in SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
            for index in range(block.size)
        }
        waiting: list[fx.Node] = []
        for node in theirs:
            waiting.append(node)
            if partner := partners.get(node):
                for earlier in waiting[:-1]:
                    self._copy(earlier, partner)
                self._join(node, partner)
                waiting = []
        for node in waiting:
            self._copy(node, self.graph.fx.output_node())

    def _key(self, graph: Graph, node: fx.Node) -> str:
        """Equal for two nodes that compute the same function, with the same tensors of the model."""

        def operand(source: fx.Node) -> str:
            return f"@{self._merged.get(source, source).target}" if source.op == "get_attr" else "%"

        args = node.args[:5] if node.target is BATCH_NORM else node.args
        op = json.dumps(graph.op(node).field_values()) if node.op == "call_module" else name_of(node.target)
        return str((op, node.meta.get("origin"), node.meta.get("type"), map_arg((args, node.kwargs), operand)))

    def _join(self, node: fx.Node, partner: fx.Node) -> None:
        pairs = [(ours, self._merged[theirs]) for ours, theirs in zip(_operands(partner), _operands(node), strict=True)]
        if any(ours in self._constants and ours is not theirs for ours, theirs in pairs):
            self._copy(node, partner)  # a weight that followed the mode could not go on the arrays
            return
        chosen = iter([self.choice(ours, theirs, partner) for ours, theirs in pairs])
        partner.args, partner.kwargs = map_arg((node.args, node.kwargs), lambda _: next(chosen))
        if "dropout" in node.meta:
            partner.meta["dropout"] = node.meta["dropout"]
        self._merged[node] = partner

    def _copy(self, node: fx.Node, before: fx.Node) -> None:
        if node.op == "call_module":
            copied = Rewriter(self.graph).call(
                self.training.op(node), *map_arg(node.args, self._merged.__getitem__), before=before
            )
        else:
            with self.graph.fx.inserting_before(before):
                copied = self.graph.fx.node_copy(node, self._merged.__getitem__)
            # Dropout is the identity in eval mode, so on a value that both modes have, it can stay in the graph.
            source = self._without_dropout(copied)
            if source is copied or source in self._training_only or source in self._constants:
                self._training_only.add(copied)
                if "dropout" in copied.meta:
                    copied.update_kwarg("dropout_p", copied.meta.pop("dropout"))
        self._merged[node] = copied

    def _without_dropout(self, node: fx.Node) -> fx.Node:
        while node.target is DROPOUT and node not in self._training_only:
            node = first_input(node)
        return node

    def _wrap(self, run: list[fx.Node]) -> None:
        inside, graph = set(run), self.graph
        sources = [
            graph.fx.find_nodes(op="placeholder")[0],
            *(source for node in run for source in node.all_input_nodes),
        ]
        inputs = [source for source in dict.fromkeys(sources) if source not in inside]
        results = [node for node in run if not inside.issuperset(node.users)]
        op = TrainingOnly(run[-1].meta.get("origin", ""), steps_of(inputs, run, results))
        call = Rewriter(graph).call(op, *inputs, before=run[0], role="training")
        for index, node in enumerate(results):
            with graph.fx.inserting_before(run[0]):
                node.replace_all_uses_with(graph.fx.call_function(operator.getitem, (call, index)))


def _operands(node: fx.Node) -> list[fx.Node]:
    """A node's inputs in the order of its arguments, with repeats."""
    found: list[fx.Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _same(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, nn.Parameter) or isinstance(other, nn.Parameter):
        return one is other
    return one.dtype == other.dtype and torch.equal(one, other)
