"""A Clipper over the optimizers that accelerate, Fabric and Lightning hand out."""

from math import inf, nan

import pytest
import torch
from torch import optim

import fastclip
from tests.optim.setups import THREE_FOUR, Pair, assert_at, step_as_on_a_gpu


def needs(name):
    return pytest.importorskip(name, reason="needs the `clients` dependency group")


def scaler_of(scale):
    return scale and torch.amp.GradScaler("cpu", scale, growth_interval=2)


@pytest.fixture
def accelerator():
    accelerate = needs("accelerate")

    def make(scale=None, **options):
        made = accelerate.Accelerator(cpu=True, **options)
        made.scaler = scaler_of(scale)
        return made

    yield make
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def fabric_with(scale):
    lightning = needs("lightning")
    plugin = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler_of(scale))
    return lightning.Fabric(accelerator="cpu", plugins=plugin if scale else None)


@pytest.fixture(params=["accelerate", "fabric"])
def prepare(request):
    """Gives (the wrapped optimizers, backward, the scaler)."""

    def wrap(optimizers, scale=None):
        if request.param == "accelerate":
            trainer = request.getfixturevalue("accelerator")(scale)
            return [trainer.prepare(each) for each in optimizers], trainer.backward, trainer.scaler
        fabric = fabric_with(scale)
        wrapped = [fabric.setup_optimizers(each) for each in optimizers]
        return wrapped, fabric.backward, getattr(fabric.strategy.precision, "scaler", None)

    return wrap


@pytest.mark.parametrize("names_scaler", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_unscales_once_and_updates_once(prepare, fused, names_scaler):
    model = Pair()
    (optimizer,), backward, scaler = prepare([optim.SGD(model.parameters(), 1, fused=fused)], 1024)
    clipper = fastclip.Clipper(
        optimizer, 1.0, skip_above=50, scaler=scaler if names_scaler else None
    )
    for size, steps, scale in [(1, 1, 1024), (inf, 1, 512), (100, 1, 512), (2, 2, 1024)]:
        optimizer.zero_grad()
        backward(model(THREE_FOUR * size))
        assert clipper.step().total_norm == 5 * size
        assert_at(model, [-0.6 * steps, -0.8 * steps])
        assert scaler.get_scale() == scale


@pytest.mark.parametrize("unscaled_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_clip_and_then_the_wrappers_own_step(prepare, fused, unscaled_first):
    model = Pair()
    (optimizer,), backward, scaler = prepare([optim.SGD(model.parameters(), 1, fused=fused)], 1024)
    clipper = fastclip.Clipper(optimizer, 1.0)
    for size in (1, nan):
        optimizer.zero_grad()
        backward(model(THREE_FOUR * size))
        if unscaled_first:
            scaler.unscale_(optimizer.optimizer)
            model.weight.grad.nan_to_num_()  # Only the scaler now knows of the overflow.
        assert clipper.clip_().found_inf == (size != size)
        optimizer.step()
    assert_at(model, [-0.6, -0.8])
    assert scaler.get_scale() == 512


def test_two_wrapped_optimizers_share_a_norm_and_one_update_of_the_scale(prepare):
    models = Pair(), Pair()
    optimizers, backward, scaler = prepare([optim.SGD(each.parameters(), 1) for each in models], 8)
    clipper = fastclip.Clipper(optimizers, 1.0)
    for value, scale in [(4.0, 8), (inf, 4)]:
        for optimizer in optimizers:
            optimizer.zero_grad()
        backward(models[0]([3.0, 0]) + models[1]([0, value]))
        clipper.step()
        assert scaler.get_scale() == scale
    assert_at(models[0], [-0.6, 0])
    assert_at(models[1], [0, -0.8])


@pytest.mark.parametrize("scale", [None, 4])
def test_a_skip_that_the_host_cannot_read_reaches_the_inner_optimizer(prepare, scale):
    model = Pair()
    (optimizer,), backward, _ = prepare([optim.AdamW(model.parameters(), fused=True)], scale)
    backward(model([nan, 1]))
    step_as_on_a_gpu(fastclip.Clipper(optimizer, 1.0))
    assert_at(model, [0.0, 0.0])
    assert not hasattr(optimizer.optimizer, "found_inf")


def test_a_wrappers_zero_grad_reaches_the_model_under_master_weights(prepare):
    model = Pair(torch.bfloat16)
    master = fastclip.MasterWeights(model)
    (optimizer,), backward, _ = prepare([optim.SGD(master.parameters(), 1)], 4)
    clipper = fastclip.Clipper(optimizer, master=master)
    backward(model([10.0, 10.0]))
    optimizer.zero_grad()
    backward(model())
    clipper.step()
    assert_at(model, [-3.0, -4.0])


def test_another_scaler_than_the_wrappers_is_refused(prepare):
    optimizers, _, _ = prepare([optim.SGD(Pair().parameters())], 4)
    with pytest.raises(ValueError, match="same scaler"):
        fastclip.Clipper(optimizers, 1.0, scaler=scaler_of(4))


@pytest.mark.parametrize("scale", [None, 4])
@pytest.mark.parametrize("fused", [False, True])
def test_accelerates_scheduler_waits_after_a_skip(accelerator, scale, fused):
    trainer, model = accelerator(scale), Pair()
    inner = optim.SGD(model.parameters(), 1, fused=fused)
    optimizer, scheduler = trainer.prepare(inner, optim.lr_scheduler.ExponentialLR(inner, 0.5))
    clipper = fastclip.Clipper(optimizer, 1.0, skip_above=50)
    for size, lr in [(1, 0.5), (nan, 0.5), (100, 0.5), (1, 0.25)]:
        optimizer.zero_grad()
        trainer.backward(model(THREE_FOUR * size))
        clipper.step()
        scheduler.step()
        assert optimizer.step_was_skipped is (size != 1)
        assert scheduler.get_last_lr() == [lr]


@pytest.mark.parametrize("scale", [None, 1024])
@pytest.mark.parametrize("clips_apart", [False, True])
def test_accumulation_clips_the_sum_once(accelerator, scale, clips_apart):
    trainer, model = accelerator(scale, gradient_accumulation_steps=2), Pair()
    optimizer = trainer.prepare(optim.SGD(model.parameters(), 1))
    clipper = fastclip.Clipper(optimizer, 1.0)
    for grad in ([6.0, 0], [0, 8.0]):
        with trainer.accumulate(model):
            trainer.backward(model(grad))
            result = clipper.step(clipper.clip_() if clips_apart else None)
            optimizer.zero_grad()
    assert result.total_norm == 5
    assert_at(model, [-0.6, -0.8])


@pytest.mark.parametrize("scale", [None, 1024])
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_inside_a_lightning_module(tmp_path, scale, manual, fused):
    lightning = needs("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.pair, self.automatic_optimization = Pair(), not manual

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), 1, fused=fused)

        def on_train_start(self):
            self.clipper = fastclip.Clipper(self.optimizers(), 1.0)

        def training_step(self, size):
            if not manual:
                return self.pair(THREE_FOUR * size)
            self.optimizers().zero_grad()
            self.manual_backward(self.pair(THREE_FOUR * size))
            self.clipper.step()

        def on_before_optimizer_step(self, optimizer):
            if not manual:
                self.clipper.clip_()
            assert not self.pair.weight.grad.norm() > 1

    scaler, model = scaler_of(scale), Module()
    plugin = scale and lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, plugins=plugin, default_root_dir=tmp_path, barebones=True
    )
    sizes = [1.0, nan, 2.0] if scale or manual else [1.0, 2.0]
    trainer.fit(model, torch.utils.data.DataLoader(sizes, None))
    assert_at(model, [-1.2, -1.6])
    assert trainer.global_step == len(sizes)
    assert not scale or scaler.get_scale() == 512


class Forwarding:
    """Acts as an optimizer without being one. As is common, it forwards reads and not writes."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_an_object_that_only_acts_as_an_optimizer():
    model, scaler = Pair(), scaler_of(1024)
    optimizer = Forwarding(optim.SGD(model.parameters(), 1, fused=True))
    clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler)
    for size in (1, nan):
        optimizer.zero_grad()
        scaler.scale(model(THREE_FOUR * size)).backward()
        step_as_on_a_gpu(clipper)
        scaler.update()
    assert_at(model, [-0.6, -0.8])


def test_deepspeeds_wrapper_is_refused():
    wrapper = type("DeepSpeedOptimizerWrapper", (Forwarding,), {})
    with pytest.raises(TypeError, match="DeepSpeed"):
        fastclip.Clipper(wrapper(optim.SGD(Pair().parameters())), 1.0)
