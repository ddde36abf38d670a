"""One resumable Stable-Baselines3 run of bench/learning.py: RAT or PPO."""

import csv
import importlib
import math
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

import fastclip
from fastclip.integrations.sb3 import RAT

ALGORITHMS: dict[str, Any] = {"rat": RAT, "ppo": PPO}
ENVS, ROLLOUT = 8, 2048  # The default rollout, shared out so that it is quick to collect.
EPISODES = 20  # in a mean return
SAVE_EVERY = 25  # rollouts


class SmallCNN(BaseFeaturesExtractor):  # type: ignore[misc]
    """MinAtar's usual network. Its 10x10 pictures are too small for Stable-Baselines3's."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 128)
        convolution = nn.Conv2d(space.shape[-1], 16, 3)
        linear = nn.Linear(16 * 8 * 8, 128)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), linear, nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.movedim(-1, 1).contiguous())


PIXELS: dict[str, Any] = {"features_extractor_class": SmallCNN, "net_arch": []}
# The default optimizer's arithmetic on our kernels. PPO takes the more steps, and gains the more.
ADAM = {"optimizer_class": fastclip.optim.Adam, "optimizer_kwargs": {"eps": 1e-5}}


def start(algorithm: str, task: str, seed: int, saved: Path, **options: Any) -> Any:
    """The model, which carries its rows and its normaliser so that one file holds the run."""
    pixels = task.startswith("MinAtar/")
    if pixels and task not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = make_vec_env(lambda: gym.make(task), ENVS, seed=seed)
    if saved.exists():
        model = ALGORITHMS[algorithm].load(saved, device="cpu")
        if model.normaliser is not None:
            model.normaliser.set_venv(env)
        model.set_env(model.normaliser or env)
        model.set_random_seed(seed + model.num_timesteps)
        return model
    normaliser = VecNormalize(env) if "mujoco" in str(gym.spec(task).entry_point) else None
    model = ALGORITHMS[algorithm](
        "CnnPolicy" if pixels else "MlpPolicy",
        normaliser or env,
        n_steps=ROLLOUT // ENVS,
        policy_kwargs=ADAM | (PIXELS if pixels else {}) | options.pop("policy_kwargs", {}),
        stats_window_size=EPISODES,
        seed=seed,
        device="cpu",
        **options,
    )
    model.normaliser, model.rows = normaliser, []
    return model


def save(model: Any, out: Path) -> None:
    """progress.csv comes last, so it is never ahead of the model."""
    out.mkdir(parents=True, exist_ok=True)
    partial = out / "partial.zip"
    model.save(partial)
    partial.replace(out / "model.zip")
    with partial.open("w", newline="") as file:
        csv.writer(file).writerows([("step", "mean_return", "cpu_s"), *model.rows])
    partial.replace(out / "progress.csv")


def train(
    algorithm: str, task: str, seed: int, steps: int, out: Path, deadline: float, **options: Any
) -> None:
    """Goes on until ``steps``, or until ``deadline`` on the monotonic clock."""
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    fastclip.patch()  # PPO's clip
    model = start(algorithm, task, seed, out / "model.zip", **options)
    model.set_logger(Logger(None, []))  # Or every call of `learn` would make a folder for its own.
    started = time.process_time() - (model.rows[-1][2] if model.rows else 0)
    while model.num_timesteps < steps:
        model.learn(1, log_interval=None, reset_num_timesteps=False)  # One rollout.
        mean = float(np.mean([episode["r"] for episode in model.ep_info_buffer] or math.nan))
        model.rows.append([model.num_timesteps, mean, time.process_time() - started])
        if time.monotonic() > deadline:
            break
        if len(model.rows) % SAVE_EVERY == 0:
            save(model, out)
    save(model, out)
