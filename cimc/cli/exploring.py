"""`cimc explore`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cimc.cli.display import Json, show_json, show_table, working
from cimc.cli.explaining import Data, output_file
from cimc.cli.running import Build, MetricName, check_writable, metric_named, separate_files
from cimc.errors import CimcError
from cimc.storage import measurements
from cimc.storage.files import replacing_file
from cimc.storage.formats import write_table
from cimc.storage.measurements import score_text


def explore_command(
    build: Build,
    data: Data,
    calibration: Annotated[
        list[Path] | None,
        Option(help="Inputs to calibrate on.", show_default="a fifth of --data, which is then not scored"),
    ] = None,
    throughput: Annotated[
        str, Option(help="Samples a second, such as 2000,10000.", show_default="1, 4 and 16 times the build's")
    ] = "",
    energy: Annotated[
        str, Option(help="For one sample, such as 5uJ,10uJ.", show_default="a quarter, a half and all of the build's")
    ] = "",
    budget: Annotated[
        list[str] | None, Option(help="Further limits for every point.", show_default="the arrays of the build's chips")
    ] = None,
    trials: Annotated[int, Option(min=0, help="Noisy chips for each point.")] = 2,
    metric: MetricName = "auto",
    point: Annotated[int | None, Option(min=1, help="Build this point of the last exploration, into -o.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", show_default="BUILD-pointN")] = None,
    force: Annotated[
        bool, Option("--force", help="Replace files that cimc did not write, or a trained build.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Draw the front of accuracy, energy and throughput, or build one of its points."""
    calibration = separate_files(calibration, data, "--calibration")
    if point is not None:
        folder = output or build.resolve().with_name(f"{build.resolve().name}-point{point}")
        return _build_point(build, point, data, calibration, folder, force, as_json)
    if output:
        raise CimcError("-o names the build of one point", "add --point N; the front goes into the build's own folder")

    import cimc
    from cimc.report import plots

    table, plot = (
        output_file(None, build / name, measurements.MARKS[name], force) for name in ("front.csv", "front.png")
    )
    with working() as track:
        model = cimc.load(build)
        check_writable(table)
        rows = cimc.explore(
            model,
            cimc.read_data(model, *data),
            cimc.read_data(model, *calibration) if calibration else None,
            throughputs=_values(throughput),
            energies=_values(energy),
            budget=budget or (),
            trials=trials,
            metric=metric_named(metric),
            track=track,
        )
    met = [row for row in rows if "unmet" not in row]
    measurements.remember_front(build, rows, model.provenance.lineage[-1])
    write_table(table, [met[0], *((row | {"budget": " ".join(row["budget"])}).values() for row in met)])
    with replacing_file(plot) as file:
        plots.front(met).savefig(file, format="png", dpi=120, metadata={"Software": "cimc explore"})
    if as_json:
        return show_json({"points": rows, "csv": str(table), "plot": str(plot)})
    headers = ["point", "budget", rows[0]["metric"], "energy, µJ", "a second", "latency, µs", "arrays", ""]
    show_table(headers, map(_line, rows))
    print(f"\nfloat: {score_text(rows[0]['metric'], rows[0]['float'])}; wrote {table} and {plot}")
    if not calibration:
        print("Some of --data was set aside to calibrate on, and all scores are on the rest.")
    print(f"To build a point, run cimc explore {shlex.quote(str(build))} again with the same data and --point N.")


def _values(text: str) -> list[Any]:
    return [word for word in text.split(",") if word.strip()]


def _line(row: dict[str, Any]) -> list[Any]:
    start = [row["point"], " ".join(row["budget"]) or "as built"]
    if "unmet" in row:
        return [*start, *["-"] * 5, row["unmet"]]
    costs = f"{row['energy_pj'] / 1e6:.3g}", f"{row['samples_per_second']:,.0f}", f"{row['latency_ns'] / 1e3:.4g}"
    score = f"{score_text(row['metric'], row['mean'])} ± {score_text(row['metric'], row['std'])}"
    return [*start, score, *costs, row["arrays"], "on the front" if row["on_front"] else ""]


def _build_point(
    build: Path, point: int, data: list[Path], calibration: list[Path] | None, folder: Path, force: bool, as_json: bool
) -> None:
    import cimc
    from cimc.api.builds import claimed
    from cimc.api.exploration import calibration_and_rest

    rows = measurements.front(build)
    if point >= len(rows) or "unmet" in rows[point]:
        raise CimcError(
            f"{build} has no point {point} to build", "run cimc explore without --point, and take one of its table"
        )
    with working() as track, claimed(folder, force):
        model = cimc.load(build)
        given = cimc.read_data(model, *calibration) if calibration else None
        inputs = calibration_and_rest(model, cimc.read_data(model, *data), given)[0]
        summary = cimc.export(cimc.recompile(model, rows[point]["budget"], inputs, track), folder, force)
    same = summary["weights"] == rows[point]["weights"]
    if as_json:
        return show_json(summary | {"build": str(folder), "as_explored": same})
    print(f"wrote {folder}, within {' '.join(rows[point]['budget'])}")
    if not same:
        print("It was calibrated on other data than the exploration's, so score it again with cimc eval.")
