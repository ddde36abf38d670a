"""Nothing is lost on the way through a checkpoint."""

import copy
import json
import pickle
from math import nan

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import fastclip
from tests.optim.twins import NAMES, fill, held, ours, theirs, train, weights
from tests.oracle import assert_same, scaler_at, through_a_file


def start(name, parameters=None):
    return ours(
        name,
        weights(torch.bfloat16) if parameters is None else parameters,
        max_norm=fastclip.Percentile(30, 3, 1.0),
        skip_above=fastclip.ZScore(warmup=2, z=50.0),
        master_weights=True,
        **({"dampening": 0.5} if name == "SGD" else {"amsgrad": True}),
    )


def halfway(name):
    optimizer = start(name)
    train(optimizer, range(4))
    fill(optimizer, 4, nan)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_go_on_alike(copied, original):
    for optimizer in (copied, original):
        train(optimizer, range(5, 8))
    assert_same(held(copied), held(original))
    assert copied.skipped_steps == 1
    actual, expected = copied.state_dict(), original.state_dict()
    assert_same(actual["state"], expected["state"])
    assert actual["param_groups"][0]["fastclip"] == expected["param_groups"][0]["fastclip"]


@pytest.mark.parametrize("carry", [through_a_file, lambda state: state], ids=["file", "memory"])
@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict(name, carry):
    original, copied = halfway(name), start(name)
    train(copied, [9])
    copied.load_state_dict(carry(original.state_dict()))
    for own, saved in zip(held(copied), held(original), strict=True):
        own.data.copy_(saved)  # The model may well be loaded last.
    assert_go_on_alike(copied, original)


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", NAMES)
def test_a_whole_copy(name, carry):
    original = halfway(name)
    assert_go_on_alike(carry(original), original)

    limit, spike = torch.ones(1), torch.ones(())
    copied = ours(name, max_norm=limit, skip_above=spike, fused=True)
    copied, limit, spike = carry((copied, limit, spike))
    limit.fill_(0.5), spike.fill_(100)
    fill(copied, 0, 4.0)
    scaler_at(4.0).step(copied)
    assert_close(held(copied), train(theirs(name), [0], clip=0.5))
    assert copied._step_supports_amp_scaling


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_distributed_checkpoint_of_one_process(name, flatten, tmp_path):
    original, options = halfway(name), StateDictOptions(flatten_optimizer_state_dict=flatten)
    copied = start(name, copy.deepcopy(held(original)))
    saving, loading = (nn.ParameterList(held(each)) for each in (original, copied))
    dcp.save(get_optimizer_state_dict(saving, original, options=options), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(loading, copied, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(loading, copied, state, options=options)
    assert_go_on_alike(copied, original)


@pytest.mark.parametrize("name", NAMES)
def test_a_run_passes_between_torchs_class_and_ours(name):
    options, parameters = {"dampening": 0.5} if name == "SGD" else {}, weights()
    before = None
    for step in range(4):
        if step % 2:
            optimizer, clip = ours(name, parameters, max_norm=1.0, **options), None
        else:
            optimizer, clip = theirs(name, parameters, **options), 1.0
        if before is not None:
            optimizer.load_state_dict(through_a_file(before.state_dict()))
        train(before := optimizer, [step], clip)
    assert_close(parameters, train(theirs(name, **options), range(4), clip=1.0))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_distributed_checkpoint_of_torchs_class(tmp_path):
    base = theirs()
    mine = ours(parameters=copy.deepcopy(train(base, range(2))), max_norm=1.0)
    mine.zero_grad()
    saving, loading = (nn.ParameterList(held(each)) for each in (base, mine))
    dcp.save(get_optimizer_state_dict(saving, base), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(loading, mine)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(loading, mine, state)
    assert_close(train(mine, [2]), train(base, [2], clip=1.0))


def test_the_options_come_from_the_constructor():
    optimizer = ours(max_norm=0.25)
    with pytest.warns(UserWarning, match="is left out") as caught:
        optimizer.load_state_dict(halfway("AdamW").state_dict())
    assert len(caught) == 2
    train(optimizer, [0])
    assert optimizer.last_clip.max_norm == 0.25
    assert all("master_weight" not in state for state in optimizer.state.values())


def test_the_users_hooks_may_reshape_the_whole_state():
    original = halfway("Adam")
    copied = start("Adam", copy.deepcopy(held(original)))
    with (
        original.register_state_dict_post_hook(lambda _, state: {"inner": state}),
        copied.register_load_state_dict_pre_hook(lambda _, state: state["inner"]),
    ):
        copied.load_state_dict(original.state_dict())
    assert_go_on_alike(copied, original)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not from optimizer.state_dict"),
        (json.dumps({"format_version": 3}), "upgrade fastclip"),
        (json.dumps({"format_version": 1, "skips": [1, 2]}), "no run could"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(text, message):
    original, optimizer, state = halfway("Adam"), halfway("Adam"), start("Adam").state_dict()
    state["param_groups"][0]["fastclip"] = text
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_go_on_alike(optimizer, original)
