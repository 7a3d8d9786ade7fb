"""Models that make exporters write much of what they can, and the ways to export them."""

import warnings

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional


class Detector(nn.Module):
    """Pictures of any size: uneven padding, resizing, a shuffle, and a write into a slice."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Hardswish())
        self.side = nn.Sequential(nn.Conv2d(8, 8, 2, padding="same", groups=4), nn.GroupNorm(2, 8), nn.PReLU(8))
        self.up, self.box = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.Conv2d(20, 6, 1)

    def forward(self, x):
        y = self.side(self.stem(x))
        count, _, height, width = y.shape
        y = y.view(count, 2, 4, height, width).transpose(1, 2).reshape(count, 8, height, width)
        y = y * y.mean((2, 3), keepdim=True).sigmoid()
        nearest = functional.interpolate(functional.max_pool2d(y, 3, 1, 1), scale_factor=2)
        smooth = functional.interpolate(y, size=nearest.shape[2:], mode="bilinear")
        boxes = self.box(torch.cat([nearest, smooth, self.up(y)], 1)).flatten(2).transpose(1, 2)
        boxes = boxes.clone()
        boxes[..., :2] = boxes[..., :2].exp()
        return boxes


class Encoder(nn.Module):
    """Sequences of any length. Torch's attention merges the batch with the heads, and with the positions."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(200, 8)
        self.summary = nn.Parameter(torch.randn(1, 1, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        x = torch.cat([self.summary.expand(x.shape[0], -1, -1), x], 1)
        return self.head(self.block(x)[:, 0])


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(8, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        output, last = self.gru(self.lstm(x)[0])
        return self.head(output.mean(1) + last[-1])


# The module, what makes an input of some batch and size, and how many layers go on arrays.
CASES = {
    "detector": (Detector, lambda batch, size: torch.randn(batch, 3, size, size + 2), 4),
    "encoder": (Encoder, lambda batch, size: torch.randint(50, (batch, size)), 5),
    "listener": (Listener, lambda batch, size: torch.randn(batch, size, 5), 7),
}


def export(module, x, path, dynamo=False, free=(), **options):
    """`free` lists the axes of the input that the file leaves open."""
    options.setdefault("input_names", ["input.1"])
    if free and dynamo:
        options["dynamic_shapes"] = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
    elif free:
        options["dynamic_axes"] = {"input.1": {axis: f"size{axis}" for axis in free}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), path, dynamo=dynamo, verbose=False, **options)
    return path


def graph_model(text, opset=13, **constants):
    """A model from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items())
    return model


def weights(*shape):
    return torch.randn(shape).numpy() / np.float32(3)


def keras_like():
    """As tf2onnx writes a network: channels last, a batch of 1, padding at the end only, and biases as nodes."""
    model = graph_model(
        """net (float[1, 10, 10, 3] x) => (float[1, 4] y) {
            first = Transpose <perm = [0, 3, 1, 2]> (x)
            convolved = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (first, filters)
            scaled = Mul(convolved, scale)
            shifted = Add(scaled, shift)
            active = Relu(shifted)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 1, 1]> (active)
            last = Transpose <perm = [0, 2, 3, 1]> (pooled)
            flat = Reshape(last, sizes)
            product = MatMul(flat, matrix)
            y = Add(bias, product)
        }""",
        filters=weights(6, 3, 3, 3),
        scale=weights(1, 6, 1, 1),
        shift=weights(1, 6, 1, 1),
        sizes=[1, 54],
        matrix=weights(54, 4),
        bias=weights(4),
    )
    nodes = model.graph.node
    nodes[1].name, nodes[8].name = "model/conv2d/Conv2D", "model/dense/MatMul"
    model.graph.input[0].name = nodes[0].input[0] = "serving_default_x:0"
    model.graph.output[0].name = nodes[-1].output[0] = "Identity:0"
    return model
