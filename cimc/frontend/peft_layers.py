"""Keeps the adapters of a PEFT model on the host."""

from collections.abc import Callable

from torch import nn

from cimc.ops.layer import Layer

Refusal = Callable[[Layer], str | None]


def refusing_adapters(module: nn.Module, refusal: Refusal) -> Refusal:
    """`refusal`, which also refuses the layers that PEFT has added to a model, unless they are pinned to arrays.

    They are what changes while the arrays stay, and LoRA's B starts at 0, which gives a quantizer no range.
    """
    prefixes = tuple(
        f"{name}.{part}.".lstrip(".")
        for name, owner in module.named_modules()
        for part in getattr(owner, "adapter_layer_names", ())
    )

    def reason(layer: Layer) -> str | None:
        is_adapter = layer.name.startswith(prefixes) and layer.pins.placed != "array"
        return "a PEFT adapter" if is_adapter else refusal(layer)

    return reason
