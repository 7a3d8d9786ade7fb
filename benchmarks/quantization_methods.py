"""RGR against STE, the KL loop on against off, and LGVR's widths against uniform ones, on `digital` at equal steps.

    python benchmarks/quantization_methods.py --data cifar10-train.npz

A run has converged at the end of the first 25 steps whose loss is within 10% of the last loss of STE with that seed.
"""

import copy
import statistics

from short_runs import EPOCH, Study

import cimc
from cimc.hardware.target import target_from

BASE = {"stages": {"qat": 1.0, "bat": 0.0}, "qat": {"ramp": 0.0}, "kl": {"enabled": False}, "rgr": {"strength": 0.0}}
ESTIMATORS = {
    "STE": {},
    "RGR with the α network": {"rgr": {"probe_every": EPOCH}},
    "RGR with α = 1": {"rgr": {"probe_every": EPOCH, "alpha": 1.0}},
    "STE with the KL loop": {"kl": {"enabled": True}},
}


def digital(low, high):
    widths = {"low": low, "high": high, "max": 8}
    return target_from({"name": "digital", "precision": {"weight_bits": widths, "input_bits": widths}}, "the benchmark")


def mean_widths(model):
    inner = cimc.summary(model)["layers"][1:-1]
    stored = sum(each["weight_bits"] * each["weights"] for each in inner) / sum(each["weights"] for each in inner)
    return {name: statistics.fmean(each[name] for each in inner) for name in ("input_bits", "weight_bits")} | {
        "bits a weight": stored
    }


study = Study(__doc__, ["estimators", "widths"])
narrow = study.compile(digital(2, 2))  # through the target, since widths from options are pinned
for seed in range(study.options.seeds * ("estimators" in study.options.only)):
    for arm, changes in ESTIMATORS.items():
        log = study.train(model := copy.deepcopy(narrow), seed, BASE | changes)
        if arm == "STE":
            goal = 1.1 * log[-1]["loss"]
        figures = {"steps to converge": next((each["step"] for each in log if each["loss"] <= goal), log[-1]["step"])}
        for key in log[0].keys() & {"direction_error_ste", "direction_error_rgr"}:
            figures[key] = statistics.fmean(each[key] for each in log)
        study.record(f"W2A2, {arm}", **study.score(model), **figures, **mean_widths(model))
if "widths" in study.options.only:
    median = statistics.median(each["lgvr"] for each in cimc.summary(narrow)["layers"][1:-1])
    plans = {"LGVR, 2 or 4 bits": {"threshold": median}, "uniform, 3 bits": {"weight_bits": 3, "input_bits": 3}}
    for arm, options in plans.items():
        start = study.compile(digital(2, 4), **options)
        for seed in range(study.options.seeds):
            study.train(model := copy.deepcopy(start), seed, BASE)
            study.record(arm, **study.score(model), **mean_widths(model))
study.report()
