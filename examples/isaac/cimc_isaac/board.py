"""Stands in for a board. It knows cells, pulses and its ADC, and nothing of cimc."""

import json
import sys

import numpy as np

written = {}
for request in map(json.loads, sys.stdin):
    place, answer = tuple(request["place"]), None
    if request["command"] == "write":
        written[place] = np.random.default_rng([request["seed"] or 0, *place]).normal(
            request["cells"], request["sigma"]
        )
    else:
        sums = np.array(request["pulses"]) @ written[place]
        answer = np.rint(sums * request["gain"]).clip(0, request["top"]).astype(int).tolist()
    print(json.dumps(answer), flush=True)
