"""examples/train_policy.py: its parts against their definitions, and whole short runs."""

# ruff: noqa: E402

import contextlib
import copy
import csv
import json
import math
import os
import signal
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch

for module in ("gymnasium", "matplotlib", "tqdm"):
    pytest.importorskip(module, reason=f"the example needs {module}: pip install '.[rl]'")

import gymnasium as gym
import numpy as np
import train_policy
from policy import checkpoint, progress
from policy.environments import Environments
from policy.errors import UsageError
from policy.methods import METHODS
from policy.networks import Actor, Critic, Moments
from policy.rollout import Batch, collect
from policy.settings import Settings, parse, published
from policy.trainer import Trainer, next_rate
from torch.nn.utils import parameters_to_vector

import fastclip

SMALL = ["--hidden=16", "--envs=3", "--horizon=24", "--epochs=1", "--minibatches=2"]
CLOCKS = {"update_ms", "update_cpu_ms", "wall_s", "cpu_s"}


class Counter(gym.Env):
    """Observes the number of steps taken, pays 1 a step, and terminates after ``length``."""

    observation_space = gym.spaces.Box(0, 100, (1,))

    def __init__(self, length=math.inf, actions=None):
        self.length, self.action_space = length, actions or gym.spaces.Box(-0.1, 0.1, (2, 2))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return np.full(1, self.count, np.float32), 1.0, self.count >= self.length, False, {}


class Lamp(gym.Env):
    """Pays 1 for naming the half of the picture that is lit. An episode is one step."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape=(6, 6, 3)):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.picture = np.zeros(self.observation_space.shape, np.uint8)
        self.picture.reshape(2, -1)[self.side] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


class Labelled(Lamp):
    def __init__(self):
        self.observation_space = gym.spaces.Dict(picture=Lamp().observation_space)


class Sticky(Counter):
    """Observes the action before the last. As in MinAtar, that outlasts a reset."""

    def __init__(self):
        super().__init__(3, gym.spaces.Discrete(2))
        self.game = types.SimpleNamespace(last_action=0)

    def step(self, action):
        seen, self.game.last_action = np.float32([self.game.last_action]), action
        return seen, *super().step(action)[1:]


gym.register("MinAtar/Sticky-v0", Sticky)
gym.register("Lamp-v0", Lamp)
gym.register("Labelled-v0", Labelled)
gym.register("Free-v0", Counter, kwargs={"actions": gym.spaces.Box(-np.inf, np.inf, (1,))})
gym.register("Lopsided-v0", Counter, kwargs={"actions": gym.spaces.Box(1, 5, (1,))})
gym.register("Truncated-v0", Counter, max_episode_steps=3)
gym.register("Terminated-v0", Counter, kwargs={"length": 3})
gym.register("Both-v0", Counter, max_episode_steps=3, kwargs={"length": 3})
gym.register("Offset-v0", Counter, kwargs={"actions": gym.spaces.Discrete(2, start=5)})
gym.register("Buttons-v0", Counter, kwargs={"actions": gym.spaces.MultiBinary(2)})


@pytest.fixture
def run(monkeypatch):
    """Runs the command line without the plot, which is slow, and returns progress.csv."""
    monkeypatch.setattr(progress, "plot", lambda *_: None)

    def run(out, *arguments):
        train_policy.main([f"--out={out}", *arguments])
        return read(out)

    return run


def read(out):
    with (out / "progress.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("env", "last"), [("Truncated", 13), ("Terminated", 0), ("Both", 0)])
def test_only_a_time_limit_bootstraps_from_the_state_reached(env, last):
    settings = Settings(envs=2, horizon=5, minibatches=1, gamma=0.9, gae_lambda=0.5)
    envs, critic = Environments(f"{env}-v0", 2, 0), Critic(1, 4)
    critic.value = lambda observations: 10 + observations[:, 0]
    batch = collect(envs, Actor(1, 4, envs.action_space), critic, Moments(1), settings)
    d0, d1, d2 = 1 + 0.9 * 11 - 10, 1 + 0.9 * 12 - 11, 1 + 0.9 * last - 12
    expected = [d0 + 0.45 * (d1 + 0.45 * d2), d1 + 0.45 * d2, d2, d0 + 0.45 * d1, d1]
    torch.testing.assert_close(batch.advantages, torch.tensor(expected).repeat_interleave(2))
    assert batch.observations[::2, 0].tolist() == [0, 1, 2, 0, 1]
    assert envs.mean_return == 3


def test_moments_are_those_of_all_rows():
    moments, chunks = Moments(3), [torch.randn(n, 3) * n + n for n in (5, 1, 20)]
    for chunk in chunks:
        moments.update(chunk)
    torch.testing.assert_close(moments.mean, torch.cat(chunks).mean(0))
    torch.testing.assert_close(moments.std, torch.cat(chunks).std(0, correction=0))


def test_popart_normalises_targets_and_keeps_values():
    critic, observations, returns = Critic(3, 8), torch.randn(5, 3), torch.randn(50) * 9 + 20
    values = critic.value(observations)
    targets = critic.targets(returns)
    torch.testing.assert_close(targets, (returns - returns.mean()) / returns.std(correction=0))
    critic.targets(returns * 3)
    torch.testing.assert_close(critic.value(observations), values)


@pytest.mark.parametrize(
    ("normalize", "memory", "entropy"),
    [("advantage", "gradient", 0.0), ("objective", "none", 0.0), ("ratio", "gradient", 0.3)],
)
def test_rat_updates_match_the_textbook(normalize, memory, entropy):
    actor = Actor(3, 6, gym.spaces.Box(-1, 1, (2,)))
    twin = copy.deepcopy(actor).double()
    options = published("rat") | {"normalize": normalize, "memory": memory, "entropy": entropy}
    method = METHODS["rat"](actor, Settings(**options))
    flatten = torch.nn.utils.parameters_to_vector
    previous = torch.zeros_like(flatten(twin.parameters()))
    for _ in range(2):
        states, actions, advantages = torch.randn(16, 3), torch.randn(16, 2), torch.randn(16) + 1
        old = actor.log_prob(states, actions).detach() + 3 * torch.randn(16)
        norm = method.update(Batch(states, actions, old, advantages, advantages))

        log_probs = twin.log_prob(states.double(), actions.double())
        rows = [torch.autograd.grad(p, twin.parameters(), retain_graph=True) for p in log_probs]
        h = torch.stack([flatten(row) for row in rows])
        ratio = (log_probs.detach() - old).exp().clamp(0.1, 10)
        b = advantages.double() - advantages.mean()
        b /= {
            "advantage": b.square().mean().sqrt(),
            "objective": (ratio * b).square().mean().sqrt(),
            "ratio": b.square().mean().sqrt() * ratio.mean(),
        }[normalize]
        x = torch.linalg.solve(h @ h.T * ratio / 16 + 0.1 * torch.eye(16), b - h @ previous)
        gradient = -h.T @ (ratio * x) / 16
        gradient[:2] -= entropy  # the log-std comes first, and is all that entropy depends on
        assert norm == pytest.approx(float(gradient.norm()), rel=1e-4)
        gradient *= min(0.5 / gradient.norm(), 1)
        previous = gradient * (memory == "gradient")
        weights = flatten(twin.parameters()) - 0.05 * gradient
        torch.nn.utils.vector_to_parameters(weights, twin.parameters())
        torch.testing.assert_close(flatten(actor.parameters()), weights.float())


def test_shared_rat_matches_the_textbook():
    options = published("rat") | {"shared": True, "hidden": 6, "envs": 1, "entropy": 0.3}
    trainer = Trainer(Settings("Pendulum-v1", **options))
    twin = copy.deepcopy(trainer.method.network).double()
    actor, critic = twin
    weights, flatten = list(twin.parameters()), torch.nn.utils.parameters_to_vector
    assert len(weights) == 9  # one trunk
    previous = torch.zeros_like(flatten(weights))
    for seed in range(3):
        states, actions, advantages, returns = torch.randn(16, 6).split([3, 1, 1, 1], 1)
        old = trainer.actor.log_prob(states, actions).detach() + torch.randn(16)
        torch.manual_seed(seed)
        trainer.method.update(Batch(states, actions, old, advantages[:, 0], returns[:, 0]))
        torch.manual_seed(seed)
        noise = torch.randn(16)

        log_probs, v = actor.log_prob(states.double(), actions.double()), critic(states.double())
        both = log_probs - (v - (v + noise).detach()) ** 2
        h = torch.stack([flatten(torch.autograd.grad(p, weights, retain_graph=True)) for p in both])
        ratio = (log_probs - old).exp().clamp(0.1, 10)
        b = advantages.double() - advantages.mean()
        columns = torch.cat([b / b.square().mean().sqrt(), torch.ones(16, 1)], 1)
        system = h @ h.T * ratio.detach() / 16 + 0.1 * torch.eye(16)
        x, u = torch.linalg.solve(system, columns - (h @ previous)[:, None]).T
        loss = (-ratio * x).mean() + (u * (v - returns[:, 0]) ** 2).mean() - 0.3 * actor.log_std[0]
        gradient = flatten(torch.autograd.grad(loss, weights))
        previous = gradient * min(0.5 / gradient.norm(), 1)
        torch.nn.utils.vector_to_parameters(flatten(weights) - 0.05 * previous, weights)
        torch.testing.assert_close(flatten(trainer.method.parameters), flatten(weights).float())


def test_flags_for_the_shared_rate_and_the_authors_settings(tmp_path):
    def settings(*flags):
        return parse([f"--out={tmp_path}", *flags])[0]

    assert (settings().target_kl, settings("--shared").target_kl) == (0.008, 0.01)
    rat = settings("--published", "--shared")
    assert (rat.actions, rat.max_observation, rat.episodes, rat.is_joint) == ("tanh", 5, 100, True)
    assert (rat.lr, rat.max_kl, rat.memory, rat.schedule) == (0.05, math.inf, "gradient", "kl")
    assert (rat.clip, rat.max_norm, rat.damping, rat.entropy) == ("step", 0.5, 0.1, 0)
    assert (rat.gamma, rat.first_std, settings().gamma) == (0.999, 1, 0.99)
    with pytest.raises(UsageError, match="--first-std must be in"):
        settings("--state-std", "--first-std=10")
    kfac = settings("--published", "--algo=kfac", "--lr=0.2")
    assert (kfac.lr, kfac.damping, kfac.momentum) == (0.2, 1e-3, 0.9)
    assert (kfac.clip, kfac.max_lr) == ("gradient", 0.05)
    assert settings("--published", "--algo=fvp").clip == "none"
    assert settings("--published", "--algo=fvp", "--max-norm=1").clip == "step"
    assert settings("--algo=ppo", "--max-lr=0.01").max_lr == 0.01
    for idle in (["--max-lr=0.01", "--schedule=kl"], ["--max-lr=0.5", "--schedule=cosine"]):
        with pytest.raises(UsageError, match=r"--max-lr (goes|must)"):
            settings(*idle)
    assert (
        METHODS["kfac"](Actor(1, 2, Lamp.action_space), kfac).optimizer.defaults["momentum"] == 0.9
    )


def test_the_defaults_are_the_optimizers_but_for_the_damping():
    actor = Actor(1, 2, Lamp.action_space)
    ours = METHODS["rat"](actor, Settings()).optimizer.defaults
    assert ours | {"max_norm": None} == fastclip.optim.RAT(actor.parameters(), damping=1).defaults
    assert (ours["max_norm"], Settings().schedule) == (math.inf, "constant")


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--algo=ppo --{name}" for name in ("lr=1", "damping=1", "momentum=0", "max-ratio=2")),
        *(f"--algo=diag --{name}" for name in ("max-kl=1", "decay=1", "refresh=1", "memory=none")),
        *(f"--{name}" for name in ("cg-iterations=1", "rescale=l2", "limit=1", "ppo-lr=1")),
        *(f"--{name}" for name in ("ppo-clip=1", "value-loss=adam", "target-kl=1", "min-lr=0")),
        "--algo=fvp --rescale=unit --limit=1",
        "--clip=none --max-norm=1",
        "--anchor=2",
        "--algo=diag --log-std-rate=1",
        "--shared --published --critic-lr=1",
        "--shared --algo=ppo --critic-max-norm=1",
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(tmp_path, flags):
    with pytest.raises(UsageError, match=f"{flags.split()[-1].split('=')[0]} goes only with"):
        parse([f"--out={tmp_path}", *flags.split()])


def test_the_log_std_keeps_its_share_of_a_scheduled_rate():
    trainer = Trainer(Settings("Pendulum-v1", envs=2, hidden=4, steps=256, schedule="cosine"))
    others, log_std = trainer.method.optimizer.param_groups
    assert log_std["params"] == [trainer.actor.log_std]
    assert (others["lr"], log_std["lr"]) == pytest.approx((0.1, 0.02))
    trainer.iterate()
    assert (others["lr"], log_std["lr"]) == pytest.approx((0.05005, 0.01001))


def test_the_anchor_holds_a_narrow_policy_while_the_critic_learns():
    def kl(anchor):
        options = {"shared": True, "envs": 2, "hidden": 32, "epochs": 8, "lr": 0, "anchor": anchor}
        trainer = Trainer(Settings("Pendulum-v1", **options))
        trainer.actor.log_std.data.fill_(-4)
        return trainer.iterate()["kl"]

    assert 0 < kl(1) < kl(0) / 10


def test_an_infinite_setting_is_strict_json(tmp_path):
    progress.write_settings(tmp_path / "settings.json", Settings(max_kl=math.inf))
    text = (tmp_path / "settings.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["max_kl"] == "inf"


def test_an_action_that_sticks_through_a_reset_is_restored():
    envs, resumed = (Environments("MinAtar/Sticky-v0", 1, 0) for _ in range(2))
    for action in (0, 0, 1, 0):
        envs.step(np.array([action]))
    resumed.load_state_dict(envs.state_dict())
    assert resumed.observations.tolist() == envs.observations.tolist() == [[1]]


def test_published_kfac_survives_its_first_rollout(run, tmp_path):
    """At a rate of 0.01, this KL is in the millions."""
    pytest.importorskip("mujoco")
    (row,) = run(tmp_path, "--published", "--algo=kfac", "--steps=1")
    assert float(row["kl"]) < 5


@pytest.mark.parametrize(("actions", "sent"), [("clip", [1, 1.5]), ("tanh", [3, 4.8103])])
def test_actions_are_brought_into_their_bounds(actions, sent):
    envs = Environments("Lopsided-v0", 2, 0, Settings(actions=actions))
    envs.step(np.array([[0.0], [1.5]], np.float32))
    assert np.ravel(envs.actions).tolist() == pytest.approx(sent, abs=1e-4)


def test_observations_are_clamped_and_the_chosen_episodes_are_averaged():
    settings = Settings(envs=1, horizon=21, minibatches=1, max_observation=1.5, episodes=5)
    envs = Environments("Terminated-v0", 1, 0, settings)
    batch = collect(envs, Actor(1, 4, envs.action_space), Critic(1, 4), Moments(1), settings)
    assert (batch.observations.max(), len(envs.finished)) == (1.5, 5)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [((6, 6), 1), ((6, 6, 3), 3), ((4, 6, 6), 4), ((4, 6, 6, 3), 12), ((40, 36, 3), 3)],
)
def test_images_get_a_cnn(shape, channels):
    actor = Actor(shape, 8, Lamp.action_space)
    assert (actor.trunk[1].in_channels, actor(torch.rand(5, *shape)).batch_shape) == (
        channels,
        (5,),
    )


@pytest.mark.parametrize(
    "options", [{}, {"shared": True}, {"algo": "kfac", "max_kl": 0.01}], ids=str
)
def test_pixels_are_scaled_and_learnt_from(options):
    sizes = {"hidden": 8, "envs": 8, "horizon": 8, "epochs": 4, "minibatches": 2}
    trainer = Trainer(Settings("Lamp-v0", **sizes, **options))
    while trainer.step < 3000 and not trainer.iterate()["entropy"] < 0.1:
        pass
    assert trainer.envs.mean_return > 0.8
    assert trainer.moments(torch.tensor([0.0, 255.0])).tolist() == [0, 1]


def test_the_log_std_can_learn_to_depend_on_the_state():
    trainer = Trainer(Settings("Pendulum-v1", hidden=8, envs=2, horizon=16, state_std=True))
    states = torch.randn(5, 3)
    assert trainer.actor(states).stddev.unique().tolist() == [0.5]
    trainer.iterate()
    assert len(trainer.actor(states).stddev.unique()) == 5


@pytest.mark.parametrize("algo", ["diag", "kfac", "ekfac"])
def test_the_clip_takes_the_step_the_plain_gradient_or_nothing(algo):
    actor = Actor(3, 6, gym.spaces.Discrete(2))
    states, actions = torch.randn(16, 3), torch.randint(2, (16,))
    log_probs = actor.log_prob(states, actions)
    batch = Batch(states, actions, log_probs.detach(), torch.randn(16), torch.zeros(16))
    centred = batch.advantages - batch.advantages.mean()
    (log_probs * centred / centred.std(correction=0)).mean().backward()
    plain = fastclip.flat_grads(actor.parameters()).norm()

    def moved(clip):
        settings = Settings(algo=algo, clip=clip, max_norm=0.1, lr=1.0, max_kl=math.inf)
        method, flat = METHODS[algo](copy.deepcopy(actor), settings), parameters_to_vector
        method.update(batch)
        return flat(method.parameters) - flat(actor.parameters())

    whole = moved("none")
    assert 0.1 < plain < whole.norm() / 2
    torch.testing.assert_close(moved("step"), 0.1 * whole / whole.norm())
    torch.testing.assert_close(moved("gradient"), 0.1 * whole / plain)


@pytest.mark.parametrize(
    ("algo", "clip"), [*((algo, "step") for algo in METHODS), ("kfac", "gradient"), ("fvp", "none")]
)
def test_a_nan_batch_is_skipped_and_forgotten(algo, clip):
    actor = Actor(3, 6, gym.spaces.Discrete(2))
    method, kept = METHODS[algo](actor, Settings(algo=algo, clip=clip)), actor.head.weight.clone()
    states, actions = torch.randn(16, 3), torch.randint(2, (16,))
    batch = Batch(states, actions, torch.zeros(16), torch.randn(16), torch.zeros(16))
    assert math.isnan(method.update(batch._replace(observations=states * torch.nan)))
    assert torch.equal(actor.head.weight, kept)
    assert math.isfinite(method.update(batch))


def test_fvp_rescaling_options():
    actor = Actor(3, 6, gym.spaces.Box(-1, 1, (2,)))
    states, actions = torch.randn(16, 3), torch.randn(16, 2)
    batch = Batch(states, actions, actor.log_prob(states, actions).detach(), *torch.randn(2, 16))

    def step(**options):
        actor.zero_grad()
        METHODS["fvp"](actor, Settings(**options)).backward(batch)
        return fastclip.flat_grads(actor.parameters())

    free, unit = step(limit=math.inf), step(rescale="unit")
    q = (free.norm() / unit.norm()) ** 2
    torch.testing.assert_close(step(limit=1e-3), free * 1e-3 / q)
    torch.testing.assert_close(step(rescale="l2", limit=1e-3), free * 1e-3 / (free @ free))


def test_learning_rate_schedules():
    for rate, kl, expected in [
        (0.03, 0.017, 0.02),
        (0.03, 0.015, 0.03),
        (0.03, 0.005, 0.03),
        (0.03, 0.003, 0.045),
        (0.04, 0.003, 0.05),
        (1.2e-4, 1.0, 1e-4),
    ]:
        assert next_rate(rate, 0.05, kl, 0, Settings(schedule="kl")) == pytest.approx(expected)
    assert [
        next_rate(0.04, top, 0, 0, Settings(schedule="kl", max_lr=0.05)) for top in (0.01, 1)
    ] == [0.05, 0.06]
    cosine = Settings(schedule="cosine", steps=16384, max_lr=1)
    rates = [next_rate(1.0, 0.05, 1.0, step, cosine) for step in (0, 8192, 16384)]
    assert rates == pytest.approx([0.05, 0.02505, 1e-4])


@pytest.mark.parametrize(
    ("algo", "shared"), [*((algo, False) for algo in METHODS), ("rat", True), ("ppo", True)]
)
@pytest.mark.slow
def test_every_method_learns_cartpole(algo, shared):
    sizes = {"hidden": 32, "envs": 8, "horizon": 64, "epochs": 2, "minibatches": 4}
    trainer = Trainer(Settings(env="CartPole-v1", algo=algo, shared=shared, ppo_lr=3e-3, **sizes))
    while trainer.step < 20_000 and not trainer.envs.mean_return > 100:  # a random policy gets 22
        trainer.iterate()
    assert trainer.envs.mean_return > 100


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        *((algo, "Pendulum-v1") for algo in METHODS),
        ("rat", "CartPole-v1"),
        ("rat", "FrozenLake-v1"),  # random moves, and observations that are not vectors
        ("rat", "Offset-v0"),
        ("rat", "Hopper-v5"),
        ("rat --shared --value-loss=adam --state-std", "Pendulum-v1"),
        ("rat --shared --published", "Pendulum-v1"),
        ("ppo --shared", "Lamp-v0"),
        ("kfac --published", "Pendulum-v1"),
    ],
)
def test_resuming_changes_no_result(run, tmp_path, algo, env):
    if env == "Hopper-v5":
        pytest.importorskip("mujoco", reason="needs MuJoCo: pip install '.[rl]'")
    options = [*SMALL, *f"--algo={algo}".split(), f"--env={env}"]
    options += ["--refresh=3"] * ("kfac" in algo)
    whole = run(tmp_path / "whole", *options, "--steps=288")
    run(tmp_path / "parts", *options, "--steps=144")
    with (tmp_path / "parts/progress.csv").open("a") as file:
        file.write("216,written after the checkpoint by a run that was then killed")
    parts = run(tmp_path / "parts", "--resume", "--steps=288")
    assert [row["step"] for row in parts] == ["72", "144", "216", "288"]
    for column in whole[0].keys() - CLOCKS:
        assert [row[column] for row in parts] == [row[column] for row in whole], column
    assert float(parts[2]["cpu_s"]) > float(parts[1]["cpu_s"])
    actors = [checkpoint.load(tmp_path / name)["actor"] for name in ("whole", "parts")]
    torch.testing.assert_close(*actors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["released_run", "released_rat_run"])
def test_a_released_checkpoint_goes_on_as_it_did_then(run, tmp_path, name):
    """Commit 4bdb593 saved both with SMALL: PPO on Pendulum-v1, and RAT on Lamp-v0."""
    saved = torch.load(Path(__file__).with_name(f"{name}.pt"), weights_only=True)
    torch.save(saved["halfway"], tmp_path / checkpoint.NAME)
    run(tmp_path, "--resume", "--steps=144")
    for part, expected in saved["end"].items():
        torch.testing.assert_close(checkpoint.load(tmp_path)[part], expected)


def test_a_checkpoint_of_format_2_goes_on_as_it_did_then(run, tmp_path):
    """Commit 0076a08 saved it with SMALL and these flags, on Pendulum-v1."""
    saved = torch.load(Path(__file__).with_name("format_2_run.pt"), weights_only=True)
    (tmp_path / checkpoint.NAME).write_bytes(saved["file"])
    run(tmp_path, "--resume", "--algo=kfac", "--published", "--steps=144")
    for part, expected in saved["end"].items():
        torch.testing.assert_close(checkpoint.load(tmp_path)[part], expected)


@pytest.mark.parametrize("name", ["rat", "shared"])
def test_a_checkpoint_of_format_3_goes_on_as_it_did_then(run, tmp_path, name):
    """Commit 12139e5 saved both with SMALL, on Pendulum-v1."""
    saved = torch.load(Path(__file__).with_name("format_3_runs.pt"), weights_only=True)[name]
    (tmp_path / checkpoint.NAME).write_bytes(saved["file"])
    for steps in (144, 216):
        run(tmp_path, "--resume", f"--steps={steps}")
    for part, expected in saved["end"].items():
        torch.testing.assert_close(checkpoint.load(tmp_path)[part], expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_finishes_the_rollout_saves_and_plots(tmp_path, monkeypatch, number):
    options, update = [*SMALL, "--env=CartPole-v1", "--steps=216"], Trainer.fit_critic
    signals = [number]

    def interrupted(*arguments):
        while signals:
            signal.raise_signal(signals.pop())
        return update(*arguments)

    monkeypatch.setattr(Trainer, "fit_critic", interrupted)
    with pytest.raises(SystemExit, match="saved at step 72"):
        train_policy.main([*options, f"--out={tmp_path / 'parts'}"])
    assert (tmp_path / "parts/progress.png").exists()
    monkeypatch.setattr(progress, "plot", lambda *_: None)
    train_policy.main(["--resume", f"--out={tmp_path / 'parts'}"])
    train_policy.main([*options, f"--out={tmp_path / 'whole'}"])
    actors = [checkpoint.load(tmp_path / name)["actor"] for name in ("whole", "parts")]
    torch.testing.assert_close(*actors, rtol=0, atol=0)
    signals += [signal.SIGINT] * 2
    with pytest.raises(KeyboardInterrupt):
        train_policy.main([*options, f"--out={tmp_path / 'twice'}"])


@pytest.mark.parametrize(
    "name", ["settings.json", "progress.csv", "checkpoint.pt.partial", "progress.png"]
)
def test_a_failed_write_names_its_file(tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(UsageError, match=f"cannot write .*{name.removesuffix('.partial')}: .+"):
        train_policy.main([*SMALL, "--env=CartPole-v1", "--steps=1", f"--out={tmp_path}"])


def test_a_damaged_checkpoint_is_refused(run, tmp_path):
    run(tmp_path, *SMALL, "--env=CartPole-v1", "--steps=1")
    path, state = tmp_path / checkpoint.NAME, checkpoint.load(tmp_path)
    data, rng = path.read_bytes(), np.random.default_rng(0)
    weights = data.index(state["actor"]["head.weight"].numpy().tobytes())
    folder_bit = data.rindex(b"archive/data/0") - 8, 4  # in that part's entry of the directory
    for at, bit in [(weights, 0), (data.index(b"settings"), 0), folder_bit]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        with pytest.raises(UsageError, match=r"cannot resume.*damaged"):
            run(tmp_path, "--resume")
    for at in rng.integers(len(data), size=60):  # Damage to the padding changes nothing.
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :])
        with contextlib.suppress(ValueError, RuntimeError, OSError, zipfile.BadZipFile):
            torch.testing.assert_close(checkpoint.load(tmp_path)["actor"], state["actor"])
    for key in state.keys() - {"format_version"}:
        checkpoint.save(tmp_path, {name: state[name] for name in state.keys() - {key}})
        with pytest.raises(UsageError, match=f"lacks '{key}'"):
            run(tmp_path, "--resume")

    old = torch.load(Path(__file__).with_name("released_run.pt"), weights_only=True)["halfway"]
    torch.save(old, path)
    data = bytearray(path.read_bytes())
    data[data.index(old["actor"]["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(UsageError, match="damaged"):
        run(tmp_path, "--resume")


def test_settings_tensorboard_and_evaluation(run, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, *SMALL, "--env=Lamp-v0", "--steps=144", "--tensorboard", "--epochs=20")
    rows = run(tmp_path, "--resume", "--steps=720")
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["env"], settings["steps"]) == ("Lamp-v0", 720)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("kl")
    assert [event.step for event in events] == [int(row["step"]) for row in rows]
    assert [event.value for event in events] == pytest.approx([float(row["kl"]) for row in rows])
    kept = (tmp_path / checkpoint.NAME).read_bytes()
    assert run(tmp_path, "--evaluate=20") == rows
    assert "likeliest actions: mean return 1.0," in capsys.readouterr().out
    assert (tmp_path / checkpoint.NAME).read_bytes() == kept


@pytest.mark.slow
def test_two_ranks_train_one_agent(run, tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch.append(f"--log-dir={tmp_path / 'logs'}")
    paths = os.pathsep.join([str(Path(train_policy.__file__).parent), *sys.path])
    result = subprocess.run(
        [*launch, "--local-addr=127.0.0.1", script, tmp_path, *SMALL, "--env=Pendulum-v1"],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": paths},
    )
    assert result.returncode == 0, result.stderr.decode()
    assert [row["step"] for row in read(tmp_path / "rat/whole")] == ["144", "288", "432"]
    with pytest.raises(UsageError, match="--nproc-per-node 2"):
        run(tmp_path / "rat/whole", "--resume")


def test_a_limit_of_zero_freezes_the_actor():
    trainer = Trainer(
        Settings("CartPole-v1", hidden=8, envs=2, horizon=8, clip="step", max_norm=0.0)
    )
    before = copy.deepcopy(trainer.actor.state_dict())
    assert trainer.iterate()["grad_norm"] > 0
    torch.testing.assert_close(trainer.actor.state_dict(), before, rtol=0, atol=0)


def test_mistakes_are_explained_and_lose_nothing(run, tmp_path):
    run(tmp_path / "done", *SMALL, "--env=CartPole-v1", "--steps=1")
    kept = (tmp_path / "done" / checkpoint.NAME).read_bytes()
    for out, arguments, text in [
        ("done", [], "add --resume"),
        ("done", ["--resume", "--algo=ppo"], "has --algo rat"),
        ("new", ["--resume"], "cannot resume"),
        ("new", ["--env=Nothing-v0"], "--env Nothing-v0"),
        ("new", ["--env=Buttons-v0"], "not Box or Discrete"),
        ("new", ["--env=Labelled-v0"], "add --flatten"),
        ("new", ["--env=Free-v0", "--actions=tanh"], "needs bounds"),
        ("new", ["--shared", "--algo=kfac"], "only with --algo rat or ppo"),
        ("new", ["--momentum=0.9"], "--momentum goes only with"),
        ("new", ["--max-kl=0"], "must be positive"),
        ("new", ["--clip=gradient"], "only with --algo diag"),
        ("new", ["--evaluate=1"], "cannot resume or evaluate"),
        ("x" * 999, ["--env=CartPole-v1"], "cannot write"),
        ("wild", [*SMALL, "--env=Pendulum-v1", "--algo=ppo", "--ppo-lr=1e3"], "has diverged"),
        ("new", ["--device=abacus"], "--device abacus"),
        ("new", ["--gamma=2"], r"--gamma must be in \[0, 1\]"),
        ("new", ["--envs=1", "--horizon=4"], "two samples"),
    ]:
        with pytest.raises(UsageError, match=text):
            run(tmp_path / out, *arguments)
    assert (tmp_path / "done" / checkpoint.NAME).read_bytes() == kept
    assert not (tmp_path / "new").exists()


def test_the_command_writes_its_files(tmp_path):
    options = [*SMALL, "--env=CartPole-v1", "--steps=100", f"--out={tmp_path}"]
    result = subprocess.run([sys.executable, train_policy.__file__, *options], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"return=" in result.stderr
    last = read(tmp_path)[-1]
    for column in ("step", "mean_return", "update_ms", "kl", "entropy", "grad_norm"):
        assert float(last[column]) > 0
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert checkpoint.load(tmp_path)["history"][-1]["step"] == 144
