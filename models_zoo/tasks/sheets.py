"""Pictures side by side, under their captions."""

from collections.abc import Mapping

from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

_GAP, _CAPTION = 8, 16  # pixels


def grid(pictures: Tensor, columns: int, zoom: int) -> Image.Image:
    """Pictures [count, channel, height, width] in 0..1, in rows."""
    framed = functional.pad(pictures.clamp(0, 1).expand(-1, 3, -1, -1), [0, 1, 0, 1], value=1.0)
    joined = framed.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    picture = Image.fromarray((joined * 255).round().byte().numpy())
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def sheet(panels: Mapping[str, Image.Image]) -> Image.Image:
    width, height = next(iter(panels.values())).size
    whole = Image.new("RGB", (len(panels) * (width + _GAP) - _GAP, height + _CAPTION), "white")
    for index, (caption, panel) in enumerate(panels.items()):
        whole.paste(panel, (index * (width + _GAP), _CAPTION))
        ImageDraw.Draw(whole).text((index * (width + _GAP) + 1, 2), caption, fill="black")
    return whole
