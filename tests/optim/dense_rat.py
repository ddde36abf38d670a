"""RAT in float64 with a whole H, one backward pass a sample."""

import copy
import math

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fastclip.optim import RAT
from fastclip.per_sample import jacobian

MEMORIES = ["gradient", "kaczmarz", None]


def published(params, lr=0.05, **options):
    """RAT with its authors' settings, unless others are given."""
    return RAT(params, lr, **{"max_kl": None, "max_norm": 0.5, "memory": "gradient"} | options)


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def minibatch(seed):
    """Inputs, advantages and ratios."""
    generator = torch.Generator().manual_seed(seed)
    inputs, advantages, logs = torch.randn(12, 5, generator=generator).split([3, 1, 1], 1)
    return inputs, advantages[:, 0], (logs[:, 0] / 2).exp()


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def step(model, optimizer, batch, stepper=None):
    inputs, advantages, ratio = batch
    optimizer.zero_grad()
    x = optimizer.backward(jacobian(model, model, inputs), advantages, ratio=ratio)
    (stepper or optimizer).step()
    return x


class DenseRAT:
    def __init__(
        self,
        model,
        memory,
        *,
        damping=0.1,
        decay=0.9,
        max_norm=0.5,
        clip_value=math.inf,
        max_kl=None,
        lr=0.05,
    ):
        self.model = copy.deepcopy(model).cpu().double()
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        self.memory, self.damping, self.decay = memory, damping, decay
        self.max_norm, self.clip_value = max_norm or math.inf, clip_value
        self.max_kl, self.lr = max_kl or math.inf, lr
        self.g = torch.zeros_like(parameters_to_vector(self.weights))

    def solve(self, batch):
        inputs, advantages, ratio = (each.cpu().double() for each in batch)
        rows = [torch.autograd.grad(self.model(row).sum(), self.weights) for row in inputs]
        h, n = torch.stack([parameters_to_vector(row) for row in rows]), len(rows)
        previous = self.g * {"gradient": 1, "kaczmarz": -self.decay, None: 0}[self.memory]
        system = h @ h.T * ratio / n + self.damping * torch.eye(n)
        x = torch.linalg.solve(system, advantages - h @ previous)
        gradient = -h.T @ (ratio * x) / n
        whole = gradient + self.decay * self.g * (self.memory == "kaczmarz")
        return x, gradient, (ratio * (h @ (self.lr * whole)) ** 2).mean() / 2

    def step(self, *batches, extra=0.0):
        """Each batch is a replica's, or None. Returns the norm before the clip, and each x."""
        solved = [self.solve(batch) for batch in batches if batch is not None]
        gradient = sum(each for _, each, _ in solved) / len(batches) + extra
        if self.memory == "kaczmarz":
            gradient += self.decay * self.g
        gradient = gradient.clamp(-self.clip_value, self.clip_value)
        norm = float(gradient.norm())
        self.g = gradient * min(self.max_norm / (norm + 1e-6), 1)
        kl = sum(each for *_, each in solved) / len(batches)
        self.factor = min(math.sqrt(self.max_kl / kl), 1)
        with torch.no_grad():
            moved = parameters_to_vector(self.weights) - self.factor * self.lr * self.g
            vector_to_parameters(moved, self.weights)
        return norm, [x for x, *_ in solved]

    def check(self, model):
        torch.testing.assert_close(flat(model).cpu().double(), flat(self.model), rtol=0, atol=1e-6)
