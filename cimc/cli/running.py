"""`cimc eval` and `cimc run`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from cimc.cli import prompting
from cimc.cli.display import Json, show_json, show_table, working
from cimc.errors import CimcError
from cimc.storage.files import replacing_file
from cimc.storage.measurements import score_text

Build = Annotated[Path, Argument(help="A folder that cimc compile wrote.")]
Device = Annotated[str, Option(help="A torch device, such as cuda.")]
Force = Annotated[bool, Option("--force", help="Replace a file that cimc did not write.")]
MetricName = Annotated[
    str,
    Option("--metric", help="accuracy, perplexity, mse, f1, cosine (to float), or your own metric as FILE.py:NAME."),
]
NewTask = Annotated[
    bool, Option("--new-task", help="The float model has yet to learn this data, so do not check the data against it.")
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
    chip_data: Annotated[
        list[Path] | None, Option(help="Inputs for that.", show_default="a fifth of --data, which is then not scored")
    ] = None,
    metric: MetricName = "auto",
    limit: Annotated[
        int | None, Option(min=1, help="Score this many samples: the first, unless the data is sorted by class.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Samples to run at once.", show_default="up to 100")] = None,
    as_json: Json = False,
) -> None:
    """Score a build: in float, without noise, and over noisy chips."""
    import cimc
    from cimc.api.builds import store_score
    from cimc.ops import ranks

    calibrates = calibrate_chip or bool(chip_data)
    chip_data = separate_files(chip_data, data, "--chip-data")
    engine = engine or ("runtime" if calibrates else "torch")
    with working() as track, ranks.joined(device) as place:
        model = cimc.load(build).to(place)
        scored = cimc.read_data(model, *data)
        inputs = cimc.read_data(model, *chip_data) if chip_data else calibrates
        result = cimc.evaluate(
            model,
            scored,
            trials,
            engine,
            seed,
            build,
            track,
            calibrate_chip=inputs,
            age=age,
            metric=metric_named(metric),
            limit=limit,
            batch_size=batch_size,
            on_score=lambda what, name, value: print(f"{what}: {name} {score_text(name, value)}", file=sys.stderr),
        )
    if not ranks.leads():
        return
    part = f" ({result['samples']} samples)" if result["samples"] == limit else ""
    for note in store_score(build, model, result | {"data": ", ".join(path.name for path in data) + part}):
        result.setdefault("notes", []).append(note)
        print(f"note: {note}", file=sys.stderr)
    if as_json:
        show_json(result)
        return
    texts = {key: score_text(result["metric"], result[key]) for key in ("float", "noise_free", "mean", "std")}
    rows = [["float", texts["float"]], ["noise-free", texts["noise_free"]]]
    if result["trials"]:
        chips = "1 chip" if trials == 1 else f"{trials} chips"
        if result["chip_calibrated"]:
            chips += ", each calibrated"
        rows.append([f"with noise, {chips}", texts["mean"] if trials == 1 else f"{texts['mean']} ± {texts['std']}"])
    show_table([f"engine: {engine}", result["metric"]], rows)
    if model.provenance.per_chip:
        print(
            "\nPer-chip: this build was tuned for one chip, which --engine runtime --trials 1 scores with its --seed."
        )
    if result["set_aside"]:
        print("\nSome of --data was set aside to calibrate the chips, and all scores are on the rest.")
    if not result["labelled"] and metric != "cosine":
        print("\nThe data has no labels, so these scores are against the float model's outputs.")


def metric_named(text: str) -> Any:
    """The function or object that FILE.py:NAME names. Any other text is the name of one of cimc's metrics."""
    from cimc.torch_files.user_code import load_function

    return load_function(text) if ":" in text or text.endswith(".py") else text


def separate_files(calibration: list[Path] | None, scored: list[Path], option: str) -> list[Path] | None:
    """The files to calibrate on; None where they are just the scored ones, of which a part must be set aside."""
    ours, theirs = ({path.resolve() for path in paths} for paths in (calibration or (), scored))
    if ours == theirs:
        return None
    for path in sorted(ours & theirs):
        raise CimcError(f"{path.name} is in both {option} and --data", "calibrate on data that is not scored")
    return calibration


def check_writable(path: Path) -> None:
    """Find out before the work whether its result can be written."""
    if path.exists() and not path.is_file():
        raise CimcError(f"{path} is a {'folder' if path.is_dir() else 'device or a pipe'}", "give the name of a file")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists())).close()
    except OSError as error:
        raise CimcError(f"cannot write {path}: {error.strerror}", "choose another place") from None


def run_command(
    build: Build,
    source: Annotated[
        Path | None, Option("--input", help="An .npy file, or an .npz file with one array an input.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .npy file, or an .npz file for several outputs.")
    ] = None,
    prompt: prompting.Prompt = None,
    max_new_tokens: prompting.NewTokens = 40,
    temperature: prompting.Temperature = 0,
    cache: prompting.Cache = True,
    engine: Annotated[
        Engine | None, Option(show_default="runtime; onnx for a target without arrays; torch for a prompt")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Run on one noisy chip.")] = None,
    device: Device = "cpu",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a build on inputs from a file, or a language model on a prompt."""
    if prompt is not None and not (source or output):
        options = {"new_tokens": max_new_tokens, "temperature": temperature, "cache": cache, "seed": seed}
        return prompting.show_completion(build, prompt, device, as_json, engine_name=engine or "torch", **options)
    if prompt is not None or not (source and output):
        raise CimcError("run takes either --input with --output, or --prompt", "a prompt's result is printed")

    import numpy as np

    import cimc
    from cimc.api.engines import outputs_for, sample_outputs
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
        check_writable(output)
        data = cimc.read_data(model, source)
        holds_something = output.is_file() and output.stat().st_size
        if holds_something and not (force or holds_such_arrays(output, sample_outputs(model, data))):
            raise CimcError(
                f"{output} holds something other than a run's outputs", "give --output another name, or add --force"
            )
        engine = engine or ("runtime" if (build / "program.json").exists() else "onnx")
        arrays = outputs_for(model, data, engine, build, seed, track)
    with replacing_file(output.resolve()) as file:
        if several:
            np.savez(file, allow_pickle=False, **arrays)
        else:
            np.save(file, arrays[names[0]])
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    if as_json:
        show_json({"output": str(output), "engine": engine, "shapes": shapes})
    else:
        print(f"wrote {output}: " + ", ".join(f"{name} {shape}" for name, shape in shapes.items()))
