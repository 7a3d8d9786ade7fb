"""Where a compiled model came from."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputStatistics
from cimc.settings import Record

Calibration = Literal["data", "sample", "batchnorm", "normal"]


class StoredPass(Record):
    name: str
    class_name: str = ""
    options: dict[str, Any] | None  # None where they are not known, or not JSON


class StoredPipeline(Record):
    """All that it takes to compile the float model again."""

    passes: tuple[StoredPass, ...] = ()
    seed: int = 0
    refused: dict[str, str] = Field(default_factory=dict)  # the layers that the backend refused, with its reasons


class Provenance(BaseModel):
    """Where a compiled model came from, and what it knows of its inputs."""

    model_config = ConfigDict(extra="forbid")

    name: str = "model"
    backend: str
    calibration: Calibration = "data"
    guessed_scales: dict[str, float] = {}  # the root mean square of each float input, while calibration is a guess
    input_statistics: dict[str, InputStatistics] = {}  # of each float input, in the real data of its calibration
    preprocessing: Preprocessing = Preprocessing()
    pipeline: StoredPipeline = StoredPipeline()
    passes: dict[str, str] = {}  # those that ran, each with the IR that it left
    diagnosis: list[dict[str, Any]] = []  # on the data of the last calibration or training
    findings: dict[str, dict[str, Any]] = {}  # of the compile: what the search bought, and the distance from float
    trained: bool = False
    per_chip: bool = False  # tuned on the measured outputs of one chip, so its scores hold for that one
    # The names of the weights that it descends from, oldest first. A build's own weights are the last.
    lineage: list[str] = []
    notes: list[str] = []
