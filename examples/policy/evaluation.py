"""Playing a saved policy, without learning."""

import dataclasses
import statistics
from typing import Any

import torch

from policy.rollout import normalizer
from policy.settings import Settings
from policy.trainer import Trainer

LONGEST_EPISODE = 50_000  # for tasks that have no time limit


@torch.no_grad()
def evaluate(settings: Settings, saved: dict[str, Any]) -> str:
    """The mean returns with sampled actions, as in training, and with the likeliest ones."""
    seed = (settings.seed + 1) % 2**32
    trainer = Trainer(dataclasses.replace(settings, envs=1, horizon=2, minibatches=1, seed=seed))
    trainer.actor.load_state_dict(saved["actor"])
    trainer.moments.load_state_dict(saved["moments"])
    envs, normalize = trainer.envs, normalizer(trainer.moments, settings)

    def play(*, samples: bool) -> float:
        envs.reset(0)
        total = 0.0
        for _ in range(LONGEST_EPISODE):
            seen = torch.tensor(envs.observations, device=settings.device)
            policy = trainer.actor(normalize(seen))
            transition = envs.step((policy.sample() if samples else policy.mode).cpu().numpy())
            total += float(transition.reward[0])
            if transition.ended[0]:
                break
        return total

    episodes = settings.evaluate
    lines = [f"{settings.env} after {saved['history'][-1]['step']:,} steps, {episodes} episodes"]
    for name, samples in (("sampled", True), ("likeliest", False)):
        returns = [play(samples=samples) for _ in range(episodes)]
        mean, deviation = statistics.fmean(returns), statistics.pstdev(returns)
        lines.append(f"{name} actions: mean return {mean:.1f}, standard deviation {deviation:.1f}")
    return "\n".join(lines)
