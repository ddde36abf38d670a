"""adaptive_clip_grad_, against a NumPy statement of its rule."""

from math import nan

import numpy as np
import pytest
import torch

import fastclip
from tests.oracle import REALS, assert_rounded, parameters_for, random_lists, wide


def expected(weight, grad, clip_factor=0.01, eps=1e-3):
    weight, grad = wide(weight).numpy(), wide(grad).numpy()
    units = zip(weight, grad, strict=True) if grad.ndim > 1 else [(weight, grad)]
    for w, g in units:
        limit, norm = clip_factor * max(np.linalg.norm(w.ravel()), eps), np.linalg.norm(g.ravel())
        if not norm < limit:
            g *= limit / np.maximum(norm, 1e-6)
    return torch.from_numpy(grad)


def check(weights, grads, *settings):
    wanted = [expected(*pair, *settings) for pair in zip(weights, grads, strict=True)]
    parameters = [torch.nn.Parameter(weight) for weight in weights]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    fastclip.adaptive_clip_grad_(parameters, *settings)
    for parameter, grad, each in zip(parameters, grads, wanted, strict=True):
        assert parameter.grad is grad
        assert grad._version > 0 or not grad.numel()
        assert_rounded(grad, each)


def test_random_lists(target):
    for rng, grads in random_lists(target, 11, [*REALS, torch.complex64]):
        weights = [torch.randn_like(grad) * rng.choice([0, 1, 1]) for grad in grads]
        check(weights, grads, rng.choice([0.01, 1.0]), 0.1)


def test_large_extreme_and_nan_units(target):
    grad = torch.randn(300, 700) * torch.logspace(-30, 30, 300)[:, None]
    grad[7, 7] = nan
    check([torch.randn(300, 700)], [grad])


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_sparse_beside_dense(target):
    def coo(indices, *dense, shape):
        values = torch.randn(len(indices[0]), *dense)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)

    grads = [
        coo([[4, 1, 4, 0]], 3, shape=(6, 3)),
        coo([[2, 0, 2, 2], [1, 1, 0, 1]], shape=(3, 2)),
        coo([[1, 1, 3]], shape=(5,)),
        torch.randn(2, 2),
    ]
    weights = [torch.randn(grad.shape) for grad in grads]
    for layout in (torch.sparse_csr, torch.sparse_csc):
        weights.append(torch.randn(4, 5).relu().to_sparse(layout=layout))
        grads.append((weights[-1].to_dense() * torch.rand(4, 5)).to_sparse(layout=layout))
    check(weights, grads, 0.5)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_batched_compressed_layouts(layout, batch):
    options = {"layout": getattr(torch, f"sparse_{layout}")}
    options["blocksize"] = (2, 3) if layout.startswith("b") else None
    pattern = torch.tensor([[1, 0, 0], [0, 1, 1]]).kron(torch.ones(2, 3))
    weight, grad = ((torch.randn(*batch, 4, 9) * pattern).to_sparse(**options) for _ in range(2))
    check([weight], [grad], 0.5)
    assert grad.layout == options["layout"]


@pytest.mark.parametrize("values", [[], [3.0], [3.0, -7.0]], ids=str)
def test_a_sparse_scalar(values):
    indices = torch.zeros(0, len(values), dtype=torch.int64)
    grad = torch.sparse_coo_tensor(indices, torch.tensor(values), (), check_invariants=True)
    check([torch.tensor(2.0)], [grad], 0.5)
    assert grad.is_sparse


def test_a_refused_call_writes_nothing():
    grads = [torch.ones(3), torch.ones(1).expand(3)]
    with pytest.raises(RuntimeError, match="more than one element"):
        fastclip.adaptive_clip_grad_(parameters_for(grads))
    with pytest.raises(ValueError, match="clip_factor"):
        fastclip.adaptive_clip_grad_(parameters_for(grads[:1]), -1)
    assert grads[0].tolist() == [1, 1, 1]
