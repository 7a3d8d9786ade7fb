"""What a backend is."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cimc.errors import CimcError, first_line
from cimc.hardware.target import AnalogTarget, Target

if TYPE_CHECKING:
    from cimc.ir.model import CompiledModel
    from cimc.ops.layer import Layer
    from cimc.pipeline.passes import Pass, Pipeline
    from cimc.runtime import Device


@dataclass(frozen=True)
class Backend:
    """An analog chip of the standard kind. Subclass it to change any step.

    An entry point in the group `cimc.backends` names a function that returns one.
    """

    target: Target
    name: str = ""  # of the entry point; the registry fills it in

    def refusal(self, layer: Layer) -> str | None:
        """Why the chip cannot take a layer, or None where it can."""
        return None

    def passes(self, standard: Pipeline) -> list[Pass]:
        """The passes to run, given the standard ones with the user's options: `standard.after(NAME, MyPass())`."""
        return standard

    def emit(self, model: CompiledModel, folder: Path) -> None:
        """Write the deployment files into an empty folder. The model is in eval mode."""
        from cimc.emit.onnx_custom import custom_op_model
        from cimc.emit.program import program_of, write_mapping_table
        from cimc.runtime.onnx_file import write_model
        from cimc.runtime.vectors import write_vectors

        program = program_of(model)
        program.write(folder)
        write_vectors(program, folder)
        write_mapping_table(program.plan, folder / "mapping.csv")
        write_model(custom_op_model(model), folder)

    def device(self, seed: int | None) -> Device | None:
        """The chip's driver, or None for the simulator. A seed asks for one noisy chip, and None for an ideal one."""
        return None

    def analog_target(self) -> AnalogTarget:
        """`target`, for work that needs arrays."""
        if not isinstance(self.target, AnalogTarget):
            raise CimcError(f"{self.target.name} has no arrays", "give an analog target")
        return self.target

    def opened(self, seed: int | None) -> Device | None:
        """`device`, with a short error where the driver does not start."""
        try:
            return self.device(seed)
        except CimcError:
            raise
        except Exception as error:  # a driver may raise anything
            raise CimcError(
                f"the driver of {self.target.name} did not start: {first_line(error)}", "check the board and its link"
            ) from error
