"""An export proves itself: its model.onnx must load in a default ONNX Runtime session, and be the compiled model.

An integer network must be equal. Elsewhere two engines differ in a float's last digit, which can flip a code, and a
deep model then drifts far apart. So the compiled model runs again, and rounds each near tie as ONNX Runtime did. What
is left is float error, and any more than that is a fault.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, fx

from cimc.api.export_example import runnable_example
from cimc.api.export_ties import Miss, Ties, codes_of, with_codes_as_outputs
from cimc.errors import CimcError, first_line
from cimc.ir.graph import Batch, Graph
from cimc.ir.model import CompiledModel, programmed
from cimc.ir.operators import base_name
from cimc.ir.values import keeps_grid
from cimc.ops.adapter import Adapter
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.average import Average
from cimc.ops.host import BatchNorm, Dropout
from cimc.ops.layer import Spread
from cimc.ops.quantizer import Quantizer
from cimc.ops.randomness import own_randomness
from cimc.ops.rescale import Rescale
from cimc.ops.training_paths import Passthrough
from cimc.runtime.external_data import open_session
from cimc.runtime.onnx_file import FILE, read_model

_RELATIVE, _ABSOLUTE = 1e-3, 1e-6  # how far float outputs may be apart
_JITTER = 1e-5  # the relative error that stands for another engine's last digits
_JITTER_MARGIN = 4  # times the most that it moves an output
_SORTING = {"sort", "argsort", "topk", "kthvalue", "median", "mode"}  # these may put equal values in any order
_HINT = "nothing was written; compute that part with other operators, or try the newest onnxruntime"


def check_export(model: CompiledModel, folder: Path) -> None:
    """Refuse a model.onnx that does not load, does not run, or does not give the model's outputs.

    Args:
        model: in eval mode and on the CPU.
        folder: where its backend has written the deployment files. They need not include a model.onnx.
    """
    if not (folder / FILE).exists():
        return
    session = _loaded(folder)
    if session is None:
        return
    with own_randomness(0), torch.no_grad(), torch.autocast("cpu", enabled=False), programmed(model, seed=None):
        fault = _fault(model, folder, session)
        # A float value on the edge of a comparison is rare, and a wrong operator is wrong on a second example too.
        if fault and (_is_integer(model.graph) or _fault(model, folder, session)):
            raise CimcError(f"{FILE} is not the compiled model: {fault}", _HINT)


def _loaded(folder: Path) -> Any:
    """The default session, or None for a backend's file whose operators only its own runtime has."""
    try:
        return _session(folder / FILE)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        file = read_model(folder)
        known = {"", "ai.onnx", *(function.domain for function in file.functions)}
        if any(node.domain not in known for node in file.graph.node) and file.producer_name != "cimc":
            return None
        raise CimcError(f"ONNX Runtime cannot load {FILE}: {first_line(error)}", _HINT) from error


def _session(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def _run(session: Any, inputs: Batch) -> list[np.ndarray]:
    try:
        declared = session.get_inputs()
        return session.run(None, {spec.name: value.numpy() for spec, value in zip(declared, inputs, strict=True)})
    except Exception as error:
        raise CimcError(f"ONNX Runtime cannot run {FILE}: {first_line(error)}", _HINT) from error


def _fault(model: CompiledModel, folder: Path, session: Any) -> str | None:
    """How the file differs from the model on a new example."""
    if (example := runnable_example(model)) is None:
        return None
    graph, names, (inputs, outputs) = model.graph, model.signature.output_names(), example
    found, expected = _run(session, inputs), _arrays(outputs)
    if (theirs := _types(found)) != (ours := _types(expected)):
        return f"it gives {theirs}, and the model {ours}"
    if _is_integer(graph):
        return _difference(names, found, expected, [0.0] * len(names))
    if not _difference(names, found, expected, list(map(_float_error, expected))):
        return None
    file, taps = with_codes_as_outputs(read_model(folder))
    ties = Ties(graph, codes_of(_run(open_session(file), inputs)[len(names) :], taps))
    return _fault_beyond_ties(model, inputs, found, ties)


def _fault_beyond_ties(model: CompiledModel, inputs: Batch, found: list[np.ndarray], ties: Ties) -> str | None:
    """The difference that neither rounding ties explain, nor the model's own response to other last digits."""
    graph, names = model.graph, model.signature.output_names()
    with ties.followed() as misses:
        expected = _arrays(graph(*inputs))
    allowed = list(map(_float_error, expected))
    if not (difference := _difference(names, found, expected, allowed)):
        return None
    jittered_outputs, jittered_misses = [], []
    for seed, sign in product(range(2), (1, -1)):
        with ties.followed() as run_misses:
            jittered_outputs.append(_jittered(graph, inputs, seed, sign))
        jittered_misses.append(run_misses)
    if misses:
        call, miss = next(iter(misses.items()))
        if all(call in run and _is_stable(miss, run[call]) for run in jittered_misses):
            return f"{difference}; the first codes to differ are those of {call[0].name}"
    for index, output in enumerate(expected):
        spread = max(_distances(outputs[index], output).max(initial=0) for outputs in jittered_outputs)
        allowed[index] += _JITTER_MARGIN * spread
    return _difference(names, found, expected, allowed)


def _is_stable(miss: Miss, jittered: Miss) -> bool:
    return _JITTER_MARGIN * (jittered.unrounded - miss.unrounded).abs().max().item() < miss.excess


def _is_integer(graph: Graph) -> bool:
    return all(_is_exact(graph, node) for node in graph.fx.nodes) and bool(graph.calls(ArrayLayer))


def _is_exact(graph: Graph, node: fx.Node) -> bool:
    """Whether a node gives the same bits in every engine."""
    if node.op == "call_module":
        return isinstance(
            graph.op(node),
            ArrayLayer | Adapter | Quantizer | Rescale | BatchNorm | Average | Dropout | Spread | Passthrough,
        )
    return node.op != "call_function" or base_name(node.target) in ("", "sym_size") or keeps_grid(graph, node)


def _jittered(graph: Graph, inputs: Batch, seed: int, sign: int) -> list[np.ndarray]:
    """The outputs of an engine with other last digits. They move far only where the model itself is that unstable."""
    generator = torch.Generator().manual_seed(seed)

    def jitter(node: fx.Node, results: list[Any]) -> None:
        value = results[0]
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return
        error = sign * _JITTER * torch.randn(value.shape, generator=generator, dtype=value.dtype)
        if any(base_name(user.target) in _SORTING for user in node.users):
            results[0] = value * (1 + error) + error * _ABSOLUTE
        elif not _is_exact(graph, node):
            results[0] = value.where(value == value.round(), value * (1 + error))  # masks stay as they are

    try:
        return _arrays(graph.run_nodes([inputs], observe=jitter)[0])
    except CimcError:  # it pushed a value out of an operator's domain
        return _arrays(graph(*inputs))


def _arrays(outputs: Sequence[Tensor]) -> list[np.ndarray]:
    return [output.numpy(force=True) for output in outputs]


def _types(outputs: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{output.dtype}{list(output.shape)}" for output in outputs)


def _float_error(output: np.ndarray) -> np.ndarray | float:
    """How far each value may be off. The median stands for the typical size, since masked values can be huge."""
    if output.dtype.kind not in "fc":
        return 0.0
    sizes = np.where(np.isfinite(output), np.abs(output), 0).astype(np.float64)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    return max(_RELATIVE, 16 * float(np.finfo(output.dtype).eps)) * (sizes + typical) + _ABSOLUTE


def _distances(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each value; infinite where only one of the two is NaN, or where the shapes differ."""
    if found.shape != expected.shape:
        return np.full(expected.shape, np.inf)
    wide = np.result_type(expected, np.float64)
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(np.abs(found.astype(wide) - expected.astype(wide)), nan=np.inf, posinf=np.inf)
    return np.where((found == expected) | (np.isnan(found) & np.isnan(expected)), 0.0, distances)


def _difference(
    names: Sequence[str], found: Sequence[np.ndarray], expected: Sequence[np.ndarray], allowed: Sequence[Any]
) -> str | None:
    """Words for the first output that is further off than allowed."""
    for name, theirs, ours, limit in zip(names, found, expected, allowed, strict=True):
        distances = _distances(theirs, ours)
        if (distances > limit).any():
            worst = np.where(distances > limit, distances, 0).argmax()
            values = f"such as {theirs.flat[worst]:.8g} for {ours.flat[worst]:.8g}"
            return f"{name} differs in {(distances > limit).sum()} of {ours.size} values, {values}"
    return None
