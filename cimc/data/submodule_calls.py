"""The calls that some submodules get while their float model runs on a sample of the data."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from cimc.data.batches import Data, items_of, shortened, split_call
from cimc.data.dataset import Dataset
from cimc.errors import CimcError, first_line
from cimc.ir.graph import samples_in
from cimc.ir.model import evaluating

Caller = Callable[[nn.Module, Any], Any]

_SAMPLES, _VALUES = 512, 2**26  # for each submodule; calibration takes no more
_BATCH = 16  # of cimc's own data sets


def call_as_compile_does(model: nn.Module, item: Any) -> Any:
    args, kwargs, _ = split_call(item, arguments=inspect.signature(model.forward).parameters)
    device = next(model.parameters(), torch.zeros(0)).device
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return model(*args, **kwargs)


def shuffled_items(data: Data) -> Iterator[Any]:
    """Batches from all over the data or, where it can only be read in order, from its start."""
    rng = np.random.default_rng(torch.initial_seed())
    if isinstance(data, Dataset):
        order = rng.permutation(len(data))
        return (data.batch(order[first : first + _BATCH]) for first in range(0, len(order), _BATCH))
    items = items_of(data)
    if isinstance(items, DataLoader) and not isinstance(items.dataset, IterableDataset):
        items = list(islice(shortened(items, _VALUES), _SAMPLES))
    return (items[index] for index in rng.permutation(len(items))) if isinstance(items, Sequence) else iter(items)


class _Recorder:
    """A forward pre-hook that keeps calls, as items of data for `cimc.compile`."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.samples = self.values = 0

    def is_full(self) -> bool:
        return self.samples >= _SAMPLES or self.values >= _VALUES

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if self.is_full() or not tensors or not tensors[0].numel():  # such as no region of interest
            return
        call = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs if kwargs else args
        # Copies, since the model may go on to change them in place.
        self.items.append((tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), call), None))
        self.samples += samples_in(tensors)
        self.values += sum(tensor.numel() for tensor in tensors)


def recorded_calls(
    model: nn.Module, parts: Mapping[str, nn.Module], items: Iterable[Any], call: Caller
) -> dict[str, list[Any]]:
    """Run the model in eval mode until each of its `parts` has had enough calls to be calibrated."""
    recorders = {name: _Recorder() for name in parts}
    with evaluating(model), ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_pre_hook(recorders[name], prepend=True, with_kwargs=True))
        for item in islice(items, _SAMPLES):
            try:
                call(model, item)
            except CimcError:
                raise
            except Exception as error:  # the user's code may raise anything
                raise CimcError(
                    f"the model does not run on the data: {first_line(error)}",
                    "say how to call it on a batch, as in call=lambda model, batch: model(batch[0])",
                ) from error
            if all(recorder.is_full() for recorder in recorders.values()):
                break
    for name, recorder in recorders.items():
        if not recorder.items:
            inner = f", such as {name}.*" if list(parts[name].children()) else ""
            raise CimcError(
                f"the model never called {name} with a tensor", f"name modules that it calls in eval mode{inner}"
            )
    return {name: recorder.items for name, recorder in recorders.items()}
