"""Models to train in the benchmarks. Weights and data are random. GPT-2 needs `transformers`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

MINIBATCH, TOKENS, RANK = 64, 128, 8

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


def mlp() -> Job:
    model = nn.Sequential(
        nn.Linear(376, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 34)
    )
    return model, lambda: (model(torch.randn(256, 376)) - torch.randn(256, 34)).square().mean()


def transformer() -> Job:
    layers = (nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers)
    return model, lambda: (model(torch.randn(8, 32, 48)) - torch.randn(8, 32, 48)).square().mean()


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


JOBS = {job.__name__: job for job in (ppo, mlp, transformer, lora, gpt2)}
