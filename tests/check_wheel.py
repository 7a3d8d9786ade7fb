"""Install from the sdist with a C compiler and from a git URL without one, and run the main job."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOB = """
import sys, cimc
from cimc.cli import main
from cimc.kernels.library import available_paths

assert cimc.__file__.startswith(sys.argv[1]), cimc.__file__
print(available_paths())
for line in ("zoo get mlp -o model.pt", "zoo get fashion-mnist-test -o x.npz",
             "compile model.pt --target chipA --no-copies --quick",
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


def main_job(place, source, compiler):
    """Installs `source` under `place`, and returns what the job computes there."""
    site, environment = place / "site", os.environ | ({} if compiler else {"CC": "false"})
    run("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site, source, env=environment)
    installed = {each.relative_to(site).as_posix() for each in site.rglob("*")}
    assert not set(sources()) - installed, set(sources()) - installed
    assert {each.name.split("-")[0] for each in site.iterdir()} == {"cimc", "bin"}
    assert any("_fused" in each for each in installed) == compiler
    run("-c", JOB, site, cwd=place, env=os.environ | {"PYTHONPATH": str(site)})
    return (place / "y.npy").read_bytes()


def repository(folder):
    """A repository of the working tree as it is, committed or not."""
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=cimc", "-c", "user.email=cimc@invalid"]
    for command in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message", "The working tree"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


with tempfile.TemporaryDirectory() as temporary:
    top = Path(temporary)
    run("-m", "build", "--sdist", "--outdir", top, ROOT)
    results = {
        main_job(top / "sdist", next(top.glob("*.tar.gz")), compiler=True),
        main_job(top / "git", repository(top / "cimc.git"), compiler=False),
    }
    assert len(results) == 1, "the installations give different bits"
print("from the sdist with a compiler and from git without, the main job gives the same bits")
