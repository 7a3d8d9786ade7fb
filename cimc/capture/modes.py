"""Turns the operators that follow the model's mode into markers."""

from torch import fx

from cimc.capture.markers import BATCH_NORM, DROPOUT, INSTANCE_NORM
from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import arguments, aten, base_name

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def mark(graph: fx.Graph, training: bool) -> None:
    """Keep dropout and the norms with running statistics whole, in a capture of train mode or of eval mode."""
    for node in graph.nodes:
        name = base_name(node.target)
        given = arguments(node) if name else {}
        if name in DROPOUTS:
            rate = given["p"] if given["train"] else 0.0
            node.target, node.args, node.kwargs = DROPOUT, (node.args[0], rate, name), {}
        elif name == "batch_norm" and given["running_mean"] is not None:
            # An export archive holds a cumulative average (momentum=None) as 0, which would never move.
            settings = given["momentum"] or 0.1, given["eps"], training and not given["training"]
            node.target, node.args, node.kwargs = BATCH_NORM, (*node.args[:5], *settings), {}
        elif name == "instance_norm" and training and given["use_input_stats"] and given["running_mean"] is not None:
            node.target, node.args, node.kwargs = INSTANCE_NORM, (*node.args[:5], given["momentum"], given["eps"]), {}


def settle_chance(graph: Graph) -> list[str]:
    """Take dropout and random pooling out of a capture of eval mode, which must give the same bits in every engine.

    Returns a note for each of the two that the model has.
    """
    notes = []
    for node in list(graph.fx.nodes):
        if node.meta.pop("dropout", 0) or (node.target is DROPOUT and node.args[1]):
            notes.append("the model drops values in eval mode too; the compiled model does so in train mode only")
        if node.target is DROPOUT:
            node.replace_all_uses_with(first_input(node))
        elif base_name(node.target).startswith("fractional_max_pool"):
            draw = arguments(node)["random_samples"]
            if draw.target is aten.rand.default:
                draw.target, draw.args = aten.full.default, (draw.args[0], 0.5)
                notes.append("fractional pooling draws its windows in train mode only; eval mode takes the middle ones")
    graph.prune()
    return list(dict.fromkeys(notes))
