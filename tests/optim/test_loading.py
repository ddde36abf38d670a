"""A load is whole or nothing."""

import copy
import itertools
import sys
from math import inf, nan

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import fastclip
from tests.optim.twins import NAMES, fill, ours, theirs, train, weights
from tests.oracle import assert_same


def trained(name, steps, **options):
    limit = fastclip.Percentile(50, 2, 1.0)
    optimizer = ours(name, **{"lr": torch.tensor(0.1), "max_norm": limit} | options)
    train(optimizer, steps)
    return optimizer


def snapshot(optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    return state["state"], repr(state["param_groups"])


def assert_unchanged(optimizer, before):
    assert_same(snapshot(optimizer)[0], before[0])
    assert snapshot(optimizer)[1] == before[1]


def damages(state):
    """Each puts one fault into the last parameter's state, or into its group."""
    own, group = state["state"][1], state["param_groups"][0]
    for key, value in own.items():
        if key == "step":
            yield from ((own, key, x) for x in (-1, torch.tensor(nan), inf, "3", torch.ones(2)))
        else:
            yield from ((own, key, x) for x in (value[1:], value * nan, value.tolist(), 0.0))
            yield from ((own, key, value.index_fill(0, torch.tensor(0), x)) for x in (nan, -inf))
            yield own, key, -value - 1 if key.endswith(("_sq", "sum", "e_avg")) else value * inf
        if len(own) > 1:
            yield own, key, None
    for key in ("lr", "weight_decay", "momentum", "eps", "alpha", "lr_decay"):
        yield from ((group, key, x) for x in (nan, -1.0, None, "0.1") if key in group)
    yield from ((group, "betas", x) for x in ((0.9, 1.0), (0.9,), 0.9) if "betas" in group)
    yield from [(group, "params", [0]), (group, "max_norm", -1.0), (group, "fastclip", "{")]
    yield from [(state["state"], 1, [1]), (state, "state", None), (state, "param_groups", [])]
    yield state, "state", {str(key): each for key, each in state["state"].items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_state_is_refused_and_changes_nothing(name):
    optimizer, state = trained(name, range(2)), trained(name, range(3), lr=0.5).state_dict()
    before = snapshot(optimizer)
    for owner, key, value in list(damages(state)):
        sound, owner[key] = owner.get(key, ...), value
        with pytest.raises(ValueError):
            optimizer.load_state_dict(state)
        assert_unchanged(optimizer, before)
        owner.pop(key) if sound is ... else owner.update({key: sound})
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("other", [*NAMES, "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop", "ASGD"])
@pytest.mark.parametrize("name", NAMES)
def test_another_rules_state_is_refused(name, other):
    base = getattr(optim, other)(weights())
    train(base, [0])
    if name.removesuffix("W") == other.removesuffix("W"):
        ours(name).load_state_dict(base.state_dict())
    else:
        with pytest.raises(ValueError, match="not a state of"):
            ours(name).load_state_dict(base.state_dict())


def interrupted(call, at):
    """Raises KeyboardInterrupt before the call's line number `at`. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return trace if "fastclip" in frame.f_code.co_filename or event == "line" else torchs(frame)

    def torchs(frame):
        return trace if frame.f_code.co_name in ("load_state_dict", "__setstate__") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_ctrl_c_leaves_the_old_state_or_the_new():
    source = trained("Adam", range(3), lr=0.5)
    fill(source, 0, nan)
    source.step()
    optimizer, state = trained("Adam", range(2)), source.state_dict()
    old, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(state)
    new = snapshot(optimizer)
    for at in itertools.count():
        optimizer.load_state_dict(saved)
        was_cut = interrupted(lambda: optimizer.load_state_dict(state), at)
        assert_unchanged(optimizer, new if optimizer.skipped_steps else old)
        if not was_cut:
            break
    assert at > 100


def test_ctrl_c_leaves_the_old_master_weights_or_the_new():
    model = weights(torch.bfloat16)
    master = fastclip.MasterWeights(model)
    old = copy.deepcopy(master.state_dict())
    new = old | {"parameters": [each + 8 for each in old["parameters"]]}
    for at in itertools.count():
        master.load_state_dict(old)
        was_cut = interrupted(lambda: master.load_state_dict(new), at)
        expected = (new if model[0].mean() > 4 else old)["parameters"]
        assert_same((master.parameters(), model), (expected, [x.bfloat16() for x in expected]))
        if not was_cut:
            break
    with pytest.raises(ValueError, match="NaN"):
        master.load_state_dict(old | {"parameters": [each * nan for each in old["parameters"]]})


def test_a_tensor_rate_and_limit_stay_the_users():
    lr, limit = torch.tensor(0.1), torch.tensor(1.0)
    optimizer = ours("SGD", [{"params": weights(), "max_norm": limit}], lr=lr)
    saved = ours("SGD", [{"params": weights(), "max_norm": 3.0}], lr=0.5).state_dict()
    optimizer.load_state_dict(saved)
    assert (lr, limit) == (0.5, 3)
    lr.fill_(0.25), limit.fill_(2)
    assert_close(train(optimizer, [0]), train(theirs("SGD", lr=0.25), [0], clip=2.0))


def test_groups_that_share_a_tensor_rate_get_their_own_saved_rates():
    optimizer = ours(parameters=[{"params": [each]} for each in weights()], lr=torch.tensor(0.1))
    saved = ours(parameters=[{"params": [w], "lr": i + 1.0} for i, w in enumerate(weights())])
    optimizer.load_state_dict(saved.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [1, 2]


def test_a_state_of_torchs_class_leaves_a_groups_limit():
    optimizer = ours(parameters=[{"params": weights(), "max_norm": 0.5}])
    optimizer.load_state_dict(theirs().state_dict())
    assert_close(train(optimizer, [0]), train(theirs(), [0], clip=0.5))


def test_so_does_torchs_loader_under_a_clipper():
    limit = torch.tensor(9.0)
    groups = [{"params": [w], "max_norm": x} for w, x in zip(weights(), [limit, 9.0], strict=True)]
    clipper = fastclip.Clipper(optimizer := theirs("SGD", groups))
    saved = theirs("SGD", [{"params": [each]} for each in weights()]).state_dict()
    optimizer.load_state_dict(saved)
    saved["param_groups"][0]["max_norm"] = 2.0
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["max_norm"] is limit
    fill(optimizer, 1, 100)
    assert clipper.step().final_norm == pytest.approx(85**0.5)


@pytest.mark.parametrize("kind", ["complex", "sparse", "empty", "older torch"])
def test_unusual_states_load_and_their_nan_is_seen(kind):
    weight = torch.zeros(
        0 if kind == "empty" else 3, dtype=torch.complex64 if kind == "complex" else None
    )
    weight.grad = torch.ones_like(weight).to_sparse() if kind == "sparse" else weight + 1
    (base := theirs("SGD", [weight])).step()
    state, optimizer = base.state_dict(), ours("SGD", [weight])
    if kind == "older torch":
        del state["param_groups"][0]["maximize"]
    optimizer.load_state_dict(state)
    assert optimizer.state[weight]["momentum_buffer"].to_dense().tolist() == [1] * len(weight)
    state["state"][0]["momentum_buffer"] *= nan
    if kind != "empty":
        with pytest.raises(ValueError, match="runs from nan"):
            optimizer.load_state_dict(state)
