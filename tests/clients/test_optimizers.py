"""fastclip.optim inside the trainers, against the trainer's own clip and torch's optimizer."""

import warnings
from math import inf

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastclip
from tests.oracle import assert_same

NEEDS = "needs the `clients` dependency group"


def test_stable_baselines3_ppo_trains_and_saves(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3", reason=NEEDS)

    def train(optimizer_class, max_grad_norm, **options):
        policy = {"optimizer_class": optimizer_class, "optimizer_kwargs": {"eps": 1e-2, **options}}
        settings = {"n_steps": 64, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"}
        return sb3.PPO(
            "MlpPolicy",
            "CartPole-v1",
            learning_rate=lambda remaining: 0.01 * (1 + remaining),
            max_grad_norm=max_grad_norm,
            policy_kwargs=policy,
            **settings,
        ).learn(128)

    agent = train(fastclip.optim.Adam, inf, max_norm=0.5, skip_above=fastclip.ZScore())
    assert agent.policy.optimizer.last_clip.total_norm > 0.5
    expected = train(torch.optim.Adam, 0.5).policy.state_dict()
    torch.testing.assert_close(agent.policy.state_dict(), expected)

    agent.save(tmp_path / "agent.zip")
    loaded = sb3.PPO.load(tmp_path / "agent.zip", device="cpu").policy.optimizer
    actual, expected = loaded.state_dict(), agent.policy.optimizer.state_dict()
    assert_same(actual["state"], expected["state"])
    assert actual["param_groups"] == expected["param_groups"]
    assert loaded.max_norm == 0.5


@pytest.fixture
def fit(tmp_path):
    lightning = pytest.importorskip("lightning", reason=NEEDS)
    data = DataLoader(TensorDataset(torch.randn(24, 5), torch.randn(24, 2)), 4)

    class Regression(lightning.LightningModule):
        def __init__(self, optimizer_class, options):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
            self.make = lambda: optimizer_class(self.parameters(), 0.1, eps=1e-2, **options)

        def training_step(self, batch):
            return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = self.make()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(optimizer_class, options, max_epochs=2, ckpt_path=None, **settings):
        torch.manual_seed(0)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=max_epochs,
            accumulate_grad_batches=2,
            default_root_dir=tmp_path,
            barebones=True,
            **settings,
        )
        trainer.fit(Regression(optimizer_class, options), data, ckpt_path=ckpt_path)
        return trainer

    return fit


@pytest.mark.parametrize(("scales", "fused"), [(False, None), (True, None), (True, True)])
def test_lightning(fit, scales, fused):
    from lightning.pytorch.plugins import MixedPrecision

    def plugins():  # The first steps overflow.
        scaler = torch.amp.GradScaler("cpu", 2.0**20)
        return [MixedPrecision("16-mixed", "cpu", scaler)] if scales else None

    ours = fit(fastclip.optim.AdamW, {"max_norm": 0.1, "fused": fused}, plugins=plugins())
    with warnings.catch_warnings():  # torch takes its own skipped steps for a wrong order.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        theirs = fit(torch.optim.AdamW, {}, plugins=plugins(), gradient_clip_val=0.1)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.optimizers[0].last_clip.total_norm > 0.1
    assert (ours.optimizers[0].skipped_steps > 0) == scales


def test_lightning_resumes_bfloat16_bit_for_bit(fit, tmp_path):
    options = {"max_norm": fastclip.Percentile(30, 3, 0.1), "master_weights": True}
    run = fastclip.optim.AdamW, options
    fit(*run, max_epochs=1, precision="bf16-true").save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(*run, ckpt_path=tmp_path / "half.ckpt", precision="bf16-true")
    actual, expected = (
        each.optimizers[0].state_dict() for each in (resumed, fit(*run, precision="bf16-true"))
    )
    assert expected["state"][0]["master_weight"].dtype == torch.float32
    assert_same(actual["state"], expected["state"])
    assert actual["param_groups"] == expected["param_groups"]


def test_the_hugging_face_trainer_trains_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers", reason=NEEDS)
    data = [{"x": x, "labels": y} for x, y in zip(*torch.randn(2, 24, 4), strict=True)]

    class Regression(nn.Linear):
        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(super().forward(x), labels)}

    def train(optimizer_class, max_grad_norm, resume=None, **options):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            max_grad_norm=max_grad_norm,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            Regression(4, 4),
            arguments,
            train_dataset=data,
            optimizer_cls_and_kwargs=(optimizer_class, {"lr": 0.1, "eps": 1e-2, **options}),
        )
        trainer.train(resume)
        return trainer.model.state_dict()

    ours = fastclip.optim.AdamW
    torch.testing.assert_close(train(ours, 0, max_norm=0.1), train(torch.optim.AdamW, 0.1))
    limit = fastclip.Percentile(30, 3, 0.1)
    expected = train(ours, 0, max_norm=limit)
    assert_same(train(ours, 0, str(tmp_path / "checkpoint-3"), max_norm=limit), expected)
