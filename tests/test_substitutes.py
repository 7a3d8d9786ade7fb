"""What the export writes in place of a pooling or a resizing gives torch's own result, over many options."""

import pytest
import torch
from torch_layers import Options

from cimc.emit.substitute_pooling import POOLING
from cimc.emit.substitute_resizing import RESIZING

SUBSTITUTES = {str(operator): (operator, substitute) for operator, substitute in (POOLING | RESIZING).items()}


def drawn_arguments(name, rank, draw):
    def sizes(*choices):
        return [draw(*choices) for _ in range(rank)]

    # With antialiasing, torch itself is wrong for a width of 1: it then differs from the transposed call.
    resized = draw((sizes(2 if "_aa" in name else 1, 3, 7, 16), None), (None, sizes(0.4, 1.7, 2.0, 3.3)))
    return {
        "output_size": resized[0] if "upsample" in name else sizes(1, 2, 4, 4 if "fractional" in name else 13),
        "scale_factors": resized[1],
        "kernel_size": sizes(2, 3),
        "stride": draw([], sizes(1, 2, 3, 4)),
        "padding": sizes(0, 1),
        "dilation": sizes(1, 2),
        "divisor_override": draw(None, 3),
        "random_samples": torch.rand(2, 3, rank),
        **{flag: draw.flag() for flag in ("align_corners", "ceil_mode", "count_include_pad")},
    }


@pytest.mark.parametrize("name", [name for name in SUBSTITUTES if "unpool" not in name])
def test_a_substitute_gives_its_operators_result(name):
    (operator, substitute), draw = SUBSTITUTES[name], Options(name)
    rank = int(next(filter(str.isdigit, name)))
    for _ in range(40):
        # Few distinct values, so that maxima tie.
        x = torch.randint(6, (2, 3, *(draw(7, 8, 9, 12) for _ in range(rank)))).float()
        drawn = drawn_arguments(name, rank, draw)
        given = {argument.name: drawn[argument.name] for argument in operator._schema.arguments[1:]}
        found, expected = substitute(x, **given), operator(x, **given)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, msg=lambda text, given=given: f"{given}: {text}")
