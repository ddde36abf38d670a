"""Collecting experience, and estimating its advantages."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from policy.environments import Environments
from policy.networks import Actor, Critic, Moments
from policy.settings import Settings


class Batch(NamedTuple):
    observations: Tensor  # normalised
    actions: Tensor
    log_probs: Tensor  # under the policy that acted
    advantages: Tensor
    targets: Tensor  # of the critic

    def take(self, indices: Tensor) -> "Batch":
        return Batch(*(column[indices] for column in self))


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: float,
    decay: float,
) -> Tensor:
    """Generalised advantage estimates. Every tensor is (time, environments).

    A time limit ends the sum, since the next step belongs to another episode, but only
    termination makes the state that was reached worthless.
    """
    advantages = rewards + gamma * next_values * ~terminated - values
    carry = gamma * decay * ~ended
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


def normalizer(moments: Moments, settings: Settings) -> Callable[[Tensor], Tensor]:
    """It keeps the statistics as they are now."""
    mean, std, bound = moments.mean.clone(), moments.std, settings.max_observation
    return lambda raw: ((raw - mean) / std).clamp_(-bound, bound)


@torch.no_grad()
def collect(
    envs: Environments, actor: Actor, critic: Critic, moments: Moments, settings: Settings
) -> Batch:
    """Play ``settings.horizon`` steps in each environment."""
    normalize = normalizer(moments, settings)
    seen, taken, transitions = [], [], []
    for _ in range(settings.horizon):
        seen.append(torch.tensor(envs.observations, device=settings.device))
        taken.append(actor(normalize(seen[-1])).sample())
        transitions.append(envs.step(taken[-1].cpu().numpy()))
    reached, rewards, terminated, ended = (
        torch.from_numpy(np.stack(column)).to(settings.device)
        for column in zip(*transitions, strict=True)
    )
    raw, actions = torch.cat(seen), torch.cat(taken)
    moments.update(raw)  # for the next rollout: this one is learnt from as it was played
    observations = normalize(raw)
    values = critic.value(observations).view_as(rewards)
    next_values = values.roll(-1, 0)
    fresh = ended.clone()  # where the state reached is not the next one in the rollout
    fresh[-1] = True
    next_values[fresh] = critic.value(normalize(reached[fresh]))
    advantages = gae(
        rewards, values, next_values, terminated, ended, settings.gamma, settings.gae_lambda
    )
    targets = critic.targets((values + advantages).flatten())
    log_probs = actor.log_prob(observations, actions)
    return Batch(observations, actions, log_probs, advantages.flatten(), targets)
