"""One HTML page that needs no network and no script."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cimc.analysis.summaries import cost_lines, summary
from cimc.api.builds import load_build
from cimc.hardware.target import AnalogTarget, age_text
from cimc.ir.graph import Graph
from cimc.ir.printing import graph_text
from cimc.ops.array_layer import ArrayLayer
from cimc.report import plots
from cimc.storage.measurements import evaluations, front, score_text
from cimc.training.journal import Journal

_MOST_ARRAYS = 512  # in the floor plan


def report(build: str | Path) -> str:
    """The page of a build folder."""
    build = Path(build)
    model = load_build(build)
    facts, diagnosis = summary(model), model.provenance.diagnosis
    sums = [layer for layer in diagnosis if "partial_sums" in layer]
    scored = evaluations(build)
    latest = [
        result
        for result in scored
        if result["scores"] and all(result[key] == scored[-1][key] for key in ("data", "metric"))
    ]
    explored = [point for point in front(build) if "unmet" not in point]
    drawn = {
        "front": (plots.front, explored),
        "sensitivity": (plots.sensitivity, facts["layers"]),
        "errors": (plots.errors, diagnosis),
        "partial_sums": (plots.partial_sums, sums),
        "training": (plots.training, Journal(build).entries()),
        "chips": (plots.chips, latest),
    }
    templates = Environment(
        loader=PackageLoader("cimc.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.globals.update(score_text=score_text, age_text=age_text)
    return templates.get_template("page.html.j2").render(
        summary=facts,
        weights=model.provenance.lineage[-1],
        target=model.graph.target,
        costs=cost_lines(facts["cost"]),
        headline=_headline(scored),
        front=explored,
        diagnosis=diagnosis,
        evaluations=scored,
        pictures={name: plots.as_data_url(draw(values)) for name, (draw, values) in drawn.items() if values},
        chips=_floor_plan(model.graph),
        most_arrays=_MOST_ARRAYS,
        graphs=model.provenance.passes | ({"training": graph_text(model.graph)} if facts["trained"] else {}),
    )


def _headline(scored: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The latest of the most telling scores: on noisy chips, against labels, and not calibrated."""
    return max(
        reversed(scored),
        key=lambda score: (bool(score["scores"]), score.get("labelled", True), not score["chip_calibrated"]),
        default=None,
    )


def _floor_plan(graph: Graph) -> dict[int, dict[int, list[dict[str, Any]]]]:
    """The tiles of each array of each chip."""
    chips: dict[int, dict[int, list[dict[str, Any]]]] = {}
    for number, (_, layer) in enumerate(graph.calls(ArrayLayer)):
        for rectangle in layer.rectangles():
            tile, place = rectangle.copies[0], rectangle.place
            if place and place.array < _MOST_ARRAYS and isinstance(graph.target, AnalogTarget):
                arrays = chips.setdefault(graph.target.chip_and_kind(place.array)[0], {})
                arrays.setdefault(place.array, []).append(
                    {"layer": layer, "hue": number * 47 % 360, "tile": tile, "place": place, "size": rectangle}
                )
    return chips
