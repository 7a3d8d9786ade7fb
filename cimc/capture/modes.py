"""What differs between a model's train and eval captures, and markers that keep dropout and BatchNorm whole."""

from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from cimc.ir.operators import arguments, base_name, name_of

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_MODE_ARGUMENTS = ("training", "train", "dropout_p", "momentum")

# Functionalising a graph would dissolve the ATen forms of these two. The markers compute as eval mode does.
_library = torch.library.Library("cimc", "DEF")
_library.define("dropout(Tensor x, float rate, str form) -> Tensor")
_library.impl("dropout", lambda x, rate, form: x.clone(), "CompositeImplicitAutograd")
_library.define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, float momentum, float eps,"
    " bool frozen) -> Tensor"
)
_library.impl(
    "batch_norm",
    lambda x, weight, bias, mean, var, momentum, eps, frozen: torch.batch_norm(
        x, weight, bias, mean, var, False, momentum, eps, False
    ),
    "CompositeImplicitAutograd",
)
DROPOUT, BATCH_NORM = torch.ops.cimc.dropout.default, torch.ops.cimc.batch_norm.default


def first_difference(evaluating: fx.Graph, training: fx.Graph) -> str | None:
    """The first operator at which two captures differ by more than dropout and BatchNorm."""
    ours, theirs = _outline(evaluating), _outline(training)
    differing = (
        one if len(ours) > len(theirs) else other for one, other in zip(ours, theirs, strict=False) if one != other
    )
    return next((step[0] for step in differing), None)


def mark(graph: fx.Graph, from_training: bool) -> None:
    """Turn dropout and BatchNorm into markers, and every other mode flag to eval."""
    for node in graph.nodes:
        name = base_name(node.target)
        given = arguments(node) if name else {}
        if name in DROPOUTS:
            rate = given["p"] if given["train"] or not from_training else 0.0
            node.target, node.args, node.kwargs = DROPOUT, (node.args[0], rate, name), {}
        elif name == "batch_norm" and given["running_mean"] is not None:
            # A cumulative average (momentum=None) is captured as 0, and would then never move.
            settings = given["momentum"] or 0.1, given["eps"], from_training and not given["training"]
            node.target, node.args, node.kwargs = BATCH_NORM, (*node.args[:5], *settings), {}
        elif given.get("train") is True:
            node.args, node.kwargs = tuple((given | {"train": False}).values()), {}


def _outline(graph: fx.Graph) -> list[tuple[str, Any]]:
    places: dict[fx.Node, Any] = {}
    steps: list[tuple[str, Any]] = []
    for node in graph.nodes:
        name = base_name(node.target)
        if node.op == "placeholder":
            places[node] = node.name
        elif name in (*DROPOUTS, "contiguous"):
            places[node] = places[node.all_input_nodes[0]]
        elif node.op != "output" and not isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
            places[node] = "size"
        else:
            given = arguments(node) if name else dict(enumerate(node.args))
            kept = [value for key, value in given.items() if key not in _MODE_ARGUMENTS]
            places[node] = len(steps)
            steps.append((name_of(node.target), str(map_arg(kept, places.__getitem__))))
    return steps
