"""The deployment IR of a compiled model, and its weight mapping table."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cimc.analysis.costs import estimate
from cimc.emit.dataflow import Dataflow
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, held_bits
from cimc.ir.graph import Graph
from cimc.ir.mapping import place, placement, schedule
from cimc.ir.model import CompiledModel
from cimc.kernels.arrays import IntegerRescale
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.runtime.program import ArrayRecord, LayerRecord, Plan, Program, RescaleRecord, TileRecord, Timing
from cimc.storage.formats import write_table

_TABLE = "row rows column columns cell copies dac_level adc_level array_row array_column column_copies replica".split()  # noqa: SIM905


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
        key = str(node.target)
        layers[key] = layer_record(graph, layer)
        add_rescale(layer.rescale, layer.integers())
        if (name := layers[key].input_factors) and (factors := layer.source.smoothing()) is not None:
            tensors[name] = factors.flatten().cpu().numpy()
        if (name := layers[key].zero_points) and (zero_points := layer.zero_points()) is not None:
            tensors[name] = zero_points.int().cpu().numpy()
        for index, record, cells in _tile_records(key, layer):
            arrays[index].append(record := record.model_copy(update={"cells": f"array.{index}.{len(arrays[index])}"}))
            tensors[record.cells] = cells
    for _, rescale in graph.calls(Rescale):
        add_rescale(rescale, rescale.own_integers())
    dataflow, found = Dataflow(graph), estimate(graph, placement(graph))
    plan = Plan(
        target=_with_adc_values(target),
        backend=model.provenance.backend,
        inputs=model.signature.inputs,
        outputs=tuple(model.signature.output_names()),
        preprocessing=model.provenance.preprocessing,
        guessed_scales=model.provenance.guessed_scales,
        layers=layers,
        arrays=tuple(
            ArrayRecord(index=index, chip=chip, kind=kind, tiles=tuple(arrays[index]))
            for index in sorted(arrays)
            for chip, kind in [target.chip_and_kind(index)]
        ),
        rescales=rescales,
        schedule=tuple(tuple(str(node.target) for node in stage) for stage in schedule(graph)),
        operations=dataflow.operations,
        results=dataflow.results,
        timing={
            str(node.target): Timing(reads=reading.windows, read_ns=reading.window_ns, **found.spans[node]._asdict())
            for node, reading in found.readings.items()
        },
    )
    return Program(plan, tensors | dataflow.tensors)


def _with_adc_values(target: AnalogTarget) -> AnalogTarget:
    """A reader of the program need not work out what the codes of an uneven ADC stand for."""
    kinds = tuple((name, _with_adc_values(kind)) for name, kind in target.kinds)
    return target.model_copy(
        update={"adc": target.adc.model_copy(update={"values": target.adc.results()}), "kinds": kinds}
    )


def _tile_records(key: str, layer: ArrayLayer) -> Iterator[tuple[int, TileRecord, np.ndarray]]:
    """Each rectangle's array, its record without the key of its cells, and those cells."""
    target, shifts = layer.target, layer.shifts
    arrays = shifts.arrays(layer.arrays(), layer.rows)
    indices = {(tile.number, tile.column_copy, tile.cell): index for index, tile in enumerate(arrays.tiles)}
    for rectangle in layer.rectangles():
        copies = [indices[tile.number, tile.column_copy, tile.cell] for tile in rectangle.copies]
        (array, row, column), tile = rectangle.place or (0, 0, 0), arrays.tiles[copies[0]]
        by_pulse = target.adc.gain_per == "pulse"
        record = TileRecord(
            layer=key,
            row=tile.block.row,
            rows=tile.block.rows,
            column=tile.block.column,
            columns=rectangle.columns,
            groups=-(-tile.block.rows // shifts.rows(layer.rows)),
            cell=tile.cell,
            part=tile.part,
            dac_level=tile.dac_level,
            adc_level=tile.adc_level,
            copies=tile.copies,
            column_copies=len(copies),
            zero=tile.zero,
            array_row=row,
            array_column=column,
            cells="",
            replica=rectangle.mapped.replica,
            shifts=shifts if shifts.count > 1 else None,
            shares_read=target.cell.side_by_side and tile.cell > 0,
            adc_levels=tile.adc_levels * (1 if by_pulse else len(copies)),
            shift_add=tuple(arrays.weights(copies[0])) if by_pulse else (),
        )
        cells = np.concatenate([arrays.cells[index] for index in copies])
        yield array, record, cells.T.astype(np.int8 if target.cell.bits < 8 else np.int16)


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
        weight_bits=held_bits(layer.weight_quantizer.bits, True),
        column_copies=layer.weight_quantizer.column_copies,
        input_step=source.step().item(),
        input_factors=f"{graph.key_of(source)}.factors" if scales_input else None,
        zero_points=f"{graph.key_of(layer)}.zero_points" if layer.centres else None,
        rescale=graph.key_of(layer.rescale) if layer.rescale else "",
        array_kind=layer.plan.array_kind,
        positions=layer.shifts.counts,
        read_window=layer.shifts.read_window,
        replicas=layer.replicas,
    )


def write_mapping_table(plan: Plan, path: Path) -> None:
    """One line a tile."""
    rows = [
        [array.chip, array.index, plan.layers[tile.layer].name, *(getattr(tile, field) for field in _TABLE)]
        for array in plan.arrays
        for tile in array.tiles
    ]
    write_table(path, [["chip", "array", "layer", *_TABLE], *rows])
