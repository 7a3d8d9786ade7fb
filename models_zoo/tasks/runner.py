"""`cimc zoo run`: a task from its float model to a verified export."""

import copy
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cimc.api import compiler, engines
from cimc.api.builds import claimed, export
from cimc.api.trainer import train
from cimc.backends.registry import TargetLike, find_backend
from cimc.data.batches import calibration_batches
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops.randomness import own_randomness
from cimc.progress import Track, silently
from cimc.training.recipe import find_recipe
from cimc.zoo.tasks import task_class
from cimc.zoo.tasks.base import Draws, Task

_NOISE_ONLY = {
    "stages": {"qat": 1.0, "bat": 0.0},
    "qat": {"ramp": 0.0},
    "rgr": {"strength": 0.0},
    "kl": {"enabled": False},
}
# Float operators on the host may flip a code, and every later layer then rounds differently.
_MOST_DISAGREEMENT = 1.5  # as a share of the graph's own distance from float


def run_task(
    name: str,
    target: TargetLike,
    data: Sequence[Path] = (),
    folder: Path | None = None,
    *,
    epochs: float | None = None,
    chips: int | None = None,
    force: bool = False,
    track: Track = silently,
    **options: Any,
) -> dict[str, Any]:
    """Compile, train where the task does, export, and score each step. `options` go to `cimc.compile`."""
    start = time.perf_counter()
    kind = task_class(name)
    backend = find_backend(target)
    folder = folder or Path("build") / f"{name}-{backend.target.name}"
    with claimed(folder, force):
        task, analog = kind(data), isinstance(backend.target, AnalogTarget)
        epochs = task.recipe["epochs"] if epochs is None else epochs
        options = (dict(task.options) if analog else {}) | {
            key: each for key, each in options.items() if each is not None
        }
        model = compiler.compile(
            task.model(), backend, data=task.calibration(), normalize=task.preprocessing, track=track, **options
        )
        model.provenance.name = name
        board = _Board(task, (chips or task.chips) * analog, track)
        with evaluating(model):
            board.add("float", [engines.on_graph(model, model.reference)])
        board.add_chips("compiled", model)
        if epochs:
            recipe = find_recipe({**task.recipe, "epochs": epochs})
            if task.compares_qat and analog:
                train(
                    rival := copy.deepcopy(model),
                    Draws(task.draw),
                    recipe.changed(_NOISE_ONLY),
                    loss=task.loss,
                    track=track,
                )
                board.add_chips("noise-only QAT", rival)
            train(model, Draws(task.draw), recipe, loss=task.loss, track=track)
            board.add_chips("BAT" if analog else "QAT", model)
        summary = export(model, folder, force=True)
        with own_randomness(0):
            sample = [batch for batch, _ in calibration_batches(task.calibration(), model.signature)]
        if task.calibrates_chip and analog:
            board.add_chips("per-chip calibration", model, name="runtime", folder=folder, calibration=sample)
        distances = engines.distances(model, folder, tuple(each[:4] for each in sample[0]))
        for engine in distances.keys() - {"float"}:
            if not distances[engine] <= _MOST_DISAGREEMENT * distances["float"]:
                raise CimcError(
                    f"{engine} is {distances[engine]:.1%} from the trainable graph", "check the backend's export"
                )
        return {
            "task": name,
            "target": backend.target.name,
            "metric": task.metric,
            "scores": board.scores,
            "baselines": task.baselines(),
            "distances": distances,
            "arrays": summary["arrays"],
            "build": str(folder),
            "pictures": list(map(str, task.show(board.examples, folder))),
            "seconds": round(time.perf_counter() - start),
        }


@dataclass
class _Board:
    """Scores and examples, by the name of the step."""

    task: Task
    chips: int  # 0 where the target has no noise
    track: Track
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)

    def add_chips(self, step: str, model: CompiledModel, name: engines.EngineName = "torch", **how: Any) -> None:
        def runs() -> Any:
            for seed in list(range(self.chips)) or [None]:  # type: ignore[list-item]
                with engines.engine(model, name, seed=seed, **how) as run:
                    yield run

        self.add(step, runs(), self.chips)

    @torch.no_grad()
    def add(self, step: str, runs: Any, chips: int = 0) -> None:
        found = []
        for run in self.track(runs, f"scoring: {step}", chips or 1):
            found.append(self.task.score(run))
            if step not in self.examples:
                self.examples[step] = self.task.example(run)
        spread = statistics.stdev(found) if chips > 1 else 0.0
        self.scores[step] = {"mean": statistics.fmean(found), "std": spread, "chips": chips}
