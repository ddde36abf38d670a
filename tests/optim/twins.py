"""One of our optimizers beside torch's clip and unfused optimizer, on the same gradients."""

import inspect

import torch
from torch import nn

import fastclip

NAMES = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"]
MASTER = "master_weight"


def settings(name, **options):
    """A large `eps`, or Adam would all but hide the scale of the gradients."""
    has = inspect.signature(getattr(torch.optim, name)).parameters
    options = {k: v for k, v in options.items() if k in has or k not in ("fused", "amsgrad")}
    return {"lr": 0.1} | ({"momentum": 0.9} if name == "SGD" else {"eps": 0.1}) | options


def weights(dtype=torch.float32, shapes=((4, 3), (5,))):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(each, generator=generator).to(dtype)) for each in shapes]


def ours(name="AdamW", parameters=None, **options):
    parameters = weights() if parameters is None else parameters
    return getattr(fastclip.optim, name)(parameters, **settings(name, **options))


def theirs(name="AdamW", parameters=None, **options):
    parameters = weights() if parameters is None else parameters
    return getattr(torch.optim, name)(parameters, **settings(name, **options))


def held(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def fill(optimizer, step, size=1.0):
    """The same gradients for the same step, of a norm that wanders above 1."""
    generator = torch.Generator().manual_seed(step)
    for each in held(optimizer):
        grad = torch.randn(each.shape, generator=generator) * (1 + step * 5 % 7) * size
        each.grad = torch.empty_like(each).copy_(grad)


def train(optimizer, steps, clip=None):
    for step in steps:
        fill(optimizer, step)
        if clip is not None:
            nn.utils.clip_grad_norm_(held(optimizer), clip)
        optimizer.step()
    return held(optimizer)
