"""Gives the graph of a model's eval mode its train mode too, or a refusal that says why it cannot have it."""

from pathlib import Path
from typing import Any

from torch import Tensor, fx

from cimc.capture.constants import ancestors, is_random
from cimc.capture.conversion import graph_from
from cimc.capture.gradients import fix_parts_without_gradient, put_on_output, refuse_training, takes_gradient
from cimc.capture.guards import Axes, input_specs
from cimc.capture.merging import Merge
from cimc.capture.programs import FlatCall, Program, training_program
from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import aten
from cimc.ir.signature import Signature, Tree
from cimc.ops.training_paths import TrainingBranch, TrainingSize


def add_train_mode(
    graph: Graph, signature: Signature, call: FlatCall, example: list[Tensor], free: Axes, notes: list[str]
) -> Tree | None:
    """Merge train mode into `graph`, and return the structure of its output where that is not eval mode's."""
    try:
        program = training_program(call, example, free)
        specs = input_specs(program.exported, [spec.name for spec in signature.inputs], example)
        training = graph_from(program.exported, graph.target)
        _refuse_chance(program, training)
    except CimcError as error:
        hint = f"for inference, call eval(); to train, {error.hint}"
        refuse_training(graph, notes, f"in train mode, {error.message}", hint, forward_differs=True)
        return None
    lost = program.lost_gradients + [
        (f"{name} has a backward hook", "remove the hook before compiling") for name in call.hooked
    ]
    if takes_gradient(training):
        fix_parts_without_gradient(training)
    else:
        lost.append(("its outputs take no gradient", "take torch.no_grad or detach out of forward"))
    merge = Merge(graph, training)
    results = merge.results()
    count = len(results) - len(program.branches)
    own_outputs = _join_outputs(merge, signature.result, program.result, results[:count])
    _add_checks(graph, program, results[count:], signature.inputs, specs)
    merge.finish()
    if names := merge.weights_on_host():
        notes.append(f"train mode has a use of its own for {', '.join(names)}, which the host computes in float")
    if lost:
        refuse_training(graph, notes, *lost[0])
    return program.result if own_outputs else None


def _refuse_chance(program: Program, training: Graph) -> None:
    """A graph would keep one draw for ever."""
    if program.drew_outside_torch:
        raise CimcError(
            "the model draws random numbers from Python or NumPy", "draw them with torch, or set that rate to 0"
        )
    outputs: Any = training.fx.output_node().args[0]
    for (place, _), condition in zip(reversed(program.branches), reversed(outputs), strict=False):
        sources = ancestors(condition)
        by_chance = any(map(is_random, sources)) and not any(node.op == "placeholder" for node in sources)
        if by_chance and not _never_holds(condition):
            raise CimcError(
                f"the model branches at random at {Path(place).name}", "set that rate, such as layerdrop, to 0"
            )


def _never_holds(condition: fx.Node) -> bool:
    """Whether it is `torch.rand([]) < 0`."""
    is_draw = condition.target is aten.lt.Scalar and first_input(condition).target is aten.rand.default
    return is_draw and condition.args[1:] == (0,)


def _join_outputs(merge: Merge, structure: Tree, training_structure: Tree, results: list[fx.Node]) -> bool:
    """The graph keeps eval mode's outputs, on which cimc's own losses work. Returns whether train mode has others.

    An output to which train mode only adds something, such as noise, has that in train mode.
    """
    output = merge.graph.fx.output_node()
    in_eval: Any = output.args[0]
    own = dict(zip(training_structure.names("output"), results, strict=True))
    joined, chosen = list[fx.Node](), dict[fx.Node, fx.Node]()
    for name, node in zip(structure.names("output"), in_eval, strict=True):
        twin = own.get(name, node)
        if twin.meta.get("type") == node.meta.get("type") and node in ancestors(twin):
            node = chosen[twin] = merge.choice(node, twin, output)
        joined.append(node)
    results = [chosen.get(result, result) for result in results]
    differs = training_structure != structure or results != joined
    output.args = (joined, results) if differs else (joined,)
    return differs


def _add_checks(
    graph: Graph,
    program: Program,
    conditions: list[fx.Node],
    specs: tuple[InputSpec, ...],
    training_specs: tuple[InputSpec, ...],
) -> None:
    """The branches that train mode took, and the sizes that only it fixes."""
    output = graph.fx.output_node()
    for (place, taken), condition in zip(program.branches, conditions, strict=True):
        put_on_output(graph, first_input(output), TrainingBranch(Path(place).name, taken), condition)
    for node, spec, narrower in zip(graph.fx.find_nodes(op="placeholder"), specs, training_specs, strict=True):
        if any(narrower.free.get(axis) != sizes for axis, sizes in spec.free.items()):
            put_on_output(graph, first_input(output), TrainingSize(spec.name, narrower), node)
