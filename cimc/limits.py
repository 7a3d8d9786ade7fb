"""Sizes that no real use reaches. Past them, input is refused before it takes memory."""

from dataclasses import dataclass

from cimc.errors import CimcError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    hint: str

    def check(self, size: float, subject: object) -> None:
        if size > self.most:
            raise CimcError(f"{subject} has {size:,.0f} {self.unit}, and cimc takes at most {self.most:,}", self.hint)


SETTINGS = Limit(2**24, "bytes", "check that this is the right file")
READ_WHOLE = Limit(2**35, "bytes to read at once", "check the file; large data belongs in an .npy file")
PARAMETERS = Limit(2**32, "parameters", "compile the model in parts")
INPUT = Limit(2**28, "values", "give the shape of one sample, with a batch of 1")
TILES = Limit(2**20, "tiles", "use larger arrays, or keep the layer off them with --digital")
SWEEP = Limit(2**12, "points", "vary fewer fields, or fewer values")
