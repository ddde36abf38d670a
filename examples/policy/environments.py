"""Several copies of a Gymnasium task, stepped together."""

import collections
import functools
import importlib.util
import logging
import math
import statistics
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from policy import ranks
from policy.errors import UsageError
from policy.settings import Settings

DEFAULTS = Settings()


class Transition(NamedTuple):
    reached: NDArray[np.float32]  # the observation after the action, before any reset
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]  # the task ended: nothing follows
    ended: NDArray[np.bool_]  # terminated, or cut short by a time limit


def make(name: str, settings: Settings) -> gym.Env[Any, Any]:
    """The task, with observations that are vectors or images."""
    try:
        if name.startswith("MinAtar/") and name not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        env = gym.make(name, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"--env {name}: {error}") from None
    actions, space = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Box | gym.spaces.Discrete):
        raise UsageError(f"--env {name} has actions {actions}, not Box or Discrete")
    is_unbounded = isinstance(actions, gym.spaces.Box) and not actions.is_bounded()
    if is_unbounded and settings.actions == "tanh":
        raise UsageError(f"--actions tanh needs bounds, which the actions of {name} lack")
    if isinstance(space, gym.spaces.Box) and len(space.shape) == 1:
        return env
    if not settings.flatten:
        if is_image(space):
            return env
        parts = space.values() if isinstance(space, gym.spaces.Dict) else ()
        if any(map(is_image, space if isinstance(space, gym.spaces.Tuple) else parts)):
            raise UsageError(f"--env {name} has images among other observations: add --flatten")
    return gym.wrappers.FlattenObservation(env)


def is_image(space: gym.Space[Any]) -> bool:
    if not isinstance(space, gym.spaces.Box):
        return False
    return len(space.shape) > 2 or (len(space.shape) == 2 and space.dtype in (np.uint8, np.bool_))


@functools.cache
def _log_once(message: str) -> None:
    """Not `warnings.warn`, which may raise, and an exception inside MuJoCo ends the process."""
    logging.getLogger("mujoco").warning(message)


class Environments:
    """A plain loop, which unlike Gymnasium's vector classes spends no time merging `info` dicts.

    Simulators cannot be saved in general. So every episode starts from a seed of its own and
    its actions are kept: playing them again restores any deterministic task exactly. MinAtar
    sometimes repeats its last action, even the one from before a reset, so that is kept too.
    """

    def __init__(self, name: str, count: int, seed: int, settings: Settings = DEFAULTS) -> None:
        if importlib.util.find_spec("mujoco"):
            # MuJoCo would print each warning once a copy, and log it to the working directory.
            importlib.import_module("mujoco").set_mju_user_warning(_log_once)
        self.squashes = settings.actions == "tanh"
        self.envs = [make(name, settings) for _ in range(count)]
        self.action_space = self.envs[0].action_space
        self.observation_space = self.envs[0].observation_space
        self.observations = np.zeros((count, *self.observation_space.shape), np.float32)
        self.rng = np.random.default_rng([seed, ranks.rank()])
        self.games = [env.unwrapped.game for env in self.envs if name.startswith("MinAtar/")]
        self.seeds, self.sticky_actions = [0] * count, [0] * count
        self.actions: list[list[Any]] = [[] for _ in range(count)]
        self.returns = [0.0] * count
        self.finished: collections.deque[float] = collections.deque(
            maxlen=settings.episodes or count
        )
        for i in range(count):
            self.reset(i)

    @property
    def mean_return(self) -> float:
        """Over the latest episodes of every rank; NaN before the first."""
        returns = [each for finished in ranks.gather(self.finished) for each in finished]
        return statistics.fmean(returns) if returns else math.nan

    def reset(self, i: int, seed: int | None = None) -> None:
        self.seeds[i] = int(self.rng.integers(2**31)) if seed is None else seed
        self.actions[i], self.returns[i] = [], 0.0
        if self.games:
            self.sticky_actions[i] = int(self.games[i].last_action)
        self.observations[i], _ = self.envs[i].reset(seed=self.seeds[i])

    def step(self, actions: NDArray[Any]) -> Transition:
        """Take one action in each copy, and reset those whose episode ends."""
        if isinstance(space := self.action_space, gym.spaces.Box):
            actions = actions.reshape(-1, *space.shape)
            if self.squashes:
                actions = space.low + (space.high - space.low) * (1 + np.tanh(actions)) / 2
            actions = actions.clip(space.low, space.high).astype(space.dtype)
        elif isinstance(space, gym.spaces.Discrete):
            actions = actions + space.start
        reached, reward, terminated, truncated = zip(
            *map(self.play, range(len(self.envs)), actions), strict=True
        )
        self.observations = np.array(reached, np.float32)
        ended = np.logical_or(terminated, truncated)
        transition = Transition(
            self.observations.copy(),
            np.array(reward, np.float32),
            np.array(terminated, bool),
            ended,
        )
        for i in np.flatnonzero(ended).tolist():
            self.finished.append(self.returns[i])
            self.reset(i)
        return transition

    def play(self, i: int, action: Any) -> tuple[Any, float, bool, bool]:
        observation, reward, terminated, truncated, _ = self.envs[i].step(action)
        self.actions[i].append(action)
        self.returns[i] += float(reward)
        return observation, float(reward), terminated, truncated

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self.rng.bit_generator.state,
            "seeds": list(self.seeds),
            "sticky_actions": list(self.sticky_actions),
            "actions": [torch.from_numpy(np.array(actions)) for actions in self.actions],
            "finished": list(self.finished),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.finished.extend(state["finished"])
        for i, game in enumerate(self.games):
            game.last_action = state["sticky_actions"][i]
        for i, (seed, actions) in enumerate(zip(state["seeds"], state["actions"], strict=True)):
            self.reset(i, seed)
            for action in actions.numpy():
                self.observations[i], _, terminated, truncated = self.play(i, action)
                if terminated or truncated:  # the task is not deterministic after all
                    self.reset(i)
                    break
