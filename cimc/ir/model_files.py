"""A compiled model as the files of a build: graph.json, and the tensors of its graph and of its float model."""

import json
import zlib
from pathlib import Path
from typing import Any

from safetensors.torch import load, save

from cimc.errors import CimcError
from cimc.hardware.target import target_from
from cimc.ir.migration import upgrade_build
from cimc.ir.model import CompiledModel
from cimc.ir.provenance import Provenance
from cimc.ir.saving import dump_graph, restore_graph
from cimc.ir.signature import Signature
from cimc.storage.formats import read_record, reading, stored, write_record


def write_model_files(model: CompiledModel, folder: Path) -> None:
    record = {
        "target": model.graph.target.model_dump(mode="json"),
        "signature": model.signature.model_dump(),
        "provenance": model.provenance.model_dump(mode="json"),
    }
    for name, graph in (("graph", model.graph), ("float", model.reference)):
        record[name], tensors = dump_graph(graph)
        (folder / f"{name}.safetensors").write_bytes(content := save(tensors))
        record[name]["crc32"] = zlib.crc32(content)
    write_record(folder / "graph.json", record | {"crc32": _checksum(record)})


def read_model_files(folder: Path) -> CompiledModel:
    record = read_record(folder, "graph.json")
    tensors, sums = {}, {}
    for name in ("graph", "float"):
        with reading(path := stored(folder, f"{name}.safetensors")):
            content = path.read_bytes()
            tensors[name] = {key: each.clone() for key, each in load(content).items()}
            sums[name] = zlib.crc32(content)
    with reading(folder / "graph.json"):
        if record.get("crc32") not in (None, _checksum(record)):
            raise ValueError("its checksum is wrong")
        for name in (each for each in sums if sums[each] != record[each]["crc32"]):
            raise CimcError(
                f"{folder / name}.safetensors is damaged, or belongs to another build", "restore the folder from a copy"
            )
        target = target_from(record["target"], str(folder / "graph.json"))
        if record["format"] == 1:
            upgrade_build(record, tensors, target)
        graph, reference = (restore_graph(record[name], tensors[name], target) for name in ("graph", "float"))
        for held in tensors.values():
            held.clear()  # a layer must keep a copy of weights that have a second view
        signature = Signature.model_validate(record["signature"])
        provenance = Provenance.model_validate(record["provenance"])
        ends = len(graph.fx.find_nodes(op="placeholder")), len(graph.fx.output_node().args[0])  # type: ignore[arg-type]
        if ends != (len(signature.inputs), len(signature.output_names())):
            raise ValueError("the graph does not have the inputs and outputs of its signature")
    return CompiledModel(graph, reference, signature, provenance)


def _checksum(record: dict[str, Any]) -> int:
    """Of the values, so that line ends and indentation may change."""
    content = {key: value for key, value in record.items() if key not in ("format", "crc32")}
    return zlib.crc32(json.dumps(content).encode())
