"""Runs a build of an integer network from program.json and program.safetensors alone, as firmware would.

    python examples/interpreter.py BUILD inputs.npy outputs.npy

It follows docs/deployment.md, and imports nothing of cimc. The inputs are floats, as model.onnx takes them.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


class Interpreter:
    def __init__(self, build):
        self.program = json.loads((Path(build) / "program.json").read_text(encoding="utf-8"))
        self.tensors = load_file(Path(build) / "program.safetensors")

    def run(self, *inputs):
        """The model's outputs, as a list."""
        values = {}

        def resolved(argument):
            if isinstance(argument, list):
                return [resolved(item) for item in argument]
            if isinstance(argument, dict) and argument.keys() == {"node"}:
                return values[argument["node"]]
            if isinstance(argument, dict) and argument.keys() == {"tensor"}:
                return self.tensors[argument["tensor"]]
            return argument

        own = {"array_layer": self.array_layer, "rescale": self.rescale, "quantize": quantize, "average": average}
        own |= {"spread": spread, "input": lambda index: inputs[index], "constant": lambda value: value}
        for operation in self.program["operations"]:
            arguments = {name: resolved(argument) for name, argument in operation["arguments"].items()}
            if operation["op"] in own:
                result = own[operation["op"]](*(values[name] for name in operation["inputs"]), **arguments)
            else:
                result = HOST[operation["op"]](*arguments.values())
            values[operation["name"]] = result
        return [values[name] for name in self.program["results"]]

    def array_layer(self, x, key):
        layer, target = self.program["layers"][key], self.program["target"]
        chip = target["kinds"].get(layer["array_kind"], target)
        window, large, positions = layer["window"], layer["read_window"], layer["positions"]
        rank, groups, width = len(positions), window["groups"], layer["columns"] // window["groups"]
        codes = np.rint(np.moveaxis(x, -1 - rank, -1) / np.float32(layer["input_step"])).astype(np.int64)
        sizes = output_sizes(codes.shape[codes.ndim - 1 - rank : -1], window)
        reads = [math.ceil(size / count) for size, count in zip(sizes, positions, strict=True)]
        rows = windows(codes, large, reads, 0)  # [..., *read, tap, channel]
        if layer["zero_points"]:
            rows = rows - self.tensors[layer["zero_points"]]
        leading = rows.shape[: -2 - rank]
        rows = rows.reshape(-1, rows.shape[-2], groups, rows.shape[-1] // groups).swapaxes(1, 2)
        rows = rows.reshape(len(rows), -1)
        channel_of = np.arange(layer["columns"]).reshape(groups, 1, width).repeat(math.prod(positions), 1).ravel()
        multipliers, totals = (
            self.tensors[layer["rescale"] + ".multiplier"],
            np.zeros((len(rows), len(channel_of)), int),
        )
        digits = math.ceil(
            (layer["weight_bits"] - (chip["encoding"]["cells"] == "differential")) / chip["cell"]["bits"]
        )
        for tile in (tile for array in self.program["arrays"] for tile in array["tiles"] if tile["layer"] == key):
            turns = slice(tile["replica"], None, layer["replicas"])
            driven = rows[turns, tile["row"] : tile["row"] + tile["rows"]]
            sums = (
                read_tile(driven, self.tensors[tile["cells"]], tile, layer, chip) << tile["cell"] * chip["cell"]["bits"]
            )
            for copy, own in enumerate(np.split(sums, tile["column_copies"], 1)):
                columns = slice(tile["column"], tile["column"] + own.shape[1])
                totals[turns, columns] += own * multipliers[tile["part"] + copy * digits, channel_of[columns]]
        result = np.zeros((*leading, *np.multiply(reads, positions).astype(int), groups, width), int)
        by_position = totals.reshape(*leading, *reads, groups, -1, width)
        for number, position in enumerate(np.ndindex(*positions)):
            places = (slice(first, None, count) for first, count in zip(position, positions, strict=True))
            result[..., *places, :, :] = by_position[..., number, :]
        result = result[..., *map(slice, sizes), :, :].reshape(*leading, *sizes, -1)
        return np.moveaxis(self.shifted(result, layer["rescale"]), -1, -1 - rank)

    def rescale(self, x, key, input_step, axis):
        whole = np.rint(np.moveaxis(x, axis or -1, -1) / np.float32(input_step)).clip(-(2**30), 2**30).astype(np.int64)
        return np.moveaxis(self.shifted(whole * self.tensors[key + ".multiplier"][0], key), -1, axis or -1)

    def shifted(self, totals, key):
        """The end of a rescale, in real units. The channels come last."""
        rescale, shift = self.program["rescales"][key], self.tensors[key + ".shift"].astype(np.int64)
        left, right = np.maximum(-shift, 0), np.maximum(shift, 0)
        whole = ((totals + self.tensors[key + ".offset"] << left) + (1 << right >> 1)) >> right
        return whole.clip(rescale["low"], rescale["high"]).astype(np.float32) * np.float32(rescale["step"])


def read_tile(codes, cells, tile, layer, chip):
    """What a driver's `multiply` returns."""
    bits, dac, adc, encoding = layer["input_bits"], chip["dac"], chip["adc"], chip["encoding"]
    complement = layer["signed"] and encoding["inputs"] == "twos-complement"
    sizes, signs = (codes % 2 ** (bits - 1), 1) if complement else (np.abs(codes), np.sign(codes))
    digits = {
        2**shift: sizes >> shift & 2 ** dac["bits"] - 1 for shift in range(0, bits - layer["signed"], dac["bits"])
    }
    if complement:
        digits[-(2 ** (bits - 1))] = codes < 0
    sums = {}
    for place, digit in digits.items():
        pulses = signs * np.minimum(digit * tile["dac_level"], dac["max_pulse"] or 2**15)
        sums[place] = (pulses.astype(float) @ cells.astype(float)).astype(np.int64) * tile["copies"]
    if encoding["conversion"] == "once":
        sums = {1: sum(place * partial for place, partial in sums.items())}
    total = 0
    for pulse, (place, partial) in enumerate(sums.items()):
        level = tile["adc_levels"][pulse] if tile["shift_add"] else np.array(tile["adc_levels"] or tile["adc_level"])
        analog = partial.astype(np.float32) * np.float32(level / adc["divisor"])
        total = total + convert(analog, adc) * (tile["shift_add"][pulse] if tile["shift_add"] else place)
    gain = tile["dac_level"] * tile["copies"] * tile["adc_level"] / adc["divisor"]
    share = codes.sum(1, keepdims=True).astype(np.float32) * np.float32(tile["zero"] * gain)
    return total - np.rint(share).astype(np.int64)


def convert(analog, adc):
    if adc["thresholds"]:
        return np.array(adc["values"])[(analog[..., None] >= np.float32(adc["thresholds"])).sum(-1)]
    lowest = -(2 ** (adc["bits"] - 1)) if adc["signed"] else 0
    return np.rint(analog).clip(lowest, lowest + 2 ** adc["bits"] - 1).astype(np.int64)


def output_sizes(space, window, ceil_mode=False):
    sizes = []
    for axis, size in enumerate(space):
        taps, stride, gap, padding = (window[name][axis] for name in ("kernel", "stride", "dilation", "padding"))
        room = size + 2 * padding - gap * (taps - 1) - 1
        sizes.append(
            min(math.ceil(room / stride), (size + padding - 1) // stride) + 1 if ceil_mode else room // stride + 1
        )
    return sizes


def windows(x, window, counts, filling):
    """From [..., *place, channel] to [..., *position, tap, channel], with `filling` wherever the input ends."""
    rank = len(counts)
    reaches = np.multiply(counts, window["stride"]) + np.multiply(window["kernel"], window["dilation"])
    margins = [(padding, int(reach)) for padding, reach in zip(window["padding"], reaches, strict=True)]
    x = np.pad(x, [(0, 0)] * (x.ndim - 1 - rank) + margins + [(0, 0)], constant_values=filling)
    taps = []
    for tap in np.ndindex(*window["kernel"]):
        axes = zip(tap, window["dilation"], window["stride"], counts, strict=True)
        taps.append(x[..., *(slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in axes), :])
    return np.stack(taps, -2)


def pooling_window(rank, *sizes):
    kernel, stride, padding, dilation = (list(np.resize(size, rank)) if np.size(size) else None for size in sizes)
    return {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}


def max_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode):
    window = pooling_window(rank, kernel_size, stride, padding, dilation)
    return windows(x[..., None], window, output_sizes(x.shape[-rank:], window, ceil_mode), -np.inf).max((-2, -1))


def average(
    x, form, multiplier_bits, fraction_bits, axes, keepdim, size, stride, padding, ceil_mode, count_padding, key
):
    total, count = np.rint(x * 2.0**fraction_bits).astype(np.int64), np.ones((), np.int64)
    if form == "mean":
        total, count = total.sum(tuple(axes), keepdims=keepdim), count * math.prod(x.shape[axis] for axis in axes)
    for index, extent in enumerate(size):
        axis = x.ndim - len(size) + index
        length = x.shape[axis]
        if form == "adaptive":
            spans = [(at * length // extent, math.ceil((at + 1) * length / extent)) for at in range(extent)]
        else:
            window = pooling_window(1, extent, stride[index], padding[index], 1)
            starts = np.arange(output_sizes([length], window, ceil_mode)[0]) * stride[index] - padding[index]
            spans = [(start, min(start + extent, length + padding[index])) for start in starts]
        inside = [range(max(start, 0), min(end, length)) for start, end in spans]
        total = np.stack([total.take(places, axis).sum(axis) for places in inside], axis)
        count = count[..., None] * ([end - start for start, end in spans] if count_padding else list(map(len, inside)))
    shift = np.ceil(np.log2(count)).astype(np.int64) + multiplier_bits - 2
    multiplier = ((2 << shift) + count) // (2 * count)
    return ((total * multiplier + (1 << shift >> 1)) >> shift).astype(np.float32) * np.float32(2.0**-fraction_bits)


def quantize(x, factors, step, low, high, binary, key):
    x = x if factors is None else x * factors
    codes = np.where(x < 0, -1, 1) if binary else np.rint(x / np.float32(step)).clip(low, high)
    return codes.astype(np.float32) * np.float32(step)


def pad(x, margins, mode="constant", value=None):
    pairs = [(0, 0)] * (x.ndim - len(margins) // 2) + np.reshape(margins, (-1, 2))[::-1].tolist()
    x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]
    mode, pairs = {"replicate": "edge", "circular": "wrap"}.get(mode, mode), np.maximum(pairs, 0)
    return np.pad(x, pairs, constant_values=value or 0) if mode == "constant" else np.pad(x, pairs, mode)


def spread(x, stride, margins, key):
    leading = x.ndim - len(stride)
    result = np.zeros(x.shape[:leading] + tuple(np.multiply(x.shape[leading:], stride)), x.dtype)
    result[..., *(slice(None, None, step) for step in stride)] = x
    return pad(result, margins)


def pixel_shuffle(x, factor):
    samples, _, height, width = x.shape
    x = x.reshape(samples, -1, factor, factor, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(samples, -1, height * factor, width * factor)


HOST = {
    "aten.add": lambda x, other, alpha: x + other * np.float32(alpha),
    "aten.sub": lambda x, other, alpha: x - other * np.float32(alpha),
    "aten.relu": lambda x: np.maximum(x, 0),
    "aten.relu6": lambda x: x.clip(0, 6),
    "aten.hardtanh": np.clip,
    "aten.max_pool1d": lambda *arguments: max_pool(1, *arguments),
    "aten.max_pool2d": lambda *arguments: max_pool(2, *arguments),
    "aten.max_pool3d": lambda *arguments: max_pool(3, *arguments),
    "aten.cat": np.concatenate,
    "aten.pad": pad,
    "aten.slice": lambda x, axis, start, end, step: x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)],
    "aten.flatten": lambda x, first, last: x.reshape(*x.shape[:first], -1, *x.shape[last % x.ndim + 1 :]),
    "aten.reshape": np.reshape,
    "aten.permute": np.transpose,
    "aten.transpose": np.swapaxes,
    "aten.pixel_shuffle": pixel_shuffle,
    "aten.clone": lambda x, memory_format: x,
    "aten.sym_size": lambda x, axis: x.shape[axis],
}

if __name__ == "__main__":
    build, source, destination = sys.argv[1:]
    np.save(destination, Interpreter(build).run(np.load(source))[0])
