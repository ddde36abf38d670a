"""Triton's Gram kernel against float64, with `--targets=triton_interpreter` or `triton_gpu`."""

import warnings

import pytest
import torch

from fastclip._backends import gram_check
from fastclip.per_sample import jacobian
from fastclip.per_sample._matrix import precision
from fastclip.rat import solve
from fastclip.triton_kernels import gram as kernels
from tests.per_sample.oracle import dense_step, exact_dense, relative_error
from tests.per_sample.zoo import CASES, gaussian_policy, mlp

SINGLE, DOUBLE = torch.float32, torch.float64


@pytest.mark.parametrize(
    ("source", "dtype"), [(SINGLE, SINGLE), (SINGLE, DOUBLE), (DOUBLE, DOUBLE)]
)
@pytest.mark.parametrize(("rows", "overwrite"), [(1, True), (65, False)])
def test_it_sums_the_lower_triangle_and_touches_nothing_else(
    target, source, dtype, rows, overwrite
):
    def factor(width):  # off its alignment, and with NaN on both sides
        memory = torch.full((rows * width + 2,), torch.nan, dtype=source, device=target.device)
        return memory[1:-1].normal_().view(rows, width)

    terms = [
        (factor(17), factor(1), 1.0),
        (factor(2), factor(16), 0.0),
        (factor(3), factor(0), 1.0),
    ]
    memory = torch.randn(rows + 2, rows, dtype=dtype, device=target.device)
    expected = memory.to(DOUBLE, copy=True)
    if overwrite:
        memory[1:-1] = torch.nan
    kernels.add_terms(memory[1:-1], terms, None, overwrite=overwrite)
    wide = [(g.double(), a.double(), constant) for g, a, constant in terms]
    total = sum((g @ g.T) * (a @ a.T + constant) for g, a, constant in wide)
    expected[1:-1] = total if overwrite else expected[1:-1] + total.tril()
    assert relative_error(memory, expected) < 4 * torch.finfo(dtype).eps


def test_more_terms_than_one_launch_takes(target):
    sides = torch.randn(kernels.MAX_TERMS.value + 1, 2, 3, 2, dtype=DOUBLE, device=target.device)
    gram, (scale, diagonal) = sides.new_empty(3, 3), sides.new_empty(2, 3).uniform_()
    terms = [(left, right, 0.0) for left, right in sides]
    kernels.add_terms(gram, terms, (scale, 0.3, diagonal), overwrite=True)
    total = (sides @ sides.mT).prod(1).sum(0)
    torch.testing.assert_close(diagonal, total.diagonal())
    expected = scale[:, None] * total * scale + (0 * scale + 0.3).diag()
    assert relative_error(gram.tril(), expected.tril()) < 1e-14


@pytest.fixture
def launches(target, monkeypatch):
    """The number of terms in each launch, after the self-check."""
    seen, device = [], torch.empty(0, device=target.device).device

    def spy(gram, terms, *others, **options):
        seen.append(len(terms))
        kernels.add_terms(gram, terms, *others, **options)

    for dtype in (SINGLE, DOUBLE):
        assert gram_check.gram_kernel(device, SINGLE, dtype) is kernels.add_terms
        monkeypatch.setitem(gram_check._checked, (device, SINGLE, dtype), spy)
    monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    return seen


@pytest.mark.parametrize(
    ("build", "terms"),
    [(lambda: gaussian_policy(40, hidden=(16, 16)), 4), (CASES["few_tokens"].build, None)],
    ids=["policy", "with other blocks"],
)
def test_a_solve_and_a_gram_matrix_take_one_launch_each(target, launches, build, terms):
    fn, model, batch = build()
    jac = jacobian(fn, model.to(target.device), *(tensor.to(target.device) for tensor in batch))
    dense, (advantages, ratio) = exact_dense(jac), torch.rand(2, len(batch[0]), device=jac.device)
    ratio[0] = 0
    expected = dense_step(dense, advantages, ratio, 0.1)[0]
    assert relative_error(solve(jac, advantages, ratio=ratio), expected) < 1e-10
    assert relative_error(jac.gram(), dense @ dense.T) < 1e-6
    assert launches == [terms or launches[0]] * 2


def test_gradients_that_are_lazy_zeros_or_not_finite(target, launches):
    model, x = mlp(3, 4, 1).to(target.device), torch.randn(6, 3, device=target.device)
    assert not jacobian(lambda x: model(x).sgn(), model, x).gram().any()
    x[2] = torch.nan
    assert jacobian(model, model, x).gram().isnan().sum(1).tolist() == [1, 1, 6, 1, 1, 1]


def test_a_kernel_that_keeps_only_tf32_gives_way_to_torch(target, monkeypatch):
    def rounding(gram, terms, *others, kernel=kernels.add_terms, **options):
        kernel(gram, [(g.half().float(), a, c) for g, a, c in terms], *others, **options)

    monkeypatch.setattr(kernels, "add_terms", rounding)
    monkeypatch.setattr(gram_check, "_checked", {})
    model = mlp(3, 4, 1).to(target.device)
    jac = jacobian(model, model, torch.randn(6, 3, device=target.device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert relative_error(jac.gram(), exact_dense(jac) @ exact_dense(jac).T) < 1e-6
    assert ["wrong Gram matrix" in str(each.message) for each in caught] == [True]
