"""Spreads a compiled model over the ranks with PyTorch's FSDP."""

import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel, check_compiled
from cimc.ops import ranks
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.gains import Gains
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.memo import Memo, Result
from cimc.ops.quantizer import Quantizer


def shard(model: CompiledModel, **options: Any) -> list[dict[str, Any]]:
    """Give each rank a share of a model's weights, for a training loop of your own. Every rank must call this.

    A layer is whole only while it computes. The float model is sharded too. Steps, gains and BatchNorm are small, and
    stay whole on every rank, with their gradients averaged.

    Args:
        model: A compiled model, which is changed in place. Its state dict loads into one that is not sharded.
        options: For `torch.distributed.fsdp.fully_shard`, such as `mesh`.

    Returns:
        Two parameter groups for an optimizer: the sharded parameters, and the whole ones. PyTorch's fused updates and
        its gradient clipping cannot mix the two.
    """
    check_compiled(model, "cimc.shard")
    if not distributed.is_initialized():
        raise CimcError(
            "there are no ranks to shard over", "start with torchrun, and call torch.distributed.init_process_group"
        )
    model.agree_across_ranks()
    # Kernels and passes read these through links from other layers, and change them in place.
    small = (op for op in model.graph.ops.values() if isinstance(op, Quantizer | Gains | BatchNorm))
    whole = {parameter for op in small for parameter in op.parameters()}
    for array_layer in model.graph.every(ArrayLayer):
        array_layer.__class__ = type(type(array_layer).__name__, (_Sharded, type(array_layer)), {})
        array_layer.programmed = _Forgetful()
    for root, graph in ((model, model.graph), (model.reference, model.reference)):
        whole |= {parameter for parameter in graph.parameters() if not parameter.ndim}  # FSDP takes no scalars
        for layer in _separate_layers(graph):
            fully_shard(layer, **options)
        fully_shard(root, ignored_params=whole, **options)
    gc.collect()  # loading leaves cycles that hold the whole weights
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in whole.intersection(trained):
        parameter.register_hook(_averaged)
    return [{"params": [each for each in trained if (each in whole) == wanted]} for wanted in (False, True)]


def _separate_layers(graph: Graph) -> list[Layer]:
    """Those that run once a call, with parameters that nothing else reads. The others are gathered with the model."""
    owners = Counter[nn.Parameter](parameter for _, parameter in graph.named_parameters(remove_duplicate=False))
    looped = graph.loop_nodes()
    return [
        layer
        for node, layer in graph.calls(Layer)
        if node not in looped and all(owners[parameter] == 1 for parameter in layer.parameters())
    ]


class _Sharded(ArrayLayer):
    """Keeps nothing of the size of its weights, which on every rank and for all layers would outweigh the shares."""

    def filters(self) -> Tensor:
        """A copy, since FSDP cannot free memory that NumPy has seen."""
        return super().filters().clone()

    def accumulated(self, x: Tensor) -> Tensor:
        """The backward pass computes it again, with the same noise."""
        if self.weight_quantizer.training and self.weight_quantizer.momentum is not None:
            with torch.no_grad():
                self.quantized_filters()  # QAT's moving average moves here, once
        return checkpoint(self._at_fixed_steps, x, use_reentrant=False)

    def _at_fixed_steps(self, x: Tensor) -> Tensor:
        quantizer = self.weight_quantizer
        training, quantizer.training = quantizer.training, False
        try:
            return super().accumulated(x)
        finally:
            quantizer.training = training


class _Forgetful(Memo[Result]):
    def get(self, make: Callable[[], Result], *sources: Any) -> Result:
        return make()


def _averaged(gradient: Tensor) -> Tensor:
    ranks.average([mean := gradient.clone()])
    return mean
