"""`cimc run --prompt`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cimc.cli.display import show_json, working

Prompt = Annotated[str | None, Option(help="Text for a language model to go on from, instead of --input.")]
NewTokens = Annotated[int, Option(min=1, help="The most tokens to generate for --prompt.")]
Temperature = Annotated[float, Option(min=0, help="Above 0, draw the tokens at random; 0 takes the likeliest.")]
Cache = Annotated[bool, Option(help="Keep earlier tokens' keys and values. Only the torch engine can.")]


def show_completion(build: Path, prompt: str, device: str, as_json: bool, **options: Any) -> None:
    import cimc
    from cimc.api.prompts import complete
    from cimc.ops.devices import available_device

    with working():
        result = complete(cimc.load(build).to(available_device(device)), prompt, build, **options)
    if as_json:
        show_json(result)
    else:
        print(result["text"])
