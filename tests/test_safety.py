"""Files stay in their folders, users' files survive, sizes are bounded, and a failure leaves a whole build."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import assert_refused, chip, contents, mlp
from torch import nn

import cimc
from cimc import CimcError
from cimc.data.dataset import load_data
from cimc.frontend.model_file import load_model
from cimc.inputs.preprocessing import Preprocessing

X = torch.randn(32, 12, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("original") / "build"
    cimc.train(cimc.compile(mlp(), "chipA", data=[X]), [X], epochs=1, build=folder)
    return folder


@pytest.fixture
def build(original, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    return shutil.copytree(original, tmp_path / "build")


READERS = {
    "graph.json": cimc.load,
    "graph.safetensors": cimc.load,
    "float.safetensors": cimc.load,
    "program.safetensors": cimc.runtime.load,
    "model.onnx": cimc.runtime.load,
    "vectors.safetensors": cimc.runtime.verify,
    "training/checkpoint.safetensors": lambda build: cimc.train(
        cimc.load(build), [X], epochs=1, build=build, resume=True
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_a_flipped_bit_is_refused_by_name(build, name):
    content = (build / name).read_bytes()
    for place in np.random.default_rng(0).integers(len(content) // 4, len(content) - 20, 12):
        (build / name).write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(CimcError, match="damaged" if name == "graph.json" else f"{name} is damaged"):
            READERS[name](build)


def test_line_ends_and_a_model_saved_again_are_no_damage(build):
    wanted = cimc.runtime.load(build).run(X.numpy())
    for path in build.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    proto = onnx.load(build / "model.onnx")
    proto.producer_name = "another tool"
    onnx.save(proto, build / "model.onnx")
    assert cimc.runtime.load(build).run(X.numpy()).tolist() == cimc.load(build)(X).tolist() == wanted.tolist()


@pytest.mark.parametrize("name", [*READERS, "program.json"])
def test_a_link_out_of_the_build_is_not_read(build, tmp_path, name):
    (build / name).symlink_to((build / name).rename(tmp_path / "outside"))
    with pytest.raises(CimcError, match=f"{name} is a link that leads out"):
        READERS.get(name, cimc.runtime.load)(build)


def test_nothing_is_written_through_a_link_in_the_build(cli, build, tmp_path):
    (tmp_path / "outside").mkdir()
    for name in ("report.html", "sweep.csv", "sweep.png", "evaluations.json"):
        (build / name).symlink_to(tmp_path / "outside" / name)
    assert cli("report", build)[0] == cli("eval", build, "--data", "x.npy", "--trials", 0)[0] == 0
    assert cli("sweep", build, "--vary", "adc.bits=5", "--data", "x.npy", "--trials", 0)[0] == 0
    shutil.rmtree(build / "training")
    (build / "training").symlink_to(tmp_path / "outside")
    assert "leads out of the build" in cli("train", build, "--data", "x.npy")[2]
    assert not list((tmp_path / "outside").iterdir())


def test_a_build_cannot_name_other_files(cli, build, tmp_path):
    (tmp_path / "secret.toml").write_text("password = 1")
    plan = json.loads((build / "program.json").read_text())
    (build / "program.json").write_text(json.dumps(plan | {"backend": "secret.toml"}))
    assert "there is no target secret.toml" in cli("verify", build)[2]
    onnx.save(onnx.load(build / "model.onnx"), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "m.onnx").rename(build / "model.onnx")
    for engine in ("runtime", "onnx"):
        assert "refers to another file" in cli("run", build, "--input", "x.npy", "-o", "y.npy", "--engine", engine)[2]


def test_an_image_folder_starts_no_program_and_a_loop_of_links_adds_nothing(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "a" / "one.png")
    (tmp_path / "a" / "again").symlink_to(tmp_path / "a")
    preprocessing = Preprocessing().with_normalize("unit")
    assert len(load_data([tmp_path], None, preprocessing)) == 1
    Image.new("L", (4, 4)).save(tmp_path / "a" / "two.png", "EPS")
    with pytest.raises(CimcError, match=r"two\.png: cannot identify"):
        load_data([tmp_path], None, preprocessing)


def test_users_files_outlast_a_new_build_wherever_they_lie(build):
    (build / "training" / "notes.txt").write_text("mine")
    with (build / "open.log").open("w") as log:
        cimc.export(cimc.compile(mlp(), "chipB", data=[X]), build, force=True)
        log.write("after")
    assert contents(build / "training") == {"notes.txt": b"mine"} and (build / "open.log").read_text() == "after"
    cimc.export(cimc.load(build), build)


def test_dumps_and_outputs_replace_only_their_own_kind(cli, build, tmp_path):
    (tmp_path / "01-fix.diff").write_text("mine")
    for _ in range(2):
        cimc.compile(mlp(), "chipA", data=[X], dump_dir=tmp_path, stop_after="canonicalize")
        assert cli("run", build, "--input", "x.npy", "-o", "y.npz")[0] == 0
    (tmp_path / "errors.tsv").write_text("mine")
    np.savez(tmp_path / "train.npz", x=X.numpy())
    with pytest.raises(CimcError, match=r"errors\.tsv exists, and cimc did not write it"):
        cimc.compile(mlp(), "chipA", data=[X], dump_dir=tmp_path)
    assert "add --force" in cli("run", build, "--input", "x.npy", "-o", "train.npz")[2]
    assert (tmp_path / "01-fix.diff").read_text() == (tmp_path / "errors.tsv").read_text() == "mine"
    assert list(np.load(tmp_path / "train.npz")) == ["x"]
    assert cli("run", build, "--input", "x.npy", "-o", "train.npz", "--force")[0] == 0


KILLED = """
import os, sys
from pathlib import Path
from cimc.storage.folders import replacing

left = int(sys.argv[1])
def count(event, arguments):
    global left
    left -= event == "open" or event.startswith(("os.", "shutil.", "ctypes."))
    if left < 0:
        os._exit(9)
sys.addaudithook(count)
with replacing(Path("build"), ["a", "b"]) as fresh:
    for name in "ab":
        (fresh / name).write_text("new")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the swap is two renames")
def test_a_kill_at_any_point_leaves_the_old_folder_or_the_new(tmp_path):
    seen, status = [], 9
    while status == 9:
        folder = tmp_path / str(len(seen)) / "build"
        folder.mkdir(parents=True)
        for name in ("a", "b", "mine"):
            (folder / name).write_text("old")
        status = subprocess.run([sys.executable, "-c", KILLED, str(len(seen))], cwd=folder.parent).returncode
        seen.append((folder / "a").read_bytes())
        assert contents(folder) == {"a": seen[-1], "b": seen[-1], "mine": b"old"}
    assert status == 0 and seen == sorted(seen, reverse=True) and seen.count(b"old") > 5 and seen.count(b"new") > 1


@pytest.mark.parametrize("room", [100, 9000])
def test_a_disk_that_fills_leaves_the_build_and_its_checkpoint(cli, build, room):
    before, limits = contents(build), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = cimc.load(build)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(CimcError, match=r"cannot write .*File too large"):
            cimc.export(model, build)
        with pytest.raises(CimcError, match=r"cannot write .*File too large"):
            cimc.train(model, [X], epochs=1, build=build)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(build) == before and sorted(os.listdir(build.parent)) == ["build", "x.npy"]  # noqa: PTH208


def test_sizes_past_the_limits_are_refused(build, tmp_path):
    huge = nn.Linear(1, 1)
    huge.weight = nn.Parameter(torch.zeros(1, dtype=torch.half).expand(10**6, 10**6))
    torch.save(huge, tmp_path / "huge.pt")
    assert_refused("1,000,000,000,001 parameters", load_model, str(tmp_path / "huge.pt"), zoo={})
    torch.save(huge.weight.data, tmp_path / "huge.pt")
    assert_refused("2,000,000,000,000 bytes", load_data, [tmp_path / "huge.pt"], None, Preprocessing())
    torch.save(range(10**10), tmp_path / "huge.pt")
    assert_refused("a range has", load_model, str(tmp_path / "huge.pt"), zoo={})
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
    )
    for claimed, message in ((None, "is cut short"), (2**40, "bytes to read at once")):
        with zipfile.ZipFile(tmp_path / "huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", header.getvalue())
            archive.filelist[0].file_size = claimed or archive.filelist[0].file_size
        assert_refused(message, load_data, [tmp_path / "huge.npz"], None, Preprocessing())
    with (tmp_path / "huge.toml").open("w") as file:
        file.truncate(2**25)
    assert_refused(r"huge\.toml has 33,554,432 bytes", cimc.compile, mlp(), tmp_path / "huge.toml", data=[X])
    for shape in ("100000,100000", "1,3,20000,20000"):
        assert_refused("values, and cimc takes at most 268,435,456", cimc.compile, mlp(), "chipA", input_shape=shape)
    tiny = chip(array={"rows": 1, "columns": 1})
    assert_refused("4,000,000 tiles", cimc.compile, nn.Linear(2000, 2000), tiny, data=[torch.randn(2, 2000)])
    assert_refused(
        "10,000 points", cimc.sweep, cimc.load(build), dict.fromkeys(["adc.bits", "array.rows"], range(100)), [X]
    )


def test_a_compiled_model_refuses_another_float_type_and_stays_whole(build):
    model = cimc.load(build)
    wanted = model(X)
    for cast in (model.half, model.double, lambda: model.to(torch.bfloat16)):
        with pytest.raises(CimcError, match="stays float32"):
            cast()
    assert torch.equal(model.float()(X.double()), wanted)


def test_new_weights_leave_an_old_sweep_and_say_so(build):
    (build / "sweep.csv").write_text(table := "adc.bits,metric,float,noise_free\n4,mse,0,1\n")
    (build / "report.html").write_text("a page of the user's")
    model = cimc.load(build)
    with torch.no_grad():
        next(model.parameters()).mul_(0.9)
    with pytest.warns(cimc.CimcWarning, match="keeps sweep.csv of earlier weights"):
        cimc.export(model, build)
    assert (build / "sweep.csv").read_text() == table
