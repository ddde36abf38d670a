"""The options: in signatures, in `defaults`, in groups, as attributes and through wrappers."""

import inspect
import weakref
from math import inf, nan

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import fastclip
from tests.optim.setups import THREE_FOUR, Pair, assert_at
from tests.optim.twins import NAMES, fill, held, ours, theirs, train, weights

OPTIONS = ["max_norm", "norm_type", "clip_value", "skip_above", "max_skips"]


@pytest.mark.parametrize("name", [*NAMES, "RAT"])
def test_the_signature_has_torchs_arguments_and_ours(name):
    kind = getattr(fastclip.optim, name)
    found = inspect.signature(kind).parameters
    assert list(inspect.signature(kind.__init__).parameters) == ["self", *found]
    assert found.keys() >= {"lr", *OPTIONS, "process_group", "master_weights"}
    if name != "RAT":
        base = inspect.signature(getattr(optim, name)).parameters
        assert list(found.values())[: len(base)] == list(base.values())
    config = {"lr": 0.5, "max_norm": 2.0, "epochs": 3}
    optimizer = kind(weights(), **{key: config[key] for key in config if key in found})
    assert (optimizer.param_groups[0]["lr"], optimizer.max_norm) == (0.5, 2.0)


@pytest.mark.parametrize("kind", [fastclip.optim.SGD, fastclip.optim.RAT])
@pytest.mark.filterwarnings("ignore:RAT has never solved")
def test_defaults_make_the_same_optimizer(kind):
    first, model = kind(Pair().parameters(), 1.0, max_norm=3.0, master_weights=True), Pair()
    first.max_norm = 1.0
    second = kind(model.parameters(), **first.defaults)
    model(THREE_FOUR * 10).backward()
    second.step()
    assert_at(model, [-0.6, -0.8])
    assert second.defaults == first.defaults


@pytest.mark.parametrize("copies", [False, True])
def test_the_constructors_limit_is_no_groups_own(copies):
    models = Pair(), Pair()
    optimizer = fastclip.optim.SGD(models[0].parameters(), 1.0, max_norm=2**0.5)
    optimizer.add_param_group(
        {"params": models[1].parameters(), **(optimizer.defaults if copies else {})}
    )
    sum(model() for model in models).backward()
    optimizer.step()
    assert_at(models[1], [-0.6, -0.8])
    assert optimizer.last_clip.group_norms is None


@pytest.mark.parametrize("by_clipper", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "step"),
    [
        ("skip_above", 1, [0.0, 0.0]),
        ("clip_value", 0.5, [-0.5, -0.5]),
        ("norm_type", "inf", [-0.75, -1.0]),
        ("max_norm", 2.0, [-1.2, -1.6]),
    ],
)
def test_assigning_an_option_works(by_clipper, name, value, step):
    model = Pair()
    owner = fastclip.optim.SGD(model.parameters(), 1.0, max_norm=None if by_clipper else 1.0)
    owner = fastclip.Clipper(owner, 1.0) if by_clipper else owner
    setattr(owner, name, value)
    with pytest.raises(ValueError, match=name):
        setattr(owner, name, "minus one")
    model().backward()
    owner.step()
    assert_at(model, step)
    assert getattr(owner, name) == value


def test_assigning_max_skips_works():
    optimizer = ours()
    optimizer.max_skips = 0
    fill(optimizer, 0, nan)
    with pytest.raises(RuntimeError, match="max_skips=0"):
        optimizer.step()


@pytest.mark.parametrize("name", ["process_group", "master_weights", "scaler", "master"])
def test_assigning_what_is_fixed_raises(name):
    owner = fastclip.Clipper(ours()) if name in ("scaler", "master") else ours()
    with pytest.raises(AttributeError):
        setattr(owner, name, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [("clip_value", 0.5), ("max_norm", 0), ("max_norm", -1), ("max_norm", fastclip.ZScore())],
)
def test_what_a_group_cannot_have_is_refused_at_once_or_at_the_step(key, value):
    with pytest.raises((TypeError, ValueError), match=key):
        ours(parameters=[{"params": weights(), key: value}])
    with pytest.raises((TypeError, ValueError), match=key):
        fastclip.Clipper(theirs(parameters=[{"params": weights(), key: value}]))
    optimizer = ours()
    optimizer.param_groups[0][key] = value
    with pytest.raises((TypeError, ValueError), match=key):
        train(optimizer, [0])
    assert_close(held(optimizer), weights())


def test_a_groups_limit_alone_makes_the_optimizer_measure():
    optimizer = ours(parameters=[{"params": weights(), "max_norm": None}])
    train(optimizer, [0])
    assert optimizer.last_clip is None
    optimizer.param_groups[0]["max_norm"] = inf
    fill(optimizer, 1, nan)
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_close(held(optimizer), train(theirs(), [0]))


def test_a_clipper_leaves_another_optimizers_own_max_norm_alone():
    class Own(optim.SGD):
        def __init__(self, params):
            super().__init__(params, 1.0)
            self.defaults["max_norm"] = self.param_groups[0]["max_norm"] = 100.0

    model = Pair()
    model().backward()
    assert fastclip.Clipper(Own(model.parameters()), 1.0).step().group_norms is None
    assert_at(model, [-0.6, -0.8])


@pytest.mark.parametrize("wrapper", ["lightning", "fabric"])
def test_the_attributes_can_be_read_and_assigned_through_a_wrapper(wrapper):
    lightning = pytest.importorskip("lightning")
    optimizer = ours(max_norm=1.0)
    if wrapper == "fabric":
        wrapped = lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)
    else:
        wrapped = lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)
    wrapped.max_norm = 2.0
    train(optimizer, [0])
    assert (wrapped.last_clip.max_norm, wrapped.skipped_steps) == (2, 0)
    wrapped.zero_grad()
    assert [each.grad for each in held(optimizer)] == [None, None]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_is_torchs(set_to_none):
    class Subclass(torch.nn.Parameter):
        pass

    optimizer = ours(parameters=[*weights(), Subclass(torch.ones(2))])
    fill(optimizer, 0)
    optimizer.add_param_group({"params": [unused := torch.ones(2)]})
    optimizer.zero_grad(set_to_none)
    assert unused.grad is None
    for each in held(optimizer)[:3]:
        assert each.grad is None if set_to_none else not each.grad.any()
    with torch.profiler.profile(acc_events=True) as profile:
        optimizer.zero_grad()
    assert "Optimizer.zero_grad#AdamW.zero_grad" in [each.name for each in profile.events()]


def test_a_replaced_history_on_a_device_outlives_any_graph_that_writes_to_it():
    optimizer = ours(max_norm=fastclip.ZScore())
    history = optimizer._policy.request.max_norm
    history.state = history.state.to("meta")
    state, history = weakref.ref(history.state), None
    optimizer.max_norm = 1.0
    assert state() is not None


@pytest.mark.parametrize("name", ["max_norm", "clip_value", "skip_above"])
def test_a_limit_of_zero_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}=0 would stop"):
        ours(**{name: 0})
    clipper = fastclip.Clipper(theirs(), **{name: 2.0})
    with pytest.raises(ValueError, match=f"{name}=0 would stop"):
        setattr(clipper, name, 0.0)
    assert getattr(clipper, name) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: fastclip.Percentile(90, 10, 0),
        lambda: fastclip.Percentile(90, 10, 1.0, high=0),
        lambda: fastclip.ZScore(high=0),
    ],
)
def test_so_is_a_threshold_that_would_be_zero(make):
    with pytest.raises(ValueError, match="=0 would stop"):
        make()
