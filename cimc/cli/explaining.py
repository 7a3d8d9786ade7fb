"""`cimc diff`, `cimc sweep`, `cimc report` and `cimc verify`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from cimc.cli.display import Json, show_json, show_table, working
from cimc.cli.running import Build, Force, MetricName, check_writable, metric_named, separate_files
from cimc.errors import CimcError
from cimc.storage.files import refuse_foreign, replacing_file, write_file
from cimc.storage.formats import write_table
from cimc.storage.measurements import MARKS, score_text

Data = Annotated[list[Path], Option(help="One or more files or folders.")]


def diff_command(
    build: Build,
    data: Data,
    write_layers: Annotated[Path | None, Option(help="Write the tips as a file for cimc compile --layers.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Show where accuracy is lost, layer by layer, worst first, with tips that were tried and helped."""
    import cimc
    from cimc.analysis.diagnosis import CAUSES
    from cimc.api import tips

    path = write_layers and output_file(write_layers, write_layers, tips.MARK.encode(), force)
    with working() as track:
        model = cimc.load(build)
        layers = cimc.diff(model, cimc.read_data(model, *data), track)
    if path:
        write_file(path, tips.layers_file(model, layers))
    if as_json:
        show_json({"layers": layers})
        return
    rows = [[each["name"], *(f"{each[key]:.1%}" for key in ("total", *CAUSES)), each["advice"]] for each in layers]
    show_table(["layer", "total", "weights", "inputs", "ADC clamps", "ADC rounds", "noise", "tip"], rows)
    print("\nEach figure is an error's root mean square, as a share of the spread of the layer's output.")
    if not any(layer["tip"] for layer in layers):
        remedy = "a larger --budget" if model.provenance.trained else "cimc train, or a larger --budget"
        print(f"No change to one of the worst layers helped clearly: try {remedy}.")
    if path:
        print(f"wrote {path}; compile again with --layers {shlex.quote(str(write_layers))}")


def sweep_command(
    build: Build,
    vary: Annotated[list[str], Option(help="A target field and its values, such as adc.bits=3,4,5,6.")],
    data: Data,
    calibration: Annotated[
        list[Path] | None,
        Option(help="Inputs to calibrate on.", show_default="a fifth of --data, which is then not scored"),
    ] = None,
    trials: Annotated[int, Option(min=0, help="Noisy chips for each point.")] = 3,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The plot goes beside it.", show_default="BUILD/sweep.csv")
    ] = None,
    metric: MetricName = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Score a build and estimate its cost over the values of target fields."""
    import cimc
    from cimc.api.sweeps import parse_variation
    from cimc.report import plots

    fields = dict(map(parse_variation, vary))
    if output and output.suffix.lower() != ".csv":
        raise CimcError(f"{output} is not a CSV file's name", "end it in .csv")
    table = output_file(output, build / "sweep.csv", MARKS["sweep.csv"], force)
    plot = output_file(None, table.with_suffix(".png"), MARKS["sweep.png"], force)
    calibration = separate_files(calibration, data, "--calibration")
    with working() as track:
        model = cimc.load(build)
        check_writable(table)
        inputs = cimc.read_data(model, *calibration) if calibration else None
        rows = cimc.sweep(model, fields, cimc.read_data(model, *data), inputs, trials, track, metric_named(metric))
    write_table(table, [rows[0], *(row.values() for row in rows)])
    with replacing_file(plot) as file:
        plots.sweep(rows, list(fields)).savefig(file, format="png", dpi=120, metadata={"Software": "cimc sweep"})
    if as_json:
        show_json({"points": rows, "csv": str(table), "plot": str(plot)})
        return
    cells = [
        [
            *(row[field] for field in fields),
            score_text(row["metric"], row["noise_free"]),
            f"{score_text(row['metric'], row['mean'])} ± {score_text(row['metric'], row['std'])}" if trials else "-",
            row["arrays"],
            f"{row.get('energy_pj', 0) / 1e6:.4g}",
            f"{row.get('latency_ns', 0) / 1e3:.4g}",
            "as built" if row["as_built"] else "",
        ]
        for row in rows
    ]
    show_table([*fields, "noise-free", "with noise", "arrays", "energy, µJ", "latency, µs", ""], cells)
    print(f"\nfloat: {score_text(rows[0]['metric'], rows[0]['float'])}; wrote {table} and {plot}")
    if not calibration:
        print("Some of --data was set aside to calibrate on, and all scores are on the rest.")


def report_command(
    build: Build,
    output: Annotated[Path | None, Option("-o", "--output", show_default="BUILD/report.html")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a build. It works offline."""
    from cimc.report.page import report

    path = output_file(output, build / "report.html", MARKS["report.html"], force)
    write_file(path, report(build))
    if as_json:
        show_json({"output": str(path)})
    else:
        print(f"wrote {path}")


def verify_command(
    build: Build,
    backend: Annotated[str | None, Option(help="Whose driver to use.", show_default="the build's")] = None,
    tolerance: Annotated[float, Option(min=0, help="For a noisy chip: the relative error that a tile may have.")] = 0.0,
    timeout: Annotated[float, Option(min=0.01, max=1e6, help="Seconds that the driver may take over one call.")] = 60.0,
    as_json: Json = False,
) -> None:
    """Replay a build's test vectors on a device. Exits with 1 where an array differs."""
    from cimc.backends.registry import backend_for, find_backend
    from cimc.runtime import Program, verify

    with working():
        plan = Program.read(build).plan
        driver = backend_for(find_backend(backend).name if backend else plan.backend, plan.target).opened(None)
        result = verify(build, driver, tolerance, timeout)
    if as_json:
        show_json(result)
    elif result["passed"]:
        print(f"all {result['tiles']} tiles on {result['arrays']} arrays answer as they should")
    else:
        first = result["differing"][0]
        print("array {array} on chip {chip} is the first that differs: {layer}, by {error:.1%}".format(**first))
        print("it holds rows {rows[0]}:{rows[1]} and columns {columns[0]}:{columns[1]}".format(**first), end="")
        print(f"; {len(result['differing'])} of {result['tiles']} tiles differ")
    raise Exit(not result["passed"])


def output_file(given: Path | None, default: Path, mark: bytes, force: bool) -> Path:
    """A link is followed only where the user names it."""
    path = given or default
    if not force:
        refuse_foreign(path, mark, "choose another name with -o, or add --force")
    return path.resolve() if given and given.is_symlink() else path
