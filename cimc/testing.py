"""The conformance suite for backends. Subclass it in a pytest file, and name your backend:

class TestMyChip(cimc.testing.Conformance):
    target = "mychip"
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from cimc import runtime
from cimc.analysis.summaries import summary
from cimc.api import builds, compiler, engines
from cimc.backends.registry import TargetLike, backend_of, find_backend
from cimc.hardware.target import AnalogTarget
from cimc.ir.model import CompiledModel, programmed
from cimc.ops.randomness import own_randomness


class _Sample(nn.Module):
    """Signed and unsigned inputs, groups, an add, an average, and a layer with more rows than an array."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.grouped = nn.Conv2d(8, 8, 3, padding=1, groups=4)
        self.head = nn.Sequential(nn.Linear(8, rows + 3), nn.ReLU(), nn.Linear(rows + 3, 5))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head((x + self.grouped(x)).mean((2, 3)))


class Conformance:
    target: ClassVar[TargetLike]

    def test_every_layer_is_placed_or_has_a_reason(self) -> None:
        for layer in summary(self._compiled()[0])["layers"]:
            assert layer["placed"] == "array" or layer["reason"], layer

    def test_compiling_twice_gives_the_same_model(self) -> None:
        (first, x), (second, _) = self._compiled(), self._compiled()
        assert torch.equal(first(x), second(x))

    def test_the_output_follows_the_float_model(self) -> None:
        model, x = self._compiled()
        ours, theirs = model(x).flatten(), model.reference(x)[0].flatten()
        assert torch.cosine_similarity(ours, theirs, 0) > 0.7

    def test_training_reaches_every_weight_and_a_seed_repeats_a_chip(self) -> None:
        model, x = self._compiled()
        model.train()(x).square().sum().backward()
        for name, parameter in model.named_parameters():
            assert not name.endswith(".weight") or (parameter.grad is not None and parameter.grad.isfinite().all()), (
                name
            )
        outputs = []
        for _ in range(2):
            with programmed(model.eval(), seed=1):
                outputs.append(model(x))
        assert torch.equal(*outputs)

    def test_a_build_loads_again_and_every_engine_gives_the_graphs_outputs(self) -> None:
        """The runtime runs on the backend's own driver, if it has one."""
        with self._exported() as (model, x, folder):
            assert torch.equal(builds.load_build(folder)(x), model(x))
            found = engines.distances(model, folder, (x[:3],))
            exact = all(layer["placed"] == "array" for layer in summary(model)["layers"])
            assert all(found[name] <= (0 if exact else found["float"]) for name in found.keys() - {"float"}), found

    def test_the_device_answers_the_test_vectors(self) -> None:
        with self._exported() as (model, _, folder):
            has_arrays = isinstance(model.graph.target, AnalogTarget)
            assert (folder / "program.json").exists() == has_arrays
            assert not has_arrays or not runtime.verify(folder, backend_of(model).opened(None))["differing"]

    def _compiled(self) -> tuple[CompiledModel, Tensor]:
        target = find_backend(type(self).target).target
        with own_randomness(0):
            module = _Sample(target.array.rows if isinstance(target, AnalogTarget) else 16).eval()
            x = torch.randn(16, 3, 6, 6) + torch.randn(16, 3, 1, 1)
        return compiler.compile(module, type(self).target, data=[x]), x

    @contextmanager
    def _exported(self) -> Iterator[tuple[CompiledModel, Tensor, Path]]:
        model, x = self._compiled()
        with tempfile.TemporaryDirectory() as folder:
            builds.export(model, folder)
            yield model, x, Path(folder)
