"""The layers and networks that `cimc bench` times, each with its input's shape."""

from collections.abc import Callable

from safetensors.torch import load_file
from torch import Tensor, nn

from cimc.zoo import ASSETS
from cimc.zoo.networks import ResNet20


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = _normed(inputs, width, 1), nn.ReLU(), _normed(width, width, 3, stride), nn.ReLU()
        self.body = nn.Sequential(*narrow, _normed(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _resnet50() -> nn.Module:
    """With random weights, which take as long as trained ones."""
    network, inputs = nn.Sequential(_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            network.append(_Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)])


def _feed_forward_blocks() -> nn.Module:
    blocks = [(nn.Linear(768, 3072), nn.ReLU(), nn.Linear(3072, 768)) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def _resnet20() -> nn.Module:
    network = ResNet20()
    network.load_state_dict(load_file(ASSETS / "resnet20.safetensors"))
    return network


LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "thin": (lambda: nn.Conv2d(16, 16, 3, padding=1, bias=False), (32, 16, 32, 32)),
    "depthwise": (lambda: nn.Conv2d(96, 96, 3, padding=1, groups=96, bias=False), (16, 96, 16, 16)),
    "wide": (lambda: nn.Conv2d(256, 256, 3, padding=1, bias=False), (16, 256, 14, 14)),
    "transformer": (lambda: nn.Linear(768, 3072, bias=False), (1024, 768)),
    "single": (lambda: nn.Linear(768, 3072, bias=False), (1, 768)),
}
# One token through weights that, like a language model's, are too many for the processor's caches.
NETWORKS = {"token": (_feed_forward_blocks, (1, 768))}
STEPS = {
    "transformer-step": LAYERS["transformer"],
    "resnet20-step": (_resnet20, (128, 3, 32, 32)),
    "resnet50-step": (_resnet50, (32, 3, 224, 224)),
}
SLOW_ON_CPU = ("resnet50-step",)
