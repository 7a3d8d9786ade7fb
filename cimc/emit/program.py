"""The deployment IR of a compiled model, and its weight mapping table."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ir.mapping import place, schedule
from cimc.ir.model import CompiledModel
from cimc.kernels.arrays import IntegerRescale
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.runtime.program import ArrayRecord, LayerRecord, Plan, Program, RescaleRecord, TileRecord
from cimc.storage.formats import write_table

_TABLE = "row rows column columns cell copies dac_level adc_level array_row array_column column_copies".split()  # noqa: SIM905


def program_of(model: CompiledModel) -> Program:
    graph, target = model.graph, model.graph.analog_target()
    place(graph)
    layers, rescales, tensors = {}, {}, {}
    arrays: dict[int, list[TileRecord]] = defaultdict(list)

    def add_rescale(rescale: Rescale, integers: IntegerRescale) -> None:
        key = graph.key_of(rescale)
        rescales[key] = RescaleRecord(name=rescale.name, low=integers.low, high=integers.high, step=rescale.step())
        tensors.update({f"{key}.{name}": getattr(integers, name) for name in ("multiplier", "offset", "shift")})

    for node, layer in graph.calls(ArrayLayer):
        if not (layer.rescale and layer.mode.bit_aligned):
            raise CimcError(f"{layer.name} is not mapped to its arrays", "call cimc.map_to_chip(model, data) after QAT")
        key, programmed = str(node.target), layer.arrays()
        layers[key] = layer_record(graph, layer)
        add_rescale(layer.rescale, layer.integers())
        if (name := layers[key].input_factors) and (factors := layer.source.smoothing()) is not None:
            tensors[name] = factors.flatten().cpu().numpy()
        if (name := layers[key].zero_points) and (zero_points := layer.zero_points()) is not None:
            tensors[name] = zero_points.int().cpu().numpy()
        cells_of = dict(zip(programmed.tiles, programmed.cells, strict=True))
        for rectangle in layer.rectangles():
            index, row, column = rectangle.place or (0, 0, 0)
            tile = rectangle.copies[0]
            record = TileRecord(
                layer=key,
                row=tile.block.row,
                rows=tile.block.rows,
                column=tile.block.column,
                columns=rectangle.columns,
                groups=-(-tile.block.rows // layer.rows),
                cell=tile.cell,
                part=tile.part,
                dac_level=tile.dac_level,
                adc_level=tile.adc_level,
                copies=tile.copies,
                column_copies=len(rectangle.copies),
                zero=tile.zero,
                array_row=row,
                array_column=column,
                cells=f"array.{index}.{len(arrays[index])}",
            )
            cells = np.concatenate([cells_of[copy] for copy in rectangle.copies])
            tensors[record.cells] = cells.T.astype(np.int8 if target.cell.bits < 8 else np.int16)
            arrays[index].append(record)
    for _, rescale in graph.calls(Rescale):
        add_rescale(rescale, rescale.own_integers())
    plan = Plan(
        target=target,
        backend=model.provenance.backend,
        inputs=model.signature.inputs,
        outputs=tuple(model.signature.output_names()),
        preprocessing=model.provenance.preprocessing,
        guessed_scales=model.provenance.guessed_scales,
        layers=layers,
        arrays=tuple(
            ArrayRecord(index=index, chip=index // target.array.per_chip, tiles=tuple(arrays[index]))
            for index in sorted(arrays)
        ),
        rescales=rescales,
        schedule=tuple(tuple(str(node.target) for node in stage) for stage in schedule(graph)),
    )
    return Program(plan, tensors)


def layer_record(graph: Graph, layer: ArrayLayer) -> LayerRecord:
    source = layer.source
    # A quantizer that has folded into a rescale has taken its factors there.
    scales_input = source.smoothed and any(quantizer is source for _, quantizer in graph.calls(Quantizer))
    return LayerRecord(
        name=layer.name,
        window=layer.window,
        rows=layer.rows,
        columns=layer.columns,
        input_bits=layer.drive[0],
        signed=layer.drive[1],
        weight_bits=layer.weight_quantizer.bits,
        column_copies=layer.weight_quantizer.column_copies,
        input_step=source.step().item(),
        input_factors=f"{graph.key_of(source)}.factors" if scales_input else None,
        zero_points=f"{graph.key_of(layer)}.zero_points" if layer.centres else None,
        rescale=graph.key_of(layer.rescale) if layer.rescale else "",
    )


def write_mapping_table(plan: Plan, path: Path) -> None:
    """One line a tile."""
    rows = [
        [array.chip, array.index, plan.layers[tile.layer].name, *(getattr(tile, field) for field in _TABLE)]
        for array in plan.arrays
        for tile in array.tiles
    ]
    write_table(path, [["chip", "array", "layer", *_TABLE], *rows])
