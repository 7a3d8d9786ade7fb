"""Reading a `torch.export` archive.

`torch.export.load` unpickles weights and sample inputs, evaluates shape expressions and guards, and imports the
modules that the archive names. This reader takes only the graph's JSON and the raw weights.
"""

import json
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from cimc import limits
from cimc.errors import CimcError, first_line
from cimc.frontend.export_graph import DTYPES, GraphReader, Unsupported, identifier, tagged
from cimc.frontend.loaded_model import LoadedModel
from cimc.inputs.specs import InputSpec

_SCHEMA_MAJOR = 8
_ATTRIBUTE_PATH = re.compile(r"(?!__)[\w-]+(\.(?!__)[\w-]+)*")
_STORED_INPUTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def load_export_archive(path: Path) -> LoadedModel:
    """The archive's graph as a plain module, with one parameter for each tensor input and no shape guards."""
    try:
        with zipfile.ZipFile(path) as archive:
            root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
            if not (root / "models/model.json").exists():
                raise Unsupported("compiled code in place of a graph")
            program = json.loads((root / "models/model.json").read_bytes())
            if program["schema_version"]["major"] != _SCHEMA_MAJOR:
                raise Unsupported(f"version {program['schema_version']['major']} of the export format")
            tensors = _tensors(root / "data/weights", "weights") | _tensors(root / "data/constants", "constants")
        module, inputs = _build(program["graph_module"], tensors)
    except Unsupported as error:
        raise CimcError(
            f"{path} holds {error}, which cimc does not load",
            "export the model in eval mode with torch.export.save, or pass the model itself, saved with torch.save",
        ) from None
    except (LookupError, ValueError, TypeError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise CimcError(f"{path} is a damaged export archive: {first_line(error)}", "export it again") from None
    return LoadedModel(module, path.stem, inputs)


def _size(size: dict[str, Any]) -> int:
    """A size, or for a dynamic one the size of the example."""
    kind, value = tagged(size)
    return int(value if kind == "as_int" else value["hint"]["as_int"])


def _tensors(folder: zipfile.Path, kind: str) -> dict[str, torch.Tensor]:
    tensors, shared, total = {}, {}, 0
    for name, entry in json.loads((folder / f"model_{kind}_config.json").read_bytes())["config"].items():
        if entry["use_pickle"]:
            raise Unsupported(f"the pickled object {name}")
        key = json.dumps(entry)  # equal for the names of a tied weight
        if key not in shared:
            meta = entry["tensor_meta"]
            content = bytearray((folder / entry["path_name"]).read_bytes())
            sizes = [*map(_size, meta["sizes"])]
            strides = [*map(_size, meta["strides"])]
            dtype = DTYPES[meta["dtype"]]
            total += math.prod(sizes)
            limits.PARAMETERS.check(total, "the archive")
            if content:
                flat = torch.frombuffer(content, dtype=dtype)
                tensor = flat.as_strided(sizes, strides, _size(meta["storage_offset"])).clone()
            elif 0 in sizes:
                tensor = torch.empty(sizes, dtype=dtype)
            else:
                raise Unsupported(f"no values for {name}")
            shared[key] = nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor
        tensors[name] = shared[key]
    return tensors


def _build(
    serialized: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[fx.GraphModule, tuple[InputSpec, ...]]:
    graph, signature = fx.Graph(), serialized["signature"]
    values: dict[str, Any] = {}
    inputs = []
    specs = [tagged(spec) for spec in signature["input_specs"]]
    for kind, spec in specs:
        if kind == "user_input" and "as_tensor" in spec["arg"]:
            name = identifier(spec["arg"]["as_tensor"]["name"])
            meta = serialized["graph"]["tensor_values"][name]
            dtype = torch.float32 if DTYPES[meta["dtype"]].is_floating_point else DTYPES[meta["dtype"]]
            shape = tuple(map(_size, meta["sizes"]))
            inputs.append(InputSpec(name=name, dtype=str(dtype).removeprefix("torch."), shape=shape))
            values[name] = graph.placeholder(name)
    for kind, spec in specs:
        if kind in _STORED_INPUTS:
            target = spec[_STORED_INPUTS[kind]]
            if not _ATTRIBUTE_PATH.fullmatch(target):  # FX pastes it into the source of `forward`
                raise Unsupported(f"the tensor name {target!r}")
            values[spec["arg"]["name"]] = graph.get_attr(target)
        elif kind not in ("user_input", "constant_input"):  # a constant's value is already in the graph
            raise Unsupported(f"an input of the kind {kind}")
    results = GraphReader(graph, values).read(serialized["graph"])
    if any("user_output" not in spec for spec in signature["output_specs"]):
        raise Unsupported("a graph that changes its buffers or inputs")
    structure = json.loads(serialized["module_call_graph"][0]["signature"]["out_spec"])[1]
    graph.output(_nest(structure, results))
    return fx.GraphModule(tensors, graph), tuple(inputs)


def _nest(structure: dict[str, Any], leaves: list[Any]) -> Any:
    """Rebuild the output. Classes with named fields become dicts, and other classes tuples."""
    if structure["type"] is None:
        return leaves.pop(0)
    children = [_nest(child, leaves) for child in structure["children_spec"]]
    try:
        keys = json.loads(structure["context"])
    except (ValueError, TypeError):  # a named tuple's context is its bare class name
        keys = None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass: fields, then fields left None
        keys = keys[0]
    if isinstance(keys, list) and len(keys) == len(children):
        return dict(zip(keys, children, strict=True))
    return children if structure["type"] == "builtins.list" else tuple(children)
