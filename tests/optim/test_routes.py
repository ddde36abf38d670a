"""When a Clipper takes our step for an optimizer, and when it clips in place for it."""

import copy
from functools import wraps
from math import nan

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import fastclip
from tests.optim.setups import THREE_FOUR, Pair, assert_at, step_as_on_a_gpu
from tests.optim.twins import NAMES, fill, held, theirs, train, weights
from tests.oracle import assert_same, scaler_at


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), ("SGD", {"dampening": 0.5})], ids=str
)
def test_torchs_optimizer_trains_as_it_would_and_keeps_its_layout(name, options):
    mine, base = theirs(name, **options), theirs(name, **options)
    clipper = fastclip.Clipper(mine, 1.0)
    for step, size in enumerate([nan, 1, 1, nan, 1]):
        fill(mine, step, size)
        before = [each.grad.clone() for each in held(mine)]
        clipper.step()
        assert_same([each.grad for each in held(mine)], before)
        train(base, [step] * (size == 1), clip=1.0)
        assert_close(held(mine), held(base))
        assert_close(mine.state_dict()["state"], base.state_dict()["state"])
    assert mine.state_dict()["param_groups"] == base.state_dict()["param_groups"]
    assert_close(train(mine, [5]), train(base, [5]))


@pytest.mark.parametrize("name", NAMES)
def test_torchs_optimizer_keeps_its_16_bit_state_and_rounding(name):
    parameters = [nn.Parameter(torch.ones(5000, dtype=torch.bfloat16))]
    mine, base = (theirs(name, copy.deepcopy(parameters), lr=1e-5) for _ in range(2))
    for step in range(3):
        fill(mine, step)
        fastclip.Clipper(mine, 1.0).step()
    train(base, range(3), clip=1.0)
    assert_same(held(mine), parameters)
    layouts = [{k: v.dtype for k, v in o.state[held(o)[0]].items()} for o in (mine, base)]
    assert layouts[0] == layouts[1]


def replace_step(optimizer):
    theirs = optimizer.step
    optimizer.step = wraps(theirs)(lambda: theirs())


@pytest.mark.parametrize("module", [optim, fastclip.optim], ids=["torch", "ours"])
@pytest.mark.parametrize(
    "obstacle", [None, "scheduler", "post-hook", "class", "hook", "global", "patch", "two"]
)
def test_whoever_runs_before_the_update_sees_clipped_gradients(module, obstacle, request):
    class Subclass(module.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, calls = Pair(), []
    optimizer = (Subclass if obstacle == "class" else module.SGD)(model.parameters(), 1.0)
    if obstacle in ("scheduler", "patch"):
        optim.lr_scheduler.StepLR(optimizer, 1)
    {
        "post-hook": lambda: optimizer.register_step_post_hook(lambda *args: calls.append(args[0])),
        "hook": lambda: optimizer.register_step_pre_hook(lambda *_: None),
        "global": lambda: request.addfinalizer(register_optimizer_step_pre_hook(print).remove),
        "patch": lambda: replace_step(optimizer),
    }.get(obstacle, list)()
    others = [optim.SGD(Pair().parameters())] if obstacle == "two" else []
    model().backward()
    fastclip.Clipper([optimizer, *others], 1.0).step()
    assert_at(model, [-0.6, -0.8])
    is_ours = obstacle in (None, "scheduler", "post-hook")
    assert_close(model.weight.grad, THREE_FOUR if is_ours else THREE_FOUR / 5)
    assert calls == [optimizer] * (obstacle == "post-hook")


@pytest.mark.parametrize("first", [1, nan])
@pytest.mark.parametrize("kinds", [["AdamW"], ["Adamax"], ["Muon", "AdamW"]], ids=str)
def test_no_scheduler_warns_of_a_wrong_order(kinds, first):
    optimizers = [getattr(optim, kind)(weights(shapes=[(2, 2)])) for kind in kinds]
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for optimizer in optimizers:
        fill(optimizer, 0, first)
    assert fastclip.Clipper(optimizers, 1.0).step().skipped == (first != 1)
    for scheduler in schedulers:
        scheduler.step()
        assert scheduler.get_last_lr() == [5e-4] or kinds == ["Adamax"]


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: fastclip.optim.RAT(ps, lr=1, max_kl=None, max_norm=0.5, memory="gradient"),
        lambda ps: fastclip.optim.SGD(ps, 1, skip_above=3),
        lambda ps: fastclip.optim.SGD([{"params": ps, "max_norm": 2.0}], 1),
    ],
)
def test_an_optimizer_that_measures_is_refused(make):
    with pytest.raises(ValueError, match="measures its own steps"):
        fastclip.Clipper(make(Pair().parameters()), 2)


@pytest.mark.parametrize("call", ["clip_", "step"])
def test_so_is_one_that_starts_to_measure_later(call):
    model = Pair()
    clipper = fastclip.Clipper(optimizer := fastclip.optim.SGD(model.parameters(), 1), 1)
    optimizer.skip_above = 3
    model().backward()
    with pytest.raises(ValueError, match="measures its own steps"):
        getattr(clipper, call)()
    assert_same((model.weight.grad, model.weight.detach()), (THREE_FOUR, torch.zeros(2)))


def test_a_limit_of_zero_is_refused():
    with pytest.raises(ValueError, match="max_norm=0"):
        fastclip.Clipper(Pair(), 0)


class Deaf(optim.SGD):
    """Claims to read `found_inf`, and does not."""

    def step(self, closure=None):
        vars(self).pop("found_inf", None)
        return super().step(closure)


def test_a_skip_does_not_rest_on_an_unknown_kernel():
    model = Pair()
    model([nan, 1]).backward()
    step_as_on_a_gpu(fastclip.Clipper(Deaf(model.parameters(), 1, fused=True), 1.0))
    assert_at(model, [0.0, 0.0])


class OnMps(nn.Parameter):
    is_cpu = is_cuda = False


@pytest.mark.parametrize("by_scaler", [False, True])
def test_nor_on_torchs_fused_kernel_on_another_device(by_scaler, monkeypatch):
    weight, scaler = OnMps(torch.zeros(2)), scaler_at(2.0)
    optimizer = optim.Adam([weight], fused=True)
    clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **__: pytest.fail("it was called"))
    weight.grad = torch.tensor([nan, 1])
    (clipper.clip_(), scaler.step(optimizer)) if by_scaler else step_as_on_a_gpu(clipper)
    assert weight.tolist() == [0, 0]


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, Deaf])
def test_the_step_after_too_many_skips_is_right(kind, updates):
    model, scaler = Pair(), scaler_at(1024.0)
    clipper = fastclip.Clipper(kind(model.parameters(), 1), 1.0, max_skips=0, scaler=scaler)
    scaler.scale(model([nan, 1])).backward()
    with pytest.raises(RuntimeError, match="max_skips"):
        clipper.step()
    if updates:
        scaler.update()
    model.zero_grad()
    scaler.scale(model()).backward()
    assert clipper.step().total_norm == 5
    assert_at(model, [-0.6, -0.8])


@pytest.mark.parametrize("module", [optim, fastclip.optim], ids=["torch", "ours"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_whose_skip_is_on_a_device(module, fused):
    model = Pair()
    clipper = fastclip.Clipper(module.SGD(model.parameters(), 1, 0.5, fused=fused), 1.0)
    for size in (nan, 1, nan, 1):
        model.weight.grad = THREE_FOUR * size
        step_as_on_a_gpu(clipper)
    assert_at(model, [-1.5, -2.0])


def test_a_differentiable_optimizer_takes_its_own_step():
    start = torch.ones(2, requires_grad=True)
    weight = start.clone()
    weight.grad = THREE_FOUR.clone()
    fastclip.Clipper(optim.SGD([weight], 1, weight_decay=0.5, differentiable=True), 1.0).step()
    assert torch.autograd.grad(weight.sum(), start)[0].tolist() == [0.5, 0.5]


def test_a_parameter_in_two_optimizers_is_clipped_once_by_its_first_group():
    model = Pair()
    optimizers = [optim.SGD([{"params": model.parameters(), "max_norm": x}]) for x in (2.5, 1.0)]
    model().backward()
    assert fastclip.Clipper(optimizers).clip_().group_norms.tolist() == [5, 0]
    assert_close(model.weight.grad, THREE_FOUR / 2)


@pytest.mark.parametrize(
    "option", [{"betas": 0.9}, {"betas": None}, {"eps": None}, {"eps": (1e-8, 1.0)}], ids=str
)
def test_a_groups_option_of_the_wrong_kind_moves_nothing(option):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([0.0, 1.0])
    with pytest.raises((TypeError, ValueError)):
        fastclip.optim.Adam([{"params": [weight], **option}]).step()
    assert weight.tolist() == [1, 1]


def test_a_switch_may_be_none():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    fastclip.optim.SGD([weight], 0.5, momentum=0.5, nesterov=None).step()
    assert weight.tolist() == [0.5]
