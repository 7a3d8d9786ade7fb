"""The commands, as a user types them."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import cimc
from cimc.benchmark.cases import LAYERS
from cimc.kernels import native
from cimc.kernels.library import current_path

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.conv(x).relu().mean((2, 3)))

class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    from cimc.cli import main

    folder = tmp_path_factory.mktemp("prepared")
    cimc.zoo.save("mlp", folder / "model.pt")
    cimc.zoo.save_data("fashion-mnist-test", folder / "test.npz")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(folder / "model.pt"), "--target", "chipa", "-o", str(folder / "b")])
    return folder


@pytest.fixture
def here(prepared, cli, tmp_path):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    return tmp_path


def answer(cli, line):
    status, out, err = cli(*line.split(), "--json")
    assert status == 0, err
    return json.loads(out)


def contents(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir() if each.is_file()}


def test_quick_commands_import_no_torch():
    script = "import sys, atexit; from cimc.cli import main"
    script += "; atexit.register(lambda: print('torch' in sys.modules)); main(sys.argv[1:])"
    for words in (["--help"], ["targets"], ["zoo", "list"]):
        done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, check=True)
        assert done.stdout.endswith("False\n") and len(done.stdout) > 200


def test_the_main_job(cli):
    assert cli("zoo", "get", "cnn", "-o", "my model.pt")[0] == 0
    status, out, _ = cli("compile", "my model.pt", "--target", "chipA", "--digital", "fc2", "--dump-dir", "dumps")
    assert status == 0 and "3 of 4 layers on arrays" in out and "digital (kept digital by the user): fc2" in out
    assert {"model.onnx", "program.json", "summary.json"} <= contents("build/my model-chipA").keys()
    assert len(list(Path("dumps").glob("*.ir"))) == len(answer(cli, "passes")["passes"])


def test_engines_agree_in_eval_and_run(cli, here):
    results = [
        answer(cli, f"eval b --data test.npz --trials 2 --engine {each}") for each in ("torch", "runtime", "onnx")
    ]
    assert len({each["noise_free"] for each in results}) == 1 and results[0]["float"] == 0.89
    assert [each["trials"] for each in results] == [2, 2, 0] and 0.8 < results[1]["mean"] < 0.91
    np.save("x.npy", np.load("test.npz")["x"][:7])
    for engine in ("torch", "runtime", "onnx"):
        answer(cli, f"run b --input x.npy --output {engine}.npy --engine {engine}")
        np.testing.assert_array_equal(np.load(f"{engine}.npy"), np.load("torch.npy"))


def test_a_users_own_model_file(cli):
    Path("net.py").write_text(NET)
    subprocess.run([sys.executable, "-c", NET + "import torch; torch.save(Net(), 'own.pt')"], check=True)
    assert "--code" in cli("compile", "own.pt", "--target", "chipB")[2]
    assert "--input-shape" in cli("compile", "own.pt", "--target", "chipB", "--code", "net.py")[2]
    summary = answer(cli, "compile own.pt --target chipB --code net.py --input-shape 1,3,8,8")
    assert [each["name"] for each in summary["layers"]] == ["conv", "fc"] and summary["calibration"] == "normal"
    np.save("large.npy", 100 * np.random.default_rng(0).normal(size=(2, 3, 8, 8)))
    assert "compile again with --data" in cli("run", "build/own-chipB", "--input", "large.npy", "--output", "y.npy")[2]


class Shell:
    def __reduce__(self):
        return os.system, ("touch ran",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.pt", "does not exist"),
        ("cut.pt", "copy or save it again"),
        ("test.npz", "pass data with --data"),
        ("shell.pt", "system"),
        ("weights.pt --code net.py --arch Branching --input-shape 1,3,8,8", "cannot be captured at"),
        ("model.pt --input-shape 1,3,32,32", "does not run on an input of shape"),
        ("nan.pt", "holds NaN"),
        ("model.pt --data nan.npy", "holds NaN"),
        ("model.pt --target chipZ", "there is no target chipZ"),
        ("model.pt --budget small", "cannot read the budget"),
    ],
)
def test_a_mistake_is_named_and_the_build_is_untouched(cli, here, words, message):
    broken, scope = nn.Linear(2, 2), {}
    broken.weight.data[0, 0] = torch.nan
    exec(NET, scope)
    for name, content in (("nan", broken), ("shell", Shell()), ("weights", scope["Net"]().state_dict())):
        torch.save(content, f"{name}.pt")
    Path("cut.pt").write_bytes(Path("nan.pt").read_bytes()[:-200])
    Path("net.py").write_text(NET)
    np.save("nan.npy", np.full((4, 1, 28, 28), np.nan))
    before = contents("b")
    status, out, err = cli("compile", *words.split(), *["--target", "chipA"] * ("--target" not in words), "-o", "b")
    assert status == 2 and message in err and "\n hint: " in err and len(err.splitlines()) == 2 and not out
    assert contents("b") == before and not Path("ran").exists()


def test_a_failing_pass_leaves_its_input_and_a_command(cli, here):
    Path("layers.toml").write_text("[fc2]\ncopies = 99\n")
    status, _, err = cli("compile", "model.pt", "--target", "chipA", "--layers", "layers.toml", "--dump-dir", "d")
    assert status == 2 and err.startswith("error: tile: fc2 is pinned to 99 copies")
    assert (
        Path("d/failed.ir").read_text().startswith("# before tile")
        and "--stop-after tile" in Path("d/reproduce.sh").read_text()
    )
    status, out, _ = cli("compile", "model.pt", "--target", "chipA", "--print-after", "lower", "--stop-after", "lower")
    assert "cim.linear" in out and not Path("build").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result_and_compile_spares_it(cli, here):
    shutil.copytree("b", "unbroken")
    line = "train {} --data test.npz --epochs 12"
    answer(cli, line.format("unbroken"))
    process, log = (
        subprocess.Popen([sys.executable, "-m", "cimc", *line.format("b").split()]),
        Path("b/training/log.jsonl"),
    )
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not cimc.summary(cimc.load("b"))["trained"]
    assert "--resume" in cli(*line.format("b").split())[2]
    assert "--force" in cli("compile", "model.pt", "--target", "chipA", "-o", "b")[2]
    assert "holds an unfinished run" in cli("eval", shutil.copytree("b", "c"), "--data", "test.npz", "--trials", 0)[2]
    answer(cli, line.format("b") + " --resume")
    assert contents("b") == contents("unbroken")
    assert not list(Path().glob(".*.lock"))


def test_verify_names_the_array_with_a_planted_gain(cli, here):
    assert answer(cli, "verify b")["passed"]
    plan = json.loads(Path("b/program.json").read_text())
    plan["arrays"][2]["tiles"][0]["adc_level"] += 1
    Path("b/program.json").write_text(json.dumps(plan))
    status, out, _ = cli("verify", "b")
    assert status == 1 and out.startswith("array 2 on chip 0 is the first that differs: fc2")


def test_a_layer_made_to_clamp_comes_first_in_diff(cli, here):
    Path("layers.toml").write_text("[fc2]\nadc_level = 63\ndac_level = 4\n")
    answer(cli, "compile model.pt --target chipA --layers layers.toml --no-copies --quick -o b")
    first = answer(cli, "diff b --data test.npz")["layers"][0]
    assert (first["name"], first["cause"]) == ("fc2", "adc_clamping") and "unpin its gains" in first["advice"]
    assert cli("diff", "b", "--data", "test.npz")[1].splitlines()[2].startswith("fc2")


def test_sweep_recalibrates_each_point_and_spares_other_files(cli, here):
    points = answer(cli, "sweep b --vary adc.bits=2,6 --vary precision.input_bits.max=6,8 --data test.npz --trials 1")[
        "points"
    ]
    assert points[0]["mean"] + 0.03 < points[3]["mean"] and points[0]["conversions"] < points[1]["conversions"]
    with Path("b/sweep.csv").open() as file:
        assert [row["adc.bits"] for row in csv.DictReader(file)] == ["2", "2", "6", "6"]
    assert Path("b/sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "did you mean bits" in cli("sweep", "b", "--vary", "adc.bit=3", "--data", "test.npz")[2]
    Path("mine.csv").write_text("mine")
    assert "did not write" in cli("sweep", "b", "--vary", "adc.bits=3", "--data", "test.npz", "-o", "mine.csv")[2]
    assert len(answer(cli, "sweep b --vary array.rows=100 --data test.npz --trials 0")["points"]) == 1


def test_calibrating_each_chip_takes_off_its_offsets(cli):
    x, module = torch.rand(200, 64) + 2, nn.Linear(64, 32).eval()
    np.savez("data.npz", x=x.numpy(), y=module(x).detach().numpy())
    cimc.export(cimc.compile(module, "chipB", data=[x], reconstruct=False, copies=False), "b")
    plain, calibrated = (
        answer(cli, f"eval b --data data.npz --trials 3 {each}") for each in ("--engine runtime", "--calibrate-chip")
    )
    assert calibrated["chip_calibrated"] and calibrated["mean"] < plain["mean"] / 2
    assert "runtime engine" in cli("eval", "b", "--data", "data.npz", "--calibrate-chip", "--engine", "torch")[2]


def test_bench_checks_and_times_every_contestant(cli, monkeypatch):
    monkeypatch.setitem(LAYERS, "depthwise", (LAYERS["depthwise"][0], (2, 96, 6, 6)))
    found = answer(cli, "bench --cases depthwise --repeats 1")
    times = found["seconds"]["depthwise"]
    assert {"cimc", "cimc, default mapping", "float", "floor", "torch loop", "onnx"} <= times.keys()
    assert min(times.values()) > 0 and found["reads"]["depthwise"] >= 1


@pytest.mark.slow
@pytest.mark.skipif(current_path() == "portable", reason="the C kernel was not built")
def test_bench_refuses_a_kernel_that_gives_other_bits(cli, monkeypatch):
    rescaled = native.rescaled
    monkeypatch.setattr(native, "rescaled", lambda *arguments: rescaled(*arguments) + 1)
    status, _, error = cli("bench", "--cases", "single")
    assert status == 2 and "the kernel on cpu and NumPy differ" in error


def test_a_size_that_a_free_axis_cannot_take_is_refused_by_every_engine(cli):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(18, 3)
    )
    cimc.export(cimc.compile(module, "chipA", data=[torch.randn(4, 1, 8, 8)]), "build")
    np.save("large.npy", large := np.ones((4, 1, 14, 14), np.float32))
    for words in (
        ["run", "--input", "large.npy", "-o", "y.npy"],
        *([each, "--data", "large.npy"] for each in ("eval", "train")),
    ):
        status, _, err = cli(words[0], "build", *words[1:])
        assert (
            status == 2
            and "large.npy has samples of shape [1, 14, 14]" in err
            and "compiled for samples of shape [1, 8, 8]" in err
        )
    with pytest.raises(cimc.CimcError, match="cannot take 72 channels or features"):
        cimc.runtime.load("build").run(large)
    with pytest.raises(Exception, match="Cannot split"):
        onnxruntime.InferenceSession("build/model.onnx").run(None, {"input": large})


class Ratings(torch.nn.Module):
    """Its inputs are named like operators, one is a bare id, and it ends in a bare squeeze."""

    def __init__(self):
        super().__init__()
        self.table, self.fc = torch.nn.Embedding(5, 2), torch.nn.Linear(5, 1)

    def forward(self, embedding, cat):
        return self.fc(torch.cat([self.table(embedding), cat], 1)).squeeze()


def test_inputs_named_like_operators_one_id_a_sample_and_a_lone_last_sample(cli):
    inputs = {"embedding": torch.arange(101) % 5, "cat": torch.randn(101, 3)}
    model = cimc.compile(Ratings().eval(), "chipB", {name: each[:1] for name, each in inputs.items()}, [inputs])
    assert cimc.export(model, "build")["inputs"] == {"embedding": "int64[?]", "cat": "float32[?,3]"}
    np.savez("x.npz", **inputs)
    for engine in ("torch", "runtime", "onnx"):
        assert cli("run", "build", "--input", "x.npz", "-o", "y.npy", "--engine", engine)[0] == 0
        assert np.load("y.npy").tolist() == model(**inputs).tolist()
