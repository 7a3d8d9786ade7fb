import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cimc

NAME = "<script>alert($x^$)</script>"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("report"), torch.randn(32, 6)
    module = nn.Sequential(nn.Linear(6, 8), nn.ReLU())
    module.add_module(NAME, nn.Linear(8, 3))
    cimc.train(cimc.compile(module, "chipC", data=[x]), [x], epochs=2, build=folder / "b")
    np.save(folder / "x.npy", x.numpy())
    return folder / "b"


@pytest.fixture
def page(cli, build):
    for age in ("1s", "1y"):
        assert cli("eval", build, "--data", build.parent / "x.npy", "--age", age, "--trials", 2)[0] == 0
    assert cli("report", build, "-o", "report.html")[0] == 0
    return Path("report.html")


def test_the_page_is_whole_offline_and_names_stay_text(cli, build, page):
    text = page.read_text()
    assert text.count('<img src="data:') == 5 and "http" not in text.replace("http-equiv", "") and "<script" not in text
    assert (
        "&lt;script&gt;" in text
        and "<td>1 y</td>" in text
        and all(f"<summary>{each}</summary>" in text for each in ("capture", "tile"))
    )
    header = text.partition("<h2>")[0]
    assert all(
        words in header for words in ("agreement on noisy chips", "in float", "1 y after", "energy", "throughput")
    )
    assert "train" not in cli("diff", build, "--data", build.parent / "x.npy")[1]
    assert cli("report", build, "-o", page)[0] == 0
    Path("mine.html").write_text("mine")
    assert cli("report", build, "-o", "mine.html")[0] == 2 and Path("mine.html").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_draws_every_picture(page):
    probe = "<script>onload = () => document.title = [...document.images].filter(i => i.naturalWidth).length</script>"
    page.write_text(page.read_text().replace("<head>", "<head>" + probe))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), *root, "--user-data-dir=profile", "--dump-dom", page.resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>5</title>" in shown and shown.count("<script") == 1 and shown.count("<figure>") == 2
