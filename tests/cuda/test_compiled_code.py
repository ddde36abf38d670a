"""What nvcc makes of the kernels: their speed and their exact arithmetic both show in it."""

import json
import re

import pytest

from tests.commands import run
from tests.cuda.emulator import SHIPPED, cached
from tests.cuda.toolkit import SOURCES, nvcc

pytestmark = pytest.mark.slow

DTYPES, LOADS = 4, 4


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def compiled(request, tmp_path_factory):
    """(the PTX of each kernel by name, the assembler's report)."""
    command = [
        *(nvcc(), "-std=c++17", "--options-file", SOURCES / "cuda/nvcc.options", f"-I{SOURCES}"),
        *(f"-arch={request.param}", "-cubin", "--keep", "-Xptxas=-v", SOURCES / "cuda/gpu.cu"),
    ]

    def make(out):
        folder = tmp_path_factory.mktemp(request.param)
        report = run(*command, cwd=folder)
        (ptx,) = folder.glob("*.ptx")
        out.write_text(json.dumps([ptx.read_text(), report]))

    # It takes minutes, and each of xdist's workers may get some of these tests.
    saved = cached("compiled.json", SHIPPED, (command, run(nvcc(), "--version")), make)
    ptx, report = json.loads(saved.read_text())
    return {body.split("(")[0]: body for body in ptx.split(".entry ")[1:]}, report


def named(kernels, part):
    found = [body for name, body in kernels.items() if part in name]
    assert found
    return found


def accesses(ptx, kind, width):
    """How many loads or stores move ``width`` bytes of 32-bit words."""
    return len(re.findall(rf"\b{kind}\.global(?:\.\w+)?\.v{width // 4}\.[buf]32", ptx))


def test_reading_kernels_load_16_bytes(compiled):
    for ptx in named(compiled[0], "reduce_kernel") + named(compiled[0], "stats_kernel"):
        assert accesses(ptx, "ld", 16) == DTYPES * LOADS


def test_the_transform_moves_16_bytes_on_its_wider_side(compiled):
    # Counted exactly, because nvcc has been seen to split one access of the four into words.
    in_place, narrowing, widening = DTYPES * LOADS, 2 * LOADS, 2 * 2 * LOADS
    for ptx in named(compiled[0], "transform_kernel"):
        assert accesses(ptx, "ld", 16) == in_place + narrowing
        assert accesses(ptx, "st", 16) == in_place + widening
        assert accesses(ptx, "ld", 8) == widening
        assert accesses(ptx, "st", 8) == narrowing


def test_the_update_moves_16_bytes_of_each_wider_tensor(compiled):
    """The narrower ones go by 8 bytes, in step with those. A float32 weight beside 8-bit slots
    takes two accesses."""
    plain, master, remainder, coded = 4, 4, 2, 2  # Mixes of dtypes; besides, one coded float32.
    wide_grads = 2
    slots_of = {"Sgd": 1, "Adam": 3, "RmsProp": 3, "Adagrad": 1}
    for name, ptx in compiled[0].items():
        if "update_kernel" in name:
            slots = slots_of[re.search(r"update_kernelINS_\d([A-Za-z]+)E", name)[1]]
            wide_slots, weights = (
                (plain + master + remainder) * slots,
                plain + remainder + coded + 2,
            )
            assert accesses(ptx, "st", 16) == wide_slots + master + weights
            # nvcc may load float64 as itself, as it does the partial sums.
            loads = accesses(ptx, "ld", 16) + ptx.count("ld.global.v2.f64") - 1
            assert loads == wide_slots + master + 2 * weights + wide_grads
            narrow = master + remainder + coded + (coded + 1) * slots
            assert accesses(ptx, "st", 8) == narrow
            assert accesses(ptx, "ld", 8) == narrow + master - wide_grads
    assert len(named(compiled[0], "update_kernel")) == 2 * len(slots_of)


def test_repeated_rows_are_summed_16_bytes_at_a_time(compiled):
    (sums,) = named(compiled[0], "sums_kernel")
    assert accesses(sums, "ld", 16) >= DTYPES * LOADS
    assert accesses(sums, "st", 16) == DTYPES


def test_nothing_is_spilled_or_copied_to_local_memory(compiled):
    kernels, report = compiled
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert re.findall(r"\d+ bytes stack frame.*", report) == [clean] * len(kernels)
    assert not [name for name, ptx in kernels.items() if ".local" in ptx]


def test_the_arithmetic_is_exact_and_ordered(compiled):
    kernels = compiled[0]
    for ptx in kernels.values():
        # The assembler may fuse a multiply and an add unless they name their rounding.
        assert not re.search(r"\b(mul|add|sub)\.f(32|64)|\.approx|\.ftz|div\.full", ptx)
        assert not re.search(r"\b(atom|red)\.", ptx)
    for ptx in named(kernels, "transform_kernel") + named(kernels, "judge_kernel"):
        assert "mul.rn.f32" in ptx
        assert not re.search(r"\b(fma|mad)\.rn", ptx)
