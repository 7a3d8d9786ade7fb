"""An integer processor: quantizers without arrays."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from cimc.backends.analog import builtin_target
from cimc.backends.base import Backend
from cimc.errors import CimcError

if TYPE_CHECKING:
    from cimc.ir.model import CompiledModel
    from cimc.pipeline.passes import Pass, Pipeline


class DigitalBackend(Backend):
    def passes(self, standard: Pipeline) -> list[Pass]:
        from cimc.ir.graph import Stage
        from cimc.passes.calibrate.refine import Refine, RefineDigital
        from cimc.passes.plan.budget import Budget
        from cimc.pipeline.passes import Pipeline

        if any(isinstance(step, Budget) and step.limits for step in standard):
            raise CimcError(f"{self.target.name} has no arrays, and so no budget", "choose its widths with --layers")
        steps = (RefineDigital() if isinstance(step, Refine) else step for step in standard)
        return Pipeline(step for step in steps if step.leaves <= Stage.QUANTIZED and step.name not in ("fit", "budget"))

    def emit(self, model: CompiledModel, folder: Path) -> None:
        from cimc.emit.onnx_qdq import qdq_model
        from cimc.runtime.onnx_file import write_model

        write_model(qdq_model(model), folder)


def digital() -> Backend:
    return DigitalBackend(builtin_target("digital"))
