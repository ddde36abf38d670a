"""The policies and batches that are timed."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Normal

DAMPING = 0.1

# name -> (observation shape, actions, samples, hidden units)
SIZES = {
    "tiny": ((17,), 6, 8, 32),
    "17/6": ((17,), 6, 1024, 256),
    "376/17": ((376,), 17, 1024, 256),
    "376/17-large": ((376,), 17, 4096, 256),
    "cnn": ((3, 32, 32), 6, 256, 256),
}


class GaussianHead(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(actions))
        self.validates = True  # as torch does by default, at the cost of three waits for a GPU

    def forward(self, mean: Tensor, actions: Tensor) -> Tensor:
        normal = Normal(mean, self.log_std.exp(), validate_args=self.validates)
        return normal.log_prob(actions).sum(-1)


class Policy(nn.Module):
    """Maps observations and actions to log-probabilities."""

    def __init__(self, observation: tuple[int, ...], actions: int, units: int) -> None:
        super().__init__()
        if len(observation) == 1:
            trunk = [nn.Linear(observation[0], units), nn.ReLU(), nn.Linear(units, units)]
        else:
            trunk = [
                *(nn.Conv2d(observation[0], 16, 3, stride=2, padding=1), nn.ReLU()),
                *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
                *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(32 * 4 * 4, units)),
            ]
        self.mean = nn.Sequential(*trunk, nn.ReLU(), nn.Linear(units, actions))
        self.head = GaussianHead(actions)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.head(self.mean(observations), actions)


@dataclass
class Problem:
    policy: Policy
    observations: Tensor
    actions: Tensor
    advantages: Tensor
    ratio: Tensor
    previous: Tensor


def make_problem(name: str, device: torch.device) -> Problem:
    """The same problem at every call, with a policy of its own."""
    observation, actions, samples, units = SIZES[name]
    torch.manual_seed(0)
    policy = Policy(observation, actions, units)
    observations = torch.randn(samples, *observation)
    with torch.no_grad():
        sampled = policy.mean(observations) + torch.randn(samples, actions)
    ratio = (0.5 * torch.randn(samples)).exp().clamp(0.1, 10)
    previous = torch.randn(sum(p.numel() for p in policy.parameters()))
    previous *= 0.5 / previous.norm()  # the norm that RAT clips its steps to
    tensors = (observations, sampled, torch.randn(samples), ratio, previous)
    return Problem(policy.to(device), *(tensor.to(device) for tensor in tensors))
