"""What only Lightning has."""

import pickle
import warnings
from functools import partial
from math import nan
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fastclip
from tests.integrations.runs import GRADIENT, SGD, Lightning, Module, Net, Normed, flat, lightning

ClipCallback = Lightning.ClipCallback
UNIT = GRADIENT / 5


@pytest.fixture
def run(tmp_path):
    return Lightning(tmp_path)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, GRADIENT.clamp(max=3.5)),
        ({"clip_value": 2.0}, GRADIENT.clamp(max=2.0)),
        ({"max_norm": 1.0}, torch.nn.functional.normalize(GRADIENT.clamp(max=3.5), dim=0)),
    ],
)
def test_a_clip_by_value_becomes_clip_value(run, options, step):
    weights = run(ClipCallback(**options), [nan, 1], limit=3.5, gradient_clip_algorithm="value")
    assert_close(weights, -step)


def test_no_limit_is_no_clip(run):
    assert_close(run(ClipCallback(), [nan, 1], limit=None), -GRADIENT)


def test_the_figures_reach_callback_metrics_and_have_lightnings_step(run):
    class Logging(Module):
        def training_step(self, batch):
            self.log("theirs", 0.0, batch_size=1)
            return super().training_step(batch)

    run(ClipCallback(skip_above=50), [1, 1, 99, 99, 1, 1, 2, 2], accumulate=2, kind=Logging)
    metrics = run.trainer.callback_metrics
    assert (metrics["clip/total_norm"], metrics["clip/skipped_steps"]) == (10, 1)
    steps = [[row["step"] for row in run.logs if key in row] for key in ("theirs", "clip/max_norm")]
    assert steps == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_training_step_may_give_none(run, scaled, fused):
    """Lightning then steps on what has accumulated, but not under a scaler."""

    class Choosy(Module):
        def training_step(self, batch):
            return super().training_step(batch) if batch.any() else None

    callback, scaler = ClipCallback(skip_above=50), torch.amp.GradScaler("cpu") if scaled else None
    options = {"optimizer": partial(SGD, fused=fused), "scaler": scaler, "kind": Choosy}
    weights = run(callback, [0, 0, 4, 0, 200, 0, 1, 1], accumulate=2, **options)
    assert_close(weights, -UNIT if scaled else -2 * UNIT)
    assert run.column("clip/total_norm") == ([5] if scaled else [0, 10, 500, 5])
    assert callback.skipped_steps == (not scaled)


def test_the_modules_hook_comes_before_the_clip(run):
    class Doubling(Module):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad *= 2

    assert_close(run(ClipCallback(), [1], kind=Doubling), -UNIT)
    assert run.column("clip/total_norm") == [10]


@pytest.mark.parametrize(("scaled", "raw"), [(False, False), (True, False), (False, True)])
def test_manual_optimization_with_one_optimizer(run, scaled, raw):
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers(use_pl_optimizer=not raw).step()

    scaler = torch.amp.GradScaler("cpu") if scaled else None
    weights = run(ClipCallback(1.0, skip_above=50), limit=None, kind=Manual, scaler=scaler)
    assert_close(weights, -2 * UNIT)


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_call_of_clip_gradients_is_refused(run, is_automatic):
    class Clipping(Module):
        automatic_optimization = is_automatic

        def training_step(self, batch):
            self.clip_gradients(self.optimizers(), 0.5, "norm")

    with pytest.raises(ValueError, match="clip_gradients"):
        run(ClipCallback(1.0), limit=None, kind=Clipping)


def test_a_module_may_step_the_raw_optimizer(run):
    class Raw(Module):
        def optimizer_step(self, epoch, batch_index, optimizer, closure):
            closure()
            optimizer.optimizer.step()

    assert_close(run(ClipCallback(), [10, nan], kind=Raw), -UNIT)


def test_a_clip_by_value_applies_to_an_optimizer_that_has_none(run):
    optimizer = partial(fastclip.optim.SGD, lr=1.0, max_norm=9.0)
    weights = run(ClipCallback(), [1], optimizer=optimizer, gradient_clip_algorithm="value")
    assert_close(weights, -GRADIENT.clamp(max=1))


def test_a_scheduler_goes_on_through_a_skipped_first_step_without_a_warning(run):
    def optimizer(parameters):
        optimizer = SGD(parameters)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch.optim|lightning.pytorch.core.module")
        assert_close(run(ClipCallback(), [nan, 1], optimizer=optimizer), -0.5 * UNIT)


def test_an_optimizer_that_is_replaced_in_mid_run_is_followed(run):
    class Switch(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                trainer.optimizers = [SGD(module.net.a.parameters(), lr=2.0)]
                module.zero_grad()

    callback = ClipCallback(skip_above=50)
    assert_close(run(callback, others=[Switch()]), torch.tensor([-2.6, 0, 0, -0.8]))
    assert callback.skipped_steps == 2


def test_the_optimizer_gets_the_loss_from_its_closure_but_only_once(run):
    losses = []

    class Twice(torch.optim.SGD):
        def step(self, closure):
            losses.append(closure())
            closure()

    with pytest.raises(ValueError, match="Twice, which evaluates its closure more than once"):
        run(ClipCallback(), optimizer=Twice)
    assert losses == [0]


def test_several_optimizers_are_refused(run):
    class Two(Module):
        automatic_optimization = False

    with pytest.raises(ValueError, match="several optimizers"):
        run(ClipCallback(), limit=None, kind=Two, optimizer=lambda ps: [SGD([p]) for p in ps])


@pytest.mark.parametrize("name", ["configure_gradient_clipping", "clip_gradients"])
def test_a_module_with_its_own_clip_is_refused(run, name):
    with pytest.raises(ValueError, match=f"overrides `{name}`"):
        run(ClipCallback(), kind=type("Own", (Module,), {name: lambda *_, **__: None}))


def test_a_precision_plugin_that_never_clips_is_no_way_around(run):
    class Plugin(lightning.pytorch.plugins.Precision):
        def optimizer_step(self, optimizer, model, closure):
            return optimizer.step(closure)

    assert_close(run(ClipCallback(), [10, nan], plugins=Plugin()), -UNIT)


def test_deepspeed_is_refused():
    """Its strategy cannot be set up without DeepSpeed, so this calls the hook itself."""
    strategy = object.__new__(lightning.pytorch.strategies.DeepSpeedStrategy)
    with pytest.raises(ValueError, match="DeepSpeed"):
        ClipCallback().setup(SimpleNamespace(strategy=strategy), None, "fit")


def test_over_an_optimizer_that_clips_max_norm_cannot_be_assigned(run):
    callback = ClipCallback()

    class Assign(lightning.Callback):
        def on_train_batch_end(self, *_):
            callback.max_norm = 2.0

    with pytest.raises(ValueError, match="assign to its `max_norm`"):
        run(callback, optimizer=partial(fastclip.optim.SGD, max_norm=1.0), others=[Assign()])


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_step_of_another_optimizer_stops_the_run(run, is_automatic):
    class Own(Module):
        automatic_optimization = is_automatic

        def training_step(self, batch):
            loss = super().training_step(batch)
            return loss if is_automatic else self.optimizer_step(0, 0, None, loss.backward)

        def optimizer_step(self, epoch, batch_index, optimizer, closure):
            closure()
            SGD(self.parameters()).step()

    with pytest.raises(RuntimeError, match="ClipCallback did not take"):
        run(ClipCallback(1.0), limit=None, kind=Own)


def test_a_module_may_leave_steps_out(run):
    class Sparing(Module):
        def optimizer_step(self, epoch, batch_index, optimizer, closure):
            optimizer.step(closure) if batch_index % 2 else closure()

    assert_close(run(ClipCallback(), [10] * 4, kind=Sparing), -2 * UNIT)


def test_it_is_in_force_in_the_tuner(run):
    def losses(callback, limit):
        run.build(callback, [10] * 12, limit=limit)
        tuner = lightning.pytorch.tuner.Tuner(run.trainer)
        found = tuner.lr_find(run.module, run.data, num_training=8, update_attr=False)
        assert "optimizer_step" not in vars(run.trainer.precision_plugin)
        return found.results["loss"]

    assert losses(ClipCallback(1.0), None) == pytest.approx(losses(None, 1.0))
    assert losses(None, None) != pytest.approx(losses(None, 1.0))


def test_the_pytorch_lightning_package_has_it_too(tmp_path):
    import pytorch_lightning

    from fastclip.integrations.pytorch_lightning import ClipCallback

    names = "__dict__", "__weakref__", "__init__", "configure_model"
    methods = {name: each for name, each in vars(Module).items() if name not in names}
    module = type("Module", (pytorch_lightning.LightningModule,), methods)()
    module.net, module.make_optimizer = Net(), SGD
    trainer = pytorch_lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=1.0,
        callbacks=[ClipCallback()],
        default_root_dir=tmp_path,
    )
    trainer.fit(module, torch.utils.data.DataLoader([GRADIENT * 10, GRADIENT * nan]))
    assert_close(flat(module), -UNIT)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_batch_that_the_module_drops_leaves_no_nan_in_the_statistics(run, scaled):
    class Choosy(Module):
        def training_step(self, batch):
            return loss if (loss := super().training_step(batch)).isfinite() else None

    scaler = torch.amp.GradScaler("cpu") if scaled else None
    run(ClipCallback(), [nan, 1], kind=Choosy, net=Normed, scaler=scaler)
    (expected := Normed())(GRADIENT[None])
    assert_close(run.net.norm.state_dict(), expected.norm.state_dict())


def test_its_pickle_holds_no_module(run):
    run(callback := ClipCallback(), optimizer=lambda parameters: SGD(parameters))
    assert pickle.loads(pickle.dumps(callback)).skipped_steps == 1


@pytest.mark.parametrize("factors", [[1, nan, 2], [1, 2, nan]], ids=str)
def test_a_bad_batch_stays_out_of_the_statistics_of_averaged_weights(run, factors):
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1)
    run.build(ClipCallback(), factors, net=Normed, others=[averaging])
    run.trainer.fit(run.module, torch.utils.data.DataLoader(run.data.dataset))
    expected = torch.nn.BatchNorm1d(1, momentum=None, affine=False)
    for factor in (1, 2):
        expected(GRADIENT[:, None] * factor)
    assert_close(run.net.norm.state_dict(), expected.state_dict())
