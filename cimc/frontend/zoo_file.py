"""The file that `cimc zoo get` writes: safetensors, with a JSON header in its metadata."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import nn

from cimc.data.dataset import make_dataset
from cimc.errors import CimcError, first_line
from cimc.frontend.loaded_model import LoadedModel
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.torch_files.state_dicts import fit_weights

HEADER_KEY = "cimc.zoo"
FORMAT = 1
_WEIGHTS, _SAMPLE, _LABELS = "weights/", "sample/", "sample_labels"


class Header(BaseModel):
    format: int = FORMAT
    architecture: str
    inputs: tuple[InputSpec, ...]
    preprocessing: Preprocessing
    notice: str = ""  # credit and terms of the sample


def encode(
    header: Header, weights: Mapping[str, torch.Tensor], sample: Mapping[str, np.ndarray], labels: np.ndarray | None
) -> bytes:
    tensors = {_WEIGHTS + key: value for key, value in weights.items()}
    tensors |= {_SAMPLE + name: torch.tensor(array) for name, array in sample.items()}
    if labels is not None:
        tensors[_LABELS] = torch.tensor(labels)
    return safetensors.torch.save(tensors, {HEADER_KEY: header.model_dump_json()})


def decode(
    path: Path, text: str, tensors: Mapping[str, torch.Tensor], zoo: Mapping[str, Callable[[], nn.Module]]
) -> LoadedModel:
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise CimcError(f"{path} has zoo format {fields['format']}, and this cimc reads {FORMAT}", "upgrade cimc")
        header = Header.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise CimcError(
            f"{path} has a damaged header: {first_line(error)}", "write it again with cimc zoo get"
        ) from None
    if header.architecture not in zoo:
        raise CimcError(f"{path} holds {header.architecture}, which is not in this zoo", "upgrade cimc")

    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

    module = zoo[header.architecture]()
    fit_weights(module, under(_WEIGHTS), path, header.architecture)
    inputs = {name: value.numpy() for name, value in under(_SAMPLE).items()}
    labels = tensors[_LABELS].numpy() if _LABELS in tensors else None
    sample = make_dataset(inputs, labels, header.inputs, header.preprocessing) if inputs else None
    return LoadedModel(module, path.stem, header.inputs, header.preprocessing, sample)
