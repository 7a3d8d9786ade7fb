"""Builds the C kernel. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

# With GNU OpenMP the kernel shares torch's thread pool. Apple's compiler ships without OpenMP.
threads = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Extension(
            "cimc.kernels._fused",
            sources=["cimc/kernels/csrc/fused.c"],
            depends=[each.as_posix() for each in Path("cimc/kernels/csrc").glob("*.h")],
            # A fused multiply-add rounds once where the other engines round twice.
            extra_compile_args=[
                "-O3",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-fwrapv",
                *threads,
            ],
            extra_link_args=threads,
            optional=True,
        )
    ]
)
