"""Compile Hugging Face models for chipB, and compare each one's ONNX file with its trainable graph.

    python benchmarks/large_models.py [NAME...]

The inputs are random, so the distances say whether the engines agree, and nothing about accuracy.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

import cimc
from cimc.api.engines import distances
from cimc.api.sources import compile_source, open_source
from cimc.capture.examples import example_call

MODELS = {
    "google/vit-base-patch16-224": [],
    "openai/whisper-tiny": [],
    "google-t5/t5-small": [],
    "facebook/detr-resnet-50": ["pixel_values=1,3,256,256"],
}

for name in sys.argv[1:] or MODELS:
    start = time.perf_counter()
    source = open_source(f"hf:{name}", input_shape=MODELS.get(name, ()))
    model = compile_source(source, "chipB")
    with tempfile.TemporaryDirectory() as folder:
        summary = cimc.export(model, folder)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        torch.manual_seed(1)
        batch = model.signature.flatten(*example_call(source.module, source.inputs, None))
        found = distances(model, Path(folder), batch)
    print(f"{name}: {summary['macs_on_arrays']:.2%} of the products with fixed weights on {summary['arrays']} arrays")
    print(
        f"  compiled in {seconds:.0f} s, peak {peak:.1f} GB so far; from the graph:",
        {k: f"{v:.2%}" for k, v in found.items()},
    )
    print("  on the host:", sorted({(each["op"], each["reason"]) for each in summary["host_products"]}))
