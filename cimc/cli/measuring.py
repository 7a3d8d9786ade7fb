"""`cimc patterns`, `cimc measure`, `cimc fit` and `cimc tune`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cimc.cli.display import Json, show_json, show_table, working
from cimc.cli.running import Build, Force

Folder = Annotated[Path, Argument(help="A folder that cimc patterns wrote.")]
ChipSeed = Annotated[int, Option(min=0, help="Which chip, where it is simulated.")]


def patterns_command(
    target: Annotated[str, Option(help="The chip as its data sheet has it: a backend's name, or a target TOML file.")],
    output: Annotated[Path, Option("-o", "--output", help="A new or empty folder.")] = Path("patterns"),
    seed: Annotated[int, Option(min=0, help="Of the patterns.")] = 0,
    as_json: Json = False,
) -> None:
    """Write test patterns to run on a chip, by its driver or by hand."""
    from cimc.measuring import write_patterns

    written = write_patterns(target, output, seed)
    if as_json:
        show_json(written | {"output": str(output)})
    else:
        print(f"wrote {output}: {', '.join(written['files'])}, with {written['reads']} reads")
        print(f"next: fill in answers.csv, or let cimc measure {shlex.quote(str(output))} do it; then cimc fit")


def measure_command(
    folder: Folder,
    backend: Annotated[
        str | None, Option(help="Whose driver to use. A target without one is simulated.", show_default="the patterns'")
    ] = None,
    seed: ChipSeed = 0,
    timeout: Annotated[float, Option(min=0.01, max=1e6, help="Seconds that the driver may take over one call.")] = 60.0,
    force: Annotated[bool, Option("--force", help="Replace answers that are there already.")] = False,
    as_json: Json = False,
) -> None:
    """Run test patterns through a chip's driver, and fill in their answers."""
    from cimc.backends.registry import backend_for, find_backend
    from cimc.measuring.files import ANSWERS, Patterns, measure
    from cimc.runtime import Simulator

    with working() as track:
        patterns = Patterns.read(folder)
        chosen = find_backend(backend) if backend else backend_for(patterns.backend, patterns.target)
        target, driver = chosen.analog_target(), chosen.opened(seed)
        measure(folder, driver or Simulator(target, seed), force, timeout, track)
    if as_json:
        show_json({"output": str(folder / ANSWERS), "simulated": driver is None})
    else:
        print(f"wrote {folder / ANSWERS}" + ("" if driver else f"; {target.name} has no driver, so it was simulated"))


def fit_command(
    folder: Folder,
    output: Annotated[Path, Option("-o", "--output", help="The target file to write.")] = Path("fitted.toml"),
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Fit gains, offsets, noise and stuck cells to a chip's answers, and write its target file."""
    from cimc.measuring import fit

    result = fit(folder, output, force)
    if as_json:
        show_json(result | {"output": str(output)})
        return
    rows = [[key, f"{result['data_sheet'][key]:g}", f"{value:g}"] for key, value in result["fitted"].items()]
    show_table(["key", "data sheet", "fitted"], rows)
    print(f"\n{len(result['stuck_cells'])} of the probed cells look stuck; --json lists them")
    if model := result["replaced_model"]:
        print(f"the fitted errors replace the device model {model}, so they hold at the age of this measurement")
    if "unexplained" in (errors := result["held_out"]):
        print(
            "on reads that were held out, the chip is {measured:.3g} codes from a faultless one; the fitted target "
            "expects {fitted:.3g}, and the data sheet {data_sheet:.3g}\n"
            "the estimates of each cell and column predict those reads to {unexplained:.3g} codes".format(**errors)
        )
    print(f"wrote {output}")


def tune_command(
    build: Build,
    data: Annotated[list[Path], Option(help="One or more files or folders; labels are not needed.")],
    output: Annotated[Path, Option("-o", "--output", help="The build for this one chip.")],
    backend: Annotated[
        str | None, Option(help="Whose driver to use. A target without one is simulated.", show_default="the build's")
    ] = None,
    seed: ChipSeed = 0,
    rounds: Annotated[int, Option(min=1, help="In how many steps the layers are fixed on the chip.")] = 4,
    epochs: Annotated[int, Option(min=1, help="Passes over the sample in each round.")] = 3,
    force: Annotated[bool, Option("--force", help="Replace a trained build.")] = False,
    as_json: Json = False,
) -> None:
    """Fine-tune later layers on what the earlier ones give on one chip. The result is per-chip."""
    import cimc
    from cimc.api.builds import claimed

    with working() as track, claimed(output, force):
        model = cimc.load(build)
        result = cimc.tune_on_chip(model, cimc.read_data(model, *data), backend, seed, rounds, epochs, track)
        cimc.export(model, output, force=True)
    if as_json:
        show_json(result | {"build": str(output)})
        return
    rows = [
        [when, f"{result[when]['harm']:.4g}", "-" if (share := result[when]["agreement"]) is None else f"{share:.1%}"]
        for when in ("before", "after")
    ]
    show_table([f"per-chip, on {result['samples']} held-out samples", "harm", "answers that are float's"], rows)
    print(
        f"\nwrote {output}" + ("" if result["kept"] else " with the weights that it had, since tuning gained nothing")
    )
