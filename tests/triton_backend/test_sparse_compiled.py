"""The kernels for sparse gradients, as a GPU would get them."""

import pytest
import torch

from fastclip._backends.batch import Request, Usage
from fastclip._backends.runs import Runs, SparseRows
from fastclip._backends.triton import TritonBatch
from fastclip._native import C

if pytest.importorskip("triton").knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET turns the compiler off", allow_module_level=True)

from tests.triton_backend.recording_driver import recording
from tests.triton_backend.test_compiled import check, count, steps_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", torch.float32), ("gfx942", torch.bfloat16)])
def test_the_sums_compile_once_and_keep_their_assertion(arch, dtype):
    with recording(arch) as launches:
        for rows, cells, width in ((2, 1, 32), (4096, 2**40, 64)):
            runs = Runs.of(torch.zeros(rows, dtype=torch.int64), cells)
            tensors = [torch.zeros(each, width, dtype=dtype) for each in (rows, runs.capacity)]
            batch = TritonBatch(C.direct_list(tensors, Usage()))
            batch.sum_runs(runs, runs.keys.new_empty(runs.capacity))
    assert len({id(each.binary) for each in launches}) == 2
    tiles, sums = launches[:2]
    assert count(tiles, "__assertfail", "s_trap")
    check(sums, *((4, 1) if dtype == torch.float32 else ()))


@pytest.mark.parametrize(
    ("arch", "kind", "storage"),
    [("sm_90", torch.optim.Adam, {"state_bits": 8}), ("gfx942", torch.optim.SGD, {})],
)
def test_the_update_compiles_once_and_keeps_its_assertion(arch, kind, storage):
    with recording(arch) as launches:
        for stored, width in ((1, 1), (16, 64)):
            values, moves_all = torch.zeros(stored, width).bfloat16(), kind is torch.optim.SGD
            rows = SparseRows(torch.arange(stored), values, 4096 // width, width, moves_all)
            steps_of([torch.bfloat16], kind, **storage).transform_rows(Request(), rows)
    assert launches[1].binary is launches[3].binary
    assert count(launches[1], "__assertfail", "s_trap")
    if arch != "gfx942":  # There the assertion prints through atomics.
        check(launches[1], shared=4096)
