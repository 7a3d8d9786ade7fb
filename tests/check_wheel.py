"""Build a wheel from the sdist, with and without a C compiler, and run the main job from it outside the checkout."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOB = """
import sys, cimc
from cimc.cli import main
from cimc.kernels.library import available_paths

assert cimc.__file__.startswith(sys.argv[1]), cimc.__file__
print(available_paths())
for line in ("zoo get mlp -o model.pt", "zoo get fashion-mnist-test -o x.npz", "compile model.pt --target chipA",
             "run build/model-chipA --input x.npz --output y.npy"):
    try:
        main(line.split())
    except SystemExit as exit:
        assert not exit.code, line
"""


def run(*command, **options):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def sources():
    folders = {"cimc": "cimc", "passes": "cimc/passes", "backends": "cimc/backends", "models_zoo": "cimc/zoo"}
    for folder, package in folders.items():
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".toml", ".safetensors", ".npz", ".j2", ".in"):
                yield f"{package}/{path.relative_to(ROOT / folder).as_posix()}"


with tempfile.TemporaryDirectory() as temporary:
    run("-m", "build", "--sdist", "--outdir", temporary, ROOT)
    (sdist,) = Path(temporary).glob("*.tar.gz")
    results = []
    for name, compiler in (("with-compiler", {}), ("without", {"CC": "false"})):
        place = Path(temporary) / name
        run("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", place, sdist, env=os.environ | compiler)
        with zipfile.ZipFile(next(place.glob("*.whl"))) as wheel:
            assert not set(sources()) - set(wheel.namelist()), set(sources()) - set(wheel.namelist())
            assert {each.split("/")[0].split("-")[0] for each in wheel.namelist()} == {"cimc"}
            assert any("_fused" in each for each in wheel.namelist()) == (not compiler)
            wheel.extractall(place / "site")
        run("-c", JOB, place / "site", cwd=place, env=os.environ | {"PYTHONPATH": str(place / "site")})
        results.append(
            (place / "build" / "model-chipA" / "model.onnx").stat().st_size and (place / "y.npy").read_bytes()
        )
    assert results[0] == results[1], "the portable path gives other bits"
print("both wheels run the main job, with the same bits")
