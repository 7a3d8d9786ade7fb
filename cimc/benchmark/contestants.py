"""What is timed against what, in a forward pass and in a training step."""

import copy
import importlib.util
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cimc.api import builds
from cimc.benchmark.floor import fastest_product, session_of
from cimc.benchmark.torch_loop import torch_loop
from cimc.errors import CimcError
from cimc.ir.model import CompiledModel
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.devices import narrow_gradients
from cimc.ops.execution import Chip
from cimc.runtime.onnx_file import read_model

Work = Callable[[], Any]


class Mappings(NamedTuple):
    """One model, compiled twice. The peers have nothing like column copies, so they are compared with `plain`."""

    plain: CompiledModel
    default: CompiledModel


@torch.no_grad()
def forwards(mappings: Mappings, module: nn.Module, x: Tensor, folder: Path) -> dict[str, Work]:
    """The forward pass of a lone layer. The torch loop and model.onnx must first give the kernel's bits."""
    model = mappings.plain
    layer = next(model.graph.every(ArrayLayer))
    loop, arrays = torch_loop(layer, x), layer.arrays()
    looped = loop()
    if not torch.equal(layer.accumulated(layer.source(x)).movedim(layer.channel_axis, -1).flatten(0, -2), looped):
        raise CimcError("the kernel and the torch loop differ", "this is a fault in cimc: please report it")
    builds.export(model, folder)
    session, feed = session_of(read_model(folder)), {model.signature.inputs[0].name: x.cpu().contiguous().numpy()}
    if not np.array_equal(session.run(None, feed)[0], model(x).cpu().numpy()):
        raise CimcError("the kernel and model.onnx differ", "this is a fault in cimc: please report it")
    int8_product = fastest_product(len(looped), layer.rows, layer.columns, x.device)
    products = len(arrays.places) * (arrays.tiles[-1].cell + 1)
    works: dict[str, Work] = {
        "floor": lambda: deque((int8_product() for _ in range(products)), maxlen=0),
        "torch loop": loop,
        "onnx": lambda: session.run(None, feed),
    }
    if layer.window.groups == 1 and (rival := _in_aihwkit(module, model)):
        works["aihwkit-lightning"] = lambda: rival(x)
    return inferences(mappings, module, x) | {name: torch.no_grad()(work) for name, work in works.items()}


def inferences(mappings: Mappings, module: nn.Module, x: Tensor) -> dict[str, Work]:
    """The forward pass of any model."""
    return {
        "cimc": _inference(mappings.plain, x),
        "cimc, noisy": _on_a_chip(mappings.plain, x),
        "cimc, default mapping": _inference(mappings.default, x),
        "float": _inference(module, x),
    }


def _inference(module: nn.Module, x: Tensor) -> Work:
    return torch.no_grad()(lambda: module(x))


def _on_a_chip(model: CompiledModel, x: Tensor) -> Work:
    twin = copy.deepcopy(model).eval()
    twin.graph.set_mode(chip=Chip((0,)))
    return _inference(twin, x)


def steps(mappings: Mappings, module: nn.Module, x: Tensor) -> dict[str, Work]:
    """Forward, backward and an SGD update. `cimc` narrows its gradients' products where `cimc train` would."""
    model = mappings.plain
    x = x.requires_grad_(x.ndim == 2)  # a lone layer stands for one inside a network

    def step(original: nn.Module, narrow: bool = False) -> Work:
        network = copy.deepcopy(original).train()
        optimizer = torch.optim.SGD(network.parameters(), 1e-6)

        def run() -> None:
            with narrow_gradients(x.device, "auto") if narrow else nullcontext():
                output = network(x)
            output.backward(output.detach())
            optimizer.step()
            optimizer.zero_grad()

        return run

    works = {
        "cimc": step(model, True),
        "cimc, float32": step(model),
        "cimc, default mapping": step(mappings.default, True),
        "float": step(module),
        "float, autocast": step(module, True),
    }
    if rival := _in_aihwkit(module, model):
        works["aihwkit-lightning"] = step(rival)
    return works | {
        "cimc, noisy inference": _on_a_chip(model, x),
        "the same, default mapping": _on_a_chip(mappings.default, x),
        "float inference": _inference(module, x),
    }


def _in_aihwkit(module: nn.Module, model: CompiledModel) -> nn.Module | None:
    """With the target's array height, widths and noise. It does not slice bits, so its outputs are not compared."""
    if importlib.util.find_spec("aihwkit_lightning") is None:
        return None
    from aihwkit_lightning.nn.conversion import convert_to_analog
    from aihwkit_lightning.simulator import configs

    target = model.graph.analog_target()
    config = configs.TorchInferenceRPUConfig()
    config.mapping.max_input_size = target.array.rows
    config.forward.inp_res = 2 ** (target.precision.input_bits.low or 8) - 2
    config.forward.out_res = 2**target.adc.bits - 2
    config.forward.out_bound, config.forward.out_noise = 12, 0.01
    config.modifier.noise_type = configs.WeightNoiseInjectionType.ADD_NORMAL_PER_CHANNEL
    config.modifier.std_dev = target.noise.programming
    config.clip.type, config.pre_post.input_range.enable = configs.WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL, True
    config.pre_post.input_range.init_from_data = 1
    twin: Any = nn.Sequential(copy.deepcopy(module))
    return convert_to_analog(twin.to(memory_format=torch.contiguous_format), config).eval()  # it views its weights
