"""Builds and runs tests/native: under the sanitizers, and for Arm."""

import platform
import shutil
from pathlib import Path

import pytest

from fastclip._backends import cpu
from tests.commands import run

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("native")
CHECKS = sorted(path.stem for path in SOURCE.glob("*_check.cpp"))
X86 = platform.machine() == "x86_64"


def build(folder, *options, target="all"):
    run("cmake", "-S", SOURCE, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder, "--target", target)


def test_every_instruction_set_under_asan_and_ubsan(tmp_path):
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    emulate = X86 and cpu.active_isa() != "avx512"
    build(tmp_path, f"-DCMAKE_CXX_FLAGS={flags}", f"-DFASTCLIP_EMULATE_AVX512={emulate}")
    output = {check: run(tmp_path / check) for check in CHECKS}
    for check in ("clip_check", "update_check"):
        assert output[check].count("agrees") == (3 if X86 and cpu.active_isa() != "generic" else 1)


@pytest.mark.skipif(not X86 or platform.system() != "Linux", reason="reads x86 ELF objects")
def test_wide_code_cannot_leak_into_the_baseline(tmp_path):
    """The linker keeps any one copy of a shared inline function. Unoptimised, none is inlined."""
    build(tmp_path, "-DCMAKE_CXX_FLAGS=-O0", target="kernels_avx512")
    symbols = run(
        "nm", "--demangle", "--defined-only", "--extern-only", *tmp_path.rglob("kernels/*.o")
    )
    code = [line for line in symbols.splitlines() if " W " in line or " T " in line]
    assert "fastclip::avx512::reduce_kernels" in symbols
    assert [line for line in code if "fastclip::avx512::" not in line] == []


def test_the_portable_kernels_on_aarch64(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    options = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "BUILD_TYPE": "Release",
    }
    build(tmp_path, *(f"-DCMAKE_{name}={value}" for name, value in options.items()))
    output = {
        check: run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / check)
        for check in CHECKS
    }
    assert output["clip_check"] == output["update_check"] == "isa 0 agrees\n"
