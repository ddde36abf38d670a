"""What holds in both trainers."""

import json
import pickle
import sys
from functools import partial
from math import inf, nan
from pathlib import Path

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close

import fastclip
from tests import commands
from tests.integrations.runs import FACTORS, GRADIENT, SGD, Net, Normed, flat, transformers

UNIT = GRADIENT / 5
OPTIMIZERS = {
    "plain": partial(torch.optim.AdamW, lr=0.1),
    "fused": partial(torch.optim.AdamW, lr=0.1, fused=True),
    "fused SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "Adafactor": partial(transformers.Adafactor, lr=0.1, relative_step=False, weight_decay=0.1),
    "ours": partial(fastclip.optim.AdamW, lr=0.1),
    "ours, fused": partial(fastclip.optim.AdamW, lr=0.1, fused=True),
}


def new_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0)


def by_hand(optimizer, factors):
    """The weights and the optimizer after these steps, with torch's clip to 1."""
    net = Net()
    optimizer = optimizer(net.parameters())
    for factor in factors:
        optimizer.zero_grad()
        net(factor * GRADIENT[None])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    return flat(net), optimizer


def test_a_spike_and_a_nan_are_skipped_and_logged(run):
    callback = run.ClipCallback(skip_above=50)
    assert (callback.last_clip, callback.skipped_steps) == (None, 0)
    assert_close(run(callback), torch.tensor([-1.2, 0, 0, -1.6]))
    assert run.column("clip/total_norm") == pytest.approx([5, 500, nan, 10], nan_ok=True)
    assert run.column("clip/max_norm") == [1, 1, 1, 1]
    assert run.column("clip/final_norm")[::3] == pytest.approx([1, 1])
    assert run.column("clip/skipped_steps") == [0, 1, 2, 2]
    assert (callback.last_clip.total_norm, callback.skipped_steps) == (10, 2)
    assert run.limit == 1


def test_without_it_the_nan_ruins_the_weights(run):
    assert run(None).isnan().all()


@pytest.mark.parametrize("scaled", [False, True], ids=["unscaled", "scaled"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_step_is_as_if_its_batches_had_never_come(run, name, scaled):
    """Each step is the mean of two batches. The first, a spike, is before there is any state."""
    callback, scaler = run.ClipCallback(skip_above=50, depth=9), new_scaler() if scaled else None
    factors = [100, 200, 0.5, 1.5, 1, nan, 0.25, -0.5, 70, 1, 3, 1]
    weights = run(callback, factors, optimizer=OPTIMIZERS[name], accumulate=2, scaler=scaler)
    expected, optimizer = by_hand(OPTIMIZERS[name], [1, -0.125, 2])
    assert_close(weights, expected)
    assert_close(run.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    means = torch.tensor([150, 1, nan, 0.125, 35.5, 2])
    for key, norm in {"total_norm": 5, f"{run.prefix}b.weight/norm": 4}.items():
        assert_close(torch.tensor(run.column(f"clip/{key}")), norm * means, equal_nan=True)
    assert callback.skipped_steps == 3
    assert scaler is None or scaler.get_scale() == 512  # Only the NaN has lowered it.


@pytest.mark.parametrize(
    ("options", "limit", "step"),
    [
        ({}, 2.0, 2 * UNIT),
        ({}, 0, GRADIENT),
        ({"max_norm": 3.0}, 2.0, 3 * UNIT),
        ({"max_norm": torch.tensor(3.0)}, 0, 3 * UNIT),
        ({"max_norm": inf}, 2.0, GRADIENT),
        ({"norm_type": "inf"}, 2.0, GRADIENT / 2),
        ({"clip_value": 3.5}, 0, GRADIENT.clamp(max=3.5)),
    ],
)
def test_the_limit_is_its_own_or_else_the_trainers(run, options, limit, step):
    assert_close(run(run.ClipCallback(**options), [nan, 1], limit=limit), -step)
    assert run.limit == limit


def test_max_norm_can_be_assigned_between_steps(run):
    callback, limits = run.ClipCallback(3.0), [2.0, None, 9.0]

    def optimizer(parameters):
        optimizer = SGD(parameters)
        optimizer.register_step_post_hook(lambda *_: setattr(callback, "max_norm", limits.pop(0)))
        return optimizer

    assert_close(run(callback, [1, 1, 1], optimizer=optimizer), -6 * UNIT)
    assert run.column("clip/max_norm") == [3, 2, 1]
    assert callback.max_norm == 9


def test_it_logs_on_the_trainers_logging_steps_with_modules_before_the_clip(run):
    run(run.ClipCallback(depth=1 + len(run.prefix.split(".")[:-1])), [1, 2, 3, 4, 5], log_every=2)
    own = {"total_norm": [10, 20], "max_norm": [1, 1], "final_norm": [1, 1]}
    own |= {"skipped_steps": [0, 0], f"{run.prefix}a/norm": [6, 12], f"{run.prefix}b/norm": [8, 16]}
    keys = {key for row in run.logs for key in row if key.startswith("clip/")}
    assert {key[5:]: pytest.approx(run.column(key)) for key in keys} == own


def test_max_skips_names_the_parameters_and_leaves_the_weights(run):
    with pytest.raises(RuntimeError, match=rf"max_skips=1 .* not finite: {run.prefix}a.weight"):
        run(run.ClipCallback(max_skips=1), [1, nan, nan, 1])
    assert_close(flat(run.net), -UNIT)


@pytest.mark.parametrize("keeps_it", [True, False])
def test_a_run_that_is_restarted_after_an_exception_keeps_its_limit(run, keeps_it):
    callback = run.ClipCallback(skip_above=50)
    run.build(callback, [1, 100])
    handle = run.net.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train()
    assert run.limit == 1
    handle.remove()
    if not keeps_it:
        getattr(run.trainer, "callback_handler", run.trainer).callbacks.remove(callback)
    if hasattr(run, "data"):
        run.data.place = 0
    assert_close(run.train(), -UNIT if keeps_it else -2 * UNIT)


HISTORY = [1, 1.25, 0.75, 90, 1.5, nan, 1.125, 80, 1.75, 0.5]


def thresholds():
    return {
        "max_norm": fastclip.Percentile(50, 4, 6.0),
        "skip_above": fastclip.ZScore(z=9, warmup=3),
    }


@pytest.mark.parametrize("scaled", [False, True], ids=["unscaled", "scaled"])
@pytest.mark.parametrize("clipper", ["callback", "optimizer"])
def test_a_resumed_run_continues_bit_for_bit(run, clipper, scaled):
    def train(**more):
        callback, optimizer = run.ClipCallback(**thresholds()), OPTIMIZERS["plain"]
        if clipper == "optimizer":
            callback = run.ClipCallback()
            optimizer = partial(OPTIMIZERS["ours, fused"], **thresholds())
        scaler = new_scaler() if scaled else None
        weights = run(callback, HISTORY, optimizer=optimizer, scaler=scaler, **more)
        return weights.tolist(), run.column("clip/max_norm")[-4:], int(callback.skipped_steps)

    whole = train(save=True)
    assert whole[2] == 3
    assert train(resume=6) == whole


def test_it_joins_a_run_that_was_saved_without_it(run):
    run(None, [1, 1, nan, 1], save=True)
    assert_close(run(run.ClipCallback(), [1, 1, nan, 1], resume=2), -3 * UNIT)


GOLDEN = json.loads(Path(__file__).with_name("format_1.json").read_text())


def test_format_2_is_written_and_format_1_is_read(run):
    callback = run.ClipCallback(**thresholds())
    run(callback, HISTORY[:6])
    state = callback.state_dict()
    assert state["skip_threshold"].pop("state")[0] == 5
    assert state == GOLDEN | {"format_version": 2, "skip_threshold": {"rule": "ZScore"}}

    callback = run.ClipCallback(**thresholds())
    callback.load_state_dict(GOLDEN)
    seeded = {"rule": "ZScore", "state": GOLDEN["skip_threshold"]["state"] + [0] * 4}
    assert callback.state_dict() == GOLDEN | {"format_version": 2, "skip_threshold": seeded}
    assert callback.skipped_steps == 2
    with pytest.raises(ValueError, match=r"format version 3.*upgrade fastclip"):
        callback.load_state_dict(GOLDEN | {"format_version": 3})
    with pytest.warns(UserWarning, match="`max_norm` is for another threshold"):
        run.ClipCallback(skip_above=fastclip.ZScore()).load_state_dict(GOLDEN)


def test_it_pickles_before_and_after_a_run_and_leaves_nothing_behind(run):
    callback = pickle.loads(pickle.dumps(run.ClipCallback(skip_above=50, depth=1)))
    run(callback)
    assert pickle.loads(pickle.dumps(callback)).skipped_steps == 2
    inside = getattr(run.trainer, "precision_plugin", None) or run.trainer.callback_handler
    for owner in (run.trainer, inside):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]


@pytest.mark.parametrize(("scaled", "fused"), [(False, False), (True, False), (True, True)])
def test_over_an_optimizer_that_clips_it_only_logs(run, scaled, fused):
    optimizer = partial(fastclip.optim.SGD, lr=1.0, fused=fused, max_norm=2.0, skip_above=50)
    callback, scaler = run.ClipCallback(depth=9), new_scaler() if scaled else None
    assert_close(run(callback, optimizer=optimizer, scaler=scaler), -4 * UNIT)
    norms = [5, 500, nan, 10]
    assert run.column("clip/total_norm") == pytest.approx(norms, nan_ok=True)
    modules = run.column(f"clip/{run.prefix}a.weight/norm")
    assert modules == pytest.approx([3 * factor for factor in FACTORS], nan_ok=True)
    assert run.column("clip/skipped_steps")[-1] == callback.skipped_steps == len(norms) - 2
    assert (callback.last_clip.max_norm, run.limit) == (2, 1)


def test_the_trainers_limit_applies_to_an_optimizer_that_has_none(run):
    optimizer = partial(fastclip.optim.SGD, lr=1.0, skip_above=50)
    assert_close(run(run.ClipCallback(), [1], optimizer=optimizer, limit=0), -GRADIENT)
    assert run.column("clip/max_norm") == []  # It is infinite, which strict JSON cannot hold.
    assert_close(run(run.ClipCallback(), [1, 100], optimizer=optimizer), -UNIT)
    assert run.optimizer.max_norm is None
    run.net(GRADIENT[None])["loss"].backward()
    run.optimizer.step()
    assert run.optimizer.last_clip.max_norm == inf


@pytest.mark.parametrize("kind", [torch.optim.SGD, fastclip.optim.SGD, torch.optim.ASGD])
def test_a_groups_limit_is_honoured(run, kind):
    def optimizer(parameters):
        a, b = parameters
        return kind([{"params": [a], "max_norm": 2.0}, {"params": [b]}], lr=1.0)

    assert_close(run(run.ClipCallback(), [1], optimizer=optimizer), torch.tensor([-2.0, 0, 0, -1]))


def test_torchs_optimizer_gets_our_step(run, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "sgd", None)
    assert_close(run(run.ClipCallback(), [1, nan, 2]), -2 * UNIT)


@pytest.mark.parametrize("name", ["max_norm", "norm_type", "clip_value", "skip_above", "max_skips"])
def test_over_an_optimizer_that_clips_it_takes_no_option(run, name):
    optimizer = partial(fastclip.optim.SGD, lr=1.0, max_norm=2.0)
    with pytest.raises(ValueError, match=f"give `{name}` to it"):
        run(run.ClipCallback(**{name: 1}), optimizer=optimizer)


@pytest.mark.parametrize(
    "options", [{"max_norm": 0}, {"max_norm": -1}, {"skip_above": nan}, {"depth": 0}], ids=str
)
def test_bad_options_are_refused_at_once(run, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run.ClipCallback(**options)


def in_backward(parameters):
    parameters = list(parameters)
    _apply_optimizer_in_backward(torch.optim.SGD, parameters, {"lr": 1.0})
    return SGD(parameters)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (torch.optim.LBFGS, "LBFGS, which evaluates its closure"),
        (in_backward, "inside backward"),
        # Stand-ins for lomo_optim's class, and for a ZeroRedundancyOptimizer that overlaps DDP.
        (type("Lomo", (torch.optim.SGD,), {}), "inside backward"),
        (type("Zero", (torch.optim.SGD,), {"_overlap_with_ddp": True}), "inside backward"),
    ],
)
def test_optimizers_that_it_cannot_get_in_front_of_are_refused(run, optimizer, message):
    with pytest.raises(ValueError, match=message):
        run(run.ClipCallback(), optimizer=optimizer)
    assert not flat(run.net).any()


def test_a_second_one_is_refused(run):
    class Another(run.ClipCallback):
        pass

    with pytest.raises(ValueError, match="a second ClipCallback"):
        run(run.ClipCallback(), others=[Another()])


def test_importing_fastclip_imports_no_trainer():
    code = "import sys, fastclip, fastclip.integrations; print(*sys.modules)"
    modules = commands.run(sys.executable, "-c", code, cwd=Path(fastclip.__file__).parents[1])
    assert "fastclip.optim" in modules.split()
    assert not {"transformers", "accelerate", "lightning", "triton"} & set(modules.split())


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("clipper", ["callback", "optimizer"])
def test_a_skipped_batch_leaves_the_statistics_as_they_were(run, clipper, accumulate):
    optimizer = SGD if clipper == "callback" else partial(fastclip.optim.SGD, max_norm=1.0)
    factors = [1, nan, 2] if accumulate == 1 else [1, 2, 3, nan]
    run(run.ClipCallback(), factors, net=Normed, accumulate=accumulate, optimizer=optimizer)
    expected = Normed()
    for factor in (1, 2):
        expected(GRADIENT[None] * factor)
    assert_close(run.net.norm.state_dict(), expected.norm.state_dict())
    assert (run.net.average, run.net.batches) == (expected.average, len(factors))


def test_so_does_the_skip_that_stops_the_run(run):
    with pytest.raises(RuntimeError, match="max_skips"):
        run(run.ClipCallback(max_skips=0), [nan], net=Normed)
    assert_close(run.net.norm.state_dict(), Normed().norm.state_dict())


def test_a_second_trainer_starts_a_new_history(run):
    callback, factors = run.ClipCallback(skip_above=fastclip.ZScore(warmup=3)), [1, 1.25, 0.75, 1]
    run(callback, [*factors, nan])
    assert_close(run(callback, [100 * each for each in factors]), -4 * UNIT)
    assert callback.skipped_steps == 0


def test_a_healthy_run_logs_only_finite_numbers(run):
    run(run.ClipCallback(fastclip.ZScore(warmup=2)), [1, 1.25, 50])
    json.dumps([{key: float(x) for key, x in row.items()} for row in run.logs], allow_nan=False)
    assert len(run.column("clip/max_norm")) == 1


def test_the_schedule_after_a_skip_does_not_depend_on_the_optimizer(run):
    def rate(callback, optimizer):
        if run.prefix == "":
            run(callback, [1, nan, 100, 1], optimizer=optimizer, lr_scheduler_type="linear")
            return run.column("learning_rate"), flat(run.net)

        def scheduled(parameters):
            made = optimizer(parameters)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(made, 0.5)
            return [made], [{"scheduler": scheduler, "interval": "step"}]

        return run(callback, [1, nan, 100, 1], optimizer=scheduled)

    ours = partial(fastclip.optim.SGD, lr=1.0, skip_above=50)
    assert_close(rate(run.ClipCallback(), ours), rate(run.ClipCallback(skip_above=50), SGD))


def test_an_optimizer_that_starts_to_measure_in_mid_run_is_refused(run):
    def optimizer(parameters):
        made = fastclip.optim.SGD(parameters, 1.0)
        made.register_step_post_hook(lambda *_: setattr(made, "skip_above", 3))
        return made

    with pytest.raises(ValueError, match="measures its own steps"):
        run(run.ClipCallback(), [1, 1], optimizer=optimizer)
