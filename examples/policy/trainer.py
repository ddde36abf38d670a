"""The training loop: collect a rollout, update the actor and the critic, adapt the rate."""

import dataclasses
import math
import statistics
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import kl_divergence
from torch.nn.functional import mse_loss

import fastclip
from policy import ranks
from policy.environments import Environments
from policy.errors import UsageError
from policy.methods import METHODS, limit
from policy.networks import Actor, Critic, moments_for
from policy.rollout import Batch, collect
from policy.settings import Settings

PARTS = ("envs", "moments", "actor", "critic", "method", "critic_optimizer")
OWN_PARTS = ("envs", "method")  # which differ from rank to rank


def next_rate(rate: float, highest: float, kl: float, step: int, settings: Settings) -> float:
    """The actor's learning rate, after a rollout whose updates moved the policy by ``kl``."""
    lowest = min(settings.min_lr, highest)
    if settings.schedule == "cosine":
        done = step / settings.total_steps
        return lowest + (highest - lowest) * (1 + math.cos(math.pi * done)) / 2
    if settings.schedule == "kl" and kl > 2 * settings.target_kl:
        return max(rate / 1.5, lowest)
    if settings.schedule == "kl" and kl < settings.target_kl / 2:
        return min(rate * 1.5, max(highest, settings.max_lr))
    return rate


class Trainer:
    def __init__(self, settings: Settings) -> None:
        # Both clocks count the setup. CPU time is not disturbed by other work on the machine.
        self.wall_start, self.cpu_start = time.perf_counter(), time.process_time()
        try:
            torch.zeros(1, device=settings.device).item()
        except (AssertionError, ImportError, RuntimeError) as error:
            raise UsageError(f"--device {settings.device}: {error}") from None
        if settings.threads:
            torch.set_num_threads(settings.threads)
        torch.manual_seed(settings.seed)
        self.settings = settings
        self.envs = Environments(settings.env, settings.envs, settings.seed, settings)
        space, device, hidden = self.envs.observation_space, settings.device, settings.hidden
        self.moments = moments_for(space).to(device)
        actions, std = self.envs.action_space, settings.first_std
        self.actor = Actor(space.shape, hidden, actions, std=std, state_std=settings.state_std)
        self.actor, self.critic = self.actor.to(device), Critic(space.shape, hidden).to(device)
        if settings.shared:
            self.critic.trunk = self.actor.trunk
        joint = self.critic if settings.is_joint else None  # Its own optimizer then stays idle.
        self.method = METHODS[settings.algo](self.actor, settings, joint)
        self.critic_optimizer = fastclip.optim.Adam(
            self.critic.parameters(), settings.critic_lr, max_norm=limit(settings.critic_max_norm)
        )
        self.history: list[dict[str, float]] = []

    @property
    def step(self) -> int:
        return len(self.history) * self.settings.rollout_steps

    def iterate(self) -> dict[str, float]:
        """Learn from one rollout, and return its row of progress.csv."""
        settings, optimizer = self.settings, self.method.optimizer
        # A seed a rollout spares the checkpoint the generators of every device.
        rng = np.random.default_rng([settings.seed, self.step, ranks.rank()])
        torch.manual_seed(rng.integers(2**63))
        batch = collect(self.envs, self.actor, self.critic, self.moments, settings)
        draws = [
            indices
            for _ in range(settings.epochs)
            for indices in torch.randperm(settings.batch_size).tensor_split(settings.minibatches)
        ]
        with torch.no_grad():
            before = self.actor(batch.observations)

        wall, cpu = time.perf_counter(), time.process_time()
        norms = [self.method.update(batch.take(indices)) for indices in draws]
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        losses = [] if settings.is_joint else self.fit_critic(batch, draws)

        with torch.no_grad():
            after = self.actor(batch.observations)
            losses = losses or [mse_loss(self.critic(batch.observations), batch.targets)]
            measures = kl_divergence(before, after), after.entropy(), torch.stack(losses)
            kl, entropy, loss = ranks.mean(torch.stack([each.mean() for each in measures])).tolist()
        if not (math.isfinite(kl) and any(map(math.isfinite, norms))):
            raise UsageError(f"training has diverged after step {self.step:,}; try a lower rate")
        group, *log_stds = optimizer.param_groups
        row = {
            "step": self.step + settings.rollout_steps,
            "mean_return": self.envs.mean_return,
            "update_ms": 1000 * wall / len(norms),
            "kl": kl,
            "entropy": entropy,
            "grad_norm": statistics.fmean(norms),
            "lr": group["lr"],
            "value_loss": loss,
            "update_cpu_ms": 1000 * cpu / len(norms),
            "wall_s": time.perf_counter() - self.wall_start,
            "cpu_s": time.process_time() - self.cpu_start,
        }
        self.history.append(row)
        group["lr"] = next_rate(group["lr"], optimizer.defaults["lr"], kl, self.step, settings)
        for each in log_stds:
            each["lr"] = group["lr"] * settings.log_std_rate
        return row

    def fit_critic(self, batch: Batch, draws: list[Tensor]) -> list[Tensor]:
        """A step for each draw of samples. It returns their squared errors.

        On a shared trunk these steps would also move the policy, outside RAT's trust region. So
        the loss then has the KL divergence from the policy that the actor's updates left.
        """
        settings, actor, critic, errors = self.settings, self.actor, self.critic, []
        anchored = settings.shared and settings.anchor
        with torch.no_grad():
            before = actor.trunk(batch.observations) if anchored else None
        for indices in draws:
            features = critic.trunk(batch.observations[indices])
            loss = mse_loss(critic.from_features(features), batch.targets[indices])
            errors.append(loss.detach())
            if before is not None:
                kl = kl_divergence(*map(actor.from_features, (before[indices], features)))
                loss = loss + settings.anchor * kl.mean()
            self.critic_optimizer.zero_grad()
            loss.backward(inputs=list(critic.parameters()))
            ranks.average_grads(list(critic.parameters()))
            self.critic_optimizer.step()
        return errors

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. The first one's result is the whole state."""
        state = {name: getattr(self, name).state_dict() for name in PARTS}
        state["other_ranks"] = ranks.gather({name: state[name] for name in OWN_PARTS})[1:]
        return {"settings": dataclasses.asdict(self.settings), "history": self.history, **state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_rank: list[dict[str, Any]] = [{}, *state["other_ranks"]]
        if len(by_rank) != ranks.count():
            raise UsageError(f"the saved run needs torchrun --nproc-per-node {len(by_rank)}")
        for name in PARTS:
            getattr(self, name).load_state_dict((state | by_rank[ranks.rank()])[name])
        self.history = list(state["history"])
        self.wall_start = time.perf_counter() - self.history[-1]["wall_s"]
        self.cpu_start = time.process_time() - self.history[-1]["cpu_s"]
