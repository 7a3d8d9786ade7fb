"""`cimc compile`."""

import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cimc.cli.display import Json, show_json, show_table, working
from cimc.cli.running import NewTask

_CALIBRATIONS = {
    "data": "your data",
    "sample": "the sample in the model file",
    "batchnorm": "inputs synthesised from the BatchNorm statistics; pass --data to use real ones",
    "normal": "unit-normal inputs, a guess; pass --data to use real ones",
}


def compile_command(
    context: typer.Context,
    model: Annotated[str, Argument(help="A model file, a Hugging Face folder, or hf:NAME.")],
    target: Annotated[str, Option(help="A backend's name, or a target TOML file.")],
    output: Annotated[
        Path | None, Option("-o", "--output", help="The build folder.", show_default="build/MODEL-TARGET")
    ] = None,
    data: Annotated[list[Path] | None, Option(help="Calibration data; one or more files or folders.")] = None,
    input_shape: Annotated[
        list[str] | None, Option(help="Such as 1,3,32,32, or name=1,128:int64 for each input.")
    ] = None,
    normalize: Annotated[str | None, Option(help="For integer images: none, unit, imagenet or MEAN:STD.")] = None,
    code: Annotated[Path | None, Option(help="The Python file that defines your classes.")] = None,
    arch: Annotated[str | None, Option(help="For a state dict: the class or function that builds the model.")] = None,
    weight_bits: Annotated[int | None, Option(help="One width for all layers but the first and last.")] = None,
    input_bits: Annotated[int | None, Option(help="One width for all layers but the first and last.")] = None,
    digital: Annotated[list[str] | None, Option(help="Layers to keep on the host in float; names or patterns.")] = None,
    layers: Annotated[Path | None, Option(help="A TOML file that pins widths, gains or placement.")] = None,
    budget: Annotated[
        list[str] | None,
        Option(help="Any of arrays=40, energy=2.5uJ, throughput=25000 a second, latency=80us, loss=1 in points."),
    ] = None,
    copies: Annotated[bool, Option(help="Spend idle cells, and up to 10% more arrays, on accuracy.")] = True,
    pack: Annotated[bool, Option("--pack", help="Let small tiles share arrays.")] = False,
    threshold: Annotated[
        float | None, Option(help="Keep to LGVR's widths, which are high from this ratio on.", show_default=False)
    ] = None,
    widest_last: Annotated[bool, Option(help="Give the last layer the maximum widths.")] = True,
    quantize_outputs: Annotated[bool, Option("--quantize-outputs", help="Put a quantizer after every layer.")] = False,
    smooth: Annotated[bool, Option(help="Move outlier channels into the weights where that helps.")] = True,
    reconstruct: Annotated[bool, Option(help="Refit the weights on --data, under noise and rounding.")] = True,
    gains: Annotated[str, Option(help="How to calibrate gains: least-error or maximum.")] = "least-error",
    quick: Annotated[bool, Option("--quick", help="For a first look: no refine pass, and fewer samples.")] = False,
    dump_dir: Annotated[Path | None, Option(help="Write each pass's IR, diff and error here.")] = None,
    print_after: Annotated[list[str] | None, Option(help="Print the IR after this pass.")] = None,
    stop_after: Annotated[str | None, Option(help="Stop after this pass, and write no build.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    new_task: NewTask = False,
    force: Annotated[bool, Option("--force", help="Replace a trained build, or one with an unfinished run.")] = False,
    as_json: Json = False,
) -> None:
    """Compile a model for a chip, and write its build folder."""
    from cimc.backends import find_backend

    backend = find_backend(target)

    import cimc
    from cimc.api.builds import claimed
    from cimc.api.sources import compile_source, open_source
    from cimc.pipeline.observers import Printer, Reproducer, Timer

    def command(failed: str) -> str:
        again = shlex.join(["cimc", *(context.obj or ()), "--stop-after", failed])
        return f"cd {shlex.quote(str(Path.cwd()))} && {again}"

    timer = Timer()
    reproducer = Reproducer(lambda: dump_dir or Path(tempfile.mkdtemp(prefix="cimc-failure-")), command)
    texts: list[str] = []
    try:
        with working() as track, ExitStack() as lock:
            source = open_source(
                model, code=code, arch=arch, data=data or (), input_shape=input_shape or (), normalize=normalize
            )
            folder = output or Path("build") / f"{source.name}-{backend.target.name}"
            if not stop_after:
                lock.enter_context(claimed(folder, force))
            compiled = compile_source(
                source,
                backend,
                weight_bits=weight_bits,
                input_bits=input_bits,
                digital=[name for word in digital or () for name in word.split(",")],
                layers=layers,
                threshold=threshold,
                widest_last=widest_last,
                quantize_outputs=quantize_outputs,
                budget=budget,
                copies=copies,
                quick=quick,
                pack=pack,
                smooth=smooth,
                reconstruct=reconstruct,
                gains=gains,
                dump_dir=dump_dir,
                stop_after=stop_after,
                seed=seed,
                new_task=new_task,
                observers=[timer, reproducer, Printer(print_after or (), texts.append)],
                track=track,
            )
            summary = cimc.summary(compiled)
            for _ in track(range(not stop_after), "exporting", 1):
                start = time.perf_counter()
                summary = cimc.export(compiled, folder, force) | {"build": str(folder)}
                timer.seconds["export"] = time.perf_counter() - start
    except Exception as error:
        if reproducer.folder:
            error.add_note(f"the IR before that pass, and the command that fails, are in {reproducer.folder}")
        raise
    finally:
        print("".join(texts), end="", file=sys.stderr if as_json else sys.stdout)
    summary["seconds"] = {name: round(seconds, 3) for name, seconds in timer.seconds.items()}
    if as_json:
        show_json(summary)
    elif stop_after:
        print(
            f"stopped after {stop_after}; " + (f"the dumps are in {dump_dir}" if dump_dir else "no build was written")
        )
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    from cimc.analysis.summaries import cost_lines

    layers = summary["layers"]
    rows = [
        [
            each["name"],
            each["array_kind"] or each["placed"],
            f"{each['input_bits']}, centred" if each["centred"] else each["input_bits"] or "float",
            each["weight_bits"] or "float",
            f"{each['lgvr']:.2f}",
            *(
                [each["tiles"], f"{each['copies']} × {each['column_copies']}", f"{each['array_use']:.0%}"]
                if each["tiles"]
                else ["-"] * 3
            ),
        ]
        for each in layers
    ]
    headers = ["layer", "placed", "input bits", "weight bits", "LGVR", "tiles", "copies, rows × columns", "array use"]
    if any(each["replicas"] > 1 or set(each["positions"]) - {1} for each in layers):
        headers += ["positions a read", "replicas"]
        for row, each in zip(rows, layers, strict=True):
            row += [" × ".join(map(str, each["positions"])) or "-", each["replicas"] or "-"]
    show_table(headers, rows)
    placed = sum(each["placed"] == "array" for each in layers)
    chips = summary["chips"]
    use = ""
    if chips:
        on_chips = "1 chip" if chips == 1 else f"{chips} chips"
        use = f"; {summary['arrays']} arrays on {on_chips}, {summary['array_use']:.0%} used"
    print(f"\n{summary['model']} on {summary['target']}: {placed} of {len(layers)} layers on arrays{use}")
    if costs := cost_lines(summary["cost"]):
        print("estimates for one sample: " + ", ".join(f"{name} {text}" for name, text in costs.items()))
    if total := summary["cost"].get("energy_pj"):
        parts = (
            f"{part} {summary['cost'][part + '_pj'] / total:.0%}" for part in ("arrays", "buffers", "links", "host")
        )
        print("of that energy: " + ", ".join(parts))
    if search := summary["search"]:
        print(_search_line(search["plain"], search["chosen"]))
    by_reason: dict[str, list[str]] = {}
    for each in (*layers, *summary["host_products"]):
        by_reason.setdefault(each["reason"], []).append(each["name"])
    for reason, names in by_reason.items():
        if reason:
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            print(f"digital ({reason}): {', '.join(names[:6])}{more}")
    print(f"calibration: {_CALIBRATIONS[summary['calibration']]}")
    for note in summary["notes"]:
        print(f"note: {note}")
    print("time: " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in summary["seconds"].items()))
    print(f"wrote {summary['build']}: {', '.join(summary['files'])}")
    if distance := summary["distance"]:
        _show_distance(distance)


def _search_line(plain: dict[str, float], chosen: dict[str, float]) -> str:
    spent = f"{chosen['tiles']:.0f} tiles for {plain['tiles']:.0f}"
    if "energy_pj" in plain:
        spent += f" and {chosen['energy_pj'] / plain['energy_pj'] - 1:+.0%} energy"
    harm = chosen["harm"] / plain["harm"] - 1 if plain["harm"] else 0
    return f"against the plain mapping: {spent}, for an estimated {harm:+.0%} harm to the output"


def _show_distance(distance: dict[str, Any]) -> None:
    samples = f"{distance['samples']} samples " + (
        "that were held out" if distance["held_out"] else "of the calibration"
    )
    line = f"on noisy chips, over {samples}: the output is {distance['relative_error']:.1%} from float"
    if (agreement := distance["agreement"]) is not None:
        line += f", and {agreement:.1%} of the answers are float's"
    print(line)
