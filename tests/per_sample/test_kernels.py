"""The Gram and Cholesky kernels as Python reaches them, on each instruction set."""

import pytest
import torch

from fastclip._backends import choice
from fastclip._native import C
from fastclip.per_sample import jacobian
from fastclip.per_sample._matrix import gram
from fastclip.rat import solve
from tests.per_sample.oracle import dense_step, exact_dense, relative_error
from tests.per_sample.zoo import gaussian_policy, mlp
from tests.targets import BUILT_IN


@pytest.fixture(params=BUILT_IN)
def built_in(request):
    with BUILT_IN[request.param]():
        yield request.param


@pytest.mark.parametrize("samples", [1, 47, 49, 333])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gram_and_solve(built_in, samples, dtype):
    fn, model, batch = gaussian_policy(samples, observations=131, hidden=(7,))
    model.to(dtype)
    jac = jacobian(fn, model, *(tensor.to(dtype) for tensor in batch))
    dense, advantages, ratio = exact_dense(jac), torch.randn(samples), torch.rand(samples)
    gram, eps = jac.gram(), torch.finfo(dtype).eps
    assert torch.equal(gram, gram.T)
    assert relative_error(gram, dense @ dense.T) < 8 * eps
    expected = dense_step(dense, advantages, ratio, 0.1)[0]
    assert relative_error(solve(jac, advantages, ratio=ratio), expected) < 800 * eps


def test_the_back_end_decides_whether_kernels_run(built_in, monkeypatch):
    calls = []
    for name in ("gram", "mirror", "Cholesky"):

        def spy(*args, name=name, kernel=getattr(C.linalg, name)):  # noqa: B008
            calls.append(name)
            return kernel(*args)

        monkeypatch.setattr(C.linalg, name, spy)
    fn, model, batch = gaussian_policy()
    jac = jacobian(fn, model, *batch)
    jac.gram()
    solve(jac, torch.ones(5))
    assert calls == ([] if built_in == "torch" else ["gram", "mirror", "Cholesky"])


def test_a_forced_gpu_back_end_keeps_the_cpu_kernels_out():
    assert gram.is_native((), torch.eye(2))
    token = choice.forced.set("triton")
    try:
        assert not gram.is_native((), torch.eye(2))
    finally:
        choice.forced.reset(token)


def test_tensors_whose_memory_is_not_what_it_seems():
    model = mlp(3, 4, 1)
    jac = jacobian(lambda x: model(x).sgn(), model, torch.randn(6, 3))  # lazy zero gradients
    assert not jac.gram().any()
    dense, advantages = torch.randn(6, 20), torch.randn(6).double()
    negated = solve(torch._neg_view(dense), torch._neg_view(advantages))
    torch.testing.assert_close(negated, -solve(dense, advantages))


def cholesky(matrix, **changes):
    vectors = {"scale": torch.ones(4).double(), "diagonal": torch.ones(4).double(), **changes}
    return C.linalg.Cholesky(matrix, [], False, vectors["scale"], 0.1, vectors["diagonal"])


@pytest.mark.parametrize(
    "call",
    [
        lambda m: C.linalg.mirror(m[:3]),
        lambda m: C.linalg.mirror(m.T),
        lambda m: C.linalg.mirror(m.half()),
        lambda m: C.linalg.gram(m, [(m, m, 0.0)], False),
        lambda m: C.linalg.gram(m, [(m[:3, None], m[:, None], 0.0)], False),
        lambda m: C.linalg.gram(m, [(m[:, None], m[..., None], 0.0)], False),
        lambda m: cholesky(m, scale=m[0]),
        lambda m: cholesky(m, diagonal=m[0, :3].double()),
        lambda m: cholesky(m.double()),
        lambda m: cholesky(torch.eye(3)),
        lambda m: cholesky(m).solve_(m),
        lambda m: cholesky(m).solve_(m[:3].double()),
    ],
)
def test_the_binding_checks_shapes(call):
    with pytest.raises(ValueError, match="must be"):
        call(torch.eye(4))
