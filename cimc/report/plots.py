"""Plots, as matplotlib figures. No user's name goes through mathtext."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cimc.analysis.diagnosis import CAUSES, SUM_EDGES
from cimc.hardware.target import age_text
from cimc.storage.measurements import is_share

_INK, _ACCENT = "#2b6cb0", "#dd6b20"
_MOST_BARS = 24


def _figure(width: float, height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(1, columns, squeeze=False)[0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _name_rows(panel: Any, names: Sequence[str]) -> None:
    panel.set_yticks(
        range(len(names)),
        [name if len(name) < 44 else "…" + name[-42:] for name in names],
        parse_math=False,
        fontsize=8,
    )
    panel.set_ylim(len(names) - 0.5, -0.5)


def _name_scores(panel: Any, metric: str) -> None:
    panel.set_ylabel(metric, parse_math=False)
    if is_share(metric):
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def as_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "cimc", "font.family": "sans-serif"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def sensitivity(layers: Sequence[Mapping[str, Any]]) -> Figure:
    """Of the most sensitive layers, in the model's order."""
    least = sorted(layer["lgvr"] or 0 for layer in layers)[-_MOST_BARS:][0]
    shown = [layer for layer in layers if (layer["lgvr"] or 0) >= least][:_MOST_BARS]
    figure, (ratios, widths) = _figure(10, 1.2 + 0.2 * len(shown), 2)
    values = [layer["lgvr"] or 0 for layer in shown]
    ratios.barh(range(len(shown)), values, color=_INK, log=all(values))
    ratios.axvline(1, color=_ACCENT, linewidth=1)
    ratios.set_xlabel("LGVR; from the line on, a layer starts with the high widths")
    for key, colour, marker in (("input_bits", _INK, "o"), ("weight_bits", _ACCENT, "|")):
        bits = [layer[key] or np.nan for layer in shown]
        widths.plot(bits, range(len(shown)), marker, color=colour, markeredgewidth=2, label=key.replace("_", " "))
    _name_rows(ratios, [layer["name"] for layer in shown])
    widths.set(xlabel="bits", xlim=(0, None), ylim=ratios.get_ylim(), yticks=[])
    widths.locator_params("x", integer=True)
    figure.legend(frameon=False, ncols=2, loc="outside upper right")
    return figure


def errors(diagnosis: Sequence[Mapping[str, Any]]) -> Figure:
    """A bar for each layer's whole error, and a mark for that of each cause alone."""
    worst = diagnosis[:_MOST_BARS]
    figure, (panel,) = _figure(10, 1.2 + 0.2 * len(worst))
    panel.barh(range(len(worst)), [100 * layer["total"] for layer in worst], color="#cbd5e0", label="total")
    for cause, marker in zip(CAUSES, "osD^x", strict=True):
        label = cause.replace("_", " ").replace("adc", "ADC")
        panel.plot([100 * layer[cause] for layer in worst], range(len(worst)), marker, markersize=4, label=label)
    _name_rows(panel, [layer["name"] for layer in worst])
    panel.set_xlabel("error, % of the output's spread")
    figure.legend(frameon=False, ncols=len(CAUSES) + 1, loc="outside upper center")
    return figure


def partial_sums(diagnosis: Sequence[Mapping[str, Any]]) -> Figure:
    shown = sorted(diagnosis, key=lambda row: -row["adc_clamping"])[:_MOST_BARS]
    figure, (panel,) = _figure(10, 1 + 0.2 * len(shown))
    shares = np.log10(np.array([layer["partial_sums"] for layer in shown]).clip(1e-5))
    mesh = panel.pcolormesh(SUM_EDGES, np.arange(len(shown) + 1) - 0.5, shares, cmap="Blues", vmin=-5, vmax=0)
    for edge in (-1, 1):
        panel.axvline(edge, color=_ACCENT)
    _name_rows(panel, [layer["name"] for layer in shown])
    panel.set_xlabel("partial sum over the ADC's range; beyond the lines it clamps")
    figure.colorbar(mesh, label="log10 of the share")
    return figure


def training(log: Sequence[Mapping[str, Any]]) -> Figure:
    figure, (loss, score) = _figure(10, 2.8, 2)
    epochs, earlier = list[float](), 0.0
    for previous, entry in zip([None, *log], log, strict=False):
        if previous and previous.get("run", 1) != entry.get("run", 1):  # each run counts its epochs from 0
            earlier = epochs[-1]
            for panel in (loss, score):
                panel.axvline(earlier, color="grey", linewidth=0.5)
        epochs.append(earlier + entry["epoch"])
    loss.plot(epochs, [entry["loss"] for entry in log], ".-", color=_INK)
    loss.set(xlabel="epoch", ylabel="loss")
    for key, colour in (("train", _INK), ("val", _ACCENT)):
        if any(entry[key] is not None for entry in log):
            score.plot(
                epochs, [np.nan if entry[key] is None else entry[key] for entry in log], ".-", color=colour, label=key
            )
            score.legend(frameon=False)
    score.set_xlabel("epoch")
    _name_scores(score, log[-1]["metric"])
    return figure


def chips(results: Sequence[Mapping[str, Any]]) -> Figure:
    """Every chip's score, by age."""
    figure, (panel,) = _figure(10, 2.8)
    for calibrated, colour in ((False, _INK), (True, _ACCENT)):
        if some := sorted(
            (result for result in results if result["chip_calibrated"] == calibrated), key=lambda row: row["age"]
        ):
            ages = [max(result["age"], 1) for result in some]
            panel.plot(
                ages,
                [result["mean"] for result in some],
                "_-",
                color=colour,
                markersize=20,
                label="calibrated chips" if calibrated else "chips",
            )
            for age, result in zip(ages, some, strict=True):
                panel.plot([age] * len(result["scores"]), result["scores"], ".", color=colour, alpha=0.5)
    panel.axhline(results[-1]["float"], color="grey", linestyle="--", label="float")
    panel.set(xscale="log", xlabel="time since programming")
    measured = sorted({result["age"] for result in results})
    panel.set_xticks([max(age, 1) for age in measured], list(map(age_text, measured)))
    panel.set_xticks([], minor=True)
    _name_scores(panel, results[-1]["metric"])
    panel.legend(frameon=False)
    return figure


def sweep(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> Figure:
    figure, (by_value, by_cost) = _figure(10, 3.6, 2)
    labels = [", ".join(str(row[field]) for field in fields) for row in rows]
    means = [row["mean"] for row in rows]
    spreads = [row["std"] for row in rows]
    by_value.errorbar(range(len(rows)), means, spreads, fmt="o-", color=_INK, label="with noise")
    by_value.axhline(rows[0]["float"], color="grey", linestyle="--", label="float")
    by_value.set_xticks(range(len(rows)), labels, parse_math=False)
    by_value.set(xlabel=", ".join(fields), ylabel=rows[0]["metric"])
    by_value.legend(frameon=False)
    energies = [row.get("energy_pj", 0) / 1e6 for row in rows]
    by_cost.errorbar(energies, means, spreads, fmt="o", color=_INK)
    for label, point in zip(labels, zip(energies, means, strict=True), strict=True):
        by_cost.annotate(label, point, xytext=(6, 0), textcoords="offset points", parse_math=False)
    by_cost.set(xlabel="estimated energy a sample, µJ", ylabel=rows[0]["metric"])
    return figure


def front(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """Each pair of accuracy, energy and throughput. The points of the front are filled, and have their numbers."""
    figure, panels = _figure(10, 3.4, 3)
    values = {
        "score": [row["mean"] for row in rows],
        "estimated energy a sample, µJ": [row["energy_pj"] / 1e6 for row in rows],
        "samples a second": [row["samples_per_second"] for row in rows],
    }
    score, energy, rate = values
    for panel, (across, up) in zip(panels, ((energy, score), (rate, score), (rate, energy)), strict=True):
        colours = [_INK if row["on_front"] else "white" for row in rows]
        panel.scatter(values[across], values[up], facecolors=colours, edgecolors=_INK)
        for row, *point in zip(rows, values[across], values[up], strict=True):
            if row["on_front"] or not row["point"]:
                panel.annotate(row["point"] or "built", point, xytext=(4, 3), textcoords="offset points", fontsize=8)
        panel.set(xlabel=across, ylabel=up)
        panel.margins(0.12)
        panel.locator_params("x", nbins=4)
        if up == score:
            panel.axhline(rows[0]["float"], color="grey", linestyle="--", label="float")
            _name_scores(panel, rows[0]["metric"])
    panels[0].legend(frameon=False, loc="lower right")
    return figure
