"""Under a GradScaler, alone and through a Clipper."""

from functools import partial
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclip
from tests.optim.setups import THREE_FOUR, Pair, assert_at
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
    assert 2 ** int(made[0].skipped_steps) == 2**20 / actual[1]


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_clipper_with_a_scaler_gets_the_single_pass(name, fused, monkeypatch):
    def make(parameters, scaler):
        clipper = fastclip.Clipper(ours(name, parameters, fused=fused), 0.1, scaler=scaler)

        def step():
            before = [each.grad / scaler.get_scale() for each in parameters]
            result = clipper.step()
            assert_same([each.grad for each in parameters], before)
            assert result.skipped or result.total_norm > 0.1

        return step

    expected = fit(torchs_way(name))
    monkeypatch.delattr(torch.amp.GradScaler, "_unscale_grads_")  # The scaler's own read.
    assert_close(fit(make), expected)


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


def scaled_step(optimizer, model, scaler, grad=THREE_FOUR):
    optimizer.zero_grad()
    scaler.scale(model(grad)).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_overflows_count_and_the_step_after_too_many_is_right(fused, hooked):
    model, scaler = Pair(), scaler_at(1024.0)
    optimizer = fastclip.optim.SGD(model.parameters(), 1, fused=fused, max_norm=1, max_skips=3)
    if hooked:
        optimizer.register_step_pre_hook(lambda *_: None)
    for _ in range(3):
        scaled_step(optimizer, model, scaler, [nan, 1])
    with pytest.raises(RuntimeError, match="max_skips=3"):
        scaled_step(optimizer, model, scaler, [nan, 1])
    assert optimizer.skipped_steps == 4
    scaled_step(optimizer, model, scaler_at(1024.0))
    assert_at(model, [-0.6, -0.8])
    assert_same(model.weight.grad, THREE_FOUR)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "RAT", "kaczmarz", "Clipper"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.filterwarnings("ignore:RAT has never solved")
def test_a_step_leaves_the_gradient_unscaled_and_not_clipped(dtype, kind, skips, backend):
    model, scaler = Pair(dtype), scaler_at(1024.0)
    options = {"max_norm": 1.0, "skip_above": 2 if skips else None}
    memories = {"kaczmarz": "kaczmarz", "RAT": "gradient"}
    make = {name: partial(fastclip.optim.RAT, memory=each) for name, each in memories.items()}
    optimizer = make.get(kind, fastclip.optim.SGD)(
        model.parameters(), 1.0, master_weights=True, **{} if kind == "Clipper" else options
    )
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model()).backward()
        with fastclip.use_backend(backend):
            if kind == "Clipper":
                fastclip.Clipper(optimizer, scaler=scaler, **options).step()
            else:
                scaler.step(optimizer)
        scaler.update()
        assert model.weight.grad.tolist() == ([3072, 4096] if dtype == torch.float16 else [3, 4])
    assert_at(model, [0.0, 0.0] if skips else [-1.2, -1.6])
