"""`cimc eval` and `cimc run`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cimc.cli.display import Json, score_text, show_json, show_table, working
from cimc.errors import CimcError
from cimc.storage.files import replacing_file

Build = Annotated[Path, Argument(help="A folder that cimc compile wrote.")]
Device = Annotated[str, Option(help="A torch device, such as cuda.")]
Force = Annotated[bool, Option("--force", help="Replace a file that cimc did not write.")]
MetricName = Annotated[
    Literal["auto", "accuracy", "mse"], Option("--metric", help="Read the labels as classes, or as values to match.")
]
NewTask = Annotated[
    bool, Option("--new-task", help="The data is new to the float model, so do not check the one against the other.")
]
Engine = Literal["torch", "runtime", "onnx"]


def eval_command(
    build: Build,
    data: Annotated[list[Path], Option(help="One or more files or folders.")],
    trials: Annotated[int, Option(min=0, help="How many freshly programmed chips.")] = 5,
    engine: Annotated[Engine | None, Option(help="ONNX Runtime has no noise.", show_default="torch")] = None,
    seed: Annotated[int, Option(min=0, help="Of the first chip.")] = 0,
    age: Annotated[
        str | None, Option(help="Since programming, such as 1h, 1d or 1y.", show_default="the target's")
    ] = None,
    device: Device = "cpu",
    calibrate_chip: Annotated[
        bool, Option("--calibrate-chip", help="Correct each chip's offsets, in the runtime.")
    ] = False,
    chip_data: Annotated[list[Path] | None, Option(help="Inputs for that.", show_default="those of --data")] = None,
    metric: MetricName = "auto",
    as_json: Json = False,
) -> None:
    """Score a build: in float, without noise, and over noisy chips."""
    import cimc
    from cimc.api.builds import store_score
    from cimc.ops import ranks

    with working() as track, ranks.joined(device) as place:
        model = cimc.load(build).to(place)
        scored = cimc.read_data(model, *data)
        inputs = cimc.read_data(model, *chip_data) if chip_data else scored if calibrate_chip else None
        engine = engine or ("torch" if inputs is None else "runtime")
        result = cimc.evaluate(
            model, scored, trials, engine, seed, build, track, calibrate_chip=inputs, age=age, metric=metric
        )
    if not ranks.leads():
        return
    for note in store_score(build, model, result | {"data": ", ".join(path.name for path in data)}):
        result.setdefault("notes", []).append(note)
        print(f"note: {note}", file=sys.stderr)
    if as_json:
        show_json(result)
        return
    texts = {key: score_text(result["metric"], result[key]) for key in ("float", "noise_free", "mean", "std")}
    rows = [["float", texts["float"]], ["noise-free", texts["noise_free"]]]
    if result["trials"]:
        chips = f"{trials} chip{'s' * (trials > 1)}" + ", each calibrated" * result["chip_calibrated"]
        rows.append([f"with noise, {chips}", texts["mean"] + f" ± {texts['std']}" * (trials > 1)])
    show_table([f"engine: {engine}", result["metric"]], rows)
    if not result["labelled"]:
        print("\nThe data has no labels, so these scores are against the float model's outputs.")


def run_command(
    build: Build,
    source: Annotated[Path, Option("--input", help="An .npy file, or an .npz file with one array an input.")],
    output: Annotated[Path, Option("--output", "-o", help="An .npy file, or an .npz file for several outputs.")],
    engine: Annotated[Engine | None, Option(show_default="runtime; onnx for a target without arrays")] = None,
    seed: Annotated[int | None, Option(min=0, help="Run on one noisy chip.")] = None,
    device: Device = "cpu",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a build on inputs from a file."""
    import numpy as np

    import cimc
    from cimc.api.engines import outputs_for
    from cimc.data.array_files import holds_such_arrays
    from cimc.ops.devices import available_device

    with working() as track:
        model = cimc.load(build).to(available_device(device))
        names = model.signature.output_names()
        several = output.suffix.lower() == ".npz"
        if len(names) > 1 and not several:
            raise CimcError(
                f"the model has several outputs: {', '.join(names)}", "give --output a name that ends in .npz"
            )
        if output.suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".pt"):
            raise CimcError(f"run writes NumPy files, and {output} is not the name of one", "end it in .npy or .npz")
        if output.exists() and (output.samefile(source) or output.suffix.lower() not in (".npy", ".npz")):
            raise CimcError(f"{output} would be overwritten", "give --output another name, ending in .npy")
        engine = engine or ("runtime" if (build / "program.json").exists() else "onnx")
        arrays = outputs_for(model, cimc.read_data(model, source), engine, build, seed, track)
    if output.is_file() and output.stat().st_size and not (force or holds_such_arrays(output, arrays)):
        raise CimcError(
            f"{output} holds something other than a run's outputs", "give --output another name, or add --force"
        )
    with replacing_file(output.resolve()) as file:
        np.savez(file, allow_pickle=False, **arrays) if several else np.save(file, arrays[names[0]])
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    if as_json:
        show_json({"output": str(output), "engine": engine, "shapes": shapes})
    else:
        print(f"wrote {output}: " + ", ".join(f"{name} {shape}" for name, shape in shapes.items()))
