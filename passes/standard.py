"""The standard passes in their order, and the options that reach them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from cimc.errors import CimcError, suggest
from cimc.ops.gain_search import GainRule
from cimc.passes.calibrate.ranges import Ranges
from cimc.passes.calibrate.reconstruct import Reconstruct
from cimc.passes.calibrate.refine import Refine
from cimc.passes.calibrate.smooth import Smooth
from cimc.passes.plan.budget import Budget
from cimc.passes.plan.fit import Fit
from cimc.passes.plan.limits import Limits
from cimc.passes.plan.overrides import rules_from, rules_in_file
from cimc.passes.plan.sensitivity import Sensitivity
from cimc.passes.plan.tile import Tile
from cimc.passes.rewrite.canonicalize import Canonicalize
from cimc.passes.rewrite.fake_quant import FakeQuant
from cimc.passes.rewrite.fold_gains import FoldGains
from cimc.passes.rewrite.lower import Lower
from cimc.pipeline.passes import Pipeline


@dataclass(frozen=True)
class PassOptions:
    weight_bits: int | None = None
    input_bits: int | None = None
    digital: str | Sequence[str] = ()
    layers: str | Path | Mapping[str, Any] | None = None
    threshold: float | None = None
    widest_last: bool = True
    quantize_outputs: bool = False
    budget: str | Sequence[str] | None = None
    copies: bool = True
    pack: bool = False
    smooth: bool = True
    reconstruct: bool = True
    quick: bool = False
    gains: GainRule = "least-error"


def standard_passes(options: PassOptions) -> Pipeline:
    if options.gains not in get_args(GainRule):
        raise CimcError(f"there is no gain rule {options.gains}", suggest(options.gains, get_args(GainRule)))
    digital = [options.digital] if isinstance(options.digital, str) else options.digital
    if isinstance(options.layers, str | Path):
        rules = rules_in_file(Path(options.layers), digital)
    else:
        rules = rules_from(options.layers or {}, digital, "layers")
    passes = Pipeline([Canonicalize()])
    passes.append(Sensitivity(options.threshold, options.input_bits, options.weight_bits, options.widest_last, rules))
    limits = Limits.parsed(options.budget)
    passes += [Fit(options.pack, limits.arrays), FakeQuant(options.quantize_outputs, options.smooth and options.copies)]
    if options.smooth:
        passes.append(Smooth())
    passes += [Budget(limits, options.copies), Ranges(options.quick)]
    if options.reconstruct:
        passes.append(Reconstruct(options.quick))
    passes += [Lower(), Tile(), FoldGains(options.gains)]
    if options.reconstruct and not options.quick:
        passes.append(Refine())
    return passes
