"""`cimc train`."""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from cimc.cli.display import Json, show_json, working
from cimc.cli.running import Build, Device, MetricName, NewTask, metric_named
from cimc.storage.measurements import score_text
from cimc.training.memory import keep_freed_memory

if TYPE_CHECKING:
    from cimc.api.trainer import Outcome


def train_command(
    build: Build,
    data: Annotated[list[Path], Option(help="One or more files or folders; labels are optional.")],
    val: Annotated[
        list[Path] | None, Option(help="Data to judge the run on.", show_default="a tenth of --data, held out")
    ] = None,
    recipe: Annotated[
        str, Option(help="A built-in recipe (default, full, scratch, adapters), or a TOML file.")
    ] = "default",
    epochs: Annotated[
        float | None, Option(help="The total, shared among the stages.", show_default="the recipe's")
    ] = None,
    stages: Annotated[list[str] | None, Option(help="Run only these of float, qat, map and bat.")] = None,
    loss: Annotated[str | None, Option(help="Your own loss(output, labels), as FILE.py:FUNCTION.")] = None,
    metric: MetricName = "auto",
    seed: Annotated[int | None, Option(min=0, show_default="the recipe's")] = None,
    device: Device = "cpu",
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    force: Annotated[bool, Option("--force", help="Start again in spite of an unfinished run.")] = False,
    new_task: NewTask = False,
    as_json: Json = False,
) -> None:
    """Train a build's accuracy back, and export the best weights, which may be the ones that it has."""
    import cimc
    from cimc.ops import ranks
    from cimc.storage.locks import sole_writer
    from cimc.torch_files.user_code import load_function

    keep_freed_memory()
    # Locked before it is loaded, so that what is trained is what will be replaced.
    lock = sole_writer(build) if ranks.leads() else nullcontext()
    try:
        with lock, working() as track, ranks.joined(device) as place:
            model = cimc.load(build).to(place)
            samples = cimc.read_data(model, *data)
            log = cimc.train(
                model,
                samples,
                recipe,
                val=cimc.read_data(model, *val) if val else None,
                epochs=epochs,
                stages=[name for word in stages for name in word.split(",")] if stages else None,
                seed=seed,
                loss=load_function(loss) if loss else None,
                metric=metric_named(metric),
                build=build,
                resume=resume,
                force=force,
                new_task=new_task,
                on_epoch=lambda entry: print(_epoch_line(entry), file=sys.stderr),
                track=track,
            )
    except KeyboardInterrupt:
        print("stopped; the same command with --resume goes on from the last checkpoint", file=sys.stderr)
        raise Exit(130) from None
    if not ranks.leads():
        return
    if as_json:
        outcome = asdict(log.outcome) if log.outcome else None
        show_json(cimc.summary(model) | {"build": str(build), "log": log, "outcome": outcome})
        return
    print(f"exported {build}; the log is {build / 'training' / 'log.jsonl'}")
    if log.outcome:
        _show_outcome(log.outcome)
    if adapters := cimc.summary(model)["adapters"]:
        weights, macs = (sum(adapter[key] for adapter in adapters) for key in ("weights", "macs"))
        print(f"on the host, {len(adapters)} adapters: {weights:,} weights, and {macs:,} multiplications a sample")


def _show_outcome(outcome: "Outcome") -> None:
    before, after = (score_text(outcome.metric, score) for score in (outcome.before, outcome.after))
    print(f"{outcome.metric} on {outcome.samples} {outcome.scored_on} samples: {before} before training, {after} after")
    if outcome.gained:
        losses = f"{outcome.loss_before:.4g} to {outcome.loss_after:.4g}"
        print(f"kept the weights of step {outcome.kept_step} of {outcome.steps}, which took the loss from {losses}")
    else:
        print("nothing was gained beyond chance, so the build keeps its weights")


def _epoch_line(entry: dict[str, Any]) -> str:
    figures = [f"loss {entry['loss']:.4g}", f"val loss {entry['val_loss']:.4g}"]
    figures += [
        f"{key} {score_text(entry['metric'], entry[key])}" for key in ("train", "val") if entry[key] is not None
    ]
    return f"epoch {entry['epoch']:g} ({entry['stage']}): " + ", ".join(figures)
