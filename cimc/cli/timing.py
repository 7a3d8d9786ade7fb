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
        Option(
            help="Such as wide, transformer, resnet20-step or memory.",
            show_default="on a CPU, all but resnet50-step; on a GPU, all but memory",
        ),
    ] = None,
    device: Device = "cpu",
    repeats: Annotated[int, Option(min=1)] = 7,
    as_json: Json = False,
) -> None:
    """Check the bits on a device, and time cimc beside float, the int8 floor, a torch loop and aihwkit-lightning."""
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
    if rows:
        show_table(["case", "", "ms", "against cimc"], rows)
        reads = ", ".join(f"{case} {ratio:.2f}" for case, ratio in result["reads"].items())
        print(f"\ncells that the default mapping reads, against the plain one: {reads}")
        print(f"without noise, {result['device']} gave the bits of NumPy on the CPU")
    for engine, size in result["bytes_a_weight"].items():
        print(f"{engine} holds {size:.1f} bytes a weight")
    print(f"{result['processor']}, {result['threads']} threads, kernel path {result['kernel']}")
    if not find_spec("aihwkit_lightning"):
        print("to time aihwkit-lightning too: pip install aihwkit-lightning")
