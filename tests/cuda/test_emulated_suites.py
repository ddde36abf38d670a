"""Runs the semantic suite on the emulated kernels, and shows that the emulation can fail."""

import os
import sys
from pathlib import Path

import pytest
import torch

import fastclip
from tests.commands import run
from tests.cuda import emulator
from tests.cuda.toolkit import ROOT
from tests.cuda.under_sanitizers import OVERRUN

pytestmark = pytest.mark.slow


def run_suite(*arguments, env=None):
    options = ("-q", "-m", "", "-p", "no:cacheprovider", "--targets=cuda_shim")
    summary = run(sys.executable, "-m", "pytest", *options, *arguments, cwd=ROOT, env=env)
    assert " passed" in summary.splitlines()[-1], summary


def test_semantic_suite():
    emulator.build()
    run_suite("tests/semantic")


def test_semantic_suite_and_kernels_under_sanitizers():
    # ASan must come first, and needs the C++ library there at start-up to follow exceptions.
    preloaded = [
        run(emulator.CXX, f"-print-file-name={name}").strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(preloaded[0]).is_absolute():
        pytest.skip("the compiler has no AddressSanitizer")
    emulator.build(True)
    emulator.build(True, OVERRUN)
    env = os.environ | {
        emulator.SANITIZE: "1",
        "LD_PRELOAD": ":".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
        ":symbolize=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1",
    }
    files = ("tests/semantic", "tests/cuda/test_kernels.py", "tests/cuda/under_sanitizers.py")
    # A sanitizer's report goes straight to the descriptor, and then the process ends.
    run_suite(*files, "--capture=sys", "-k", "not hardware", env=env)


def test_a_missing_barrier_is_caught():
    plant = ("block.cuh", "__syncthreads();  // Every warp has written.", "")
    tensor = torch.randn(50_000)
    right = pytest.approx(tensor.double().norm().item(), rel=1e-6)
    with emulator.forced():
        assert fastclip.get_total_norm([tensor]).item() == right
    with emulator.forced(emulator.build(False, plant)):
        assert fastclip.get_total_norm([tensor]).item() != right
