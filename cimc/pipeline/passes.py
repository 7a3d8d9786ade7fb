"""What a pass is, what it may use, and the list that holds the passes of a compile."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PydanticSchemaGenerationError, TypeAdapter
from torch import Tensor

from cimc.errors import CimcError, suggest
from cimc.ir.graph import Batch, Graph, Stage, samples_in
from cimc.ir.provenance import StoredPass
from cimc.ops.base import load_plug_in
from cimc.ops.layer import Layer
from cimc.progress import Track, silently

if TYPE_CHECKING:
    from cimc.analysis.distance import Distance

_WIDER = 3  # times the samples that pass through the graph together
_CLASSES: dict[tuple[str, str], type["Pass"]] = {}  # by the pass's name and its class's


def _no_trials(step: "Pass", graph: Graph) -> "Distance":
    raise CimcError("the loss cannot be measured without data", "give --data, or leave loss= out of the budget")


@dataclass
class Context:
    """What passes may use besides the graph, which holds the target."""

    example: Batch
    batches: list[Batch]  # for calibration
    labels: list[Tensor | None]  # one entry a batch
    float_model: Callable[[], Graph]  # gives a new copy of the captured model, so that no pass can change that
    guessed: bool = False  # whether the batches were made up
    refusal: Callable[[Layer], str | None] = lambda layer: None  # why the chip cannot take a layer
    previous: Graph | None = None  # in a refit: the graph as it was before
    trained: bool = False  # in a refit: whether training has taken the weights away from the float model's
    more_batches: list[Batch] = field(default_factory=list)  # for passes that need not hold all of them at once
    held_out: list[Batch] = field(default_factory=list)  # to judge by, and never to fit to
    # Runs the passes after the given one on a copy of the graph, and measures the result on a sample.
    try_out: Callable[["Pass", Graph], "Distance"] = _no_trials
    findings: dict[str, Any] = field(default_factory=dict)  # for the summary, by the pass's name
    notes: list[str] = field(default_factory=list)
    track: Track = silently

    def wider_sample(self) -> list[Batch]:
        """For a pass that takes one batch at a time. Of a large model, `batches` hold few samples."""
        few, counts = sum(map(samples_in, self.batches)), accumulate(map(samples_in, self.more_batches), initial=0)
        wider = [batch for batch, before in zip(self.more_batches, counts, strict=False) if before < _WIDER * few]
        return wider if sum(map(samples_in, wider)) > few else self.batches


class Pass(ABC):
    """A rewrite. Subclasses are frozen dataclasses whose fields are their options, which a build stores."""

    name: ClassVar[str]
    needs: ClassVar[Stage]
    leaves: ClassVar[Stage]
    slow: ClassVar[bool] = False  # it only improves the result, so a trial compile leaves it out

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "name"):
            _CLASSES[cls.name, cls.__name__] = cls

    @abstractmethod
    def run(self, graph: Graph, context: Context) -> None:
        """Change a graph at the stage `needs` in place."""

    def refit(self, graph: Graph, context: Context) -> None:
        """Decide again what follows from the data or the target, on a finished graph whose weights must stay.

        A pass that does not override this is left out of a refit, and the user is told.
        """
        raise NotImplementedError

    def can_refit(self) -> bool:
        return type(self).refit is not Pass.refit

    def stored(self) -> StoredPass:
        options: dict[str, Any] | None = None if vars(self) else {}
        if dataclasses.is_dataclass(self):
            try:
                adapter = TypeAdapter(type(self))
                options = adapter.dump_python(self, mode="json", warnings="error")
            except (PydanticSchemaGenerationError, ValueError):  # such as a function or a tensor among the options
                options = None
        return StoredPass(name=self.name, class_name=type(self).__name__, options=options)


def restored(stored: StoredPass) -> Pass | None:
    """The pass of a build, if its options are known and its class is imported or in the entry points `cimc.passes`."""
    if (stored.name, stored.class_name) not in _CLASSES:
        load_plug_in("cimc.passes", stored.name)
    kind = _CLASSES.get((stored.name, stored.class_name))
    if kind is None or stored.options is None:
        return None
    try:
        return TypeAdapter(kind).validate_python(stored.options) if dataclasses.is_dataclass(kind) else kind()
    except (TypeError, ValueError):  # another version of the plug-in wrote them
        return None


class Pipeline(list[Pass]):
    """A list of passes that can also be edited by name. Each method returns a new one."""

    def after(self, name: str, *passes: Pass) -> "Pipeline":
        """With `passes` straight after the pass `name`."""
        index = self.position(name) + 1
        return Pipeline([*self[:index], *passes, *self[index:]])

    def before(self, name: str, *passes: Pass) -> "Pipeline":
        """With `passes` straight before the pass `name`."""
        index = self.position(name)
        return Pipeline([*self[:index], *passes, *self[index:]])

    def replaced(self, name: str, *passes: Pass) -> "Pipeline":
        """With `passes` in the place of the pass `name`; given none, without it."""
        index = self.position(name)
        return Pipeline([*self[:index], *passes, *self[index + 1 :]])

    def position(self, name: str) -> int:
        names = [step.name for step in self]
        if name not in names:
            raise CimcError(f"there is no pass {name}", suggest(name, names))
        return names.index(name)
