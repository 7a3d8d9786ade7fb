"""Rids an exported program of assertions, of changes in place, and of operators that a build cannot hold."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, default_decompositions
from torch.export.graph_signature import OutputKind

from cimc.capture.markers import ADAPTIVE_MAX_POOLS, FRACTIONAL_MAX_POOLS, MAX_POOL1D, is_marker
from cimc.errors import CimcError
from cimc.ir.operators import aten, base_name, is_allowed, name_of

IN_PARTS = "leave that code out with cimc.compile_submodules"
_CHECKS = (
    "_assert_scalar",
    "_assert_tensor_metadata",
    "_assert_async",
    "sym_constrain_range_for_size",
    "sym_constrain_range",
)
_CHANGED = {OutputKind.BUFFER_MUTATION: "buffer", OutputKind.PARAMETER_MUTATION: "parameter"}
# Array layers write channels last, where a view may not exist.
_RENAMED = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
    aten.lift_fresh_copy.default: aten.clone.default,
    aten.contiguous.default: aten.clone.default,
    aten.detach_.default: aten.detach.default,
    MAX_POOL1D: aten.max_pool1d.default,
    ADAPTIVE_MAX_POOLS[2]: aten.adaptive_max_pool2d.default,
    ADAPTIVE_MAX_POOLS[3]: aten.adaptive_max_pool3d.default,
    FRACTIONAL_MAX_POOLS[2]: aten.fractional_max_pool2d.default,
    FRACTIONAL_MAX_POOLS[3]: aten.fractional_max_pool3d.default,
}


def tidy(graph: fx.Graph) -> None:
    """Drop assertions and step counters, and take the simple changes in place out of place."""
    for node in list(graph.nodes):
        name = base_name(node.target)
        counter = name == "add_" and node.all_input_nodes[0].name.endswith("num_batches_tracked")
        if name in _CHECKS or (counter and not node.users):
            graph.erase_node(node)
        elif name.endswith("_") and _changes_only_itself(node):
            pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
            changed = node.all_input_nodes[0].meta["val"]
            # Out of place, a wider operand would widen the result.
            values = (source.meta["val"] for source in node.all_input_nodes)
            operands = [value for value in values if isinstance(value, torch.Tensor)]
            if pure is not None and all(operand.dtype in (changed.dtype, torch.bool) for operand in operands):
                node.target = pure
    graph.eliminate_dead_code()


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program in allowed operators alone. Where `tidy` has done that, it is not traced again."""
    if foreign := _foreign(program.graph):
        program.graph_module.recompile()
        table = default_decompositions()
        program = program.run_decompositions({op: table[op] for op in list(table) if not _is_kept(op)})
        tidy(program.graph)
        foreign = _foreign(program.graph)
    for output in program.graph_signature.output_specs:
        if kind := _CHANGED.get(output.kind):
            changed = str(output.target).removeprefix("model.")
            raise CimcError(
                f"the model changes its {kind} {changed} as it runs", "pass such state in and return it instead"
            )
    if foreign:
        raise CimcError(
            f"the model uses {name_of(foreign[0].target)}, which cimc cannot store or export",
            f"compute that part with ordinary torch operators, or {IN_PARTS}",
        )
    for node in program.graph.nodes:
        node.target = _RENAMED.get(node.target, node.target)
    return program


def _foreign(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and not _is_kept(node.target)]


def _is_kept(target: Any) -> bool:
    return is_allowed(target) or is_marker(target) or target in _RENAMED


def _changes_only_itself(node: fx.Node) -> bool:
    """Whether the changed tensor is a fresh one that has no views. Export points its later readers at this node."""
    changed = node.all_input_nodes[0]
    return bool(base_name(changed.target)) and not any(
        _is_alias(other) for other in (changed, *changed.users) if other is not node
    )


def _is_alias(node: fx.Node) -> bool:
    return bool(base_name(node.target)) and any(result.alias_info for result in node.target._schema.returns)  # type: ignore[union-attr]
