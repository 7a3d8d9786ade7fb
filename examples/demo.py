"""The main job on the zoo's CNN and its slice of Fashion-MNIST: compile, train, evaluate and export."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

FOLDER = Path("build/demo")


def cimc(line: str) -> str:
    print(f"\n$ cimc {line}", flush=True)
    command = [sys.executable, "-m", "cimc", *shlex.split(line)]
    return subprocess.run(
        command, cwd=FOLDER, check=True, text=True, stdout=subprocess.PIPE if "--json" in line else None
    ).stdout


FOLDER.mkdir(parents=True, exist_ok=True)
cimc("zoo get cnn -o model.pt --force")
cimc("zoo get fashion-mnist-train -o train.npz --force")
cimc("zoo get fashion-mnist-test -o test.npz --force")
cimc("compile model.pt --target chipA -o cnn --force")
compiled = json.loads(cimc("eval cnn --data test.npz --trials 10 --json"))
cimc("train cnn --data train.npz --epochs 8")
trained = json.loads(cimc("eval cnn --data test.npz --trials 10 --json"))
exported = json.loads(cimc("eval cnn --data test.npz --engine onnx --json"))

print(f"\n{'accuracy':10}{'no noise':>10}   on 10 noisy chips")
print(f"{'float':10}{compiled['float']:10.1%}")
for name, result in (("compiled", compiled), ("trained", trained)):
    print(f"{name:10}{result['noise_free']:10.1%}   {result['mean']:.1%} ± {result['std']:.1%}")
print(f"{'ONNX':10}{exported['noise_free']:10.1%}")
