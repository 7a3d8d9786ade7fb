"""What `cimc eval` and `explore` have measured on a build, kept for its report with the name of its weights."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from cimc.errors import CimcError
from cimc.storage.files import is_marked
from cimc.storage.formats import read_record, reading, stored, write_record

FILE, FRONT = "evaluations.json", "front.json"
# What `cimc report`, `sweep` and `explore` write into a build, each with the mark that it has near its start.
MARKS = {
    "report.html": b'<meta name="generator" content="cimc">',
    "sweep.csv": b"metric,float,noise_free",
    "sweep.png": b"cimc sweep",
    "front.csv": b"point,budget,metric",
    "front.png": b"cimc explore",
}


def score_text(metric: str, value: float) -> str:
    return f"{value:.2%}" if is_share(metric) else f"{value:.5g}"


def is_share(metric: str) -> bool:
    """Whether a metric is shown in percent."""
    return metric in ("accuracy", "agreement", "f1")


def reports_in(build: Path) -> list[str]:
    return [name for name, mark in MARKS.items() if is_marked(build / name, mark)]


def weights_in(build: Path) -> str:
    """The name of the weights that a build holds now: the last of its lineage."""
    record = read_record(build, "graph.json")
    with reading(build / "graph.json"):
        if lineage := record["provenance"].get("lineage"):
            return str(lineage[-1])
    # A build of format 1 has no lineage, and goes by its file.
    with reading(path := stored(build, "graph.safetensors")), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def evaluations(build: Path) -> list[dict[str, Any]]:
    """The scores of the weights that the build holds now."""
    if not (build / FILE).exists():
        return []
    record, weights = read_record(build, FILE), weights_in(build)
    with reading(build / FILE):
        return [score for score in record["evaluations"] if score.get("weights", weights) == weights]


def remember(build: Path, result: dict[str, Any], weights: str) -> None:
    """Add a result of the named weights, in place of an earlier one of the same kind."""
    kind = ("data", "engine", "age", "chip_calibrated", "metric")
    others = [score for score in evaluations(build) if any(score.get(key) != result[key] for key in kind)]
    with contextlib.suppress(CimcError):  # a read-only build can still be scored
        write_record(build / FILE, {"evaluations": [*others, result | {"weights": weights}]})


def front(build: Path) -> list[dict[str, Any]]:
    """The points of the last exploration, if that began from the weights that the build holds now."""
    if not (build / FRONT).exists():
        return []
    record = read_record(build, FRONT)
    with reading(build / FRONT):
        return list(record["points"]) if record["weights"] == weights_in(build) else []


def remember_front(build: Path, points: list[dict[str, Any]], weights: str) -> None:
    write_record(build / FRONT, {"weights": weights, "points": points})
