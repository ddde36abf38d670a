"""The share of a training step that clipping takes: `python -m bench.end_to_end [NAME...]`.

The GPT-2 rows need `transformers`. Weights and data are random, and every step really clips.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastclip
from bench.timing import Timing, race

MAX_NORM, MINIBATCH, TOKENS, RANK = 0.01, 64, 128, 8

Job = tuple[nn.Module, Callable[[], Tensor]]
"""A model, and a function that gives its loss on a fresh batch."""


def ppo() -> Job:
    def mlp(outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
        )

    actor, critic, log_std = mlp(6), mlp(1), nn.Parameter(torch.zeros(6))
    model = nn.ModuleDict({"actor": actor, "critic": critic})
    model.register_parameter("log_std", log_std)

    def loss() -> Tensor:
        observations, actions, targets = torch.randn(MINIBATCH, 25).split([17, 6, 2], 1)
        advantages, returns = targets.unbind(1)
        policy = torch.distributions.Normal(actor(observations), log_std.exp())
        log_prob = policy.log_prob(actions).sum(1)
        ratio = (log_prob - log_prob.detach()).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        return (critic(observations)[:, 0] - returns).square().mean() / 2 - gain

    return model, loss


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))

    def loss() -> Tensor:
        tokens = torch.randint(model.config.vocab_size, (1, TOKENS + 1))
        return nn.functional.cross_entropy(model(tokens[:, :-1]).logits[0], tokens[0, 1:])

    return model, loss


class _Adapted(nn.Module):
    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        inputs, outputs = frozen.get_parameter("weight").shape
        self.frozen = frozen
        self.down, self.up = nn.Linear(inputs, RANK, False), nn.Linear(RANK, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def lora() -> Job:
    model, loss = gpt2()
    model.requires_grad_(False)
    for block in model.get_submodule("transformer.h").children():
        for part, first in (("attn", "c_attn"), ("mlp", "c_fc")):
            owner = block.get_submodule(part)
            for name in (first, "c_proj"):
                setattr(owner, name, _Adapted(getattr(owner, name)))
    return model, loss


JOBS = {job.__name__: job for job in (ppo, lora, gpt2)}
CLIPS: dict[str, Callable[..., Tensor]] = {
    "torch foreach=True": partial(nn.utils.clip_grad_norm_, foreach=True),
    "torch foreach=False": partial(nn.utils.clip_grad_norm_, foreach=False),
    "fastclip": fastclip.clip_grad_norm_,
}


def measure(name: str, seconds: float) -> str:
    """A row of the table. Each clip is timed inside its step, with the caches as they are there."""
    torch.manual_seed(0)
    model, loss = JOBS[name]()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    spent: dict[str, list[float]] = {clip: [] for clip in CLIPS}

    def step(clip: str) -> None:
        loss().backward()
        start = time.perf_counter()
        norm = CLIPS[clip](model.parameters(), MAX_NORM)
        spent[clip].append(time.perf_counter() - start)
        assert norm > MAX_NORM
        optimizer.step()
        optimizer.zero_grad()

    steps = race({clip: partial(step, clip) for clip in CLIPS}, lambda: None, seconds)
    clips = {clip: Timing.of(times[1:]) for clip, times in spent.items()}
    theirs = min(CLIPS.keys() - {"fastclip"}, key=lambda clip: clips[clip].median)
    cells = [
        f"{clips[clip]} | {steps[clip]} | {clips[clip].median / steps[clip].median:.1%}"
        for clip in (theirs, "fastclip")
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=10.0, help="at least, for each row")
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print("| Job | torch's clip | Step | Share | fastclip's clip | Step | Share |")
    print("|---" * 7 + "|")
    for name in options.names or JOBS:
        print(measure(name, options.seconds), flush=True)


if __name__ == "__main__":
    main()
