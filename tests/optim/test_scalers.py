"""Under a GradScaler, alone and through a Clipper."""

from math import inf

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclip
from tests.optim.twins import MASTER, NAMES, fill, held, ours, theirs, train, weights
from tests.oracle import assert_same, scaler_at


def fit(make_step, dtype=torch.float32):
    """Trains with float16 arithmetic, from a loss scale so high that the first steps overflow."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).half().to(dtype)
    scaler = torch.amp.GradScaler("cpu", 2.0**20)
    step = make_step(list(model.parameters()), scaler)
    for x, y in zip(torch.randn(10, 6, 4), torch.randn(10, 6, 2), strict=True):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        step()
        scaler.update()
    assert 2.0**14 <= scaler.get_scale() < 2.0**20
    return [each.float() for each in model.parameters()], scaler.get_scale()


def torchs_way(name):
    def make(parameters, scaler):
        optimizer = theirs(name, parameters)

        def step():
            scaler.unscale_(optimizer)
            assert not nn.utils.clip_grad_norm_(parameters, 0.1) <= 0.1
            scaler.step(optimizer)

        return step

    return make


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"master_weights": True}], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_stock_scaler(name, options, unscales):
    made = []

    def make(parameters, scaler):
        made.append(optimizer := ours(name, parameters, max_norm=0.1, **options))
        return lambda: (unscales and scaler.unscale_(optimizer), scaler.step(optimizer))

    actual = fit(make)
    assert_close(actual, fit(torchs_way(name)))
    # Only an optimizer that takes the unscaling over is shown the overflows.
    assert 2 ** int(made[0].skipped_steps) == (2**20 / actual[1] if options else 1)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_clipper_with_a_scaler_gets_the_single_pass(name, fused, monkeypatch):
    def make(parameters, scaler):
        clipper = fastclip.Clipper(ours(name, parameters, fused=fused), 0.1, scaler=scaler)

        def step():
            before = [each.grad.clone() for each in parameters]
            result = clipper.step()
            assert_same([each.grad for each in parameters], before)
            assert result.skipped or result.total_norm > 0.1

        return step

    expected = fit(torchs_way(name))
    monkeypatch.delattr(torch.amp.GradScaler, "_unscale_grads_")  # The scaler's own read.
    assert_close(fit(make), expected)


def test_a_clipper_over_an_optimizer_with_its_own_limit_applies_both():
    def make(parameters, scaler):
        return fastclip.Clipper(ours("SGD", parameters, max_norm=0.1), 0.2, scaler=scaler).step

    assert_close(fit(make), fit(torchs_way("SGD")), rtol=0, atol=1e-4)


@pytest.mark.parametrize("by_clipper", [False, True])
def test_float16_weights_train_as_float32_ones_under_autocast(by_clipper):
    made = []

    def make(parameters, scaler):
        limit = None if by_clipper else 0.1
        made.append(optimizer := ours("AdamW", parameters, max_norm=limit, master_weights=True))
        if by_clipper:
            return fastclip.Clipper(optimizer, 0.1, scaler=scaler).step
        return lambda: scaler.step(optimizer)

    scale = fit(make, torch.float16)[1]
    copies = [state[MASTER] for state in made[0].state.values()]
    assert_close((copies, scale), fit(torchs_way("AdamW")))


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0}], ids=str)
def test_a_step_with_no_gradients_does_nothing(options):
    optimizer = ours(fused=True, **options)
    scaler_at(4.0).step(optimizer)
    assert_same(held(optimizer), weights())
    assert not optimizer.state
    assert optimizer.skipped_steps == 0


def test_a_state_from_torchs_plain_adam_keeps_the_limit_and_the_scaler():
    base, scaler = theirs("Adam"), scaler_at(4.0)
    copies = [nn.Parameter(each.detach().clone()) for each in train(base, range(2))]
    mine = ours("Adam", copies, fused=True, max_norm=1.0)
    mine.load_state_dict(base.state_dict())
    assert mine.param_groups[0]["fused"]
    for size in (inf, 2.0):
        fill(mine, 2, size)
        scaler.step(mine)
        scaler.update()
    assert_close(copies, train(base, [2], clip=1.0))
