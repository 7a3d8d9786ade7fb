"""Replays a program's schedule tick by tick, with no part of cimc's cost model. It knows convolutional networks.

A value is a grid of flags, one for each sample and position, which say whether it is there yet.
"""

import math

import numpy as np


def replayed(program, samples):
    """When each of that many samples, which all wait at the start, has its outputs; in ns."""
    operations, chip = program["operations"], program["target"]
    shapes = {operation["name"]: tuple(operation["shape"][2:]) for operation in operations if operation["shape"]}
    ready = {name: np.zeros((samples, *shape), bool) for name, shape in shapes.items()}
    layers = {
        operation["name"]: _Layer(program, operation["arguments"]["key"], shapes[operation["name"]], samples)
        for operation in operations
        if operation["op"] == "array_layer"
    }
    finished, tick = [], 0
    while len(finished) < samples:
        for operation in (operation for operation in operations if operation["shape"]):
            name, inputs = operation["name"], [ready[each] for each in operation["inputs"] if each in ready]
            if name in layers:
                layers[name].advance(tick, inputs[0], ready[name])
            elif operation["op"] == "aten.max_pool2d":
                (height, width), (rows, columns) = operation["arguments"]["kernel_size"], shapes[name]
                windows = inputs[0][:, : rows * height, : columns * width].reshape(
                    samples, rows, height, columns, width
                )
                ready[name] = windows.all((2, 4))
            elif all(each.shape == ready[name].shape for each in inputs):
                ready[name] = np.all([np.ones_like(ready[name]), *inputs], 0)
            else:
                ready[name].T[:] = np.all([each.reshape(samples, -1).all(1) for each in inputs], 0)
        while len(finished) < samples and all(ready[name][len(finished)].all() for name in program["results"]):
            finished.append(tick * chip["cost"]["pulse_ns"])
        tick += 1
    return finished


class _Layer:
    def __init__(self, program, key, shape, samples):
        self.layer, chip = program["layers"][key], program["target"]
        pulses = math.ceil((self.layer["input_bits"] - self.layer["signed"]) / chip["dac"]["bits"])
        rounds = [
            sum(min(tile["columns"], chip["adc"]["columns"]) for tile in array["tiles"] if tile["layer"] == key)
            for array in program["arrays"]
        ]
        self.ticks = pulses * max(rounds)
        counts = [math.ceil(size / count) for size, count in zip(shape, self.layer["positions"], strict=True)]
        reads, replicas = list(np.ndindex(samples, *counts)), self.layer["replicas"]
        self.queues = [reads[replica::replicas] for replica in range(replicas)]
        self.ends = [None] * replicas

    def advance(self, tick, inputs, outputs):
        window = self.layer["read_window"]
        for replica, queue in enumerate(self.queues):
            if self.ends[replica] == tick:
                sample, *place = queue.pop(0)
                given = (
                    slice(at * count, (at + 1) * count)
                    for at, count in zip(place, self.layer["positions"], strict=True)
                )
                outputs[sample, *given], self.ends[replica] = True, None
            if queue and self.ends[replica] is None:
                sample, *place = queue[0]
                starts = [at * window["stride"][axis] - window["padding"][axis] for axis, at in enumerate(place)]
                ends = [
                    start + (window["kernel"][axis] - 1) * window["dilation"][axis] + 1
                    for axis, start in enumerate(starts)
                ]
                if inputs[sample, *(slice(max(start, 0), end) for start, end in zip(starts, ends, strict=True))].all():
                    self.ends[replica] = tick + self.ticks
