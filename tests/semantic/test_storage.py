"""The remainder byte, random rounding and 8-bit moments, on every back end."""

from math import inf, nan

import pytest
import torch
from torch import nn

import fastclip
from tests.oracle import assert_same, wide
from tests.semantic.test_optimizers import HALVES, NAMES, REMAINDER, exact, saved

BFLOAT, HALF = HALVES
LONG = 4096
every_half = pytest.mark.parametrize("dtype", HALVES, ids=str)
both_widths = pytest.mark.parametrize("bits", [None, 8])


def filled(target, value, dtype=BFLOAT, numel=LONG):
    return nn.Parameter(torch.full((numel,), value, dtype=dtype, device=target.device))


def take(optimizer, weight, grads):
    for grad in grads:
        weight.grad = (torch.zeros(weight.shape) + grad).to(weight)
        optimizer.step()
    return exact(optimizer, weight)


def long_runs_only(target):
    if target.max_numel <= 10**6:
        pytest.skip("too many steps for an emulation")


@both_widths
def test_small_updates_of_bfloat16_add_up(target, bits):
    long_runs_only(target)
    weight = filled(target, 1.0)
    values = take(fastclip.optim.AdamW([weight], 1e-4, state_bits=bits), weight, [1.0] * 1000)
    assert values.mean().item() == pytest.approx(0.899, abs=0.001)
    assert (wide(weight) - 0.899).abs().max() < (0.03 if bits else 0.012)


@both_widths
def test_a_second_moment_of_float16_does_not_underflow(target, bits):
    weight = filled(target, 1.0, HALF)
    take(fastclip.optim.Adam([weight], state_bits=bits), weight, [2**-10] + [0.0] * 5)
    assert (wide(weight) - 0.997).abs().max() < 0.001


def test_a_second_moment_of_bfloat16_decays(target):
    long_runs_only(target)
    weight = filled(target, 0.0, numel=256)
    optimizer = fastclip.optim.Adam([weight], 1e-3)
    take(optimizer, weight, [1.0] * 50 + [2**-7] * (1000 if target.name == "torch" else 8000))
    count = optimizer.state[weight]["step"].item() + 1
    square = (1 - 0.999**50) * 0.999 ** (count - 50) + (1 - 0.999 ** (count - 50)) * 2**-14
    weight.data.zero_()
    share = -take(optimizer, weight, [2**-7]).mean().item() / 1e-3
    assert share == pytest.approx(2**-7 / (square / (1 - 0.999**count)) ** 0.5, rel=0.015)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@every_half
def test_an_update_of_zero_changes_no_weight_whatever_its_remainder(target, dtype):
    values = every_value(dtype)[:: 1 if target.max_numel > 10**5 else 16].repeat(3)
    weight = nn.Parameter(values.to(target.device, copy=True))
    optimizer = fastclip.optim.SGD([weight], 1.0)
    take(optimizer, weight, [0.0])
    remainders = torch.tensor([-128, 1, 127]).repeat_interleave(len(values) // 3)
    optimizer.state[weight][REMAINDER].copy_(remainders)
    take(optimizer, weight, [0.0] * 2)
    assert_same(weight.detach(), values)
    ordinary = values.isfinite() & (values != 0)
    assert_same(optimizer.state[weight][REMAINDER].cpu()[ordinary].long(), remainders[ordinary])


@every_half
def test_an_overwritten_weight_is_where_the_next_step_starts(target, dtype):
    weight, eps = filled(target, 1.0, dtype), torch.finfo(dtype).eps
    optimizer = fastclip.optim.SGD([weight], eps / 2)
    take(optimizer, weight, [torch.linspace(-1, 1, LONG)])
    weight.data[::2], weight.data[1::2] = 0, 3
    values = take(optimizer, weight, [0.0])
    assert not weight[::2].any() and (weight[1::2] == 3).all()
    assert (values[1::2] - 3).abs().max() <= eps


@every_half
@pytest.mark.parametrize("value", [nan, inf, -inf])
@both_widths
def test_what_is_not_finite_stays_so(target, dtype, value, bits):
    weight = filled(target, 1.0, dtype)
    weight.grad_dtype, weight.grad = None, torch.zeros(LONG, device=target.device)
    # A NaN with every bit set is the one that rounding would carry into another number.
    weight.grad[::2] = (
        torch.tensor(2**31 - 1).int().view(torch.float32) if value != value else value
    )
    optimizer = fastclip.optim.SGD([weight], 1.0, momentum=0.5, state_bits=bits)
    optimizer.step()
    assert_same(wide(weight), torch.tensor([-value, 1.0]).double().repeat(LONG // 2))
    assert not saved(optimizer)[weight]["momentum_buffer"][::2].isfinite().any()


def test_float16_overflows_to_infinity(target):
    weight = filled(target, 65504.0, HALF, 4)
    take(fastclip.optim.SGD([weight], 1.0), weight, [torch.tensor([-15.0, -17.0, -6e4, 32.0])])
    assert weight.tolist() == [65504, inf, inf, 65472]


def assert_mean(values, expected, spacing):
    """Within five standard errors of rounding to values that are ``spacing`` apart."""
    assert abs(values.mean().item() - expected) < 5 * spacing / 2 / values.numel() ** 0.5


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(BFLOAT, 1.5, 2**-15), (BFLOAT, -1.0, 2**-15), (HALF, 1.5, 2**-18), (HALF, 0.0, 2**-32)],
    ids=str,
)
@pytest.mark.parametrize("share", [0.125, 0.75])
def test_the_remainder_is_right_on_average(target, dtype, start, spacing, share):
    weight = filled(target, start, dtype, 4 * LONG)
    values = take(fastclip.optim.SGD([weight], share * spacing), weight, [1.0])
    assert len(values.unique()) == 2
    assert_mean(values, start - share * spacing, spacing)


@pytest.mark.parametrize(
    ("name", "key", "options"),
    [("SGD", "momentum_buffer", {"momentum": 0.5}), ("Adagrad", "sum", {})],
    ids=["signed", "squares"],
)
@both_widths
def test_a_moment_is_right_on_average_at_every_depth(target, name, key, options, bits):
    """Each block has one element of each size, down to where the codes end."""
    knee, deepest = (-4, -19) if name == "SGD" else (-6, -13)
    sizes = 0.93 * torch.logspace(0, deepest, 32, base=2) * torch.tensor([1.0, -1.0]).repeat(16)
    weight = filled(target, 0.0, numel=8 * LONG)
    weight.grad_dtype, weight.grad = None, sizes.repeat(LONG // 4).to(target.device)
    optimizer = getattr(fastclip.optim, name)([weight], state_bits=bits, **options)
    optimizer.step()
    columns = wide(saved(optimizer)[weight][key]).view(-1, 32).unbind(1)
    for column, size in zip(columns, sizes.tolist(), strict=True):
        expected = size if name == "SGD" else size**2
        share = 2**-7 if bits is None else 1 / 16 if abs(size) > 2**knee else 1 / 4
        assert (column - expected).abs().max() <= share * abs(expected)
        assert_mean(column, expected, share * abs(expected))


def test_the_random_bits_of_elements_steps_and_tensors_are_independent(target):
    """Each update is half of the remainder's unit, so its rounding is the toss of a coin."""
    weights = [filled(target, 1.5, numel=4 * LONG) for _ in range(3)]
    optimizer, state = fastclip.optim.SGD(weights, 2**-16), torch.get_rng_state()
    coins = []
    for _ in range(3):
        before = [exact(optimizer, weight) for weight in weights]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        coins += [
            (old - exact(optimizer, w)) * 2**16 - 1 for old, w in zip(before, weights, strict=True)
        ]
    coins += [coins[0].roll(shift) for shift in (1, 2, 3, 8, 16, 32, 2048)]
    coins = torch.stack([*coins, torch.ones_like(coins[0])])
    assert (coins.abs() == 1).all()
    correlations = coins @ coins.T / coins.shape[1] - torch.eye(len(coins))
    assert correlations.abs().max() < 4.5 / coins.shape[1] ** 0.5
    assert torch.equal(torch.get_rng_state(), state)


def test_the_random_bits_follow_the_place_and_not_the_other_gradients(target):
    def stepped(others):
        weights = [filled(target, 1.5, numel=numel) for numel in (7, 333)]
        optimizer = fastclip.optim.SGD([{"params": [each]} for each in weights], 2**-16)
        weights[0].grad = torch.ones_like(weights[0]) if others else None
        return take(optimizer, weights[1], [1.0] * 2)

    assert_same(stepped(others=True), stepped(others=False))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tiny", [1e-2, 1e-4, 1e-7])
def test_a_tiny_gradient_beside_large_ones_steps_no_further_than_in_float32(target, name, tiny):
    long_runs_only(target)
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    weights = [filled(target, 0.0, torch.float32) for _ in range(2)]
    ours = getattr(fastclip.optim, name)(weights[:1], 1e-3, state_bits=8, **options)
    theirs = getattr(torch.optim, name)(weights[1:], 1e-3, **options)
    small, generator = torch.arange(LONG) % 32 != 0, torch.Generator().manual_seed(0)
    paths = torch.zeros(2, LONG, dtype=torch.float64)
    for step in range(60):
        # The small ones are rarely touched.
        grad = torch.where(small, tiny * (step % 20 == 0), torch.randn(LONG, generator=generator))
        for path, optimizer, weight in zip(paths, (ours, theirs), weights, strict=True):
            path += (wide(weight) - take(optimizer, weight, [grad])).abs()
    ratios = paths[0] / paths[1]
    assert ratios[small].max() < 2
    assert ratios[~small].mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_small_moment_beside_large_ones_leaves_zero(target, name, options):
    long_runs_only(target)
    weights = [filled(target, 0.0, torch.float32) for _ in range(2)]
    small = torch.arange(LONG) % 32 != 0
    grads = [torch.where(small, 0, 1.0)] * 30 + [torch.where(small, 5e-4, 1.0)] * 30
    ours = getattr(fastclip.optim, name)(weights[:1], 1e-3, state_bits=8, **options)
    theirs = getattr(torch.optim, name)(weights[1:], 1e-3, **options)
    ratios = take(ours, weights[0], grads) / take(theirs, weights[1], grads)
    assert ratios[small].mean().item() == pytest.approx(1, abs=0.1)


def test_an_8_bit_sum_keeps_its_small_terms_on_average(target):
    long_runs_only(target)
    weight = filled(target, 0.0, torch.float32, 2**18)
    optimizer = fastclip.optim.Adagrad([weight], initial_accumulator_value=1, state_bits=8)
    take(optimizer, weight, [2.0**-9] * 10)
    gained = wide(saved(optimizer)[weight]["sum"]).mean().item() - 1
    assert gained == pytest.approx(10 * 2.0**-18, rel=0.3)


def test_a_short_block_has_the_scale_of_its_own_elements(target):
    weights = [filled(target, 0.0, torch.float32, 4097) for _ in range(4)]
    optimizer = fastclip.optim.SGD(weights, momentum=0.9, state_bits=8)
    for weight in weights:
        weight.grad = torch.full_like(weight, 1 + 2**-10)  # One in eight rounds up, past 2^0.
    optimizer.step()
    assert min(optimizer.state[each]["block_scales"][-1] for each in weights) == 127


def test_a_rate_of_any_nan_shows_in_the_weights(target):
    weight = filled(target, 1.0)
    optimizer = fastclip.optim.SGD([weight])
    optimizer.param_groups[0]["lr"] = torch.tensor(2**31 - 1).int().view(torch.float32)
    assert take(optimizer, weight, [1.0]).isnan().all()


@both_widths
def test_centered_rmsprop_does_not_divide_by_its_rounding(target, bits):
    weight = filled(target, 0.0)
    optimizer = fastclip.optim.RMSprop([weight], 1e-3, alpha=0.3, centered=True, state_bits=bits)
    assert take(optimizer, weight, [torch.linspace(0.1, 1, LONG)] * 10).abs().max() < 10 * 5e-3


def test_nor_does_it_on_torchs_16_bit_state(target):
    weight = filled(target, 0.0)
    clipper = fastclip.Clipper(torch.optim.RMSprop([weight], 1e-3, alpha=0.3, centered=True))
    weight.grad = torch.linspace(0.1, 1, LONG).to(weight)
    for _ in range(10):
        clipper.step()
    assert weight.abs().max() < 10 * 5e-3


def test_weights_that_share_memory_get_both_updates_or_are_refused(target):
    def tied(**options):
        a, b = (filled(target, 1.0, numel=1) for _ in range(2))
        b.data = a.data
        a.grad, b.grad = torch.ones_like(a), torch.full_like(b, 3)
        return a, fastclip.optim.SGD([a, b], 2**-10, **options)

    weight, optimizer = tied()
    for _ in range(16):
        optimizer.step()
    assert weight.item() == 0.9375
    weight, optimizer = tied(master_weights=True)
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert weight.item() == 1 and not optimizer.state
