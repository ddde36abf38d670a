"""The actor, the critic, and the running statistics that normalise their inputs and targets."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from policy import ranks

Inputs = int | tuple[int, ...]  # the size or the shape of an observation


class Moments(nn.Module):
    """The mean and standard deviation of all the rows seen so far."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std

    def update(self, rows: Tensor) -> None:
        variance, mean = ranks.variance_and_mean(rows)
        self.count += len(rows) * ranks.count()
        share = len(rows) * ranks.count() / self.count
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)


class Pixels(Moments):
    """Only scales to [0, 1]. Statistics for each pixel would undo a convolution's symmetry."""

    def __init__(self, brightest: float) -> None:
        super().__init__()
        self.variance.fill_(brightest**2)

    def update(self, rows: Tensor) -> None:
        pass


def moments_for(space: gym.Space[Any]) -> Moments:
    if len(space.shape) > 1 and space.dtype in (np.uint8, np.bool_):
        return Pixels(float(space.high.max()))
    return Moments(*space.shape)


class ChannelsFirst(nn.Module):
    """From (H, W), (H, W, C), (C, H, W), or a stack of frames of one of those."""

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() > 3 and images.shape[-1] < images.shape[-3]:
            images = images.movedim(-1, 1)
        return images.reshape(len(images), -1, *images.shape[-2:])


def trunk(inputs: Inputs, hidden: int) -> nn.Sequential:
    """An MLP for vectors. For images, DQN's three convolutions, or one if they are small."""
    shape = (inputs,) if isinstance(inputs, int) else inputs
    if len(shape) == 1:
        first = nn.Linear(shape[0], hidden)
        return nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
    layers, blank = nn.Sequential(ChannelsFirst()), torch.zeros(1, *shape)
    _, channels, *sides = layers(blank).shape
    large = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    for width, kernel, stride in large if min(sides) >= 36 else [(16, min(3, *sides), 1)]:
        layers.extend([nn.Conv2d(channels, width, kernel, stride), nn.ReLU()])
        channels = width
    return layers.extend([nn.Flatten(), nn.Linear(layers(blank).numel(), hidden), nn.ReLU()])


class Actor(nn.Module):
    """A categorical policy, or a Gaussian one."""

    def __init__(
        self,
        inputs: Inputs,
        hidden: int,
        actions: gym.Space[Any],
        *,
        std: float = 1.0,
        state_std: bool = False,
    ) -> None:
        super().__init__()
        outputs = gym.spaces.flatdim(actions)
        self.trunk, self.head = trunk(inputs, hidden), nn.Linear(hidden, outputs)
        discrete = isinstance(actions, gym.spaces.Discrete)
        self.log_std = None if discrete else nn.Parameter(torch.full((outputs,), std).log())
        self.std_head = None
        if state_std and not discrete:
            self.std_head = nn.Linear(hidden, outputs, bias=False)
            nn.init.zeros_(self.std_head.weight)

    def forward(self, observations: Tensor) -> Distribution:
        return self.from_features(self.trunk(observations))

    def from_features(self, features: Tensor) -> Distribution:
        outputs, log_std = self.head(features), self.log_std
        if log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        if self.std_head is not None:
            log_std = (log_std + self.std_head(features)).clamp(-5, 2)
        normal = Normal(outputs, log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self(observations).log_prob(actions)


class Critic(nn.Module):
    """A value function that is trained on normalised returns (PopArt)."""

    def __init__(self, inputs: Inputs, hidden: int) -> None:
        super().__init__()
        self.trunk, self.head = trunk(inputs, hidden), nn.Linear(hidden, 1)
        self.returns = Moments(1)

    def forward(self, observations: Tensor) -> Tensor:
        """The normalised value."""
        return self.from_features(self.trunk(observations))

    def from_features(self, features: Tensor) -> Tensor:
        return self.head(features).squeeze(-1)

    def value(self, observations: Tensor) -> Tensor:
        return self(observations) * self.returns.std + self.returns.mean

    @torch.no_grad()
    def targets(self, returns: Tensor) -> Tensor:
        """Add ``returns`` to the statistics and normalise them, without changing any value."""
        mean, std = self.returns.mean.clone(), self.returns.std
        self.returns.update(returns.unsqueeze(1))
        self.head.weight.mul_(std / self.returns.std)
        self.head.bias.copy_(self.returns(self.head.bias * std + mean))
        return self.returns(returns)
