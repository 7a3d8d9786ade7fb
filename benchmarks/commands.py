"""The CPU seconds of each command on one model, without Python's start. They run in one process, in a new folder.

python benchmarks/commands.py small
python benchmarks/commands.py large --text FILE     # DistilGPT2; needs the hf extra
python benchmarks/commands.py swin                  # likewise; only compiles and exports
"""

import argparse
import contextlib
import io
import shlex
import tempfile
import time
import warnings
from pathlib import Path

import torch

import cimc
from cimc.cli import main

SMALL = """
zoo get cnn -o model.pt
zoo get fashion-mnist-train -o train.npz
zoo get fashion-mnist-test -o test.npz
compile model.pt --target chipA --data train.npz -o build
eval build --data test.npz --trials 2
eval build --data test.npz --trials 1 --engine runtime
eval build --data test.npz --engine onnx
run build --input test.npz --output scores.npy
diff build --data test.npz
report build
verify build
sweep build --vary adc.bits=3,5 --data test.npz --trials 1
explore build --data test.npz --trials 1
tune build --data test.npz --epochs 1 -o tuned
train build --data test.npz --epochs 1
patterns --target chipA -o patterns
measure patterns --backend chipA
fit patterns -o measured.toml
"""
LARGE = """
compile hf:distilbert/distilgpt2 --target chipB --data {text} --digital lm_head --quick --no-copies -o build
eval build --data {text} --limit 2 --trials 1
run build --prompt "The history of the computer" --max-new-tokens 32
run build --prompt "The history of the computer" --max-new-tokens 32 --engine runtime
report build
verify build
"""


@contextlib.contextmanager
def timed(name):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
    print(f"{time.process_time() - start:7.1f} s  {name}", flush=True)


def run_commands(lines):
    for line in lines.strip().splitlines():
        with timed(f"cimc {line}"):
            try:
                main(shlex.split(line))
            except SystemExit as end:
                if end.code:
                    raise


def swin():
    import transformers

    sizes = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
    config = transformers.SwinConfig(depths=[2, 2], num_heads=[2, 2], **sizes)
    module, compile_model = transformers.SwinForImageClassification(config).eval(), cimc.compile
    with timed("compile"):
        model = compile_model(module, "chipB", data=[{"pixel_values": torch.randn(16, 3, 32, 32)}])
    with timed("export"):
        cimc.export(model, "build")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["small", "large", "swin"])
    parser.add_argument("--text", type=Path, default=Path("wiki.valid.txt"), help="to calibrate and score on")
    options = parser.parse_args()
    text = shlex.quote(str(options.text.resolve()))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if options.model == "swin":
            swin()
        else:
            run_commands(SMALL if options.model == "small" else LARGE.format(text=text))
