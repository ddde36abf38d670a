"""MasterWeights, in the orders in which training loops call things."""

import copy
from math import nan

import pytest
import torch
from torch import nn, optim

import fastclip
from tests.optim.setups import Pair, assert_at
from tests.oracle import scaler_at


class Run:
    def __init__(self, lr=1.0, model=None, scaler=None, **options):
        self.model = model or Pair(torch.bfloat16)
        self.master = fastclip.MasterWeights(self.model)
        self.optimizer = optim.SGD(self.master.parameters(), lr, **options)
        self.clipper = fastclip.Clipper(self.optimizer, master=self.master, scaler=scaler)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("owner", ["optimizer", "master"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_reaches_the_model(copied, owner, set_to_none):
    run = copy.deepcopy(Run()) if copied else Run()
    run.model([10.0, 10.0]).backward()
    run.clipper.clip_()
    getattr(run, owner).zero_grad(set_to_none)
    for grad in (run.model.weight.grad, run.master.parameters()[0].grad):
        assert grad is None if set_to_none else grad.tolist() == [0, 0]
    run.model().backward()
    run.clipper.step()
    assert_at(run.model, [-3.0, -4.0])


@pytest.mark.parametrize("scale", [None, 4.0])
def test_a_clip_and_then_the_optimizers_own_step_reach_the_model(scale):
    scaler = scaler_at(scale) if scale else torch.amp.GradScaler("cpu", enabled=False)
    run = Run(scaler=scaler)
    fastclip.Clipper(run.optimizer, master=run.master)  # A second one adds no second hook.
    assert len(run.optimizer._optimizer_step_post_hooks) == 1
    for _ in range(2):
        scaler.scale(run.model()).backward()
        run.clipper.clip_()
        scaler.step(run.optimizer)
        scaler.update()
    assert_at(run.model, [-6.0, -8.0])


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_the_optimizers_own_step_with_no_clip_is_refused(earlier_steps):
    run = Run()
    for _ in range(earlier_steps):
        run.model().backward()
        run.clipper.step()
    run.model().backward()
    with pytest.raises(RuntimeError, match=r"fastclip\.optim"):
        run.optimizer.step()


@pytest.mark.parametrize("when", ["before the clip", "step(result)", "optimizer.step", "saving"])
@pytest.mark.parametrize("strided", [False, True])
def test_a_write_that_no_version_counter_sees_stays(when, strided):
    run = Run(2**-12)
    if strided:
        run.model.weight.data = torch.zeros(4, dtype=torch.bfloat16)[::2]
    run.model([4096.0, 4096.0]).backward()
    run.clipper.step()
    run.model([1.0, 1.0]).backward()
    result = None if when == "before the clip" else run.clipper.clip_()
    run.model.weight.data[0] = 2
    if when == "saving":
        assert run.master.state_dict()["parameters"][0].tolist() == [2, -1]
    run.optimizer.step() if when == "optimizer.step" else run.clipper.step(result)
    assert run.master.parameters()[0].tolist() == [2 - 2**-12, -1 - 2**-12]


def test_looking_at_the_weights_leaves_a_pending_backward_pass_valid():
    run = Run()
    loss = run.model.weight.square().sum()
    run.master.state_dict()
    loss.backward()
    assert run.model.weight.grad.tolist() == [0, 0]


@pytest.mark.parametrize("writes_back", [False, True])
def test_a_change_to_the_copies_stays(writes_back):
    run = Run()
    run.master.parameters()[0].data.fill_(1)
    if writes_back:
        run.master.write_back()
        assert_at(run.model, [1.0, 1.0])
    run.model().backward()
    run.clipper.step()
    assert_at(run.model, [-2.0, -3.0])


def test_a_16_bit_parameter_that_is_added_later_is_refused():
    run, late = Run(), Pair(torch.bfloat16)
    run.optimizer.add_param_group({"params": late.parameters()})
    (run.model() + late()).backward()
    with pytest.raises(ValueError, match=r"no copy.*fastclip\.optim"):
        run.clipper.step()
    with pytest.raises(ValueError, match="no copy"):
        fastclip.Clipper(run.optimizer, master=run.master)
    assert_at(run.model, [0.0, 0.0])


def test_a_parameter_that_is_unfrozen_later_trains():
    run = Run(model=Pair(torch.bfloat16).requires_grad_(False))
    run.model.requires_grad_()
    run.model().backward()
    run.clipper.step()
    assert run.master.parameters()[0].requires_grad
    assert_at(run.model, [-3.0, -4.0])


@pytest.mark.parametrize("steps_first", [False, True])
@pytest.mark.parametrize(
    "change", [{"memory_format": torch.channels_last}, {"dtype": torch.float32}]
)
def test_a_model_that_is_converted_after_the_copies_were_made(steps_first, change):
    model = nn.Conv2d(2, 2, 2, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    run, grad = Run(model=model, fused=True), torch.arange(16.0).view(2, 2, 2, 2)
    for converts in [False] * steps_first + [True]:
        if converts:
            model.to(**change)
        (model.weight * grad).sum().backward()
        run.clipper.step()
    assert torch.equal(model.weight.float(), -grad * (1 + steps_first))


def test_a_skipped_step_drops_the_gradient_and_keeps_the_weights():
    run = Run()
    for grad in ([nan, 1], [3.0, 4.0]):
        run.model(grad).backward()
        run.clipper.step()
    assert_at(run.model, [-3.0, -4.0])
