from math import inf, nan

import pytest
import torch

import fastclip
from tests.oracle import (
    NONFINITE,
    ORDERS,
    REALS,
    assert_norm,
    assert_rounded,
    assert_same,
    needs,
    norm64,
    parameters_for,
    plant,
    random_lists,
    wide,
)


def twins(tensors):
    """The same views of copied storage, to be compared whole so that overruns show."""
    return [
        tensor._base.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for tensor in tensors
    ]


@pytest.mark.parametrize("order", ORDERS)
def test_clip_by_norm(target, order):
    for rng, grads in random_lists(target, 3):
        before, norm = [wide(grad) for grad in grads], norm64(grads, order)
        versions = [grad._version for grad in grads]
        max_norm = norm * rng.choice([0.01, 0.5, 2])
        parameters = parameters_for(grads)
        assert_norm(fastclip.clip_grad_norm_(parameters, max_norm, order), norm)
        for parameter, grad, old, version in zip(parameters, grads, before, versions, strict=True):
            assert parameter.grad is grad
            assert grad._version > version
            assert_rounded(grad, old * min(max_norm / (norm + 1e-6), 1))


def test_clip_with_norm_has_torchs_bits(target):
    for rng, grads in random_lists(target, 4):
        plant(rng, grads, rng.choice([*NONFINITE, 0.0]))
        expected = twins(grads)
        dtype = rng.choice([torch.float32, torch.float64])
        total_norm = torch.tensor(rng.uniform(0, 30), dtype=dtype, device=target.device)
        max_norm = rng.uniform(0, 10)
        fastclip.clip_grads_with_norm_(parameters_for(grads), max_norm, total_norm)
        for grad, twin in zip(grads, expected, strict=True):
            exact = twin.to(torch.promote_types(twin.dtype, torch.float32), copy=True)
            # Not 0-d, or torch would promote it to a float64 factor's dtype.
            torch.nn.utils.clip_grads_with_norm_(
                parameters_for([exact[None]]), max_norm, total_norm
            )
            assert_same(grad._base, twin.copy_(exact)._base)


@pytest.mark.parametrize("order", ORDERS)
def test_two_calls_give_the_bits_of_one(target, order):
    for _, grads in random_lists(target, 5, [torch.float32, torch.float16, torch.float64]):
        others = twins(grads)
        norm = fastclip.get_total_norm(others, order)
        fastclip.clip_grads_with_norm_(parameters_for(others), 0.3, norm)
        assert_same(fastclip.clip_grad_norm_(parameters_for(grads), 0.3, order), norm)
        assert_same(grads, others)


def test_clip_by_value_has_torchs_bits(target):
    for rng, grads in random_lists(target, 6):
        for value in NONFINITE:
            plant(rng, grads, value)
        expected, limit = twins(grads), rng.choice([0.0, 0.1, 0.3, 1.0, 1e-7])
        torch.nn.utils.clip_grad_value_(parameters_for(expected), limit)
        assert fastclip.clip_grad_value_(parameters_for(grads), limit) is None
        assert_same([grad._base for grad in grads], [twin._base for twin in expected])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_rounds_to_nearest_even(target, dtype):
    needs(target, 2**16)
    values = torch.arange(-(2**15), 2**15, device=target.device).short().view(dtype)
    for max_norm in (768.0, 333.3, 0.01):  # The first makes ties.
        grad, total_norm = values.clone(), torch.tensor(1024.0, device=target.device)
        fastclip.clip_grads_with_norm_(parameters_for([grad]), max_norm, total_norm)
        assert_same(grad, (values.float() * (max_norm / total_norm)).to(dtype))
    grad = values.clone()
    fastclip.clip_grad_value_(parameters_for([grad]), 0.3)
    assert_same(grad, values.clamp(-0.3, 0.3))


def test_float16_norm_above_its_range(target):
    needs(target, 10_000)
    grad = torch.full((10_000,), 1000.0, dtype=torch.float16, device=target.device)
    assert_norm(fastclip.clip_grad_norm_(parameters_for([grad]), 1), 1e5)
    assert_same(grad, torch.full_like(grad, 0.01))


def test_float32_squares_above_its_range(target):
    grad = torch.tensor([3e19, 4e19], device=target.device)
    assert_norm(fastclip.clip_grad_norm_(parameters_for([grad]), 1), 5e19)
    torch.testing.assert_close(grad.tolist(), [0.6, 0.8])


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("bad", "after"), [(nan, [nan, nan, nan]), (inf, [0, nan, 0])])
def test_nonfinite_norm(target, dtype, bad, after):
    grad = torch.tensor([1, bad, -2], dtype=dtype, device=target.device)
    parameters, before = parameters_for([grad]), grad.clone()
    with pytest.raises(RuntimeError, match="non-finite, so it cannot be clipped"):
        fastclip.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    assert_norm(fastclip.clip_grad_norm_(parameters, inf), bad)
    assert grad._version == 0
    fastclip.clip_grad_norm_(parameters, torch.tensor(inf, device=target.device))
    assert_same(grad, before)
    assert_norm(fastclip.clip_grad_norm_(parameters, 1), bad)
    assert_same(grad, grad.new_tensor(after))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_nan_of_any_payload_stays_nan(target, dtype):
    grad = torch.ones(70, dtype=dtype, device=target.device)
    total_norm = torch.tensor(0x7FFFFFFF, dtype=torch.int32, device=target.device).view(
        torch.float32
    )
    fastclip.clip_grads_with_norm_(parameters_for([grad]), 1, total_norm)
    assert grad.isnan().all()


@pytest.mark.parametrize("checked", [False, True])
def test_limits_of_every_kind(target, checked):
    on_device = torch.tensor([[2.5]], dtype=torch.bfloat16, device=target.device)
    for max_norm in (2.5, on_device, torch.tensor(2.5, requires_grad=True), 0, torch.tensor(2)):
        grad = torch.tensor([3.0, 4.0], device=target.device)
        norm = fastclip.clip_grad_norm_(
            parameters_for([grad]), max_norm, error_if_nonfinite=checked
        )
        assert norm == 5
        assert not norm.requires_grad
        limit = torch.as_tensor(max_norm).item()
        assert_rounded(grad, torch.tensor([3, 4]).double() * limit / (5 + 1e-6))


def test_total_norms_of_every_kind(target):
    for total_norm in (
        10,
        10.0,
        torch.tensor([10]),
        torch.tensor(10.0, device=target.device).half(),
    ):
        grad = torch.tensor([3.0, 4.0], device=target.device)
        fastclip.clip_grads_with_norm_(parameters_for([grad]), 1, total_norm)
        torch.testing.assert_close(grad.tolist(), [0.3, 0.4])


def test_a_parameter_listed_twice_is_counted_and_scaled_twice(target):
    ours, theirs = (parameters_for([torch.full((9,), 4.0, device=target.device)]) for _ in "ab")
    norm = torch.nn.utils.clip_grad_norm_(theirs * 3, 5.0, foreach=False)
    assert_norm(fastclip.clip_grad_norm_(ours * 3, 5.0), norm.item())
    torch.testing.assert_close(ours[0].grad, theirs[0].grad)


@pytest.mark.parametrize("step", [1, 2])
def test_shared_memory_counts_for_each_parameter_and_is_scaled_once(target, step):
    numel = min(150_000, target.max_numel // 4)
    memory = torch.randn(numel, dtype=torch.float64, device=target.device)
    views, before = [memory, memory, memory[numel // 3 :: step]], wide(memory)
    total, parameters = norm64(views), parameters_for(views)
    assert_norm(fastclip.clip_grad_norm_(parameters, 1.0), total)
    fastclip.clip_grads_with_norm_(parameters, 1.0, 2.0)
    assert_rounded(memory, before / (total + 1e-6) / (2 + 1e-6))
    assert all(p.grad is view for p, view in zip(parameters, views, strict=True))


def test_gradients_that_autograd_shares(target):
    a, b = (torch.zeros(2, 1, device=target.device, requires_grad=True) for _ in "ab")
    ((a.view(2) + b.view(2)) @ torch.tensor([3.0, 4.0], device=target.device)).backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    fastclip.clip_grad_norm_([a, b], 1.0)
    for each in (a, b):
        assert_rounded(each.grad, torch.tensor([[3.0], [4.0]]).double() / 50**0.5)


def test_sparse_tables_that_share_the_gradient_passed_to_backward(target):
    tables = [torch.nn.Embedding(5, 2, sparse=True, device=target.device) for _ in "ab"]
    row = torch.tensor([1], device=target.device)
    passed = torch.tensor([[3.0, 4.0]], device=target.device)
    sum(table(row) for table in tables).backward(passed)
    fastclip.clip_grad_norm_([table.weight for table in tables], 1.0)
    assert norm64([table.weight.grad for table in tables]) == pytest.approx(1, rel=1e-6)
    assert passed.tolist() == [[3, 4]]


def test_complex_and_lazy_views(target):
    def grads():
        torch.manual_seed(0)
        z = torch.randn(3, 6, dtype=torch.complex64, device=target.device)
        return [
            z[0],
            z[1].conj(),
            z[2].conj().imag,
            torch.randn(6, device=target.device)._neg_view(),
        ]

    for order in ORDERS:
        ours, theirs = grads(), grads()
        torch.nn.utils.clip_grad_norm_(parameters_for(theirs), 0.5, order, foreach=False)
        fastclip.clip_grad_norm_(parameters_for(ours), 0.5, order)
        torch.testing.assert_close(ours, theirs)
    ours = grads()[2:]
    fastclip.clip_grad_value_(parameters_for(ours), 0.2)
    assert_same(ours, [grad.clamp(-0.2, 0.2) for grad in grads()[2:]])


def test_a_refused_call_writes_nothing(target):
    first = torch.full((4,), 5.0, device=target.device)
    expanded = parameters_for([first, torch.ones(1, device=target.device).expand(3)])
    for clip in (fastclip.clip_grad_norm_, fastclip.clip_grad_value_):
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            clip(expanded, 1)
    with pytest.raises(NotImplementedError, match="complex"):
        fastclip.clip_grad_value_(parameters_for([first, first * 1j]), 1)
    assert first._version == 0
    assert first.tolist() == [5] * 4
    assert_norm(fastclip.clip_grad_norm_(expanded, inf), 103**0.5)


def test_inference_mode_gradients(target):
    with torch.inference_mode():
        grads = [
            torch.full((4,), 3.0, device=target.device),
            torch.full((8,), 4.0, device=target.device)[::2],
        ]
    assert fastclip.clip_grad_norm_(parameters_for(grads), 5) == 10
    fastclip.clip_grad_value_(parameters_for(grads), 1.75)
    torch.testing.assert_close([grad[0].item() for grad in grads], [1.5, 1.75])


def test_a_limit_among_the_gradients_is_read_before_it_is_scaled(target):
    for clip in (fastclip.clip_grad_norm_, lambda *given: fastclip.Clipper(*given).clip_()):
        grad = torch.full((128 * 128,), 8.0, device=target.device)
        clip(parameters_for([grad]), grad[0])
        assert grad.unique().tolist() == [8 / 128]
