"""Rare settings of the trainers, under a callback or a Clipper."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastclip
from tests.integrations.runs import GRADIENT, Lightning
from tests.optim.setups import Pair, assert_at

accelerate = pytest.importorskip("accelerate")


def test_modules_are_logged_only_if_a_depth_is_given(run):
    run(run.ClipCallback(), [1])
    assert not [key for row in run.logs for key in row if key.endswith("/norm")]


def test_no_limit_may_be_assigned_over_an_optimizer_that_clips(run):
    callback = run.ClipCallback()

    def optimizer(parameters):
        optimizer = fastclip.optim.SGD(parameters, 1.0, max_norm=1.0)
        optimizer.register_step_post_hook(lambda *_: setattr(callback, "max_norm", None))
        return optimizer

    assert_close(run(callback, [1], optimizer=optimizer), GRADIENT / -5)


def test_a_clip_by_value_to_zero_is_no_clip(tmp_path):
    run = Lightning(tmp_path)
    weights = run(run.ClipCallback(), [1], limit=0, gradient_clip_algorithm="value")
    assert_close(weights, -GRADIENT)


@pytest.fixture
def accelerator():
    yield partial(accelerate.Accelerator, cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def mastered(trainer):
    model = Pair(torch.bfloat16)
    master = fastclip.MasterWeights(model)
    optimizer = trainer.prepare(torch.optim.SGD(master.parameters(), 1.0))
    return model, optimizer, fastclip.Clipper(optimizer, master=master)


def test_master_weights_keep_an_unfinished_sum_through_zero_grad(accelerator):
    trainer = accelerator(gradient_accumulation_steps=2)
    model, optimizer, clipper = mastered(trainer)
    for _ in range(2):
        with trainer.accumulate():
            trainer.backward(model())
            clipper.step()
            optimizer.zero_grad()
    assert_at(model, [-3.0, -4.0])


def test_the_trainers_unscaling_is_refused_under_master_weights(accelerator):
    """It reaches only the copies, so the model's gradients would be applied with their scale."""
    trainer = accelerator()
    trainer.scaler = torch.amp.GradScaler("cpu", 8.0)
    model, optimizer, clipper = mastered(trainer)
    trainer.backward(model())
    trainer.scaler.unscale_(optimizer.optimizer)
    with pytest.raises(RuntimeError, match="unscale_"):
        clipper.step()
    assert_at(model, [0.0, 0.0])


def test_a_wrappers_disabled_scaler_leaves_room_for_the_users(accelerator):
    trainer, model = accelerator(), Pair()
    trainer.scaler, scaler = (torch.amp.GradScaler("cpu", 8.0, enabled=on) for on in (False, True))
    optimizer = trainer.prepare(torch.optim.SGD(model.parameters(), 1.0))
    clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler)
    scaler.scale(model()).backward()
    assert clipper.step().total_norm == 5
    scaler.update()  # It is not the trainer's, so the Clipper has left this to its user.
    assert_at(model, [-0.6, -0.8])
