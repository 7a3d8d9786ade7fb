"""Compiles for an A100 and an H100 each kind of launch that the stand-in device recorded, and checks the code."""

import pickle
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cimc.ops.accelerator import kernel_named

# What one program may use, by compute capability. Ampere's figure is that of its smaller cards.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}

seen = set()
for name, kinds, constants in pickle.loads(Path(sys.argv[1]).read_bytes()):
    variant = name, kinds[0], *(constants.get(each) for each in ("MODE", "RUN", "WIDE", "COUNTS"))
    if variant in seen:
        continue
    seen.add(variant)
    kernel = kernel_named(name)
    options = {"enable_fp_fusion": False, "num_warps": constants.pop("num_warps", 4)}
    signature = dict(zip(kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kinds) if kind.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    for capability, shared_bytes in SHARED_MEMORY.items():
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        text = compiled.asm["ptx"]
        assert f".target sm_{capability}" in text and compiled.asm["cubin"], (variant, capability)
        assert compiled.metadata.shared <= shared_bytes, (variant, capability)
        if name == "product":
            assert ".s32.s8.s8" in text and "fma.rn.f32" not in text, (variant, capability)
        if name in ("quantize", "encode"):
            assert "div.rn.f32" in text and "div.full" not in text, (variant, capability)
print(*sorted({each[0] for each in seen}))
