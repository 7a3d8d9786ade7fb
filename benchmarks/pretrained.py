"""What a compile with default settings and no labels costs a pretrained model, on data that it was not fitted to.

    python benchmarks/pretrained.py photos FOLDER --model timm/resnet18.a1_in1k --target chipA [--option NAME=VALUE]
    python benchmarks/pretrained.py sentences FOLDER_OF_SST2 --model sentence-transformers/all-MiniLM-L6-v2

Of the labelled photos, the even ones calibrate and the odd ones are scored. Sentences are calibrated on SST-2's
training split, and scored by the cosine between the chip's and float's mean-pooled embeddings of its development split.
The chips share the scored samples, so one pass averages over both. Times are CPU seconds.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import cimc
from cimc.api.sources import open_source
from cimc.training.memory import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("kind", choices=["photos", "sentences"])
parser.add_argument("data", type=Path)
parser.add_argument("--model", required=True)
parser.add_argument("--target", default="chipB")
parser.add_argument("--option", action="append", default=[], help="of cimc.compile, with its value in JSON")
parser.add_argument("--calibration", type=int, default=256, help="how many samples")
parser.add_argument("--padding", type=int, help="pad every sentence to this many tokens")
parser.add_argument("--chips", type=int, default=5)
options = parser.parse_args()
keep_freed_memory()


def photos():
    """The model, the calibration's batches, the scored ones, and each sample's score for a model and a batch."""
    source = open_source(f"hf:{options.model}", data=[options.data])
    even, odd = (np.arange(first, len(source.data), 2) for first in (0, 1))
    calibration, scored = (
        [source.data.batch(rows[first : first + 10]) for first in range(0, len(rows), 10)]
        for rows in (even[: options.calibration], odd)
    )

    def hits(model, batch):
        return 100.0 * (model(*batch[0]).logits.argmax(1) == batch[1])

    return source.module, [inputs[0] for inputs, _ in calibration], scored, hits


def sentences():
    tokenizer, module = AutoTokenizer.from_pretrained(options.model), AutoModel.from_pretrained(options.model).eval()
    padding = {"padding": "max_length", "max_length": options.padding} if options.padding else {"padding": True}

    def batches(split, count):
        lines = (options.data / f"{split}.tsv").read_text(encoding="utf-8").splitlines()[1:]
        texts = [line.split("\t")[0] for line in lines[:: len(lines) // count][:count]]
        return [
            dict(tokenizer(texts[first : first + 16], return_tensors="pt", **padding)) for first in range(0, count, 16)
        ]

    def cosines(model, batch):
        mask = batch["attention_mask"][..., None]
        return torch.cosine_similarity(*((each(**batch).last_hidden_state * mask).sum(1) for each in (model, module)))

    return module, batches("train", options.calibration), batches("dev", 160), cosines


module, calibration, scored, score = photos() if options.kind == "photos" else sentences()
settings = {name: json.loads(value) for name, value in (each.split("=", 1) for each in options.option)}
start = time.process_time()
model = cimc.compile(module, options.target, data=calibration, **settings)
print(f"compiled in {time.process_time() - start:.0f} s for {cimc.summary(model)['arrays']} arrays", flush=True)
print(model.provenance.findings, flush=True)
with torch.no_grad():
    floats, ours = [], []
    for chip in range(options.chips):
        with cimc.programmed(model, seed=chip):
            ours += [score(model, batch) for batch in scored[chip :: options.chips]]
        floats += [score(module, batch) for batch in scored[chip :: options.chips]]
floats, ours = torch.cat(floats), torch.cat(ours)
error = (floats - ours).std() / len(ours) ** 0.5
print(f"float {floats.mean():.4g}, compiled {ours.mean():.4g}, standard error of the difference {error:.2g}")
