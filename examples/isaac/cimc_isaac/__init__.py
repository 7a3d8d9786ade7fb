"""A backend with a pass, an emitter and a driver of its own."""

from pathlib import Path

import numpy as np

from cimc.backends import Backend, read_target


class Isaac(Backend):
    def passes(self, standard):
        from cimc_isaac.whole_cells import WholeCells

        after = [each.name for each in standard].index("sensitivity") + 1
        return [*standard[:after], WholeCells(), *standard[after:]]

    def emit(self, model, folder):
        """Besides the standard files, an image of every array with four cells to the byte."""
        from cimc.runtime import Program

        super().emit(model, folder)
        program, size = Program.read(folder), self.target.array
        image = np.zeros((len(program.plan.arrays), size.rows, size.columns), np.uint8)
        for array in program.plan.arrays:
            for tile in array.tiles:
                corner = image[array.index, tile.array_row :, tile.array_column :]
                corner[: tile.rows, : tile.columns] = program.tensors[tile.cells]
        (image.reshape(-1, 4) << np.uint8([0, 2, 4, 6])).sum(1, np.uint8).tofile(folder / "arrays.bin")

    def device(self, seed):
        from cimc_isaac.driver import Driver

        return Driver(self.target, seed)


def backend():
    return Isaac(read_target(Path(__file__).with_name("target.toml")))
