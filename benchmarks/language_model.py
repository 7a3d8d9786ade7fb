"""Compile a causal language model for chipB, then score it, generate, export and train, with each step's cost.

    python benchmarks/language_model.py FOLDER_OF_WIKITEXT2 [--model NAME] [--quick] [--windows N] [--steps STEP...]

It calibrates on the validation text and scores as the zoo's language task does. Results are printed as they come, and
the model is kept, so `--steps` without `compile` goes on from it. Times are CPU seconds.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import torch

import cimc
from cimc.api.engines import engine, on_graph
from cimc.frontend.hugging_face_model import with_interface
from cimc.ir.model import evaluating
from cimc.ir.model_files import read_model_files, write_model_files
from cimc.pipeline.manager import Observer
from cimc.zoo.tasks.language import Language
from cimc.zoo.tasks.pretrained import part

STEPS = ["compile", "score", "generate", "export", "train"]
PROMPT, PREFIXES, TIMED_TOKENS = "The history of the computer began", (16, 256, 1024), 16

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--folder", type=Path, default=Path("build/language-model"))
parser.add_argument("--quick", action="store_true")
parser.add_argument("--windows", type=int, help="calibrate on only this many windows of 128 tokens")
parser.add_argument("--digital", nargs="*", default=["lm_head"])
parser.add_argument("--chips", type=int, default=1)
parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
options = parser.parse_args()


class Log(Observer):
    """Prints what was done since the last line."""

    def __init__(self):
        self.start = time.process_time()

    def __call__(self, text):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{text}  [{time.process_time() - self.start:.1f} s, peak so far {peak:.1f} GiB]", flush=True)
        self.start = time.process_time()

    def after(self, name, graph, context):
        self(f"  {name}")


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.process_time())

    def end(self):
        pass


def seconds_a_token(model, prefix):
    ids, clock = torch.as_tensor(task.test.inputs["input_ids"]).flatten()[None, :prefix], Clock()
    model.generate(ids, min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS, do_sample=False, streamer=clock)
    return np.median(np.diff(clock.times[1:]))


def continuation(model, **settings):
    prompt = task.tokenizer(PROMPT, return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=40, do_sample=False, repetition_penalty=1.2, **settings)[0]


Language.repository, log = options.model, Log()
task, kept = Language([options.data]), options.folder / "compiled"
log(f"loaded {options.model}")

if "compile" in options.steps:
    data = part(task.train, np.arange(options.windows)) if options.windows else task.train
    settings = {"digital": options.digital, "quick": options.quick, "normalize": task.preprocessing}
    start = time.process_time()
    model = cimc.compile(task.model(), "chipB", data=data, observers=[log], **settings)
    log(f"compiled in {time.process_time() - start:.0f} s")
    kept.mkdir(parents=True, exist_ok=True)
    write_model_files(model, kept)
else:
    model = with_interface(read_model_files(kept))

if "score" in options.steps:
    with evaluating(model):
        log(f"perplexity in float: {(in_float := task.score(on_graph(model, model.reference))):.3f}")
    for seed in range(options.chips):
        with engine(model, "torch", seed=seed) as run:
            log(f"perplexity on chip {seed}: {(score := task.score(run)):.3f}, {score / in_float - 1:+.1%}")

if "generate" in options.steps:
    log(f"float: {task.tokenizer.decode(continuation(task.model()))!r}")
    with cimc.programmed(model, seed=0):
        log(f"chip 0: {task.tokenizer.decode(continuation(model))!r}")
    log(f"without noise: {task.tokenizer.decode(cached := continuation(model))!r}")
    same = (continuation(model, use_cache=False) == cached).cumprod(0).sum()
    log(f"without the cache, the first {same} of its {len(cached)} tokens are the same")
    for prefix in PREFIXES:
        ours, theirs = seconds_a_token(model, prefix), seconds_a_token(task.model(), prefix)
        log(f"a token after {prefix}: {ours:.3f} s, and {theirs:.3f} s in float")

if "export" in options.steps:
    summary = cimc.export(model, options.folder / "build")
    log(f"exported: {summary['arrays']} arrays, {summary['macs_on_arrays']:.1%} of the weight products")

if "train" in options.steps:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)
    for step in range(3):
        ids = task.train.batch(np.arange(2 * step, 2 * step + 2))[0][0]
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"training step on 2 x 128 tokens: loss {loss.item():.3f}")
