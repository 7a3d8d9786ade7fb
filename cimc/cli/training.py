"""`cimc train`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from cimc.cli.display import Json, score_text, show_json, working
from cimc.cli.running import Build, Device
from cimc.training.memory import keep_freed_memory

if TYPE_CHECKING:
    from cimc.api.evaluation import Change


def train_command(
    build: Build,
    data: Annotated[list[Path], Option(help="One or more files or folders; labels are optional.")],
    val: Annotated[list[Path] | None, Option(help="Data to score on one noisy chip after each epoch.")] = None,
    recipe: Annotated[str, Option(help="A built-in recipe (default, full, scratch), or a TOML file.")] = "default",
    epochs: Annotated[
        float | None, Option(help="The total, shared among the stages.", show_default="the recipe's")
    ] = None,
    stages: Annotated[list[str] | None, Option(help="Run only these of float, qat, map and bat.")] = None,
    loss: Annotated[str | None, Option(help="Your own loss(output, labels), as FILE.py:FUNCTION.")] = None,
    seed: Annotated[int | None, Option(min=0, show_default="the recipe's")] = None,
    device: Device = "cpu",
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    force: Annotated[bool, Option("--force", help="Start again in spite of an unfinished run.")] = False,
    as_json: Json = False,
) -> None:
    """Train a build's accuracy back, and export it again."""
    import cimc
    from cimc.api.evaluation import Change
    from cimc.data.batches import some_of
    from cimc.ops import ranks
    from cimc.torch_files.user_code import load_function
    from cimc.training.recipe import find_recipe

    keep_freed_memory()
    try:
        with working() as track, ranks.joined(device) as place:
            model, settings = cimc.load(build).to(place), find_recipe(recipe)
            samples = cimc.read_data(model, *data)
            held_out = cimc.read_data(model, *val) if val else None
            change = None
            if ranks.leads() and (val or not loss):  # the labels of a user's own loss may mean anything
                change = Change(model, held_out or some_of(samples, model.signature), settings, track)
            log = cimc.train(
                model,
                samples,
                settings,
                val=held_out,
                epochs=epochs,
                stages=[name for word in stages for name in word.split(",")] if stages else None,
                seed=seed,
                loss=load_function(loss) if loss else None,
                build=build,
                resume=resume,
                force=force,
                on_epoch=lambda entry: print(_line(entry), file=sys.stderr),
                track=track,
            )
            if change:
                _show_change(change, "--val" if val else "some of --data")
    except KeyboardInterrupt:
        print("stopped; the same command with --resume goes on from the last checkpoint", file=sys.stderr)
        raise Exit(130) from None
    if not ranks.leads():
        return
    if as_json:
        show_json(cimc.summary(model) | {"build": str(build), "log": log})
    else:
        print(f"trained and exported {build}; the log is {build / 'training' / 'log.jsonl'}")


def _show_change(change: "Change", where: str) -> None:
    metric, (after, worse) = change.metric.name, change.after()
    scores = f"{score_text(metric, change.before)} before training, {score_text(metric, after)} after"
    print(f"{metric} of one noisy chip on {where}: {scores}", file=sys.stderr)
    if worse:
        print("warning: training made the model worse; compile it again, and lower optimizer.rate", file=sys.stderr)


def _line(entry: dict[str, Any]) -> str:
    scores = [f"{key} {score_text(entry['metric'], entry[key])}" for key in ("train", "val") if entry[key] is not None]
    return f"epoch {entry['epoch']:g} ({entry['stage']}): " + ", ".join([f"loss {entry['loss']:.4g}", *scores])
