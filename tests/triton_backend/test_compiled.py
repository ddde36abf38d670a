"""The kernels as a GPU would get them: compiled by the real launch path, and read, not run."""

import re
import subprocess
from math import inf

import pytest
import torch

from fastclip._backends.batch import DTYPES, Step, Usage
from fastclip._backends.triton import TritonBatch, takes
from fastclip._native import C

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET turns the compiler off", allow_module_level=True)

from tests.triton_backend.recording_driver import TARGETS, recording  # noqa: E402

HALF, BFLOAT, FLOAT, DOUBLE = DTYPES
# Each thread moves 16 elements of a chunk.
VECTORS = {dtype: dtype.itemsize for dtype in DTYPES}

every_arch = pytest.mark.parametrize("arch", TARGETS)


def batch_of(dtypes, out_dtypes=None, numel=9):
    tensors = [torch.empty(numel, dtype=dtype) for dtype in dtypes]
    outs = out_dtypes and [torch.empty(numel, dtype=dtype) for dtype in out_dtypes]
    return TritonBatch(C.split(tensors, outs, Usage())[0][0])


def count(launch, ptx, amdgcn):
    return len(re.findall(amdgcn if "amdgcn" in launch.assembly else ptx, launch.assembly))


def check(launch, reads=(), writes=()):
    """16-byte accesses for every dtype, no spills, no atomics, and IEEE arithmetic."""
    loads = count(launch, r"ld\.global\.(?:v4\.b32|v2\.b64)", r"_load_dwordx4 v")
    stores = count(launch, r"st\.global\.(?:v4\.b32|v2\.b64)", r"_store_dwordx4 v")
    assert loads >= sum(VECTORS[dtype] for dtype in reads)
    assert stores >= sum(VECTORS[dtype] for dtype in writes)
    assert not count(launch, r"\b(?:atom|red)\.", r"_atomic_")
    assert not count(launch, r"\.ftz|\.approx|div\.full|\bfma\.", r"float_denorm_mode_32 [^3]")
    assert not count(launch, r"\.local", r"ScratchSize: [^0]")


def barriers(launch):
    return count(launch, r"\bbar(?:rier)?\.sync", r"\bs_barrier\b")


@every_arch
def test_a_clip_of_four_dtypes(arch):
    with recording(arch) as launches:
        batch_of(DTYPES).clip(2.0, 1.0)
    reduce, clip = launches
    check(reduce, DTYPES)
    check(clip, DTYPES, DTYPES)
    # One sum across the threads takes up to three. More means data goes through shared memory.
    assert barriers(reduce) <= 3 and barriers(clip) <= 3


@every_arch
def test_a_loss_scaled_clip_into_master_gradients(arch):
    with recording(arch) as launches:
        batch_of([HALF], [FLOAT]).guarded_clip(1.0, torch.tensor(1.0), torch.tensor(8.0), 0.5)
    reduce, clip = launches
    check(reduce, [HALF])
    check(clip, [HALF], [FLOAT])


@every_arch
def test_a_narrowing_transform(arch):
    step = Step(None, 0.5, 1.0, torch.tensor(2.0, dtype=DOUBLE), True)
    with recording(arch) as launches:
        batch_of([FLOAT], [BFLOAT]).transform(step)
    (transform,) = launches
    check(transform, [FLOAT], [BFLOAT])
    assert count(transform, r"(?:div|rcp)\.rn\.f", r"v_div_fixup_f")
    assert barriers(transform) == 0


@every_arch
def test_stats(arch):
    with recording(arch) as launches:
        batch_of([BFLOAT]).stats()
    survey, join = launches
    check(survey, [BFLOAT])
    check(join)


@every_arch
def test_measuring_under_capture(arch):
    with recording(arch, capturing=True) as launches:
        batch_of([BFLOAT] * 100).clip(inf, inf)
        batch_of([BFLOAT]).reduce(inf)
    *uploads, reduce, clip, upload, _, norms = launches
    assert [each.name for each in uploads] == ["write_words"] * 3
    assert all(each.binary is upload.binary for each in uploads)
    check(reduce, [BFLOAT])
    check(clip)
    check(norms)


def test_sizes_and_values_change_neither_the_kernels_nor_their_number():
    with recording("sm_90") as launches:
        for tensors, numel, max_norm in [(1, 1, 1.0), (16, 4096, 0.0), (1500, 9, 0.1)]:
            batch_of([FLOAT] * tensors, numel=numel).clip(2.0, max_norm)
    assert [each.name for each in launches] == ["reduce_kernel", "clip_kernel"] * 3
    assert len({id(each.binary) for each in launches}) == 2
    signature = launches[-1].signature
    assert (signature["max_norm"], signature["PAIRS"]) == ("fp64", "constexpr")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_ptxas_leaves_room_for_four_programs_an_sm(arch, tmp_path):
    with recording(arch) as launches:
        batch_of(DTYPES).clip(2.0, 1.0)
    for launch in launches:
        cubin = tmp_path / f"{launch.name}.cubin"
        cubin.write_bytes(launch.binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        assert int(registers) <= 64 and int(stack) == 0


def test_compiled_kernels_refuse_host_pointers():
    assert not takes(batch_of([FLOAT]).tensors)
