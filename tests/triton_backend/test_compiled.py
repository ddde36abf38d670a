"""The kernels as a GPU would get them: compiled by the real launch path, and read, not run."""

import re
import subprocess
from math import inf

import pytest
import torch

import fastclip
from fastclip._backends import self_check
from fastclip._backends.batch import DTYPES, Request, Usage
from fastclip._backends.triton import TritonBatch, takes
from fastclip._native import C
from fastclip._policy.thresholds import History
from fastclip._rules import RULES, Method, Row, Storage
from fastclip.optim._state import mended

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET turns the compiler off", allow_module_level=True)

from tests.triton_backend.recording_driver import TARGETS, recording  # noqa: E402

HALF, BFLOAT, FLOAT, DOUBLE = DTYPES

pytestmark = pytest.mark.slow
every_arch = pytest.mark.parametrize("arch", TARGETS)


def batch_of(dtypes, out_dtypes=None, numel=9):
    tensors = [torch.empty(numel, dtype=dtype) for dtype in dtypes]
    outs = out_dtypes and [torch.empty(numel, dtype=dtype) for dtype in out_dtypes]
    return TritonBatch(C.split(tensors, outs, Usage())[0][0])


def steps_of(dtypes, kind=torch.optim.Adam, tensors=1, **storage):
    method, rows = Method(RULES[kind], Storage(**storage)), []
    for dtype in dtypes * tensors:
        row = Row(self_check._OPTIONS, *torch.zeros(2, 4096, dtype=dtype), {})
        rows.append(row._replace(state=mended(row, method)))
    return TritonBatch(C.split_updates(rows, method)[0][0])


def count(launch, ptx, amdgcn):
    return len(re.findall(amdgcn if "amdgcn" in launch.assembly else ptx, launch.assembly))


def check(launch, reads=0, writes=0, shared=64):
    """So many 16-byte accesses, no spills, no atomics, and IEEE arithmetic."""
    assert count(launch, r"ld\.global\.(?:v4\.b32|v2\.b64)", r"_load_dwordx4 v") >= reads
    assert count(launch, r"st\.global\.(?:v4\.b32|v2\.b64)", r"_store_dwordx4 v") >= writes
    assert not count(launch, r"\b(?:atom|red)\.", r"_atomic_")
    assert not count(launch, r"\.ftz|\.approx|div\.full|\bfma\.", r"float_denorm_mode_32 [^3]")
    assert not count(launch, r"\.local", r"ScratchSize: [^0]")
    # A sum across the threads takes a word a warp. More means data goes through shared memory.
    assert launch.shared <= shared


def vectors(*dtypes):
    """Each thread moves 16 elements of a chunk."""
    return sum(dtype.itemsize for dtype in dtypes)


def names(launches):
    return [each.name.removesuffix("_kernel") for each in launches]


@every_arch
def test_a_clip_of_four_dtypes(arch):
    with recording(arch) as launches:
        batch_of(DTYPES).clip(2.0, 1.0)
    reduce, transform = launches
    check(reduce, vectors(*DTYPES))
    check(transform, vectors(*DTYPES), vectors(*DTYPES))
    assert count(transform, r"(?:div|rcp)\.rn\.f", r"v_div_fixup_f")


@every_arch
def test_copies_that_widen_and_narrow(arch):
    with recording(arch) as launches:
        batch_of([HALF, FLOAT], [FLOAT, BFLOAT]).transform(Request())
    (transform,) = launches
    check(transform, vectors(HALF, FLOAT), vectors(FLOAT, BFLOAT), shared=16384)


@every_arch
def test_stats(arch):
    with recording(arch) as launches:
        batch_of([BFLOAT]).stats()
    survey, join = launches
    check(survey, vectors(BFLOAT))
    check(join)


@every_arch
def test_updates(arch):
    with recording(arch) as launches:
        steps_of([FLOAT]).transform(Request())
        steps_of([BFLOAT], master_weights=True).transform(Request())
        steps_of([HALF, DOUBLE], torch.optim.SGD, as_torch=True).transform(Request())
        steps_of([FLOAT], torch.optim.RMSprop).transform(Request())
        steps_of([FLOAT], torch.optim.Adagrad).transform(Request())
    assert names(launches) == ["reduce", "update"] * 5
    check(launches[1], 5, 4)
    check(launches[3], 4, 4)  # The 16-bit tensors go by 8 bytes, in step with the float32 ones.
    check(launches[5], 6, 4)
    check(launches[7], 5, 4)
    check(launches[9], 3, 2)


@every_arch
def test_updates_with_a_remainder_and_with_codes(arch):
    with recording(arch) as launches:
        steps_of([BFLOAT]).transform(Request())
        steps_of([HALF], state_bits=8).transform(Request())
    # The bytes go by eights, in step with the 16-bit tensors.
    check(launches[1], 5, 4)
    check(launches[3], 2, 1)


@every_arch
def test_measuring_under_capture(arch):
    with recording(arch, capturing=True) as launches:
        batch_of([BFLOAT] * 100).clip(inf, inf)
    assert names(launches) == ["write_words", "write_words", "reduce", "judge"]
    for launch in launches:
        check(launch)


def test_no_size_value_or_option_changes_the_kernels():
    scale, zscore = torch.tensor(8.0), History(fastclip.ZScore())
    percentile = History(fastclip.Percentile(50, 9, 1.0))
    with recording("sm_90") as launches:
        for tensors, numel, max_norm in [(1, 1, 1.0), (16, 4096, scale.double()), (1500, 9, 0.1)]:
            batch_of([FLOAT] * tensors, numel=numel).clip(2.0, max_norm)
        batch_of([FLOAT]).run(Request(inf, scale, 0.5, 1.0, 2.0, scale > 0))
        assert names(launches) == ["reduce", "transform"] * 4
        steps_of([FLOAT], tensors=600).run(Request(1.0, scale, max_norm=scale))
        assert names(launches[8:]) == ["reduce", "update"]
        steps_of([FLOAT]).run(Request(max_norm=zscore, skip_above=percentile))
        assert names(launches[10:]) == ["reduce", "judge", "update"]
        batch_of([FLOAT]).decide(Request(max_norm=zscore), torch.ones(2), DOUBLE)
        assert names(launches[13:]) == ["judge"]
    assert len({id(each.binary) for each in launches}) == 4


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_ptxas_spills_nothing(arch, tmp_path):
    with recording(arch) as launches:
        batch_of(DTYPES).clip(2.0, 1.0)
        batch_of([BFLOAT]).stats()
        batch_of([BFLOAT]).clip(2.0, inf)
        steps_of([FLOAT]).transform(Request())
        steps_of([BFLOAT], master_weights=True).transform(Request())
        steps_of([HALF, DOUBLE], torch.optim.SGD, as_torch=True).transform(Request())
        steps_of([BFLOAT]).transform(Request())
        steps_of([HALF], state_bits=8).transform(Request())
    for launch in launches:
        cubin = tmp_path / f"{launch.name}.cubin"
        cubin.write_bytes(launch.binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        assert int(stack) == 0, launch.name
        assert int(registers) <= 128, launch.name


def test_compiled_kernels_refuse_host_pointers():
    assert not takes(batch_of([FLOAT]).tensors)
