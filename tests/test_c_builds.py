"""The C kernel as other compilers and options build it: for Arm, with sanitizers, and as emulated AVX-512."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, chip, loop_mvm

import cimc
from cimc.hardware.target import code_range
from cimc.kernels import library, native, packing, product
from cimc.kernels.noise import ReadNoise

FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp"]
SOURCE = ROOT / "cimc" / "kernels" / "csrc" / "fused.c"
has_native = pytest.mark.skipif(library.current_path() == "portable", reason="the C kernel was not built")


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    program = tmp_path_factory.mktemp("arm") / "replay"
    command = [
        "aarch64-linux-gnu-gcc",
        "-O3",
        "-static",
        *FLAGS[:-1],
        ROOT / "tests" / "arm_replay.c",
        "-o",
        program,
        "-lm",
    ]
    subprocess.run(command, check=True)
    return program


@pytest.fixture
def on_arm(arm_program, monkeypatch):
    """Sends each job of the kernel to the Arm build, and returns the list of those sent."""
    sent = []

    def run(arrays, patches, noise, threads, **fields):
        packed = packing.pack(arrays, patches.offsets)
        inputs = {"codes": patches.codes, "bases": patches.bases, "ids": patches.ids, "positions": len(patches.bases)}
        fields = packed.fields | inputs | native._of_noise(noise, packed) | {"threads": 1} | fields
        memory, offsets, pointers = bytearray(512), {}, []

        def store(array):
            if array.ctypes.data not in offsets:
                offsets[array.ctypes.data] = len(memory)
                memory.extend(array.tobytes() + bytes(-array.nbytes % 64))
            return offsets[array.ctypes.data]

        for buffer in packed.buffers:
            store(buffer)
        tiles = fields["tiles"] = fields["tiles"].copy()
        for name in tiles.dtype.names[:9]:
            tiles[name] = [offsets[each] for each in tiles[name].tolist()]
        pointers += [
            store(tiles) + index * tiles.itemsize + 8 * field for index in range(len(tiles)) for field in range(9)
        ]
        pointers += [
            getattr(native._Job, name).offset for name, value in fields.items() if isinstance(value, np.ndarray)
        ]
        if rescale := fields.get("rescale"):
            tables = {
                name: ctypes.string_at(getattr(rescale, name), 8 * (arrays.columns + 16))
                for name in ("offset", "shift")
            }
            for name, table in tables.items():
                setattr(rescale, name, store(np.frombuffer(table)))
                pointers.append(native._Job.rescale.offset + getattr(native._Rescale, name).offset)
        job = native._Job(
            **{name: store(value) if isinstance(value, np.ndarray) else value for name, value in fields.items()}
        )
        memory[: ctypes.sizeof(job)] = bytes(job)
        message = np.array([len(memory), len(pointers)]).tobytes() + memory + np.array(pointers).tobytes()
        answer = subprocess.run(
            ["qemu-aarch64", "-cpu", "max", arm_program], input=message, capture_output=True, check=True
        )
        out = fields["out"]
        out.flat = np.frombuffer(answer.stdout, out.dtype, out.size, job.out)
        sent.append(job)

    monkeypatch.setattr(native, "_run", run)
    return sent


@has_native
@pytest.mark.parametrize(
    ("dac_bits", "cell_bits", "signed"), [(1, 3, False), (2, 4, True), (5, 7, True), (8, 8, False)]
)
def test_arm_equals_a_plain_loop(on_arm, dac_bits, cell_bits, signed):
    rng = np.random.default_rng(dac_bits)
    target = chip(
        array={"rows": 70},
        cell={"bits": cell_bits},
        dac={"bits": dac_bits, "max_pulse": None},
        adc={"bits": 7, "divisor": 4**dac_bits * 63},
    )
    x, w = rng.integers(*code_range(8, signed), (14, 75), endpoint=True), rng.integers(-255, 256, (27, 75))
    arguments = target, 8, signed, 9, 21, 2
    np.testing.assert_array_equal(cimc.mvm(x, w, *arguments).numpy(), loop_mvm(x, w, *arguments))
    assert on_arm


@has_native
@pytest.mark.parametrize("device", [{}, {"model": "pcm", "ir_drop": 1e-3, "adc_offset": 0.5}])
def test_arm_draws_the_same_noise(on_arm, device):
    from test_kernels import noisy_convolution

    case = *noisy_convolution(device=device), ReadNoise(4.0, 7), 1
    found = product.weighted(*case)
    with library.using_path("portable"):
        np.testing.assert_array_equal(found, product.weighted(*case))
    assert on_arm


@has_native
@pytest.mark.parametrize("number", [0, 3])
def test_arm_sums_depthwise_tiles_alike(on_arm, number):
    from test_kernel_forms import DEPTHWISE, depthwise_case

    case = *depthwise_case(*DEPTHWISE[number])[:2], product.QUIET, 1
    found = product.accumulated(*case)
    with library.using_path("portable"):
        np.testing.assert_array_equal(found, product.accumulated(*case))
    assert on_arm


@has_native
@pytest.mark.parametrize("rows", [40, 9])
@pytest.mark.parametrize(("limits", "step"), [((0, 15), 0), ((-127, 127), 0), ((-9999, 9999), 0.25)])
def test_arm_rescales_alike(on_arm, rows, limits, step):
    from test_kernels import rescaled_case

    case = *rescaled_case(rows, limits), product.QUIET, 1, step
    found = product.rescaled(*case)
    with library.using_path("portable"):
        np.testing.assert_array_equal(found, product.rescaled(*case), strict=True)
    assert on_arm


@has_native
@pytest.mark.slow
def test_the_kernels_tests_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    runtime = (
        shutil.which("gcc")
        and subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    )
    if not (runtime and runtime.startswith("/")):
        pytest.skip("needs GCC's sanitizers")
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fwrapv"]
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", *FLAGS, *checks, SOURCE, "-o", tmp_path / "fused.so"], check=True)
    run_kernel_tests(
        tmp_path / "fused.so", library.current_path(), {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    )


@pytest.mark.slow
@pytest.mark.skipif(library.current_path() != "avx2" or not shutil.which("gcc"), reason="for GCC on AVX2 without VNNI")
def test_the_kernels_tests_pass_on_emulated_avx512(tmp_path):
    source = SOURCE.read_text()
    for pattern, replacement in {
        r'target\("avx512[^"]*"\)': 'target("avx2")',
        r'__builtin_cpu_supports\("avx512\w+"\)': "1",
        r'IN_PLACE\("(vpdp\w+)", sum, a, b\)': r"(VECTOR)((words)(sum) + (words)\1(a, b))",
    }.items():
        source, count = re.subn(pattern, replacement, source)
        assert count, pattern
    headers = ["-I", SOURCE.parent, "-include", ROOT / "tests" / "emulated_avx512.h"]
    command = ["gcc", "-O1", "-shared", "-fPIC", *FLAGS, *headers, "-xc", "-", "-o", tmp_path / "fused.so", "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    run_kernel_tests(tmp_path / "fused.so", "avx512", {})


def run_kernel_tests(built, path, environment):
    script = (
        "import ctypes, sys, pytest; from cimc.kernels import library; "
        f"built = ctypes.CDLL({str(built)!r}); library._library = lambda: built; "
        f"assert library.current_path() == {path!r}; "
        "sys.exit(pytest.main(['-s', 'tests/test_kernels.py', 'tests/test_kernel_forms.py', "
        "'-k', 'every_path or noisy or wide or sweeps or forms']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:3000]
