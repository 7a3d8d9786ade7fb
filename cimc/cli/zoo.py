"""`cimc zoo`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from cimc.cli.display import Json, show_json, show_table, working
from cimc.storage.measurements import score_text
from cimc.training.memory import keep_freed_memory
from cimc.zoo import data_entries, entries, save, save_data
from cimc.zoo.tasks import TASKS

commands = Typer(help="Small trained models, data to try them on, and whole tasks.", no_args_is_help=True)


@commands.command("list")
def zoo_list(as_json: Json = False) -> None:
    """List the models, the data sets and the tasks."""
    if as_json:
        models = [{key: value for key, value in asdict(each).items() if key != "normalization"} for each in entries()]
        tasks = [{"name": name, "description": each.description, "data": each.data} for name, each in TASKS.items()]
        show_json({"models": models, "data": list(map(asdict, data_entries())), "tasks": tasks})
        return
    rows = [
        [each.name, each.description, f"{each.parameters:,}", each.dataset, f"{each.accuracy:.2%}"]
        for each in entries()
    ]
    show_table(["model (zoo get)", "", "parameters", "trained on", "test accuracy"], rows)
    print()
    show_table(
        ["data (zoo get)", "", "samples"],
        [[each.name, each.description, f"{each.samples:,}"] for each in data_entries()],
    )
    print()
    show_table(["task (zoo run)", "", "data"], [[name, each.description, each.data] for name, each in TASKS.items()])


@commands.command("get")
def zoo_get(
    name: Annotated[str, Argument(help="A model or a data set of cimc zoo list.")],
    output: Annotated[Path | None, Option("-o", "--output", show_default="NAME.pt, or NAME.npz for data")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
    as_json: Json = False,
) -> None:
    """Write a trained model, or a data set, to a file."""
    is_data = name in [each.name for each in data_entries()]
    path = output or Path(name + (".npz" if is_data else ".pt"))
    (save_data if is_data else save)(name, path, force)
    if as_json:
        show_json({"name": name, "output": str(path)})
    else:
        print(f"wrote {path}")


@commands.command("run")
def zoo_run(
    name: Annotated[str, Argument(help="A task of cimc zoo list.")],
    target: Annotated[str, Option(help="A backend's name, or a target TOML file.")] = "chipA",
    data: Annotated[list[Path] | None, Option(help="Folders that hold the data sets, or a subfolder for each.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", show_default="build/TASK-TARGET")] = None,
    weight_bits: Annotated[int | None, Option(help="One width for all layers but the first and last.")] = None,
    input_bits: Annotated[int | None, Option(help="One width for all layers but the first and last.")] = None,
    epochs: Annotated[float | None, Option(min=0, help="Of 100 steps each.", show_default="the task's")] = None,
    chips: Annotated[
        int | None, Option(min=1, help="How many noisy chips to score.", show_default="the task's")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a trained build.")] = False,
    as_json: Json = False,
) -> None:
    """Take a task from its float model to a verified export."""
    from cimc.zoo.tasks.runner import run_task

    keep_freed_memory()
    with working() as track:
        widths = {"weight_bits": weight_bits, "input_bits": input_bits}
        result = run_task(
            name, target, data or (), output, epochs=epochs, chips=chips, force=force, track=track, **widths
        )
    if as_json:
        show_json(result)
        return
    metric = result["metric"]
    rows = [[step, score_text(metric, score), ""] for step, score in result["baselines"].items()]
    for step, score in result["scores"].items():
        spread = f"± {score_text(metric, score['std'])} over {score['chips']} chips" * (score["chips"] > 1)
        rows.append([step, score_text(metric, score["mean"]), spread])
    show_table([f"{name} on {result['target']}", metric, ""], rows)
    distances = (
        f"{key} {f'{100 * value:.2g}% off' if value else 'equal'}" for key, value in result["distances"].items()
    )
    print(f"\nagainst the trainable graph: {', '.join(distances)}")
    print(f"wrote {', '.join([result['build'], *result['pictures']])} in {result['seconds']} s")
