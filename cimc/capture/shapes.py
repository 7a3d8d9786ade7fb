"""A model's input shapes, from `--input-shape` or from its layers."""

import inspect
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from cimc.errors import CimcError, suggest
from cimc.inputs.specs import InputSpec

_FORMS = "write it as 1,3,32,32 with the batch first, or with a name and dtype as input_ids=1,128:int64"
_DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_ALIASES = {"float": "float32", "long": "int64"}
_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 112, 128, 224, 256, 299)  # pixels
_SEQUENCE_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def parse_input_shapes(texts: Sequence[str]) -> tuple[InputSpec, ...]:
    """One spec for each `--input-shape`."""
    specs = tuple(_parse(text) for text in texts)
    names = [spec.name for spec in specs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CimcError(
            f"two --input-shape options are both for the input {repeated[0]}",
            "name each after its parameter of forward: --input-shape image=1,3,32,32 --input-shape mask=1,32:bool",
        )
    return specs


def given_shapes(shapes: Any) -> Sequence[InputSpec]:
    """The specs for `input_shape` in any of its forms: sizes, a text, or a list of texts or of specs."""
    if isinstance(shapes, str):
        return parse_input_shapes([shapes])
    if not shapes or isinstance(shapes[0], InputSpec):
        return shapes or ()
    return [InputSpec(name="x", shape=tuple(shapes))] if isinstance(shapes[0], int) else parse_input_shapes(shapes)


def _parse(text: str) -> InputSpec:
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    name = name.strip() or "x"
    dtype = dtype.strip().lower().removeprefix("torch.") or "float32"
    parts = re.split(r"\s*[,xX×]\s*|\s+", sizes.strip(" ()[],"))
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise CimcError(f"cannot read --input-shape {text}", _FORMS)
    dtype = _ALIASES.get(dtype, dtype)
    if dtype not in _DTYPES:
        raise CimcError(
            f"--input-shape {text} has the dtype {dtype}, which cimc does not take", suggest(dtype, _DTYPES)
        )
    return InputSpec(name=name, dtype=dtype, shape=tuple(map(int, parts)))


def infer_inputs(module: nn.Module) -> tuple[InputSpec, ...] | None:
    """The input of a model whose layers fix its shape, found by trying shapes. None where several would do."""
    layers = list(module.modules())
    linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
    convolutions = [layer for layer in layers if isinstance(layer, nn.modules.conv._ConvNd)]
    name = _only_parameter(module)
    if name is None or not linears:
        return None
    modes = [layer.training for layer in layers]
    module.eval()
    try:
        if convolutions:
            shapes = _image_shapes(module, convolutions)
        elif any(isinstance(layer, _SEQUENCE_LAYERS) for layer in layers):
            shapes = []
        else:
            shapes = _accepted(module, dict.fromkeys((layer.in_features,) for layer in linears))
    finally:
        for layer, mode in zip(layers, modes, strict=True):
            layer.training = mode
    return (InputSpec(name=name, shape=(1, *shapes[0])),) if len(shapes) == 1 else None


def _only_parameter(module: nn.Module) -> str | None:
    parameters = inspect.signature(module.forward).parameters.values()
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    if any(item.default is item.empty for item in named[1:]):
        return None
    return named[0].name if named else "x"


def _image_shapes(module: nn.Module, convolutions: Sequence[nn.modules.conv._ConvNd]) -> list[tuple[int, ...]]:
    if not isinstance(convolutions[0], nn.Conv2d):
        return []
    channels = convolutions[0].in_channels
    # Strides round down, so a few neighbouring sizes fit. If just one of them is a usual size, that is the one.
    shapes = _accepted(module, [(channels, side, side) for side in _USUAL_SIDES])
    if len(shapes) == 1:
        return shapes + _accepted(module, [(channels, 2 * shapes[0][1], 2 * shapes[0][1])])
    return shapes or _accepted(module, [(channels, side, side) for side in range(2, 100)])


def _accepted(module: nn.Module, shapes: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The first two sample shapes that the model takes: a second one already shows that the shape is open."""

    def takes(shape: tuple[int, ...]) -> bool:
        try:
            with torch.no_grad():
                outputs = tree_leaves(module(torch.zeros(2, *shape)))
        except Exception:  # the model's own way to refuse a shape
            return False
        # view(-1, n) takes other sizes too, and changes the batch size.
        return any(isinstance(output, torch.Tensor) and output.shape[:1] == (2,) for output in outputs)

    return list(islice(filter(takes, shapes), 2))
