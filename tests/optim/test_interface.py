"""They are torch's optimizers: hooks, the profiler, closures, schedulers, subclasses, refusals."""

import copy
import inspect
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close

import fastclip
from tests.optim.twins import NAMES, fill, held, ours, theirs, train, weights
from tests.oracle import assert_same


@pytest.mark.parametrize("name", NAMES)
def test_the_arguments_defaults_groups_and_state_are_torchs(name):
    positional = 0.1, (0.8, 0.9) if name.startswith("Adam") else 0.9, 0.01, 0.2
    mine, base = (getattr(m.optim, name)(weights(), *positional) for m in (fastclip, torch))
    assert isinstance(mine, type(base))
    assert mine.defaults.items() > base.defaults.items()
    assert type(mine)(weights()).defaults.items() > type(base)(weights()).defaults.items()
    assert_close(train(mine, range(3)), train(base, range(3)))
    assert mine.state_dict()["param_groups"] == base.state_dict()["param_groups"]
    assert mine.state[held(mine)[0]].keys() >= base.state[held(base)[0]].keys()
    assert list(inspect.signature(mine.step).parameters) == ["closure"]
    assert mine.last_clip is None


def subclass_of(base):
    class Counting(base):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            return super().step(closure)

    return Counting


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"differentiable": True}], ids=str)
@pytest.mark.parametrize("extend", [lambda base: base, subclass_of], ids=["plain", "subclass"])
@pytest.mark.parametrize("name", NAMES)
def test_hooks_and_the_profiler_see_each_step_once(name, extend, options):
    theirs(name)  # From now on torch's own `step` is wrapped, and would run the hooks too.
    optimizer = extend(getattr(fastclip.optim, name))([torch.ones(3)], **options)
    calls = []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        calls.clear()
        with register(lambda seen, args, kwargs: calls.append(seen)):
            train(optimizer, range(2))
        assert calls == [optimizer] * 2
    with torch.profiler.profile(acc_events=True) as profile:
        train(optimizer, range(2))
    names = [each.name for each in profile.events() if each.name.startswith("Optimizer.step")]
    assert names == [f"Optimizer.step#{type(optimizer).__name__}.step"] * 2


def test_a_pre_hook_comes_before_the_clip_and_may_replace_the_closure():
    optimizer = ours(max_norm=1.0)
    optimizer.register_step_pre_hook(
        lambda _, args, kwargs: (args, {"closure": lambda: fill(optimizer, 3) or "loss"})
    )
    assert optimizer.step() == "loss"
    assert_close(held(optimizer), train(theirs(), [3], clip=1.0))


def test_a_subclass_trains_and_copies_as_its_base_does():
    optimizer = subclass_of(fastclip.optim.SGD)(weights(), 0.1, 0.9, max_norm=1.0)
    train(optimizer, range(2))
    assert optimizer.steps == 2
    assert_close(train(copy.deepcopy(optimizer), [2]), train(theirs("SGD"), range(3), clip=1.0))


@pytest.mark.parametrize("name", NAMES)
def test_what_a_closure_computes_is_what_is_clipped(name):
    def run(optimizer, clip):
        def closure():
            optimizer.zero_grad()
            loss = sum(each.square().sum() for each in held(optimizer))
            loss.backward()
            clip(held(optimizer), 1.0)
            return loss

        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(3)], held(optimizer)

    expected = run(theirs(name), nn.utils.clip_grad_norm_)
    assert_close(run(ours(name, max_norm=1.0), lambda *_: None), expected)


@pytest.mark.parametrize("as_lr", [float, torch.tensor])
@pytest.mark.parametrize("name", NAMES)
def test_a_scheduler_of_the_rate_and_the_momentum(name, as_lr):
    pair = ours(name, lr=as_lr(0.1), max_norm=1.0), theirs(name)
    for optimizer, clip in zip(pair, (None, 1.0), strict=True):
        scheduler = lr_scheduler.OneCycleLR(
            optimizer, 0.3, total_steps=8, cycle_momentum=name != "Adagrad"
        )
        for step in range(7):
            train(optimizer, [step], clip)
            scheduler.step()
    assert_close(*map(held, pair))


def test_a_late_parameter_has_its_own_count_and_a_frozen_one_no_state():
    pair = ours(max_norm=1.0, master_weights=True), theirs()
    for optimizer, clip in zip(pair, (None, 1.0), strict=True):
        train(optimizer, range(3), clip)
        optimizer.add_param_group({"params": weights(), "lr": 0.2})
        train(optimizer, range(3, 5), clip)
    assert_close(*map(held, pair))
    assert [state["step"] for state in pair[0].state.values()] == [5, 5, 2, 2]
    frozen = torch.ones(3, dtype=torch.bfloat16)
    pair[0].add_param_group({"params": frozen})
    pair[0].step()
    assert frozen not in pair[0].state


def test_the_groups_can_be_cleared_and_filled_again():
    optimizer = ours(max_norm=1.0)
    keys = set(optimizer.param_groups.pop())
    optimizer.step()
    assert optimizer.state_dict() == {"state": {}, "param_groups": []}
    optimizer.add_param_group({"params": weights()})
    assert set(optimizer.param_groups[0]) == keys
    assert_close(train(optimizer, range(2)), train(theirs(), range(2), clip=1.0))


def test_max_norm_can_be_assigned_between_steps():
    mine, base, limit = ours(), theirs(), torch.tensor(2.0)
    for step, value in enumerate([None, 1.0, limit, limit, None]):
        limit += 1
        mine.max_norm = value
        assert_close(train(mine, [step]), train(base, [step], value))
        assert mine.max_norm is value
        assert mine.last_clip is None if value is None else mine.last_clip.max_norm == value


def test_the_kernels_leave_the_gradients_and_report_the_clip():
    optimizer = ours(max_norm=1.0, clip_value=2.0)
    assert optimizer.last_clip is None
    for step in range(2):
        fill(optimizer, step)
        before = [each.grad.clone() for each in held(optimizer)]
        optimizer.step()
        assert_same([each.grad for each in held(optimizer)], before)
        flat = torch.cat([each.flatten() for each in before])
        expected = flat.norm(), flat.clamp(-2, 2).norm(), *map(torch.tensor, (1.0, 1.0, 0.0, 0.0))
        assert_close(torch.tensor([*optimizer.last_clip.to_dict().values()]), torch.stack(expected))


@pytest.mark.parametrize(
    "options",
    [{"max_norm": inf}, {"clip_value": 9.0}, {"skip_above": 1e9}, {"max_skips": 5}, {}],
    ids=str,
)
def test_any_option_turns_skipping_on(options):
    optimizer = ours(**options)
    for size in (nan, 1.0, nan):
        fill(optimizer, 0, size)
        optimizer.step()
    if options:
        assert_close(held(optimizer), train(theirs(), [0]))
        assert optimizer.skipped_steps == 2
        assert optimizer.last_clip.skipped
    else:
        assert all(each.isnan().all() for each in held(optimizer))


def test_a_spike_is_skipped_and_too_many_name_the_parameter():
    named = list(zip(["body", "head"], weights(), strict=True))
    optimizer = ours(parameters=named, skip_above=100.0, max_skips=1)
    before = copy.deepcopy((train(optimizer, [0]), optimizer.state_dict()["state"]))
    named[1][1].grad *= 1000
    optimizer.step()
    assert optimizer.last_clip.skipped and not optimizer.last_clip.found_inf
    named[1][1].grad[0] = nan
    with pytest.raises(RuntimeError, match=r"max_skips=1.*not finite: head\."):
        optimizer.step()
    assert_same((held(optimizer), optimizer.state_dict()["state"]), before)


def test_each_long_run_of_skips_warns_once():
    optimizer = ours(max_norm=1.0)
    with pytest.warns(RuntimeWarning, match="50 steps in a row") as caught:
        for size in ([1.0] + [nan] * 52) * 2:
            fill(optimizer, 0, size)
            optimizer.step()
    assert len(caught) == 2


@pytest.mark.parametrize("name", NAMES)
def test_differentiable_without_options_is_torchs(name):
    def derivative(make):
        start = torch.tensor([1.0, 2.0], requires_grad=True)
        weight = start.clone()
        weight.grad = start * 3
        make(name, [weight], differentiable=True).step()
        return torch.autograd.grad(weight.sum(), start)

    assert_same(derivative(ours), derivative(theirs))


@pytest.mark.parametrize("key", ["max_norm", "clip_value", "skip_above", "max_skips"])
def test_an_option_is_refused_in_a_group_and_with_differentiable(key):
    with pytest.raises(ValueError, match="differentiable"):
        ours(differentiable=True, **{key: 1})
    with pytest.raises(ValueError, match="differentiable"):
        setattr(ours(differentiable=True), key, 1)
    if key == "max_norm":
        with pytest.raises(ValueError, match="differentiable"):
            ours(parameters=[{"params": weights(), key: 1}], differentiable=True)
        return
    with pytest.raises(ValueError, match=f"`{key}` is for all groups"):
        ours(parameters=[{"params": weights(), key: 1}], **{key: 1})
    optimizer = ours()
    with pytest.raises(ValueError, match=f"`{key}` is for all groups"):
        optimizer.add_param_group({"params": weights(), key: 1})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("limit", [0, 0.0, -1.0, nan])
def test_a_bad_limit_is_refused_and_changes_nothing(limit):
    with pytest.raises(ValueError, match="max_norm"):
        ours(max_norm=limit)
    optimizer = ours(max_norm=1.0)
    with pytest.raises(ValueError, match="max_norm"):
        optimizer.max_norm = limit
    assert_close(train(optimizer, range(2)), train(theirs(), range(2), clip=1.0))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_compiled_step(name, scheduled):
    torch.compiler.reset()
    mine, base = ours(name, max_norm=1.0), theirs(name)
    schedulers = [lr_scheduler.StepLR(each, 1) for each in (mine, base) if scheduled]
    calls = []
    mine.register_step_post_hook(lambda *_: calls.append(1))
    steps = [torch.compile(each, backend="aot_eager") for each in (mine.step, lambda: mine.step())]
    for step in range(4):
        fill(mine, step)
        steps[step % 2]()
        assert_close(held(mine), train(base, [step], clip=1.0))
        for each in schedulers:
            each.step()
    assert len(calls) == 4
    assert mine.last_clip.total_norm > 1
