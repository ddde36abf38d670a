"""The kernel that joins the ranks' norms, as a GPU would get it."""

import pytest
import torch

from fastclip._backends.batch import Grid, Usage
from fastclip._backends.triton import TritonBatch
from fastclip._native import C

if pytest.importorskip("triton").knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET turns the compiler off", allow_module_level=True)

from tests.triton_backend.recording_driver import recording


@pytest.mark.parametrize(
    ("arch", "order", "assertion"),
    [("sm_90", 2.0, "__assertfail"), ("gfx942", float("inf"), "s_trap")],
)
def test_it_compiles_once_and_keeps_its_assertion(arch, order, assertion):
    with recording(arch) as launches:
        for sizes, ranks in (((1,), 1), ((16, 2), 32)):
            tables = C.direct_list([torch.zeros(ranks * 8, dtype=torch.float64)], Usage())
            TritonBatch(tables).join_ranks(Grid(sizes, 2, 1, order), ranks > 1)
    assert launches[0].binary is launches[1].binary
    assert assertion in launches[0].assembly
