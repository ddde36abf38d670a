"""fastclip.integrations.sb3.RAT, through Stable-Baselines3's own helpers."""

import copy
import math

import pytest
import torch

pytest.importorskip("stable_baselines3", reason="needs the `sb3` extra")

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, IdentityEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.distributions import Distribution, Normal
from torch.nn.utils import parameters_to_vector

from fastclip.integrations.sb3 import RAT

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "vf_epochs": 1, "seed": 0, "device": "cpu"}
ACTIONS = [
    spaces.Box(-1, 1, (2,)),
    spaces.Box(-1, 1, (2, 2)),
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
]


class Noise(gym.Env):
    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, actions=ACTIONS[0], scale=1.0):
        self.action_space, self.scale = actions, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], self.scale * self.np_random.normal(), False, False, {}


def small(env, policy="MlpPolicy", **options):
    return RAT(policy, env, **{"policy_kwargs": {"net_arch": [4]}} | SMALL | options)


def flat(parameters):
    return parameters_to_vector(parameters).detach()


def bonus_of(model, batch):
    """What an update solves for when the advantages are zero."""
    seen = []
    model.actor_optimizer.backward = lambda _, advantages, **__: seen.append(advantages)
    model._update_actor(batch._replace(advantages=torch.zeros(16)))
    return seen[0]


@pytest.mark.parametrize(
    ("actions", "use_sde"), [*((each, False) for each in ACTIONS), (ACTIONS[0], True)], ids=str
)
def test_an_update_is_the_natural_gradient_in_its_trust_region(actions, use_sde):
    options = {"learning_rate": 1.0, "max_kl": 1e-4, "damping": 0.2, "ent_coef": 0.3}
    model = small(Noise(actions), use_sde=use_sde, **options)
    twin = small(Noise(actions), use_sde=use_sde).policy
    batch = next(model.learn(16).rollout_buffer.get())
    taken = batch.actions.flatten() if isinstance(actions, spaces.Discrete) else batch.actions
    log_probs, weights = twin.evaluate_actions(batch.observations, taken)[1], [*twin.parameters()]
    rows = [
        torch.autograd.grad(p, weights, retain_graph=True, materialize_grads=True)
        for p in log_probs
    ]
    h, log_probs = torch.stack([flat(row) for row in rows]).double(), log_probs.detach()
    a = (batch.advantages - batch.advantages.mean()) / batch.advantages.std(correction=0)
    a = (a - 0.3 * (log_probs - log_probs.mean())).double()
    step = torch.linalg.solve(h.T @ h / 16 + 0.2 * torch.eye(h.shape[1]), h.T @ a / 16)
    if hasattr(twin, "log_std"):  # It is the first parameter.
        step[: twin.log_std.numel()] *= model.log_std_rate
    step *= math.sqrt(2e-4 / (h @ step).square().mean())
    moved = (flat(model.policy.parameters()) - flat(weights)).double()
    is_critic = torch.cat(
        [torch.full((p.numel(),), "value_net" in n) for n, p in twin.named_parameters()]
    )
    torch.testing.assert_close(moved[~is_critic], step[~is_critic], rtol=1e-3, atol=1e-6)
    assert moved[is_critic].all()
    assert actions.contains(model.predict(np.zeros(3, np.float32))[0].astype(actions.dtype))


@pytest.mark.parametrize("actions", ACTIONS[2:], ids=str)
@pytest.mark.parametrize("is_below", [False, True])
def test_the_surest_states_get_a_bonus_while_the_mean_entropy_is_low(actions, is_below):
    model = small(Noise(actions), policy_kwargs={"net_arch": [4], "ortho_init": False})
    batch = next(model.learn(16).rollout_buffer.get())
    taken = batch.actions.flatten() if isinstance(actions, spaces.Discrete) else batch.actions
    with torch.no_grad():
        _, log_probs, entropy = model.policy.evaluate_actions(batch.observations, taken)
    model.min_entropy = float(entropy.mean()) + (1e-4 if is_below else -1e-4)
    is_sure = entropy < model.min_entropy
    assert 0 < is_sure.sum() < 16
    torch.testing.assert_close(
        bonus_of(model, batch), 0.2 * is_below * is_sure * (-log_probs - entropy)
    )


@pytest.mark.parametrize("coef", [0, 0.7])
def test_the_penalty_is_the_noise_times_how_far_the_mean_is_out(coef):
    model = small(Noise(), bound_coef=coef)
    batch = next(model.learn(16).rollout_buffer.get())
    model.policy.action_net.bias.data.copy_(torch.tensor([-3.0, 0.0]))
    with torch.no_grad():
        normal = model.policy.get_distribution(batch.observations).distribution
    outwards = (normal.mean + 1) * (batch.actions - normal.mean) / normal.variance
    torch.testing.assert_close(bonus_of(model, batch), -coef * outwards[:, 0])


def altered(change):
    class Policy(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            change(self)

    return {"policy": Policy}


def make_log_std_a_buffer(policy):
    del policy.log_std
    policy.register_buffer("log_std", torch.zeros(2))


SQUASHED = altered(lambda policy: setattr(policy, "_squash_output", True))


@pytest.mark.parametrize(
    ("bounds", "options", "std"),
    [
        ((-1, 1), {}, 0.5),
        ((np.float32([-0.4, 0]), np.float32([0.1, 30])), {}, [0.2, 1.0]),
        ((np.float32([0, 0]), np.float32([0, 1])), {}, [1.0, 0.5]),
        ((-1, 1), {"use_sde": True}, 1.0),
        ((-1, 1), {"policy_kwargs": {"log_std_init": 0.0}}, 1.0),
        ((-1, 1), altered(lambda policy: policy.log_std.data.fill_(-1)), math.exp(-1)),
        ((-1, 1), altered(lambda policy: policy.log_std.requires_grad_(False)), 1.0),
        ((-1, 1), SQUASHED, 1.0),
        ((-1, 1), altered(lambda p: setattr(p, "log_std", nn.Parameter(torch.zeros(1)))), 1.0),
        ((-1, 1), altered(make_log_std_a_buffer), 1.0),
    ],
)
def test_the_first_deviation_fits_the_bounds_unless_one_is_chosen(bounds, options, std):
    stds = small(Noise(spaces.Box(*bounds, (2,))), **options).policy.log_std.detach().exp()
    torch.testing.assert_close(stds, torch.tensor(std).expand_as(stds))


def test_a_distribution_with_no_entropy_needs_no_least_one(monkeypatch):
    monkeypatch.setattr(CategoricalDistribution, "entropy", lambda _: None)
    with pytest.raises(ValueError, match="min_entropy=0"):
        small(Noise(ACTIONS[2]))
    model = small(Noise(ACTIONS[2]), min_entropy=0)
    before = flat(model.policy.action_net.parameters())
    assert not torch.equal(flat(model.learn(16).policy.action_net.parameters()), before)


def test_a_distribution_with_no_variance_trains_without_the_penalty(monkeypatch):
    monkeypatch.setattr(Normal, "variance", Distribution.variance)
    with pytest.raises(ValueError, match="bound_coef=0"):
        small(Noise())
    for options in ({"bound_coef": 0}, SQUASHED):
        model = small(Noise(), **options)
        before = flat(model.policy.action_net.parameters())
        assert not torch.equal(flat(model.learn(16).policy.action_net.parameters()), before)


def test_a_mean_that_is_out_of_bounds_comes_back():
    model = small(Noise(), n_steps=256, batch_size=64, n_epochs=4, max_kl=None)
    bias = model.policy.action_net.bias.data
    bias.copy_(torch.tensor([5.0, -5.0]))
    means = model.learn(512).policy.get_distribution(torch.zeros(1, 3)).mode()
    assert means.abs().max() < 3.5


@pytest.mark.parametrize(
    ("policy", "env", "shared"),
    [
        ("MlpPolicy", IdentityEnv(3), False),
        ("MlpPolicy", IdentityEnv(space=spaces.MultiDiscrete([2, 3])), False),
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36), False),
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36), True),
        ("MultiInputPolicy", SimpleMultiObsEnv(), False),
    ],
)
def test_each_policy_trains_every_parameter(policy, env, shared):
    given = {"net_arch": [4], "ortho_init": False} | (
        {"share_features_extractor": True} if shared else {}
    )
    model = small(env, policy, policy_kwargs=given)
    before = copy.deepcopy(model.policy.state_dict())
    after = model.learn(16).policy.state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert model.policy.share_features_extractor == shared


def test_a_loaded_model_goes_on_as_the_saved_one_does(tmp_path):
    model = small(Noise(), learning_rate=lambda left: 0.01 + left, max_kl=0.01, decay=0.5).learn(32)
    model.save(tmp_path / "model")
    loaded = RAT.load(tmp_path / "model", Noise(), "cpu", policy_kwargs={"net_arch": [4]})
    for each in (model, loaded):
        each.set_random_seed(1)
        each.learn(32)
    torch.testing.assert_close(
        loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0
    )
    assert model.actor_optimizer.param_groups[0]["lr"] == 0.01

    model.set_parameters(tmp_path / "model", device="cpu")
    saved = RAT.load(tmp_path / "model", device="cpu").policy.state_dict()
    torch.testing.assert_close(model.policy.state_dict(), saved, rtol=0, atol=0)
    assert RAT.load(tmp_path / "model").predict(np.zeros(3, np.float32))[0].shape == (2,)
    changed = RAT.load(tmp_path / "model", make_vec_env(Noise, 2), max_kl=None, memory=None).learn(
        32
    )
    assert (changed.actor_optimizer.max_kl, changed.actor_optimizer.memory) == (None, None)


@pytest.mark.parametrize(
    ("other", "policy", "env"),
    [
        (A2C, "MlpPolicy", Noise()),
        (PPO, "CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36)),
    ],
)
def test_another_algorithms_file_is_refused_but_its_weights_fit(other, policy, env, tmp_path):
    source = other(policy, env, n_steps=64, policy_kwargs={"net_arch": [4]}, seed=1, device="cpu")
    source.save(path := tmp_path / "other")
    model = small(env, policy)
    before = flat(model.policy.parameters())
    for load in (RAT.load, model.set_parameters):
        with pytest.raises(ValueError, match="another algorithm"):
            load(path, device="cpu")
    assert torch.equal(flat(model.policy.parameters()), before)
    model.policy.load_state_dict(other.load(path, device="cpu").policy.state_dict())
    seen = source.policy.obs_to_tensor(env.reset(seed=0)[0])[0]
    ours, theirs = (each.policy(seen, deterministic=True) for each in (model, source))
    torch.testing.assert_close(ours, theirs)


def test_vec_normalize_a_callback_and_the_logger(tmp_path):
    env, other = (VecNormalize(make_vec_env("Pendulum-v1", count)) for count in (3, 1))
    callback = EvalCallback(other, n_eval_episodes=1, eval_freq=22, best_model_save_path=tmp_path)
    model = small(env, n_steps=11, tensorboard_log=str(tmp_path)).learn(66, callback)
    assert callback.best_mean_reward > -math.inf
    assert RAT.load(tmp_path / "best_model", env).num_timesteps == 66
    logs = model.logger.name_to_value
    assert all(map(math.isfinite, logs.values()))
    assert min(logs[f"train/{name}"] for name in ("approx_kl", "value_loss", "std")) > 0
    assert (logs["train/n_updates"], logs["train/skipped_steps"]) == (2, 0)
    assert (tmp_path / "RAT_1").exists()


def test_a_policy_that_is_saved_alone_keeps_its_two_extractors(tmp_path):
    policy = small(FakeImageEnv(screen_height=36, screen_width=36), "CnnPolicy").policy
    policy.save(tmp_path / "policy")
    loaded = type(policy).load(tmp_path / "policy", "cpu")
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("n_steps", "sizes"), [(34, [16, 16]), (5, [5])])
def test_no_step_is_judged_on_a_few_samples_that_are_left_over(n_steps, sizes, monkeypatch):
    model, seen = small(Noise(), n_steps=n_steps), []
    monkeypatch.setattr(
        model.actor_optimizer, "backward", lambda jac, *_, **__: seen.append(jac.shape[0])
    )
    model.learn(n_steps)
    assert seen == sizes


def test_the_critic_keeps_pace_with_large_rewards():
    def moved(scale):
        model = small(Noise(scale=scale), gamma=0.0)
        before = flat(model.policy.value_net.parameters())
        return (flat(model.learn(16).policy.value_net.parameters()) - before).abs().max()

    assert float(moved(1000.0) / moved(1.0)) == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize("max_kl", [1e-4, None])
def test_a_rollout_that_is_not_finite_changes_no_weight(max_kl):
    model = small(Noise(scale=math.nan), max_kl=max_kl)
    before = flat(model.policy.parameters())
    assert torch.equal(flat(model.learn(16).policy.parameters()), before)
    assert model.logger.name_to_value["train/skipped_steps"] == 1


class Normalised(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = nn.BatchNorm1d(3)


class OwnLikelihood(ActorCriticPolicy):
    """Its `get_distribution` is not the policy that PPO would train."""

    def evaluate_actions(self, observations, actions):
        return super().evaluate_actions(observations + 1, actions)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"policy_kwargs": {"features_extractor_class": Normalised}}, "batch norm"),
        ({"policy": OwnLikelihood}, "get_distribution"),
        *(({name: 0}, name) for name in ("n_steps", "n_epochs", "vf_epochs", "vf_batch_size")),
        *(({name: 1}, name) for name in ("n_steps", "batch_size")),
        *(({name: 0}, name) for name in ("max_kl", "damping", "max_grad_norm")),
        *(({"vf_learning_rate": rate}, "vf_learning_rate") for rate in (-1, math.inf)),
        *(({name: -1}, name) for name in ("log_std_rate", "min_entropy", "bound_coef")),
        *(({name: None}, name) for name in ("max_grad_norm", "min_entropy")),
        ({"memory": "none"}, "memory"),
        *(({name: 0.2}, name) for name in ("clip_range", "target_kl", "vf_coef")),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused_at_construction(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        small(Noise(), **options)


@pytest.mark.parametrize("name", ["log_std_rate", "n_steps"])
def test_a_bad_setting_that_is_assigned_later_is_refused(name):
    model = small(Noise())
    setattr(model, name, -1)
    with pytest.raises(ValueError, match=name):
        model.learn(16)


@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", 1e-4), ("gamma", 0.5), ("gae_lambda", 0.5), ("n_steps", 8), ("n_steps", 32)],
)
def test_an_assigned_setting_trains_as_a_given_one_does(name, value):
    given = small(Noise(), **{name: value}).learn(32)
    assigned = small(Noise())
    setattr(assigned, name, value)
    assert torch.equal(*(flat(each.policy.parameters()) for each in (assigned.learn(32), given)))


def test_a_rate_of_zero_holds_its_parameters():
    model = small(Noise(), log_std_rate=0, vf_learning_rate=0)
    before = copy.deepcopy(model.policy.state_dict())
    after = model.learn(16).policy.state_dict()
    held = {name for name in before if torch.equal(before[name], after[name])}
    assert held == {name for name in before if name == "log_std" or "value_net" in name}


def test_a_linear_schedule_ends_at_zero_when_the_last_rollout_overshoots():
    model = small(Noise(), learning_rate=lambda left: 0.1 * left)
    before = flat(model.policy.action_net.parameters())
    assert torch.equal(flat(model.learn(10).policy.action_net.parameters()), before)


def test_it_learns_cartpole():
    model = RAT("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, seed=0, device="cpu")
    returns, _ = evaluate_policy(model.learn(4096), model.get_env(), 8)
    assert returns > 100  # A random policy gets 22.
