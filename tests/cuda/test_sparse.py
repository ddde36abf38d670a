"""The kernels for sparse gradients: their launches, their guards and their self-check."""

import faulthandler
import multiprocessing
from unittest import mock

import pytest
import torch

import fastclip
from fastclip._backends import cuda, sparse_check
from fastclip._backends.runs import Runs
from fastclip._lists import sparse
from tests.cuda import emulator
from tests.oracle import parameters_for, scaler_at
from tests.semantic.test_sparse import coo, table_for

pytestmark = pytest.mark.slow


def test_the_sums_join_the_dense_tensors_launches():
    def clip():
        grads = [torch.ones(2), coo([[1, 1, 0]], [1.0, 2.0, 5.0], (9,), "cpu")]
        assert fastclip.clip_grad_norm_(parameters_for(grads), 1.0) == 6

    with emulator.forced() as gpu:
        clip()
        before = gpu.launches
        clip()
        assert gpu.launches - before == 4


def asserts(capfd, call):
    """As on a GPU, the host does not look at the indices."""
    with emulator.forced(), mock.patch.object(sparse, "_check_range"):
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (faulthandler.disable(), call())
        )
        child.start()
        child.join()
    return child.exitcode != 0 and "index is out of range" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("index", [[1, 3], [-1, 1]])
def test_an_index_out_of_range_is_an_assertion_and_is_never_written(capfd, index):
    grad = coo([index], [1.0, 1.0], (3,), "cpu")
    assert asserts(capfd, lambda: fastclip.get_total_norm(grad))

    memory = torch.zeros(5).share_memory_()
    table = torch.nn.Parameter(memory[1:4])
    options = {"is_coalesced": True, "check_invariants": False}  # So that nothing sums it first.
    table.grad = torch.sparse_coo_tensor([index], [1.0, 1.0], (3,), **options)
    assert asserts(capfd, fastclip.optim.SGD([table], 1.0).step)
    assert memory.tolist() == [0, 0, -1, 0, 0]


def test_a_step_sorts_once():
    table = table_for(coo([[1, 1, 0]], [1.0, 2.0, 5.0], (9,), "cpu"))
    optimizer, scaler = fastclip.optim.Adam([table], max_norm=1.0), scaler_at(2.0)
    clipper = fastclip.Clipper(torch.optim.Adam([table]), 1.0, scaler=scaler)
    with emulator.forced():
        optimizer.step()
        with mock.patch.object(Runs, "of", wraps=Runs.of) as sort:
            clipper.step()
    assert sort.call_count == 1
    assert not table.grad.is_coalesced()


def test_an_update_that_fails_its_self_check_gives_way_to_torch(monkeypatch):
    monkeypatch.setattr(sparse_check, "_passed", {})
    monkeypatch.setattr(cuda.CudaBatch, "transform_rows", lambda *_: None)
    table = table_for(coo([[1, 1]], [1.0, 2.0], (3,), "cpu"))
    with emulator.forced(), pytest.warns(RuntimeWarning, match="after a step on some rows"):
        fastclip.optim.SGD([table], 1.0).step()
    assert table.tolist() == [0, -3, 0]


def test_a_kernel_that_fails_its_self_check_gives_way_to_torch(monkeypatch):
    right = cuda.CudaBatch.sum_runs

    def wrong(self, runs, distinct):
        right(self, runs, distinct)
        self.tensors.sources[1][0] += 100

    monkeypatch.setattr(sparse_check, "_passed", {})
    monkeypatch.setattr(cuda.CudaBatch, "sum_runs", wrong)
    with emulator.forced(), pytest.warns(RuntimeWarning, match="wrong sums of repeated rows"):
        assert fastclip.get_total_norm(coo([[1, 1]], [1.0, 2.0], (3,), "cpu")) == 3
