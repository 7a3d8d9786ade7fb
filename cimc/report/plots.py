"""Plots, as matplotlib figures. No user's name goes through mathtext."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cimc.analysis.diagnosis import CAUSES, SUM_EDGES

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


def as_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "cimc", "font.family": "sans-serif"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def sensitivity(layers: Sequence[Mapping[str, Any]]) -> Figure:
    figure, (ratios, widths) = _figure(10, 2.8, 2)
    ratios.bar(
        range(len(layers)), [layer["lgvr"] for layer in layers], color=_INK, log=any(layer["lgvr"] for layer in layers)
    )
    ratios.axhline(1, color=_ACCENT, linewidth=1)
    ratios.set(xlabel="layer", ylabel="LGVR")
    for key, colour in (("input_bits", _INK), ("weight_bits", _ACCENT)):
        widths.step(
            range(len(layers)), [layer[key] or np.nan for layer in layers], ".-", where="mid", color=colour, label=key
        )
    widths.set(xlabel="layer", ylabel="bits", ylim=(0, None))
    widths.legend(frameon=False, ncols=2, loc="lower center")
    for panel in (ratios, widths):
        panel.locator_params("x", integer=True)
    return figure


def errors(diagnosis: Sequence[Mapping[str, Any]]) -> Figure:
    """Each bar is as long as the total error, and split by the causes' shares of the variance."""
    worst = diagnosis[:_MOST_BARS]
    figure, (panel,) = _figure(10, 1.2 + 0.2 * len(worst))
    squares = np.square([[layer[cause] for cause in CAUSES] for layer in worst])
    parts = squares / squares.sum(1, keepdims=True).clip(1e-30) * [[100 * layer["total"]] for layer in worst]
    for index, cause in enumerate(CAUSES):
        panel.barh(
            range(len(worst)),
            parts[:, index],
            left=parts[:, :index].sum(1),
            label=cause.replace("_", " ").replace("adc", "ADC"),
        )
    _name_rows(panel, [layer["name"] for layer in worst])
    panel.set_xlabel("error, % of the output's spread")
    figure.legend(frameon=False, ncols=len(CAUSES), loc="outside upper center")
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
    score.set(xlabel="epoch", ylabel=log[-1]["metric"])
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
    panel.set(xscale="log", xlabel="seconds since programming", ylabel=results[-1]["metric"])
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
