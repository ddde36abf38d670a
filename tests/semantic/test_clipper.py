from math import inf, nan

import pytest
import torch

import fastclip
from tests.oracle import (
    NONFINITE,
    ORDERS,
    assert_norm,
    assert_rounded,
    assert_same,
    norm64,
    parameters_for,
    plant,
    random_lists,
    scaler_at,
    wide,
)

UNSCALABLE = [torch.float32, torch.bfloat16, torch.float64]


def clipper_for(grads, max_norm, scale=None, **options):
    scaler = None if scale is None else scaler_at(scale, grads[0].device)
    optimizer = torch.optim.SGD(parameters_for(grads))
    return fastclip.Clipper(optimizer, max_norm, scaler=scaler, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_unscale_then_clamp_then_clip(target, order):
    for rng, grads in random_lists(target, 7, UNSCALABLE):
        scale, limit = rng.choice([None, 0.25, 3.0, 64.0]), rng.choice([None, 0.01, 0.3])
        inverse = torch.tensor(1 / (scale or 1)).item()
        unscaled = [wide(grad) * inverse for grad in grads]
        limits = [torch.tensor(limit or inf, dtype=torch.float64).to(g.dtype).item() for g in grads]
        clamped = [x.clamp(-each, each) for x, each in zip(unscaled, limits, strict=True)]
        total = norm64(clamped, order)
        max_norm = rng.choice([total / 3, total * 2, inf])
        factor = min(max_norm / (total + 1e-6), 1)

        result = clipper_for(grads, max_norm, scale, norm_type=order, clip_value=limit).clip_()
        assert_norm(result.raw_norm, norm64(unscaled, order))
        assert_norm(result.total_norm, total)
        assert_norm(result.max_norm, max_norm)
        assert_norm(result.final_norm, total * factor)
        assert result.found_inf.dtype == torch.bool
        assert not result.found_inf
        assert result.total_norm.dtype in (torch.float32, torch.float64)
        assert {each.device for each in result._report if each is not None} == {grads[0].device}
        for grad, x in zip(grads, clamped, strict=True):
            assert_rounded(grad, x * factor)


@pytest.mark.parametrize("order", [*ORDERS, 0.0, -inf])
def test_nonfinite_gradients_are_only_unscaled(target, order):
    for rng, grads in random_lists(target, 8, UNSCALABLE):
        if not plant(rng, grads, rng.choice(NONFINITE)):
            continue
        before, limit = [wide(grad) for grad in grads], rng.choice([None, 0.01])
        result = clipper_for(grads, 0.001, 4.0, norm_type=order, clip_value=limit).clip_()
        assert result.found_inf
        assert not result.raw_norm.isfinite()
        assert_same([result.total_norm, result.final_norm], [result.raw_norm] * 2)
        assert_same([wide(grad) for grad in grads], [x / 4 for x in before])


def test_the_clamp_does_not_hide_an_inf(target):
    weight = torch.nn.Parameter(torch.ones(2, device=target.device))
    weight.grad = torch.tensor([inf, 1], device=target.device)
    assert fastclip.Clipper(torch.optim.SGD([weight]), 1, clip_value=1).step().found_inf
    assert weight.tolist() == [1, 1]


def test_the_norm_is_of_the_true_gradient(target):
    grad = torch.tensor([3.0, 4.0], device=target.device) * 1024
    assert clipper_for([grad], 1, 1024.0).clip_().total_norm == 5
    torch.testing.assert_close(grad.tolist(), [0.6, 0.8])


@pytest.mark.parametrize("order", ORDERS)
def test_overflow_in_unscaling(target, order):
    grads = [
        torch.tensor([3e38], device=target.device),
        torch.ones(1, device=target.device).double(),
    ]
    assert clipper_for(grads, 1, 0.5, norm_type=order, clip_value=1).clip_().found_inf


def test_overflow_in_the_norm(target):
    assert clipper_for([torch.full((2,), 3e38, device=target.device)], 1).clip_().found_inf


def test_large_scaled_gradients_are_no_overflow(target):
    grad = torch.full((4,), 3e38, device=target.device)
    result = clipper_for([grad], 1, 2.0**16, clip_value=1e30).clip_()
    assert_norm(result.raw_norm, 6e38 / 2**16)
    assert_norm(result.total_norm, 2e30)


@pytest.mark.parametrize("order", ORDERS)
def test_complex_gradients_unscale_as_real_pairs(target, order):
    grad = torch.tensor([3 + 4j], device=target.device) * 8
    assert clipper_for([grad], 1, 8.0, norm_type=order).clip_().total_norm == 5
    torch.testing.assert_close(grad.tolist(), [0.6 + 0.8j])


@pytest.mark.parametrize("rule", [fastclip.Percentile(50, 3, 1.0), fastclip.ZScore(warmup=3)])
def test_thresholds_clip_a_spike(target, rule):
    grad = torch.zeros(1, device=target.device)
    clipper = clipper_for([grad], rule)
    for norm in (1.0, 2.0, nan, 3.0, 100.0):
        grad.fill_(norm)
        result = clipper.clip_()
    spike = 2 + 2.5**2 * 1.4826 / (98 / 1.4826)
    expected = 2 if isinstance(rule, fastclip.Percentile) else spike
    assert_norm(result.max_norm, expected)
    assert_norm(grad[0], expected)


def test_master_weights_widen_clip_and_write_back(target):
    for rng, grads in random_lists(target, 9, [torch.float16, torch.bfloat16, torch.float32]):
        model = [torch.nn.Parameter(torch.randn_like(grad)) for grad in grads]
        for parameter, grad in zip(model, grads, strict=True):
            parameter.grad = grad
        before, limit = [wide(parameter) for parameter in model], rng.choice([None, 0.1])
        bound = torch.tensor(limit or inf).item()
        clamped = [(wide(grad) / 8).clamp(-bound, bound) for grad in grads]
        max_norm = rng.choice([0.1, 1e4])
        factor = min(max_norm / (norm64(clamped) + 1e-6), 1)

        master = fastclip.MasterWeights(model)
        optimizer = torch.optim.SGD(master.parameters(), lr=1.0)
        scaler = scaler_at(8.0, target.device)
        clipper = fastclip.Clipper(
            optimizer, max_norm, clip_value=limit, scaler=scaler, master=master
        )
        result = clipper.clip_()
        assert_norm(result.total_norm, norm64(clamped))
        for copy, x in zip(master.parameters(), clamped, strict=True):
            assert copy.grad.dtype == torch.float32
            assert_rounded(copy.grad, x * factor)
        clipper.step(result)
        for parameter, copy, old, x in zip(
            model, master.parameters(), before, clamped, strict=True
        ):
            torch.testing.assert_close(copy.detach().cpu(), (old - x * factor).float())
            assert_same(parameter.detach(), copy.detach().to(parameter.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_write_back_rounds_any_float32(target, dtype):
    bits = torch.randint(-(2**31), 2**31, (min(target.max_numel, 50_000),), dtype=torch.int32)
    edges = torch.tensor([inf, -inf, 65519.9, 65520, 2**-25, 2**-24 * 1.5, 3.4e38, -0.0])
    values = torch.cat(
        [bits[9:].view(torch.float32), edges, torch.tensor([2**31 - 1]).int().view(torch.float32)]
    )
    parameter = torch.nn.Parameter(torch.zeros(len(values), dtype=dtype, device=target.device))
    master = fastclip.MasterWeights([parameter])
    master.parameters()[0].data.copy_(values)
    master.write_back()
    assert_same(parameter.detach().cpu(), values.to(dtype))


def test_master_weights_keep_lazy_negation(target):
    parameter = torch.nn.Parameter(torch.zeros(3, dtype=torch.float16, device=target.device))
    parameter.grad = torch.ones_like(parameter)._neg_view()
    master = fastclip.MasterWeights([parameter])
    fastclip.Clipper(torch.optim.SGD(master.parameters()), inf, master=master).clip_()
    assert master.parameters()[0].grad.tolist() == [-1] * 3


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.view(2, 4), lambda x: x[::2], lambda x: x[5:]]
)
def test_shared_memory_is_unscaled_and_clipped_once(target, view):
    memory = torch.full((8,), 16.0, device=target.device)
    total = norm64([memory, view(memory)]) / 4
    assert_norm(clipper_for([memory, view(memory)], total / 2, 4.0).clip_().total_norm, total)
    assert_rounded(memory, torch.full((8,), 2.0).double())


def test_a_parameter_listed_twice_counts_once(target):
    grad = torch.tensor([3.0, 4.0], device=target.device)
    for max_norm in (inf, 1.0):
        assert fastclip.Clipper(parameters_for([grad]) * 2, max_norm).clip_().total_norm == 5
    assert_rounded(grad, torch.tensor([0.6, 0.8]).double())


@pytest.mark.parametrize(
    "limit", [50, torch.tensor(50.0), fastclip.Percentile(50, 9, 50.0), fastclip.ZScore(high=50)]
)
def test_a_spike_is_clipped_and_only_step_skips_it(target, limit):
    weight = torch.zeros(2, device=target.device, requires_grad=True)
    limit = limit.to(target.device) if torch.is_tensor(limit) else limit
    clipper = fastclip.Clipper(torch.optim.SGD([weight], 1.0), 1.0, skip_above=limit)
    for size, skipped in [(1, False), (100, True), (nan, True), (10, False)]:
        weight.grad = torch.tensor([3.0, 4.0], device=target.device) * size
        result = clipper.clip_()
        assert (result.skipped, result.found_inf) == (skipped, size != size)
        if size == 100:
            assert_rounded(weight.grad, torch.tensor([0.6, 0.8]).double())
        assert clipper.step() is result
    torch.testing.assert_close(weight.tolist(), [-1.2, -1.6])
    assert clipper.skipped_steps == 2


@pytest.mark.parametrize(("q", "window"), [(0, 2), (37, 7), (90, 300), (100, 513)])
def test_a_percentile_of_any_window(target, q, window):
    grad = torch.zeros(1, dtype=torch.float64, device=target.device)
    clipper = clipper_for([grad], fastclip.Percentile(q, window, 1.0))
    norms = (torch.randn(window + 4).double() * 4).round().exp()  # With ties, and far apart.
    state = clipper.state_dict()
    state["threshold"]["state"] = norms[:window]
    clipper.load_state_dict(state)
    for i in range(4):
        grad.fill_(norms[window + i].item())
        assert_norm(clipper.clip_().max_norm, norms[i : window + i].quantile(q / 100).item())
    torch.testing.assert_close(clipper.state_dict()["threshold"]["state"].cpu(), norms[4:])


@pytest.mark.parametrize(("z", "warmup"), [(1.5, 3), (10, 4)])
def test_a_zscore_moves_as_on_the_torch_back_end(target, z, warmup):
    def limits():
        grad, rule = torch.zeros(1, device=target.device), fastclip.ZScore(warmup=warmup, z=z)
        clipper, found = clipper_for([grad], rule, norm_type=inf), []
        for norm in (0.0, 1.1, 1.3, 0.9, 30.0, inf, 1.0, 0.0, 2.7, 1.2, *[90.0] * 12):
            grad.fill_(norm)
            found.append(clipper.clip_().max_norm.item())
        return found, clipper.state_dict()["threshold"]["state"].tolist()

    with fastclip.use_backend("torch"):
        expected = limits()
    assert (expected[1][0], expected[1][3]) == (19, 12)
    assert limits() == expected


@pytest.mark.parametrize("warmup", [1, 2, 514])
def test_a_zscore_ends_a_warm_up_of_any_length(target, warmup):
    grad = torch.zeros(1, dtype=torch.float64, device=target.device)
    clipper = clipper_for([grad], fastclip.ZScore(warmup=warmup))
    norms = (torch.randn(warmup).double() * 4).round().exp()  # With ties, and far apart.
    state = clipper.state_dict()
    state["threshold"]["state"][0], state["threshold"]["state"][4:-1] = warmup - 1, norms[:-1]
    clipper.load_state_dict(state)
    grad.fill_(norms[-1].item())
    clipper.clip_()
    median = norms.quantile(0.5).item()
    variance = (1.4826 * (norms - median).abs().quantile(0.5).item()) ** 2
    expected = pytest.approx([warmup, median, variance] + [0] * (1 + warmup), rel=1e-14)
    assert clipper.state_dict()["threshold"]["state"].tolist() == expected


def test_master_weights_keep_a_change_to_either_side(target):
    weight = torch.ones(2, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    master = fastclip.MasterWeights([weight])
    clipper = fastclip.Clipper(torch.optim.SGD(master.parameters(), 2**-12), master=master)
    for changed, value in [(master.parameters()[0], 2.0), (weight, 3.0)]:
        changed.data[0], weight.grad = value, torch.ones_like(weight)
        clipper.step()
        assert master.parameters()[0][0].item() == value - 2**-12
    assert master.parameters()[0][1].item() == 1 - 2**-11


def test_an_empty_parameter_leaves_amsgrad_on_for_the_next(target):
    weights = [torch.zeros(n, device=target.device, requires_grad=True) for n in (0, 1)]
    optimizer = fastclip.optim.Adam(weights, betas=(0.9, 0.5), amsgrad=True)
    for value in (10.0, 0.1):
        for weight in weights:
            weight.grad = torch.full_like(weight, value)
        optimizer.step()
    assert optimizer.state[weights[1]]["max_exp_avg_sq"] == 50


def step_of_sgd(target, grad, by_clipper, **options):
    weight = torch.zeros(2, device=target.device, requires_grad=True)
    weight.grad = torch.tensor(grad, device=target.device)
    optimizer = fastclip.optim.SGD([weight], 1.0, **{} if by_clipper else options)
    if by_clipper:
        clipper = fastclip.Clipper(optimizer, **options)
        return weight, clipper.step(clipper.clip_())
    optimizer.step()
    return weight, optimizer.last_clip


@pytest.mark.parametrize("by_clipper", [False, True])
@pytest.mark.parametrize("value", [nan, -1.0])
@pytest.mark.parametrize("name", ["max_norm", "skip_above"])
def test_a_bad_tensor_limit_moves_nothing(target, name, value, by_clipper):
    limit = torch.tensor(value, device=target.device)
    weight, result = step_of_sgd(target, [3.0, 4.0], by_clipper, **{name: limit})
    assert (weight.tolist(), result.skipped, result.found_inf) == ([0, 0], True, False)
    assert weight.grad.tolist() == ([0, 0] if by_clipper and name == "max_norm" else [3, 4])


@pytest.mark.parametrize("by_clipper", [False, True])
@pytest.mark.parametrize(
    ("size", "options", "step"),
    [(2e19, {}, 0), (1e19, {}, 1e19), (2e19, {"max_norm": 1}, 1), (2e19, {"clip_value": 2}, 2)],
)
def test_what_cannot_be_squared_is_skipped(target, size, options, step, by_clipper):
    weight, result = step_of_sgd(target, [size, 0.0], by_clipper, max_skips=9, **options)
    assert weight.tolist() == pytest.approx([-step, 0])
    assert (result.skipped, result.found_inf) == (step == 0, False)
