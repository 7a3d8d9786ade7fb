"""Names a model's weights, so that a build can tell whether a model descends from it."""

import hashlib

import torch

from cimc.ir.model import CompiledModel


def weights_name(model: CompiledModel) -> str:
    """A hash of the target and of every tensor. Equal models have equal names, wherever they were made."""
    digest = hashlib.sha256(model.graph.target.model_dump_json().encode())
    for graph in (model.graph, model.reference):
        for key, tensor in sorted(graph.state_dict().items()):
            digest.update(key.encode())
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def extend_lineage(model: CompiledModel) -> str:
    """Make the model's present weights the last of its lineage, and return their name."""
    name = weights_name(model)
    model.provenance.lineage = [*(older for older in model.provenance.lineage if older != name), name]
    return name
