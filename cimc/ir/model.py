"""The compiled model, as users hold it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, age_in_seconds
from cimc.ir.following import Mailbox, Messenger
from cimc.ir.graph import Graph
from cimc.ir.migration import upgrade_state
from cimc.ir.provenance import Provenance
from cimc.ir.saving import checked_settings, settings_of
from cimc.ir.signature import Signature
from cimc.kernels.devices import check_age
from cimc.ops import ranks
from cimc.ops.base import Op
from cimc.ops.devices import available_device
from cimc.ops.execution import Chip
from cimc.ops.gains import Gains
from cimc.ops.quantizer import Quantizer
from cimc.settings import differences
from cimc.storage.formats import FORMAT

Model = TypeVar("Model", bound=nn.Module)

_LEAST_ROOM = 2**14  # bytes of `_extra_state`


class CompiledModel(nn.Module):
    """Called like the model that it came from.

    In eval mode it computes the chip's bits without noise. In train mode it draws new noise at every call, and
    has proxy gradients.
    """

    def __init__(self, graph: Graph, reference: Graph, signature: Signature, provenance: Provenance) -> None:
        super().__init__()
        self.graph, self.signature, self.provenance = graph, signature, provenance
        self.backend: Any = None  # the one that compiled it; a loaded model finds it by the name in `provenance`
        self.passes: list[Any] | None = None  # likewise: those that compiled it
        self._agreed = False
        # Not a submodule: optimizers and train() must not reach the float model.
        self.reference: Graph
        self.__dict__["reference"] = reference.eval().requires_grad_(False)
        self.mailbox = Mailbox(self, graph.device)
        self._room = _LEAST_ROOM
        self._make_room(2 * len(json.dumps(self._settings())))
        self.register_state_dict_post_hook(_drop_second_names)
        self.register_load_state_dict_pre_hook(_prepare_for_state)
        self.train(graph.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_room": _LEAST_ROOM} | state | {"_modules": dict(state["_modules"])})
        self.mailbox = Mailbox(self, self.graph.device).train(self.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.signature.flatten(args, kwargs))

    def run(self, inputs: tuple[Tensor, ...], **hooks: Any) -> Any:
        """`forward`, from the graph's flat inputs. `hooks` are keywords of `Graph.run_nodes`."""
        self.provenance.trained |= self.training and torch.is_grad_enabled()
        shared = self.training and torch.is_grad_enabled() and ranks.count() > 1
        if shared and not self._agreed:
            self._adopt_settings_of_rank_0()  # DistributedDataParallel has done the same for the tensors
        # The kernels are opaque to torch.compile, so it leaves the graph as it is and compiles what lies around it.
        run: Any = torch.compiler.disable(self.graph.forward) if torch.compiler.is_compiling() else self.graph
        result = self.signature.result
        if self.training and self.signature.training_result:
            result = self.signature.training_result
            run = torch.compiler.disable(lambda *flat, **hooks: self.graph.with_training_outputs(*flat, **hooks)[1])
        outputs = [each.contiguous() for each in run(*inputs, **hooks)]
        first = next((index for index, each in enumerate(outputs) if each.requires_grad), None)
        if shared and first is not None:
            # DistributedDataParallel wants a gradient for every parameter, and QAT gives the steps and gains none.
            owners = *self.graph.every(Quantizer), *self.graph.every(Gains)
            outputs[first] = outputs[first] + 0 * sum(each.sum() for op in owners for each in op.parameters())
        return result.fill(iter(outputs))

    def agree_across_ranks(self) -> None:
        """Take rank 0's weights, steps, gains and widths. Every rank must call this."""
        if ranks.count() > 1:
            ranks.follow_leader(list(self.graph.state_dict().values()))
            self._adopt_settings_of_rank_0()
            self.provenance.findings = ranks.gathered(self.provenance.findings)[0]

    def _adopt_settings_of_rank_0(self) -> None:
        modes = {module: module.training for module in self.modules()}
        self._agreed = True
        self._adopt(ranks.gathered(self._settings())[0])
        for module, mode in modes.items():
            module.training = mode

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if (dtype := fn(torch.zeros(0)).dtype) != torch.float32:
            raise CimcError(
                f"a compiled model stays float32, and cannot become {dtype}: its steps decide the chip's bits",
                "give it inputs of any float type, or use torch.autocast",
            )
        available_device(fn(torch.zeros(0)).device)
        self.reference._apply(fn)  # so that `to` moves the float model too
        super()._apply(fn, recurse)
        self.mailbox = Mailbox(self, self.graph.device).train(self.training)
        return self

    @torch.no_grad()
    def follow(self, leader: "CompiledModel") -> None:
        """Take the widths, plans and row copies of the model that this one is a copy of. The weights stay.

        Averaging tools call this without knowing it. Steps and gains of other widths, or from before a mapping to the
        chip, are on another scale, so across such a change they are taken too.
        """
        ours, theirs = self.graph.state_dict(), leader.graph.state_dict()
        if [(key, ours[key].shape) for key in ours] != [(key, theirs[key].shape) for key in theirs]:
            raise CimcError(
                "the two models do not have the same layers and tiles, so one cannot follow the other",
                "make the averaged copy again after cimc.calibrate, or a recipe that spends arrays",
            )
        rescaled = _scales(self.graph) != _scales(leader.graph)
        for key, op in self.graph.ops.items():
            if isinstance(op, Gains | Quantizer):
                for name, tensor in op.state_dict().items():
                    if rescaled or not tensor.is_floating_point():
                        tensor.copy_(theirs[f"ops.{key}.{name}"])
        if (settings := leader._settings()) != self._settings():
            self._adopt(settings)

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, so that the state dict suits safetensors too. Spaces keep its length the same."""
        text = json.dumps(self._settings())
        self._make_room(len(text))
        return Messenger.of(self, _encoded(text.ljust(self._room)))

    def set_extra_state(self, state: Tensor) -> None:
        self._adopt(_decoded(state))

    def _make_room(self, length: int) -> None:
        self._room = max(self._room, 1 << (length - 1).bit_length())

    def _settings(self) -> dict[str, Any]:
        settings = {key: settings_of(op) for key, op in self.graph.ops.items() if isinstance(op, Op)}
        known = self.provenance.model_dump(include={"calibration", "guessed_scales", "trained", "lineage"})
        return {
            "format": FORMAT,
            "target": self.graph.target.model_dump(mode="json"),
            "bit_aligned": self.graph.mode.bit_aligned,
            "ops": settings,
            "provenance": known,
        }

    def _adopt(self, decoded: dict[str, Any]) -> None:
        known = {"lineage": []} | decoded["provenance"]  # a state without a lineage descends from no build
        self.provenance = Provenance.model_validate(self.provenance.model_dump() | known)
        for op, settings in _settings_by_op(self.graph, decoded).items():
            for name, value in settings.items():
                setattr(op, name, value)
        self.graph.assign_kinds()
        self.graph.set_mode(bit_aligned=decoded["bit_aligned"])
        self.train(self.training)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and afterwards each module's own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile, these parameters take no gradient."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def programmed(model: Model, seed: int | None = 0, age: str | float | None = None) -> Iterator[Model]:
    """Run on one chip: its programming errors are drawn once from `seed`, and every conversion has read noise.

    `age` is the time since programming, such as "1h"; without it, the target's own applies. A seed of None takes
    the model off any chip. A model with compiled submodules has each of them on arrays of its own.
    """
    parts = (
        [part for part in model.modules() if isinstance(part, CompiledModel)] if isinstance(model, nn.Module) else []
    )
    if not parts:
        check_compiled(model, "cimc.programmed")
    elapsed = age_in_seconds(age)
    with ExitStack() as restore:
        for index, part in enumerate(parts):
            if isinstance(part.graph.target, AnalogTarget):
                check_age(part.graph.target, elapsed)
            restore.callback(part.graph.set_mode, chip=part.graph.mode.chip)
            own = (index,) if len(parts) > 1 else ()
            part.graph.set_mode(chip=None if seed is None else Chip((seed % 2**64, *own), age=elapsed))
        yield model


def _scales(graph: Graph) -> list[Any]:
    """What gives steps and gains their meaning."""
    return [graph.mode.bit_aligned, *((quantizer.codes, quantizer.smoothed) for quantizer in graph.every(Quantizer))]


def _encoded(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _settings_by_op(graph: Graph, state: dict[str, Any]) -> dict[Op, dict[str, Any]]:
    ops: Any = graph.ops
    return {ops[key]: checked_settings(ops[key], saved) for key, saved in state["ops"].items()}


def _decoded(state: Tensor) -> dict[str, Any]:
    try:
        return json.loads(np.asarray(state.cpu()).tobytes())
    except ValueError:
        raise CimcError(
            "the _extra_state of this state dict is damaged", "it holds text, so copy it; do not average or cast it"
        ) from None


def _second_names(graph: Graph) -> dict[str, str]:
    """For each further key of a tensor that several ops share, its first one."""
    first: dict[Tensor, str] = {}
    names = {key: first.setdefault(tensor, key) for key, tensor in graph.state_dict(keep_vars=True).items()}
    return {key: name for key, name in names.items() if key != name}


def _drop_second_names(model: CompiledModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """safetensors refuses a tensor that has two keys, and a moving average would update it twice."""
    for key in _second_names(model.graph):
        del state[f"{prefix}graph.{key}"]


def _prepare_for_state(model: CompiledModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuse another model's state, before any tensor is copied, and make room for the gains of other tiles."""
    for key, first in _second_names(model.graph).items():
        if f"{prefix}graph.{first}" in state:
            state.setdefault(f"{prefix}graph.{key}", state[f"{prefix}graph.{first}"])
    if prefix + "_extra_state" not in state:
        return
    saved = _decoded(state[prefix + "_extra_state"])
    hint = "load it into a model compiled with the same target and options"
    for key, theirs, ours in differences(saved["target"], model.graph.target.model_dump(mode="json")):
        if key not in ("name", "description") and "cost" not in key.split(".")[-2:]:
            raise CimcError(f"the state was saved for {key} = {theirs}, and this model has {ours}", hint)
    for key in sorted(saved["ops"].keys() ^ set(model.graph.ops)):
        raise CimcError(f"the state was saved for another graph: only one of the two has {key}", hint)
    own = model.graph.state_dict(keep_vars=True)
    given = {key: state.get(f"{prefix}graph.{key}", tensor) for key, tensor in own.items()}
    if "format" not in saved:
        upgrade_state(saved, model.graph, given)
        state[prefix + "_extra_state"] = _encoded(json.dumps(saved))
    _settings_by_op(model.graph, saved)
    of_gains = {tensor for gains in model.graph.every(Gains) for tensor in (*gains.parameters(), *gains.buffers())}
    resized = [key for key, tensor in own.items() if given[key].shape != tensor.shape]
    for key in resized:
        if own[key] not in of_gains:
            shapes = list(given[key].shape), list(own[key].shape)
            raise CimcError(f"the state has {key} of shape {shapes[0]}, and this model {shapes[1]}", hint)
    for key in resized:
        own[key].data = own[key].new_empty(given[key].shape)
        own[key].grad = None


def check_compiled(model: object, function: str) -> None:
    if not isinstance(model, CompiledModel):
        raise CimcError(
            f"{function} takes a compiled model, not a {type(model).__name__}", "pass what cimc.compile returns"
        )
    if hasattr(model, "unshard"):  # FSDP has added that
        raise CimcError(
            f"{function} needs a whole model, and this one is sharded",
            "load its full state dict into one that is not, as docs/training.md shows",
        )
