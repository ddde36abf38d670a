"""Refusals and rare orders of calls, in the Clipper, the master weights and the optimizers."""

import copy
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import fastclip
from fastclip import Clipper, MasterWeights, optim
from tests.optim.setups import THREE_FOUR, Pair, assert_at
from tests.oracle import scaler_at


class OtherSGD(torch.optim.SGD):
    """A Clipper cannot know what a subclass does, so it calls its `step`."""


@pytest.fixture(params=[optim.SGD, torch.optim.SGD, OtherSGD], ids=["ours", "torch's", "other"])
def sgd(request):
    return request.param


def clipped(sgd, max_norm=1.0, grad=THREE_FOUR, kind=Clipper, **options):
    model = Pair()
    optimizer = sgd(model.named_parameters(), 1.0)
    if grad is not None:
        model(grad).backward()
    return model, optimizer, kind(optimizer, max_norm, **options)


def test_max_skips_raises_at_each_further_skip_and_names_the_scale(sgd):
    scaler = scaler_at(64.0)
    _, optimizer, clipper = clipped(sgd, grad=[nan, 0], max_skips=0, scaler=scaler)
    optimizer.add_param_group({"params": [("unused", nn.Parameter(torch.zeros(1)))]})
    for scale in (64, 32):
        with pytest.raises(RuntimeError, match=rf"not finite: weight\. The loss scale is {scale}"):
            clipper.step()
        scaler.update(scale / 2)


def test_a_steps_own_result_cannot_step_again(sgd):
    model, _, clipper = clipped(sgd)
    with pytest.raises(RuntimeError, match="already stepped"):
        clipper.step(clipper.step())
    assert_at(model, [-0.6, -0.8])


def test_the_scaler_does_not_step_again_after_the_clipper(sgd):
    scaler = scaler_at(1.0)
    model, optimizer, clipper = clipped(sgd, scaler=scaler)
    clipper.step()
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)
    assert_at(model, [-0.6, -0.8])


def test_a_given_result_spares_the_callers_changes_a_second_clip(sgd):
    class Subclass(Clipper):
        def clip_(self):
            return super().clip_()

    for kind in (Clipper, Subclass):
        model, _, clipper = clipped(sgd, kind=kind)
        result = clipper.clip_()
        model.weight.grad *= 10
        clipper.step(result)
        assert_at(model, [-6.0, -8.0])


def test_a_clip_serves_one_step(sgd):
    model, _, clipper = clipped(sgd, 10.0)
    clipper.clip_()
    clipper.step()
    clipper.step()
    assert_at(model, [-6.0, -8.0])


def test_other_gradients_of_the_same_norm_are_clipped_anew(sgd):
    model, _, clipper = clipped(sgd, None, clip_value=4.0)
    clipper.clip_()
    model.weight.grad.copy_(torch.tensor([5.0, 0.0]))
    clipper.step()
    assert_at(model, [-4.0, 0.0])


def test_a_clip_and_a_step_with_no_gradients(sgd):
    model, _, clipper = clipped(sgd, grad=None)
    clipper.clip_()
    assert clipper.step().total_norm == 0
    assert_at(model, [0.0, 0.0])


def test_a_pre_hook_sees_the_clippers_clip(sgd):
    (model, optimizer, clipper), seen = clipped(sgd), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.clone()))
    clipper.step()
    assert_close(seen, [THREE_FOUR / 5])


def test_a_clipper_clips_for_a_differentiable_optimizer(sgd):
    weight = torch.zeros(2)
    weight.grad = THREE_FOUR.clone()
    Clipper(sgd([weight], 1.0, differentiable=True), 1.0).step()
    assert_close(weight, THREE_FOUR / -5)


def mastered(*models):
    master = MasterWeights([model.weight for model in models])
    optimizer = torch.optim.SGD(master.parameters(), 1.0)
    return master, optimizer, Clipper(optimizer, master=master)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def test_master_must_be_master_weights_of_tensors():
    with pytest.raises(TypeError, match="must be a MasterWeights"):
        clipped(torch.optim.SGD, master=True)
    with pytest.raises(TypeError, match="parameters"):
        MasterWeights(Pair(torch.bfloat16).named_parameters())


@pytest.mark.parametrize("holds", ["the originals too", "another model"])
def test_an_optimizer_that_was_not_made_from_the_copies_is_refused(holds):
    model = Pair(torch.bfloat16)
    master = MasterWeights(model)
    weights = [Pair().weight] if holds == "another model" else [*master.parameters(), model.weight]
    with pytest.raises(ValueError, match=r"master\.parameters\(\)"):
        Clipper(torch.optim.SGD(weights, 1.0), master=master)


def test_master_weights_refuse_a_freed_parameter():
    model = Pair(torch.bfloat16)
    master = MasterWeights(model)
    freed(model.weight)
    for call in (master.state_dict, lambda: MasterWeights(model)):
        with pytest.raises(RuntimeError, match="freed"):
            call()


@pytest.mark.parametrize(
    ("damage", "words"),
    [({"format_version": 99}, "upgrade"), ({"parameters": [[1.0, 1.0]]}, "parameter 0")],
)
def test_master_weights_refuse_a_newer_or_damaged_state(damage, words):
    model = Pair(torch.bfloat16)
    master = MasterWeights(model)
    with pytest.raises(ValueError, match=words):
        master.load_state_dict(master.state_dict() | {"parameters": [torch.ones(2)]} | damage)
    assert_at(model, [0.0, 0.0])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_frozen_16_bit_parameter_needs_no_copy(when):
    model, frozen = Pair(torch.bfloat16), Pair(torch.bfloat16).requires_grad_(False)
    master, optimizer, clipper = mastered(model)
    optimizer.add_param_group({"params": frozen.parameters()})
    if when == "before":
        clipper = Clipper(optimizer, master=master)
    model().backward()
    clipper.step()
    assert_at(model, [-3.0, -4.0])


@pytest.mark.parametrize("steps", ["clipper", "optimizer"])
def test_a_copy_does_not_move_on_the_gradient_of_the_step_before(steps):
    used, idle = Pair(torch.bfloat16), Pair(torch.bfloat16)
    _, optimizer, clipper = mastered(used, idle)
    for loss in (lambda: used() + idle(), used):
        loss().backward()
        clipper.clip_()
        (clipper if steps == "clipper" else optimizer).step()
    assert_at(used, [-6.0, -8.0])
    assert_at(idle, [-3.0, -4.0])


def test_master_weights_with_no_gradients_yet():
    model = Pair(torch.bfloat16)
    master, optimizer, _ = mastered(model)
    master.zero_grad(set_to_none=False)
    optimizer.step()
    assert model.weight.grad is None
    assert_at(model, [0.0, 0.0])


@pytest.mark.parametrize("owner", ["master", "optimizer"])
def test_a_clip_before_zero_grad_does_not_count_for_the_optimizers_own_step(owner):
    model = Pair(torch.bfloat16)
    master, optimizer, clipper = mastered(model)
    model().backward()
    clipper.clip_()
    (master if owner == "master" else optimizer).zero_grad()
    model().backward()
    with pytest.raises(RuntimeError, match="clip_"):
        optimizer.step()


def test_a_backward_pass_after_the_clip_reaches_the_copies():
    model = Pair(torch.bfloat16)
    clipper = mastered(model)[2]
    model().backward()
    clipper.clip_()
    model().backward()
    clipper.step()
    assert_at(model, [-6.0, -8.0])


def test_a_parameter_that_is_frozen_after_its_backward_pass_still_steps():
    model = Pair(torch.bfloat16)
    clipper = mastered(model)[2]
    model().backward()
    model.requires_grad_(False)
    clipper.step()
    assert_at(model, [-3.0, -4.0])


def test_write_back_reaches_a_model_that_has_been_converted():
    model = Pair(torch.bfloat16)
    master = MasterWeights(model)
    model.float()
    master.parameters()[0].data.fill_(1 + 2**-12)
    master.write_back()
    model.weight.data.fill_(1)  # What bfloat16 would have made of it.
    assert master.state_dict()["parameters"][0].tolist() == [1, 1]


def step(optimizer, grad=THREE_FOUR):
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad = torch.as_tensor(grad).to(weight.dtype, copy=True)
    optimizer.step()


def test_every_step_takes_an_order_that_the_kernels_lack():
    model = Pair()
    optimizer = optim.SGD(model.parameters(), 1.0, max_norm=1.0, norm_type=3)
    for _ in range(3):
        step(optimizer)
    assert_at(model, (THREE_FOUR * -3 / 91 ** (1 / 3)).tolist())


def test_a_skipped_step_makes_no_state_and_drops_none():
    optimizer = optim.Adam(Pair().parameters(), max_norm=inf)
    step(optimizer, [nan, 0])
    assert not optimizer.state_dict()["state"]
    step(optimizer)
    optimizer.param_groups[0]["amsgrad"] = True  # The next step must add to the state.
    step(optimizer, [nan, 0])
    assert_close(optimizer.state_dict()["state"][0]["exp_avg"], THREE_FOUR / 10)


@pytest.mark.parametrize("count", [1, torch.tensor(1), torch.tensor(1.0).double()], ids=repr)
def test_a_count_of_another_type_goes_on(count):
    models = Pair(), Pair()
    ours, theirs = optim.Adam(models[0].parameters()), torch.optim.Adam(models[1].parameters())
    for grad in (THREE_FOUR, -THREE_FOUR):
        step(ours, grad)
        step(theirs, grad)
        if grad is THREE_FOUR:
            ours.state[models[0].weight]["step"] = copy.copy(count)
    assert_close(models[0].weight, models[1].weight)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("freed weight", RuntimeError, "freed"),
        ("freed gradient", RuntimeError, "freed"),
        ("freed moment", RuntimeError, "freed"),
        ("listed moment", ValueError, "exp_avg"),
        ("expanded weight", RuntimeError, "memory location"),
    ],
)
def test_a_tensor_that_cannot_step_is_refused_before_any_write(fault, error, words):
    healthy, model = Pair(), Pair()
    optimizer = optim.Adam([healthy.weight, model.weight], lr=1.0)
    (healthy() + model()).backward()
    optimizer.step()
    weight, state = model.weight, optimizer.state[model.weight]
    if fault == "listed moment":
        state["exp_avg"] = [0.3, 0.4]
    elif fault == "expanded weight":
        weight.data = torch.zeros(1).expand(2)
    else:
        freed({"weight": weight, "gradient": weight.grad, "moment": state["exp_avg"]}[fault[6:]])
    with pytest.raises(error, match=words):
        optimizer.step()
    assert_at(healthy, [-1.0, -1.0])


def test_master_weights_do_not_go_with_differentiable():
    with pytest.raises(ValueError, match="differentiable"):
        optim.Adam(Pair().parameters(), differentiable=True, master_weights=True)


def test_a_group_that_is_no_dict_gets_torchs_error():
    with pytest.raises(TypeError, match="must be a dict"):
        optim.SGD(Pair().parameters()).add_param_group(Pair().weight)


def test_a_limit_that_was_assigned_later_travels_in_a_distributed_checkpoint():
    runs = [(model, optim.Adam(model.parameters())) for model in (Pair(), Pair())]
    for _, optimizer in runs:
        step(optimizer)
        optimizer.max_norm = fastclip.Percentile(50, 1, 9.0)
    step(runs[0][1])
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    state = get_optimizer_state_dict(*runs[0], options=options)
    set_optimizer_state_dict(*runs[1], state, options=options)
    step(runs[1][1])
    assert runs[1][1].last_clip.max_norm == 5


@pytest.mark.parametrize("saved", [fastclip.ZScore(), fastclip.Percentile(50, 2, 1.0)], ids=repr)
def test_a_history_that_does_not_fit_is_left_out(saved):
    first = optim.SGD(Pair().parameters(), max_norm=saved)
    second = optim.SGD(Pair().parameters(), max_norm=fastclip.Percentile(50, 1, 9.0))
    step(first)
    with pytest.warns(UserWarning, match="another threshold"):
        second.load_state_dict(first.state_dict())
    step(second)
    assert second.last_clip.max_norm == 9


@pytest.mark.filterwarnings("ignore:RAT has never solved")
def test_rat_reports_a_step_with_no_gradients():
    optimizer = optim.RAT(Pair().parameters(), max_norm=1.0)
    step(optimizer)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.last_clip.total_norm == 0


@pytest.mark.filterwarnings("ignore:RAT has never solved")
def test_rats_memory_has_the_weights_precision_and_outlasts_a_skip_while_frozen():
    model, frozen = Pair(torch.float64), Pair(torch.float64)
    optimizer = optim.RAT([model.weight, frozen.weight], max_norm=inf, memory="gradient")
    (model() + frozen()).backward()
    optimizer.step()
    frozen.requires_grad_(False).zero_grad()
    step(optimizer, [nan, 0])
    assert_close(optimizer.state[frozen.weight]["applied_gradient"], THREE_FOUR.double())


@pytest.mark.parametrize("carry", [lambda run: run, copy.deepcopy], ids=["new", "copied"])
def test_a_penalty_on_the_master_copies_is_not_lost_in_silence(carry):
    master = MasterWeights(model := Pair(torch.bfloat16))
    optimizer = torch.optim.SGD(master.parameters(), 1.0)
    model, master, optimizer, clipper = carry(
        (model, master, optimizer, Clipper(optimizer, master=master))
    )
    (model() + master.parameters()[0].sum()).backward()
    with pytest.raises(RuntimeError, match="penalty"):
        clipper.step()
    optimizer.zero_grad()
    for _ in range(2):  # After the clip, it is added to what the clip left.
        model().backward()
        result = clipper.clip_()
        master.parameters()[0].sum().backward()
        clipper.step(result)
    assert_at(model, [-8.0, -10.0])
