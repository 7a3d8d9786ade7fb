"""The memory that training takes for each parameter, whole and with `cimc.shard`. Linux only.

    python benchmarks/sharding.py

Two networks of one width and different depths take Adam steps, with distillation from the float model. The difference
of their peaks, over that of their parameters, leaves out what does not grow with the model.
"""

import gc
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import distributed, nn

import cimc

WIDTH, DEPTHS = 768, (4, 20)


def peak_bytes() -> int:
    """Of this process since the last call."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(peak) * 1024


def peaks(build: Path, sharded: bool) -> torch.Tensor:
    """While the build is loaded, and while it trains."""
    gc.collect()
    peak_bytes()
    model = cimc.load(build).train()
    optimizer = torch.optim.Adam(cimc.shard(model) if sharded else model.parameters(), 1e-5)
    loading = peak_bytes()
    for x in torch.randn(2, 8, WIDTH):
        nn.functional.mse_loss(model(x), model.reference(x)[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor([loading, peak_bytes()])


def measure(builds: list[Path]) -> None:
    distributed.init_process_group("gloo")
    ranks = distributed.get_world_size()
    few, many = (peaks(build, sharded=ranks > 1) for build in builds)
    loading, training = (many - few) / ((DEPTHS[1] - DEPTHS[0]) * WIDTH * (WIDTH + 1))
    if not distributed.get_rank():
        print(f"{ranks} ranks, bytes a parameter on each: {loading:.1f} to load, {training:.1f} to train", flush=True)
    distributed.destroy_process_group()


def main() -> None:
    warnings.simplefilter("ignore", cimc.CimcWarning)  # random layers end far from float
    with tempfile.TemporaryDirectory() as folder:
        builds = [Path(folder) / str(depth) for depth in DEPTHS]
        for depth, build in zip(DEPTHS, builds, strict=True):
            module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth))).eval()
            plain = {"copies": False, "reconstruct": False, "gains": "maximum"}
            cimc.export(cimc.compile(module, "chipB", data=[torch.randn(8, WIDTH)], **plain), build)
        # With this, glibc returns freed tensors to the system at once.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384", "OMP_NUM_THREADS": "1"}
        for ranks in (1, 2, 4):
            launch = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
            subprocess.run([sys.executable, "-m", *launch, __file__, *builds], env=environment, check=True)


if __name__ == "__main__":
    measure(list(map(Path, sys.argv[1:]))) if sys.argv[1:] else main()
