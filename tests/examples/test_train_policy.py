"""examples/train_policy.py: its parts against their definitions, and whole short runs."""

# ruff: noqa: E402

import copy
import csv
import math
import subprocess
import sys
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
from policy.methods import METHODS
from policy.networks import Actor, Critic, Moments
from policy.rollout import Batch, collect
from policy.settings import Settings, UsageError
from policy.trainer import Trainer, next_rate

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
    ("normalize", "kaczmarz", "entropy"),
    [("advantage", True, 0.0), ("objective", False, 0.0), ("ratio", True, 0.3)],
)
def test_rat_updates_match_the_textbook(normalize, kaczmarz, entropy):
    actor = Actor(3, 6, gym.spaces.Box(-1, 1, (2,)))
    twin = copy.deepcopy(actor).double()
    method = METHODS["rat"](
        actor, Settings(normalize=normalize, kaczmarz=kaczmarz, entropy=entropy)
    )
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
        previous = gradient * kaczmarz
        weights = flatten(twin.parameters()) - 0.05 * gradient
        torch.nn.utils.vector_to_parameters(weights, twin.parameters())
        torch.testing.assert_close(flatten(actor.parameters()), weights.float())


@pytest.mark.parametrize("algo", METHODS)
def test_a_nan_batch_is_skipped_and_forgotten(algo):
    actor = Actor(3, 6, gym.spaces.Discrete(2))
    method, kept = METHODS[algo](actor, Settings(algo=algo)), actor.head.weight.clone()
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
        assert next_rate(rate, 0.05, kl, 0, Settings()) == pytest.approx(expected)
    cosine = Settings(schedule="cosine", steps=16384)
    rates = [next_rate(1.0, 0.05, 1.0, step, cosine) for step in (0, 8192, 16384)]
    assert rates == pytest.approx([0.05, 0.02505, 1e-4])


@pytest.mark.parametrize("algo", METHODS)
def test_every_method_learns_cartpole(algo):
    sizes = {"hidden": 32, "envs": 8, "horizon": 64, "epochs": 2, "minibatches": 4}
    trainer = Trainer(Settings(env="CartPole-v1", algo=algo, ppo_lr=3e-3, **sizes))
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
    ],
)
def test_resuming_changes_no_result(run, tmp_path, algo, env):
    if env == "Hopper-v5":
        pytest.importorskip("mujoco", reason="needs MuJoCo: pip install '.[rl]'")
    options = [*SMALL, f"--algo={algo}", f"--env={env}", "--refresh=3"]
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


def test_a_released_checkpoint_goes_on_as_it_did_then(run, tmp_path):
    """Commit 4bdb593 saved both, with SMALL, --algo=ppo and --env=Pendulum-v1."""
    saved = torch.load(Path(__file__).with_name("released_run.pt"), weights_only=True)
    torch.save(saved["halfway"], tmp_path / checkpoint.NAME)
    run(tmp_path, "--resume", "--steps=144")
    for name, expected in saved["end"].items():
        torch.testing.assert_close(checkpoint.load(tmp_path)[name], expected)


def test_a_limit_of_zero_freezes_the_actor():
    trainer = Trainer(Settings(env="CartPole-v1", hidden=8, envs=2, horizon=8, max_norm=0.0))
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
        ("new", ["--device=abacus"], "--device abacus"),
        ("new", ["--gamma=2"], r"--gamma must be in \[0, 1\]"),
        ("new", ["--envs=1", "--horizon=4"], "two samples"),
    ]:
        with pytest.raises(UsageError, match=text):
            run(tmp_path / out, *arguments)
    assert (tmp_path / "done" / checkpoint.NAME).read_bytes() == kept
    assert not (tmp_path / "new").exists()


def test_the_command_writes_its_three_files(tmp_path):
    options = [*SMALL, "--env=CartPole-v1", "--steps=100", f"--out={tmp_path}"]
    result = subprocess.run([sys.executable, train_policy.__file__, *options], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"return=" in result.stderr
    last = read(tmp_path)[-1]
    for column in ("step", "mean_return", "update_ms", "kl", "entropy", "grad_norm"):
        assert float(last[column]) > 0
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert checkpoint.load(tmp_path)["history"][-1]["step"] == 144
