"""`cimc diff`, `cimc sweep`, `cimc report` and `cimc verify`."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from cimc.cli.display import Json, score_text, show_json, show_table, working
from cimc.cli.running import Build
from cimc.errors import CimcError
from cimc.formats import cell_text

Data = Annotated[list[Path], Option(help="One or more files or folders.")]
Force = Annotated[bool, Option("--force", help="Replace a file that cimc did not write.")]


def diff_command(build: Build, data: Data, as_json: Json = False) -> None:
    """Show where accuracy is lost, layer by layer, worst first."""
    import cimc
    from cimc.ir.diagnosis import CAUSES

    with working():
        model = cimc.load(build)
        layers = cimc.diff(model, cimc.read_data(model, *data))
    if as_json:
        show_json({"layers": layers})
        return
    rows = [[each["name"], *(f"{each[key]:.1%}" for key in ("total", *CAUSES)), each["advice"]] for each in layers]
    show_table(["layer", "total", "weights", "inputs", "ADC clamps", "ADC rounds", "noise", "try"], rows)
    print("\nEach figure is an error's root mean square, as a share of the spread of the layer's output.")


def sweep_command(
    build: Build,
    vary: Annotated[list[str], Option(help="A target field and its values, such as adc.bits=3,4,5,6.")],
    data: Data,
    calibration: Annotated[
        list[Path] | None, Option(help="Inputs to calibrate on.", show_default="those of --data")
    ] = None,
    trials: Annotated[int, Option(min=0, help="Noisy chips for each point.")] = 3,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The plot goes beside it.", show_default="BUILD/sweep.csv")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Score a build and estimate its cost over the values of target fields."""
    import cimc
    from cimc.report import plots
    from cimc.sweeps import parse_variation

    fields, table = dict(map(parse_variation, vary)), output or build / "sweep.csv"
    if table.suffix.lower() != ".csv":
        raise CimcError(f"{table} is not a CSV file's name", "end it in .csv")
    _refuse_foreign(table, b"metric,float,noise_free", force)
    _refuse_foreign(table.with_suffix(".png"), b"cimc sweep", force)
    with working() as track:
        model = cimc.load(build)
        inputs = cimc.read_data(model, *calibration) if calibration else None
        rows = cimc.sweep(model, fields, cimc.read_data(model, *data), inputs, trials, track)
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows({key: cell_text(value) for key, value in row.items()} for row in rows)
    plots.sweep(rows, list(fields)).savefig(table.with_suffix(".png"), dpi=120, metadata={"Software": "cimc sweep"})
    if as_json:
        show_json({"points": rows, "csv": str(table), "plot": str(table.with_suffix(".png"))})
        return
    cells = [
        [
            *(row[field] for field in fields),
            score_text(row["metric"], row["noise_free"]),
            f"{score_text(row['metric'], row['mean'])} ± {score_text(row['metric'], row['std'])}",
            row["arrays"],
            f"{row.get('energy_pj', 0) / 1e6:.4g}",
            f"{row.get('latency_ns', 0) / 1e3:.4g}",
        ]
        for row in rows
    ]
    show_table([*fields, "noise-free", "with noise", "arrays", "energy, µJ", "latency, µs"], cells)
    print(f"\nfloat: {score_text(rows[0]['metric'], rows[0]['float'])}; wrote {table} and {table.with_suffix('.png')}")


def report_command(
    build: Build,
    output: Annotated[Path | None, Option("-o", "--output", show_default="BUILD/report.html")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a build. It works offline."""
    from cimc.report.page import report

    path = output or build / "report.html"
    _refuse_foreign(path, b'<meta name="generator" content="cimc">', force)
    page = report(build)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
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
    from cimc.backends.registry import backend_for
    from cimc.runtime import Program, verify

    with working():
        plan = Program.read(build).plan
        result = verify(build, backend_for(backend or plan.backend, plan.target).opened(None), tolerance, timeout)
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


def _refuse_foreign(path: Path, mark: bytes, force: bool) -> None:
    """cimc's own files carry `mark` near their start."""
    if path.exists() and not force:
        with path.open("rb") as file:
            if mark not in file.read(2048):
                raise CimcError(
                    f"{path} exists, and cimc did not write it", "choose another name with -o, or add --force"
                )
