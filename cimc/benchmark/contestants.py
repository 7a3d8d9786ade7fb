"""What is timed against what, in a forward pass and in a training step."""

import copy
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cimc.api import builds, engines
from cimc.benchmark.torch_loop import torch_loop
from cimc.errors import CimcError
from cimc.ir.model import CompiledModel
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.devices import narrow_gradients
from cimc.ops.execution import Chip

Work = Callable[[], Any]


@torch.no_grad()
def forwards(model: CompiledModel, module: nn.Module, x: Tensor, folder: Path) -> dict[str, Work]:
    layer = next(model.graph.every(ArrayLayer), None)
    if layer is None:
        raise CimcError(f"{model.graph.target.name} has no arrays", "give an analog target")
    loop, arrays = torch_loop(layer, x), layer.arrays()
    if not torch.equal(layer.accumulated(layer.source(x)).movedim(layer.channel_axis, -1).flatten(0, -2), loop()):
        raise CimcError("the kernel and the torch loop differ", "this is a fault in cimc: please report it")
    builds.export(model, folder)
    with engines.engine(model, "onnx", folder) as in_onnx:
        if not torch.equal(in_onnx((x,))[0], model(x).cpu()):
            raise CimcError("the kernel and model.onnx differ", "this is a fault in cimc: please report it")
    # On a GPU, torch._int_mm takes more than 16 rows and multiples of 8.
    rows, columns = (-(-size // 8) * 8 for size in (layer.rows, layer.columns))
    left = torch.ones(max(len(loop()), 17 * x.is_cuda), rows, dtype=torch.int8, device=x.device)
    right = torch.ones(columns, rows, dtype=torch.int8, device=x.device).T
    products = len(arrays.places) * (arrays.tiles[-1].cell + 1)
    works: dict[str, Work] = {
        "cimc": lambda: model(x),
        "cimc, noisy": _on_a_chip(model, x),
        "float": lambda: module(x),
        "floor": lambda: [torch._int_mm(left, right).shape for _ in range(products)],
        "torch loop": loop,
        "onnx": lambda: in_onnx((x,)),
    }
    if layer.window.groups == 1 and (rival := _in_aihwkit(module, model)):
        works["aihwkit-lightning"] = lambda: rival(x)
    return {name: torch.no_grad()(work) for name, work in works.items()}


def _on_a_chip(model: CompiledModel, x: Tensor) -> Work:
    twin = copy.deepcopy(model).eval()
    twin.graph.set_mode(chip=Chip((0,)))
    return torch.no_grad()(lambda: twin(x))


def steps(model: CompiledModel, module: nn.Module, x: Tensor) -> dict[str, Work]:
    """Forward, backward and an SGD update. `cimc` narrows its gradients' products where `cimc train` would."""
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
        "float": step(module),
        "float, autocast": step(module, True),
    }
    if rival := _in_aihwkit(module, model):
        works["aihwkit-lightning"] = step(rival)
    return works | {
        "cimc, noisy inference": _on_a_chip(model, x),
        "float inference": torch.no_grad()(lambda: module(x)),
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
