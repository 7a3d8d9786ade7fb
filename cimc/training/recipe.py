"""Training recipes. Importing this does not import torch."""

import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cimc.errors import CimcError, suggest
from cimc.hardware.target import Bits, Count, Fraction, Share
from cimc.settings import Settings, differences, merged, nested, read_toml, validated

_BUILT_IN = Path(__file__).parent / "recipes"

_DEFAULTS_OF_FORMAT_1 = {
    "stages": {"qat": 0.1},
    "bat": {"gains": "least-error", "gradient": "identity", "frozen_norms": 0.5},
    "optimizer": {"step_rate": 0.003, "gain_rate": 0.001},
    "distillation": {"blocks": 0.0},
}

Positive = Annotated[float, Field(strict=True, gt=0)]


class Stages(Settings):
    """How the steps are shared. A stage with no share is skipped."""

    float: Share = 0.0
    qat: Share | None = None  # None is no share beside BAT, and BAT's usual one where that is skipped
    map: bool = True  # calibrates the gains again before BAT
    bat: Share = 0.9

    def shares(self) -> tuple[Share, Share, Share]:
        """Of the float stage, of QAT and of BAT."""
        return self.float, (0.0 if self.bat else 0.9) if self.qat is None else self.qat, self.bat


class Optimizer(Settings):
    """Adam, with a short warm-up and then a cosine."""

    # As a share of each tensor's root mean square, so that it suits any model. It rises for weights below 4 bits.
    rate: Positive = 0.003
    float_rate: Positive = 0.05  # the same, in the float stage
    step_rate: Share = 0.001  # steps and gains are logarithms, so these two are relative as well
    gain_rate: Share = 0.01
    weight_decay: Share = 0.0


class Distillation(Settings):
    weight: Fraction = 0.9  # of the float model's outputs against the labels
    temperature: Positive = 2.0
    blocks: Share = 7.0  # what a relative change of the blocks' mismatch counts, against one of the outputs'


class Augmentation(Settings):
    """For pictures with one class each. With "auto", a change is used where the float model sees through it."""

    shift: Annotated[Share, Field(le=0.5)] | Literal["auto"] = "auto"  # the greatest, as a share of the picture's size
    flip: Annotated[bool, Field(strict=True)] | Literal["auto"] = "auto"  # left to right


class Qat(Settings):
    start_bits: Bits = 8
    ramp: Fraction = 0.5  # the share of the stage in which widths fall and noise rises; 0 starts at the plan
    momentum: Fraction = 0.9  # of the ranges' moving average


class Rgr(Settings):
    strength: Fraction = 0.3  # λ at the start; 0 is the plain straight-through estimator
    decay: Fraction = 0.8  # of λ, each epoch
    beta: Annotated[float, Field(strict=True, ge=1, le=3)] = 1.0
    alpha: Annotated[float, Field(strict=True, ge=-1, le=1)] | None = None  # a constant in place of the network
    form: Literal["residual", "curvature", "threshold"] = "residual"
    probe_every: Count = 100


class Kl(Settings):
    enabled: bool = True
    threshold: Positive = 0.1
    patience: Count = 2  # epochs in a row above the threshold


class Bat(Settings):
    copies: Count = 1  # above 1, idle arrays of the same chips go to the search, up to this many for each one
    gains: Literal["least-error", "maximum"] | None = None  # None is the rule that the model was compiled with
    gradient: Literal["identity", "clamping"] = "clamping"  # whether the backward pass sees where the ADC clamped
    frozen_norms: Fraction = 1.0  # the last share of the stage, in which BatchNorm keeps to its running statistics


class Adapters(Settings):
    """Low-rank products on the host. With them, nothing else trains, so the arrays stay as they are."""

    rank: Annotated[int, Field(strict=True, ge=0)] = 0  # 0 is none
    layers: tuple[str, ...] | str = "*"  # names or patterns
    rate: Positive = 0.02


class Recipe(Settings):
    epochs: Annotated[Positive, Field(le=1e6)] = 4.0
    batch_size: Count = 128
    seed: Annotated[int, Field(strict=True, ge=0)] = 0
    # The share of the data that only judges the run. At 0, the run is judged on samples that it trains on.
    held_out: Annotated[Share, Field(le=0.5)] = 0.1
    loss: Literal["auto", "cross-entropy", "mse", "l1"] = "auto"
    # Of the gradients' and the teacher's products; "auto" is bfloat16 where the processor has instructions for it.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    stages: Stages = Stages()
    optimizer: Optimizer = Optimizer()
    distillation: Distillation = Distillation()
    augmentation: Augmentation = Augmentation()
    qat: Qat = Qat()
    rgr: Rgr = Rgr()
    kl: Kl = Kl()
    bat: Bat = Bat()
    adapters: Adapters = Adapters()

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (any(self.stages.shares()) or self.stages.map):
            raise ValueError("every stage is skipped")
        return self

    def as_in_format_1(self) -> "Recipe":
        """What it meant to a run of that format, where a default has changed since."""
        changes: dict[str, Any] = {}
        for key, then, now in differences(_DEFAULTS_OF_FORMAT_1, Recipe().model_dump()):
            if attrgetter(key)(self) == now:
                changes = merged(changes, nested(key, then))
        return self.changed(changes | {"held_out": 0.0})

    def with_fixed_arrays(self) -> "Recipe":
        """Without all that would change the cells, the gains or the rescales."""
        stages = {"qat": 0.0, "map": False, "bat": 1.0}
        return self.changed({"stages": stages, "kl": {"enabled": False}, "bat": {"copies": 1, "frozen_norms": 1.0}})

    def changed(self, changes: Mapping[str, Any], source: str = "the options") -> "Recipe":
        return validated(Recipe, merged(self.model_dump(), dict(changes)), source)


RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def built_in_recipes() -> list[str]:
    return ["default", *sorted(path.stem for path in _BUILT_IN.glob("*.toml"))]


def find_recipe(recipe: RecipeLike) -> Recipe:
    """A built-in recipe by name, a TOML file, or a dict of the same keys. `base` names a built-in to start from."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        values, source = dict(recipe), "recipe"
    elif Path(recipe).suffix.lower() == ".toml" or (Path(recipe).is_file() and recipe not in built_in_recipes()):
        values, source = read_toml(Path(recipe)), str(recipe)
        if not values:
            raise CimcError(f"{recipe} is empty", "give it a setting, such as epochs = 4, or leave out --recipe")
    else:
        return _built_in(str(recipe))
    return _built_in(str(values.pop("base", "default"))).changed(values, source)


def _built_in(name: str) -> Recipe:
    if name.casefold() not in built_in_recipes():
        raise CimcError(f"there is no recipe {name}", f"{suggest(name, built_in_recipes())} (a TOML file works too)")
    return Recipe() if name.casefold() == "default" else find_recipe(_BUILT_IN / f"{name.casefold()}.toml")
