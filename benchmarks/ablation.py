"""What each part of training buys on chipA, with its 4-bit ADC and with a 3-bit one, at equal steps.

python benchmarks/ablation.py --data cifar10-train.npz
"""

import copy

from short_runs import Study

import cimc
from cimc.backends import find_backend

QAT_ONLY, BOTH = {"qat": 1.0, "bat": 0.0}, {"qat": 0.25, "bat": 0.75}
ARMS = {
    "noise-only QAT": {"stages": QAT_ONLY, "qat": {"ramp": 0.0}},
    "progressive QAT": {"stages": QAT_ONLY},
    "progressive QAT, BAT with fixed gains": {"stages": BOTH, "optimizer": {"gain_rate": 0.0}},
    "progressive QAT, BAT with trained gains": {"stages": BOTH},
    "the same, with a gain_rate of 0.02": {"stages": BOTH, "optimizer": {"gain_rate": 0.02}},
    "BAT alone": {"stages": {"qat": 0.0, "bat": 1.0}},
}

study = Study(__doc__, ["4", "3"])
chip = find_backend("chipA").target
for bits in study.options.only:
    target = chip.model_copy(update={"adc": chip.adc.model_copy(update={"bits": int(bits)})})
    start = study.compile(target)
    plain = study.compile(target, reconstruct=False)
    for seed in range(study.options.seeds):
        study.record(f"{bits}-bit ADC, no training, no reconstruction", **study.score(plain, seed))
        study.record(f"{bits}-bit ADC, no training", **study.score(start, seed))
        for arm, recipe in ARMS.items():
            study.train(model := copy.deepcopy(start), seed, recipe | {"kl": {"enabled": False}})
            study.record(f"{bits}-bit ADC, {arm}", **study.score(model, seed))
            if arm == "progressive QAT":
                cimc.map_to_chip(model, study.batches, gains="maximum")
                study.record(f"{bits}-bit ADC, {arm}, gains from the maximum", **study.score(model, seed))
study.report()
