"""`cimc bench`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from cimc.cli.display import Json, show_json, show_table, working
from cimc.cli.running import Device
from cimc.training.memory import keep_freed_memory


def bench_command(
    target: Annotated[str, Option(help="A backend's name, or a target TOML file.")] = "chipA",
    cases: Annotated[
        list[str] | None,
        Option(help="Such as wide, transformer or resnet20-step.", show_default="all; on a CPU, all but resnet50-step"),
    ] = None,
    device: Device = "cpu",
    repeats: Annotated[int, Option(min=1)] = 7,
    as_json: Json = False,
) -> None:
    """Time cimc beside the float layer, the int8 floor, a plain torch loop and aihwkit-lightning."""
    from cimc.benchmark import bench

    keep_freed_memory()
    with working() as track:
        result = bench(target, cases or (), device, repeats, track)
    if as_json:
        show_json(result)
        return
    rows = [
        [
            case * (index == 0),
            name,
            f"{1000 * seconds:.3g}" if seconds < 0.1 else f"{1000 * seconds:.0f}",
            f"{seconds / times['cimc']:.2f}",
        ]
        for case, times in result["seconds"].items()
        for index, (name, seconds) in enumerate(times.items())
    ]
    show_table(["case", "", "ms", "against cimc"], rows)
    print(f"\n{result['device']}, {result['threads']} threads, kernel path {result['kernel']}")
    if not find_spec("aihwkit_lightning"):
        print("to time aihwkit-lightning too: pip install aihwkit-lightning")
