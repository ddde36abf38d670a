import pytest
import torch

import fastclip
from tests.clients.comparison import assert_trains_alike


def test_ppo_on_cartpole():
    sb3 = pytest.importorskip("stable_baselines3", reason="needs the `clients` dependency group")

    def train(max_norm):
        agent = sb3.PPO(
            "MlpPolicy",
            "CartPole-v1",
            learning_rate=0.01,
            n_steps=64,
            batch_size=32,
            n_epochs=2,
            max_grad_norm=max_norm,
            # Adam would all but hide the scale of the gradients.
            policy_kwargs={"optimizer_class": torch.optim.SGD},
            seed=0,
            device="cpu",
        )
        return agent.learn(128).policy

    assert_trains_alike(train, 0.5, steps=2 * 2 * 2)


def test_load_with_the_same_policy_kwargs(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3", reason="needs the `clients` dependency group")

    def policy_kwargs():
        options = {"max_norm": fastclip.ZScore(warmup=2), "alpha": 0.99}
        return {"optimizer_class": fastclip.optim.RMSprop, "optimizer_kwargs": options}

    agent = sb3.A2C("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs(), device="cpu")
    agent.learn(20).save(tmp_path / "agent")
    loaded = sb3.A2C.load(tmp_path / "agent", policy_kwargs=policy_kwargs(), device="cpu")
    states = [each.policy.optimizer.state_dict() for each in (loaded, agent)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(*(each["state"] for each in states))
