"""For `canonicalize`: the parameter, and the pruning mask, that stand for a layer's weight."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

from cimc.capture.constants import Constants, ancestors
from cimc.ir.graph import Graph
from cimc.ir.operators import aten, base_name, name_of
from cimc.ir.subgraphs import CustomGradient

# With one trainable operand, these only move, scale or drop its elements, so each element of the result stays free.
_MOVING = {"reshape", "flatten", "unflatten", "permute", "transpose", "t", "movedim", "squeeze", "unsqueeze", "flip"}
_MOVING |= {"slice", "select", "narrow", "chunk", "split", "split_with_sizes", "unbind", "clone", "alias", "neg"}
_MOVING |= {"to", "_to_copy", "type_as", "mul", "div", "tril", "triu", "masked_fill", "where", "pad"}
_TIED = "a weight is computed from {}, which the model uses in another way too"


class Weights(Constants):
    """A layer holds its weight as one parameter. Where the model computes it, training must still mean the same."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._computed: dict[Any, nn.Parameter] = {}
        self._taken: dict[Tensor, tuple[str, Tensor]] = {}  # a parameter's name, and its elements in computed weights
        self._faults: list[str] = []

    def parameter(self, node: Any) -> nn.Parameter:
        """The parameter for a constant whose op has no mask."""
        if self._pruned(node) is not None:
            self._faults.append(f"{self.path(node)} is pruned, and its layer cannot keep those zeros")
        return self._parameter(node)

    def _parameter(self, node: Any) -> nn.Parameter:
        """The user's own parameter, which keeps ties; or a new one, for a buffer or a computed weight."""
        value: Tensor = self.value(node)
        if isinstance(value, nn.Parameter):
            return value
        if (key := self._formula(node)) not in self._computed:
            self._computed[key] = nn.Parameter(value.detach().clone(), value.requires_grad)
            self._take_sources(node, value)
        return self._computed[key]

    def masked(self, node: Any) -> tuple[nn.Parameter, Tensor | None]:
        """The parameter for a weight, and a mask that is 0 where the model keeps the weight at 0."""
        if node.target is aten.mul.Tensor and len(node.all_input_nodes) == 2:
            operands = [self.value(operand) for operand in node.args]
            for weight, mask in (operands, reversed(operands)):
                if isinstance(weight, nn.Parameter) and weight.shape == node.meta["shape"] and _is_mask(mask):
                    return weight, mask.detach().float().expand_as(weight).clone()
        return self._parameter(node), self._pruned(node)

    def is_plain(self, node: Any) -> bool:
        """Whether a parameter without a mask can stand for a constant, and train as it would."""
        return not self._bond(node) and self._pruned(node) is None

    def is_learnt(self, node: Any) -> bool:
        """Whether a node is one of the model's parameters, or those only moved and scaled."""
        return node in self and any(source.meta.get("parameter") for source in ancestors(node)) and not self._bond(node)

    def moved(self, node: fx.Node, target: Any, *args: Any) -> fx.Node:
        """A new constant: what an operator makes of one."""
        with self.graph.fx.inserting_after(node):
            result = self.graph.fx.call_function(target, (node, *args))
        result.meta["shape"] = tuple(self.value(result).shape)
        self._nodes.add(result)
        return result

    def untrainable(self) -> str | None:
        """Why training the new parameters would not be training the model. Call it when the graph has been pruned."""
        for parameter in self.graph.parameters():
            if parameter in self._taken:
                self._faults.append(_TIED.format(self._taken[parameter][0]))
        return next(iter(self._faults), None)

    def _take_sources(self, node: fx.Node, value: Tensor) -> None:
        """Note what the new parameter for a computed weight cuts it off from."""
        if bond := self._bond(node):
            self._faults.append(f"the weight that comes from {self.path(node)} is computed with {bond}")
        for source in self._sources(node):
            parameter, name = self.value(source), source.meta["origin"]
            used = torch.ones_like(parameter, dtype=torch.bool)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value.sum(), parameter, retain_graph=True, materialize_grads=True)
                used = gradient != 0
            # Attention's three projections are parts of one parameter, but share no element.
            _, before = self._taken.get(parameter, (name, torch.zeros_like(used)))
            if (before & used).any():
                self._faults.append(_TIED.format(name))
            self._taken[parameter] = name, before | used

    def _formula(self, node: Any) -> Any:
        """Equal for the nodes that a layer's several calls make for the same computed weight."""
        if node.op == "get_attr":
            return id(self.value(node))
        return str(node.target), str(map_arg((node.args, node.kwargs), self._formula))

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """The trainable parameters that a constant is computed from."""
        return [
            source for source in sorted(ancestors(node)) if source.op == "get_attr" and self.value(source).requires_grad
        ]

    def _bond(self, node: fx.Node) -> str | None:
        """The name of an operator that ties the elements of a computed weight together, or bounds them."""
        trainable = [source for source in node.all_input_nodes if self._sources(source)]
        if trainable and (custom := self.graph.op_of(node, CustomGradient)):
            return custom.name
        if bond := next(filter(None, map(self._bond, trainable)), None):
            return bond
        name = base_name(node.target)
        if not trainable or node.target is operator.getitem or name in ("cat", "stack", "detach"):
            return None
        if name == "_weight_norm" and len(trainable) == 2:  # a direction and a length can make any weight
            return None
        if name in _MOVING and len(trainable) == 1 and (name != "div" or trainable[0] is node.args[0]):
            return None
        return name_of(node.target)

    def _pruned(self, node: fx.Node) -> Tensor | None:
        """A mask that is 0 where a computed weight is 0 whatever its parameters are; None if there is no such place."""
        sources = self._sources(node) or [source for source in ancestors(node) if source.meta.get("parameter")]
        if not sources or node.op == "get_attr" or self._bond(node):
            return None
        mask = self.value(node, {source: torch.ones_like(self.value(source)) for source in sources}) != 0
        return None if mask.all() else mask.float()


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and bool(((value == 0) | (value == 1)).all())
