"""Reading a TorchScript file.

`torch.jit.load` compiles the file's code and runs some of it, and that code can read and write files. Here the code is
only parsed, and an interpreter that knows no more than tensors, sizes and containers steps through it.
"""

import inspect
import zipfile
from pathlib import Path

from torch import Tensor, nn

from cimc.errors import CimcError, first_line
from cimc.frontend.export_graph import Unsupported
from cimc.frontend.loaded_model import LoadedModel
from cimc.frontend.torchscript.archive import Archive
from cimc.frontend.torchscript.modules import ModuleBuilder, refusal
from cimc.inputs.specs import InputSpec


def load_torchscript(path: Path) -> LoadedModel:
    """What `torch.jit.save` wrote, traced or scripted. A trace brings the shapes of its example."""
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file)
            module = ModuleBuilder(archive.code()).model(archive.unpickled("data"), archive.unpickled("constants"))
            traced = archive.unpickled("traced_inputs", only_shapes=True) if archive.has("traced_inputs") else {}
            inputs = _inputs(module, traced.get("forward", []))
    except Unsupported as error:
        raise refusal(path, error) from None
    except CimcError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CimcError(f"{path} is a damaged TorchScript file: {first_line(error)}", "copy or save it again") from None
    return LoadedModel(module, path.stem, inputs)


def _inputs(module: nn.Module, example: list[object]) -> tuple[InputSpec, ...] | None:
    names = inspect.signature(module.forward).parameters
    tensors = [value for value in example if isinstance(value, Tensor)]
    if not tensors or len(tensors) != len(names):
        return None
    return tuple(
        InputSpec(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tuple(tensor.shape))
        for name, tensor in zip(names, tensors, strict=True)
    )
