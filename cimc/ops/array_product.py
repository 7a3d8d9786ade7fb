"""Runs an array layer's product: draws or recalls its chip, and calls the kernel that suits the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cimc.kernels import product
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches
from cimc.kernels.programming import programmed
from cimc.kernels.tiling import diagonal, weights_of
from cimc.ops import gpu_product
from cimc.ops.gains import Gains
from cimc.ops.proxy import ChipProduct, GainResiduals, Residuals, unclamped_share
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale, with_gradient
from cimc.ops.rounding import byte_codes

if TYPE_CHECKING:
    from cimc.ops.array_layer import ArrayLayer


@dataclass
class Programmed:
    arrays: Arrays  # as one position sees them; without errors where there are `replicas`
    integers: IntegerRescale | None = None  # folded when eval mode first needs them
    # On a chip, a layer with replicas or several positions a read has other errors in each: its tiles as they stand.
    replicas: list[Arrays] = field(default_factory=list)


def input_for_arrays(quantizer: Quantizer, x: Tensor) -> Tensor:
    """What a quantizer gives layers that take codes too: those, as bytes, where nobody could tell the difference."""
    watched = quantizer._forward_hooks or quantizer._forward_pre_hooks or quantizer.training
    if watched or quantizer.is_binary or not quantizer.rounds or quantizer.bits > 8 or not x.is_cpu:
        return quantizer(x)
    codes = byte_codes(quantizer.scaled(x.float()), quantizer.step(), *quantizer.codes)
    return quantizer(x) if codes is None else codes


def rescaled(layer: "ArrayLayer", rescale: Rescale, x: Tensor, as_codes: bool) -> Tensor:
    """The exact result of the integer rescale: in real units or, with `as_codes` and on the CPU, as its codes."""
    chip, noise = _as_programmed(layer)
    chip.integers = chip.integers or layer.integers()
    step = 0 if as_codes and x.is_cpu else rescale.step()
    if chip.replicas:
        integers = layer.shifts.rescale(chip.integers)
        return _in_turns(layer, chip, x, partial(product.rescaled, rescale=integers, noise=noise, step=step))
    if on_gpu := _on_gpu(layer, x):
        return on_gpu.adopt(chip.arrays, noise).rescaled(chip.integers) * rescale.step()
    patches = layer.patches(x)
    rows = product.rescaled(chip.arrays, patches, chip.integers, noise, torch.get_num_threads(), step)
    return _as_output(layer, rows, patches, x.device)


def _in_turns(layer: "ArrayLayer", chip: Programmed, x: Tensor, kernel: Callable[..., np.ndarray]) -> Tensor:
    """The layer's output, where its replicas take turns at the reads."""
    codes, zero_points = layer.input_codes(x)
    patches, count = layer.shifts.patches(codes, zero_points), len(chip.replicas)
    parts = [
        kernel(arrays, patches.sample(np.arange(first, len(patches.bases), count)), threads=torch.get_num_threads())
        for first, arrays in enumerate(chip.replicas)
    ]
    rows = np.empty((len(patches.bases), parts[0].shape[1]), parts[0].dtype)
    for first, part in enumerate(parts):
        rows[first::count] = part
    return torch.from_numpy(np.moveaxis(layer.shifts.outputs(rows, codes.shape), -1, layer.channel_axis)).to(x.device)


def with_gradients(layer: "ArrayLayer", gains: Gains, x: Tensor, filters: Tensor) -> Tensor:
    """The chip's product of `x` and the quantized `filters`, plus the bias, in real units and with proxy gradients."""
    if layer.training:
        gains.keep_in_range()
    compute, errors, residuals = _on_chip(layer, x, filters)
    held = filters
    bias: Tensor | None = layer.bias
    if errors is not None:  # a cell's error scales with the step, so the step's gradient feels it
        held = torch.addcmul(filters, errors, layer.weight_quantizer.step_for(filters))
    if (zero_points := layer.zero_points()) is not None:
        # The product's gradient is that of the whole input, and the cells' errors do not meet these centres.
        centres = zero_points * layer.source.step().detach()
        share = with_gradient(
            layer.times_constant(filters.detach(), centres), layer.times_constant(filters - held, centres)
        )
        bias = share if bias is None else bias + share
    trained = gains.log_dac.requires_grad or gains.log_adc.requires_grad
    sampled = residuals() if trained and torch.is_grad_enabled() else None
    forward = partial(compute, layer.mode.sees_clamping and torch.is_grad_enabled())
    value = ChipProduct.apply(
        x, held, gains.log_dac, gains.log_adc, forward, layer.product_gradients, sampled, layer.channel_axis
    )
    return value if bias is None else value + layer.per_channel(bias)


def _on_chip(
    layer: "ArrayLayer", x: Tensor, filters: Tensor
) -> tuple[Callable[[bool], tuple[Tensor, Tensor | None]], Tensor | None, Callable[[], Residuals]]:
    """What computes the product; the cells' errors, where gradients need them; and what samples the residuals."""
    on_gpu, mode = _on_gpu(layer, x), layer.mode
    fresh_chip = layer.training and not mode.chip
    if on_gpu and fresh_chip:
        return on_gpu.weighted, on_gpu.program(filters, mode.noise_share), lambda: on_gpu
    # Seeded from torch, so that torch.manual_seed governs the noise.
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if layer.training else 0)
    if fresh_chip:  # one draw serves all replicas and positions, as each output meets the same distribution
        codes = layer.weight_codes()
        arrays = programmed(layer.arrays(codes), layer.rows, rng, mode.noise_share)
        noise = ReadNoise.drawn(layer.target, rng, mode.noise_share)
    else:
        chip, noise = _as_programmed(layer)
        arrays, codes = chip.arrays, None
        if chip.replicas:
            units = layer.units(arrays.tiles).astype(np.float32)
            kernel = partial(product.weighted, factors=layer.shifts.by_column(units), noise=noise)
            residuals = partial(GainResiduals, arrays, layer.patches(x), noise, units, rng)
            return lambda _: (_in_turns(layer, chip, x, kernel), None), None, residuals
    errors = _cell_errors(layer, arrays, codes).to(x.device) if torch.is_grad_enabled() else None
    if on_gpu:
        return on_gpu.adopt(arrays, noise).weighted, errors, lambda: on_gpu
    patches = layer.patches(x)
    units = layer.units(arrays.tiles).astype(np.float32)

    def compute(sees_clamping: bool) -> tuple[Tensor, Tensor | None]:
        clamped = np.zeros((len(patches.bases), layer.columns), np.float32) if sees_clamping else None
        rows = product.weighted(arrays, patches, units, noise, torch.get_num_threads(), clamped)
        value, conversions = _as_output(layer, rows, patches, x.device), len(arrays.places) * arrays.parts
        if clamped is None:
            return value, None
        return value, unclamped_share(_as_output(layer, clamped, patches, x.device), conversions)

    return compute, errors, lambda: GainResiduals(arrays, patches, noise, units, rng)


def _on_gpu(layer: "ArrayLayer", x: Tensor) -> gpu_product.Product | None:
    if not (layer.gains and layer.tile_map and gpu_product.takes(layer.target, layer.drive[0], x.device)):
        return None
    layer.check_input(x)
    return gpu_product.Product(
        x.float(),
        layer.source,
        layer.weight_quantizer,
        layer.gains,
        layer.window,
        layer.tile_map.blocks,
        layer.rows,
        layer.zero_points(),
    )


def _as_programmed(layer: "ArrayLayer") -> tuple[Programmed, ReadNoise]:
    """The layer's tiles on its mode's chip or, where there is none, without noise."""
    if (chip := layer.mode.chip) is None:
        return layer.programmed.get(lambda: Programmed(layer.arrays().compact()), layer), product.QUIET

    def program() -> Programmed:
        rng = np.random.default_rng([*chip.seed, 0])
        arrays, shifts = layer.arrays(), layer.shifts
        if layer.replicas == shifts.count == 1:
            return Programmed(programmed(arrays, layer.rows, rng, chip.share, chip.age).compact())
        large, rows = shifts.arrays(arrays, layer.rows), shifts.rows(layer.rows)
        replicas = [programmed(large, rows, rng, chip.share, chip.age, shifts) for _ in range(layer.replicas)]
        return Programmed(arrays, replicas=[replica.compact() for replica in replicas])

    noise = ReadNoise.drawn(layer.target, chip.reads, chip.share)
    return layer.programmed.get(program, layer, chip.seed, chip.share, chip.age), noise


def _cell_errors(layer: "ArrayLayer", arrays: Arrays, codes: np.ndarray | None) -> Tensor:
    """How far the weights that the cells hold are from their codes, shaped as filters."""
    errors = torch.from_numpy(layer.weight_codes() if codes is None else codes).float().neg_()
    for index, (tile, cells) in enumerate(zip(arrays.tiles, arrays.cells, strict=True)):
        place = 2 ** (tile.cell * layer.target.cell.bits)
        part = errors[weights_of(tile.block, layer.rows)]
        factor = place * float(arrays.peripheries[index].compensation if arrays.peripheries else 1) / arrays.steps
        part.add_(torch.from_numpy(diagonal(cells, -(-tile.block.rows // layer.rows))), alpha=factor)
        if tile.zero:
            part.sub_(place * tile.zero)
    return errors.view(layer.columns, *layer.window.kernel, -1).movedim(-1, 1)


def _as_output(layer: "ArrayLayer", rows: np.ndarray, patches: Patches, device: torch.device) -> Tensor:
    # Axes move in NumPy: autograd forbids in-place changes to a view that a Function made.
    output = rows.reshape(*patches.shape, layer.columns)
    return torch.from_numpy(np.moveaxis(output, -1, layer.channel_axis) if layer.rank else output).to(device)
