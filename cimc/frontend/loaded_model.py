"""What a MODEL argument yields."""

from dataclasses import dataclass, field

from torch import nn

from cimc.data.dataset import Dataset
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec


@dataclass
class LoadedModel:
    module: nn.Module
    name: str  # for the default build folder
    inputs: tuple[InputSpec, ...] | None = None  # None where the file does not say
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    sample: Dataset | None = None  # real inputs to calibrate on
