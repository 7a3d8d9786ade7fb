"""`cimc bench`: cimc beside the float layer, the floor, a plain torch loop and aihwkit-lightning, in one run."""

import copy
import importlib.util
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from cimc import builds, compiler, engines
from cimc.backends import find_backend
from cimc.backends.registry import TargetLike
from cimc.errors import CimcError, suggest
from cimc.ir.model import CompiledModel, programmed
from cimc.kernels.library import current_path
from cimc.kernels.pulses import pulse_table
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.devices import available_device, narrow_gradients
from cimc.ops.randomness import own_randomness
from cimc.progress import Track, silently
from cimc.zoo import ASSETS
from cimc.zoo.networks import ResNet20

# A layer and its input's shape. Inputs have the target's low width, and no sign.
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "thin": (lambda: nn.Conv2d(16, 16, 3, padding=1, bias=False), (32, 16, 32, 32)),
    "depthwise": (lambda: nn.Conv2d(96, 96, 3, padding=1, groups=96, bias=False), (16, 96, 16, 16)),
    "wide": (lambda: nn.Conv2d(256, 256, 3, padding=1, bias=False), (16, 256, 14, 14)),
    "transformer": (lambda: nn.Linear(768, 3072, bias=False), (1024, 768)),
    "single": (lambda: nn.Linear(768, 3072, bias=False), (1, 768)),
}
STEPS = {"transformer-step": LAYERS["transformer"], "resnet20-step": (ResNet20, (128, 3, 32, 32))}
Work = Callable[[], Any]


def bench(
    target: TargetLike = "chipA",
    cases: Sequence[str] = (),
    device: str = "cpu",
    repeats: int = 7,
    track: Track = silently,
) -> dict[str, Any]:
    """The seconds of each contestant in each case: the least of `repeats` turns, which they take in rotation."""
    known, place, found = LAYERS | STEPS, available_device(device), {}
    for name in set(cases) - known.keys():
        raise CimcError(f"there is no case {name}", suggest(name, known))
    for name in track(cases or list(known), "cases", len(cases or known)):
        with own_randomness(0), tempfile.TemporaryDirectory() as folder:
            module, x = known[name][0]().eval(), torch.randn(known[name][1])
            x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
            model, x = _compiled(module, x, target)
            model, module, x = model.to(place), module.to(place), x.to(place)
            works = _steps(model, module, x) if name in STEPS else _forwards(model, module, x, Path(folder))
            found[name] = _timed(works, repeats, place)
    return {"device": str(place), "kernel": current_path(), "threads": torch.get_num_threads(), "seconds": found}


def torch_loop(layer: ArrayLayer, x: Tensor) -> Work:
    """The layer's arithmetic as plain torch operators, pulse by pulse and tile by tile: [position, column]."""
    arrays = layer.arrays()
    window = layer.window
    adc = layer.target.adc
    source = layer.source
    if any(tile.zero for tile in arrays.tiles):
        raise CimcError("the torch loop has no offset-coded cells", "benchmark a target with differential ones")
    units = torch.from_numpy(layer.units(arrays.tiles)).float().to(x.device)
    cells = [torch.tensor(each.T).float().to(x.device) for each in arrays.cells]
    tables = [
        torch.tensor(pulse_table(layer.target, source.bits, source.signed, each.dac_level)).float().to(x.device)
        for each in arrays.tiles
    ]

    def run() -> Tensor:
        codes = (x / source.step()).round().clamp(*source.codes)
        if layer.rank:
            codes = functional.unfold(codes, window.kernel, window.dilation, window.padding, window.stride)
            codes = (
                codes.unflatten(1, (window.groups, x.shape[1] // window.groups, -1))
                .permute(0, 4, 1, 3, 2)
                .flatten(2)
                .flatten(0, 1)
            )
        codes, out = codes.long(), x.new_zeros(len(codes), layer.columns)
        for tile, matrix, table in zip(arrays.tiles, cells, tables, strict=True):
            acc = torch.zeros((), device=x.device)
            for place, pulses in zip(arrays.places, table, strict=True):
                sums = pulses[codes[:, tile.row_slice]] @ matrix * tile.copies
                acc = acc + (sums * (tile.adc_level / adc.divisor)).round().clamp(*adc.codes) * place
            out[:, tile.column_slice] += (
                acc * 2 ** (tile.cell * layer.target.cell.bits) * units[tile.part, tile.column_slice]
            )
        return out

    return run


def _compiled(module: nn.Module, x: Tensor, target: TargetLike) -> tuple[CompiledModel, Tensor]:
    if isinstance(module, ResNet20):
        module.load_state_dict(load_file(ASSETS / "resnet20.safetensors"))
        return compiler.compile(module.to(memory_format=torch.channels_last), target, data=[x]), x  # type: ignore[call-overload]
    precision, x = find_backend(target).target.precision, x.relu()
    widths = {"*": {"input_bits": precision.input_bits.low, "weight_bits": precision.weight_bits.low}}
    return compiler.compile(module, target, data=[x], layers=widths, reconstruct=False, smooth=False), x


@torch.no_grad()
def _forwards(model: CompiledModel, module: nn.Module, x: Tensor, folder: Path) -> dict[str, Work]:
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
    with programmed(twin):
        chips = [(layer, layer.chip) for layer in twin.graph.every(ArrayLayer)]
    for layer, chip in chips:
        layer.chip = chip
    return torch.no_grad()(lambda: twin(x))


def _steps(model: CompiledModel, module: nn.Module, x: Tensor) -> dict[str, Work]:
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


def _timed(works: dict[str, Work], repeats: int, device: torch.device) -> dict[str, float]:
    best = dict.fromkeys(works, float("inf"))
    for _ in range(repeats + 1):  # the first turn fills caches, and so is never the least
        for name, work in works.items():
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            best[name] = min(best[name], time.perf_counter() - start)
    return best
