"""The kernels for sparse gradients: their launches, their guards and their self-check."""

import multiprocessing
from unittest import mock

import pytest
import torch

import fastclip
from fastclip._backends import cuda, sparse_check
from fastclip._lists import sparse
from tests.cuda import emulator
from tests.oracle import parameters_for
from tests.semantic.test_sparse import coo


def test_the_sums_join_the_dense_tensors_launches():
    def clip():
        grads = [torch.ones(2), coo([[1, 1, 0]], [1.0, 2.0, 5.0], (9,), "cpu")]
        assert fastclip.clip_grad_norm_(parameters_for(grads), 1.0) == 6

    with emulator.forced() as gpu:
        clip()
        before = gpu.launches
        clip()
        assert gpu.launches - before == 4


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("index", [[1, 3], [-1, 1]])
def test_an_index_out_of_range_is_an_assertion(capfd, index):
    grad = coo([index], [1.0, 1.0], (3,), "cpu")
    with emulator.forced(), mock.patch.object(sparse, "_check_range"):
        child = multiprocessing.get_context("fork").Process(
            target=fastclip.get_total_norm, args=(grad,)
        )
        child.start()
        child.join()
    assert child.exitcode != 0
    assert "index is out of range" in capfd.readouterr().err


def test_a_kernel_that_fails_its_self_check_gives_way_to_torch(monkeypatch):
    right = cuda.CudaBatch.sum_runs

    def wrong(self, runs, distinct):
        right(self, runs, distinct)
        self.tensors.sources[1][0] += 100

    monkeypatch.setattr(sparse_check, "_passed", {})
    monkeypatch.setattr(cuda.CudaBatch, "sum_runs", wrong)
    with emulator.forced(), pytest.warns(RuntimeWarning, match="wrong sums of repeated rows"):
        assert fastclip.get_total_norm(coo([[1, 1]], [1.0, 2.0], (3,), "cpu")) == 3
