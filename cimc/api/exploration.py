"""The front of accuracy, energy and throughput: one model, compiled under several budgets."""

import copy
import operator
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from cimc import limits
from cimc.analysis.summaries import summary
from cimc.api.evaluation import evaluate
from cimc.data.batches import Data
from cimc.data.sample_sets import data_for
from cimc.data.splits import set_aside
from cimc.errors import CimcError
from cimc.frontend.hugging_face_model import with_interface
from cimc.ir.lineage import weights_name
from cimc.ir.model import CompiledModel, check_compiled
from cimc.passes.plan.budget import Budget
from cimc.passes.plan.fit import Fit
from cimc.passes.plan.limits import Limits
from cimc.passes.plan.spending import UnmetError
from cimc.pipeline.observers import History
from cimc.progress import Track, silently
from cimc.training.chosen_metrics import MetricLike, chosen_metric
from cimc.training.replay import Replay

_FASTER, _ENERGIES = (1, 4, 16), (0.25, 0.5, 1)  # the default grid, against the model as it is


def explore(
    model: CompiledModel,
    data: Data,
    calibration: Data | None = None,
    *,
    throughputs: Sequence[float] = (),
    energies: Sequence[str] = (),
    budget: str | Sequence[str] = (),
    trials: int = 2,
    metric: MetricLike = "auto",
    track: Track = silently,
) -> list[dict[str, Any]]:
    """Compile a model's float form for each throughput and energy, score it, and mark the points that none beats.

    Args:
        model: A compiled model, whose passes and options every point has. It is left untouched, and is point 0.
        data: What to score on.
        calibration: Inputs to calibrate on. Without them, a part of `data` is set aside for that, and not scored.
        throughputs: In samples a second. By default 1, 4 and 16 times the model's.
        energies: For one sample, such as "5uJ". By default a quarter, a half and all of the model's.
        budget: Further limits for every point. Unless they name `arrays`, those are all of the model's chips.
        trials: How many noisy chips to score at each point.
        metric: As for `cimc.evaluate`.
        track: Wraps long loops, to show progress.

    Returns:
        One row a point: its `point` number, its `budget` for `cimc.recompile`, the scores `float`, `noise_free`, `mean`
        and `std`, its `arrays`, costs and the name of its `weights`, and whether it is `on_front`.
        Where the budget cannot be met, the row has
        only `point`, `budget`, and the reason as `unmet`.
    """
    check_compiled(model, "cimc.explore")
    budgets = _budgets(model, throughputs, energies, [budget] if isinstance(budget, str) else budget)
    calibration, data = calibration_and_rest(model, data, calibration)
    replay, rows = _replay(model, calibration, track), []
    for number, limits_of_point in track(enumerate([None, *budgets]), "points", len(budgets) + 1):
        row: dict[str, Any] = {"point": number, "budget": limits_of_point.texts() if limits_of_point else []}
        try:
            other = _within(replay, limits_of_point) if limits_of_point else model
        except CimcError as error:
            if not isinstance(error.__cause__, UnmetError):
                raise
            rows.append(row | {"unmet": error.__cause__.message})
            continue
        scores, facts = evaluate(other, data, trials, track=track, metric=metric), summary(other)
        row |= {key: scores[key] for key in ("metric", "float", "noise_free", "mean", "std")}
        rows.append(row | {"arrays": facts["arrays"], **facts["cost"], "weights": weights_name(other)})
    _mark_front([row for row in rows if "unmet" not in row], chosen_metric(model, data, metric).rises)
    return rows


def recompile(model: CompiledModel, budget: str | Sequence[str], data: Data, track: Track = silently) -> CompiledModel:
    """Compile a model's float form again under another budget, with its passes and all its other options.

    Args:
        model: A compiled model, which is left untouched. What it has learnt in training is not carried over.
        budget: As for `cimc.compile`, such as that of a point of `cimc.explore`.
        data: What to calibrate on.
        track: Wraps long loops, to show progress.
    """
    check_compiled(model, "cimc.recompile")
    return _within(_replay(model, data, track), Limits.parsed(budget))


def calibration_and_rest(model: CompiledModel, data: Data, calibration: Data | None) -> tuple[Data, Data]:
    """Where no `calibration` is given, the same data always gives the same part for it."""
    data = data_for(model, data)
    data = list(data) if isinstance(data, Iterator) else data
    return set_aside(data, model.signature) if calibration is None else (calibration, data)


def _budgets(
    model: CompiledModel, throughputs: Sequence[float], energies: Sequence[str], common: Sequence[str]
) -> list[Limits]:
    target, facts = model.graph.analog_target(), summary(model)
    rate, energy = facts["cost"]["samples_per_second"], facts["cost"]["energy_pj"]
    if not (rate and target.cost.has_energy):
        raise CimcError(f"{target.name} lacks figures for time or energy", "add a [cost] table to the target")
    if Limits.parsed(common).arrays is None:
        common = [*common, f"arrays={target.array_index(None, facts['chips'] * target.array.per_chip)}"]
    throughputs = throughputs or [float(f"{factor * rate:.2g}") for factor in _FASTER]
    energies = energies or [f"{factor * energy:.2g}pJ" for factor in _ENERGIES]
    limits.SWEEP.check(len(throughputs) * len(energies), "the exploration")
    grid = product(throughputs, energies)
    return [Limits.parsed([*common, f"throughput={rate}", f"energy={energy}"]) for rate, energy in grid]


def _replay(model: CompiledModel, data: Data, track: Track) -> Replay:
    replay = Replay(model, data, track=track)
    if (obstacles := replay.obstacles()) or not any(isinstance(step, Budget) for step in replay.passes):
        raise CimcError(
            f"the model cannot be compiled under a budget: it cannot replay {', '.join(obstacles or ['budget'])}",
            "compile the float model for a chip, with its plug-ins installed",
        )
    return replay


def _within(original: Replay, budget: Limits) -> CompiledModel:
    model, history = original.model, History()
    replay = original.of(model)
    replay.findings = {}
    replay.change(Budget, limits=budget)
    replay.change(Fit, budgeted_arrays=budget.arrays)
    graph = replay.compiled_afresh(model.graph.target, [history])
    if graph is None:
        raise TypeError("a replay without obstacles gives a graph")
    passes = [step for step in replay.passes if step]
    provenance = model.provenance.model_copy(deep=True)
    provenance.pipeline = provenance.pipeline.model_copy(update={"passes": tuple(step.stored() for step in passes)})
    provenance.calibration, provenance.guessed_scales, provenance.lineage = "data", {}, []
    provenance.trained = provenance.per_chip = False
    provenance.passes, provenance.findings = provenance.passes | history.texts, replay.findings
    other = CompiledModel(graph.eval(), copy.deepcopy(model.reference).cpu(), model.signature, provenance)
    other.backend, other.passes = model.backend, passes
    provenance.diagnosis, provenance.findings["distance"] = replay.judged(graph)
    return with_interface(other.to(model.graph.device))


def _mark_front(rows: list[dict[str, Any]], rises: bool | None) -> None:
    """A metric that does not say which way is better counts as better the nearer it is to float's."""

    def merits(row: dict[str, Any]) -> tuple[float, float, float]:
        score = -abs(row["mean"] - row["float"]) if rises is None else row["mean"] if rises else -row["mean"]
        return score, -row["energy_pj"], row["samples_per_second"]

    every = list(map(merits, rows))
    for row, own in zip(rows, every, strict=True):
        row["on_front"] = not any(other != own and all(map(operator.ge, other, own)) for other in every)
