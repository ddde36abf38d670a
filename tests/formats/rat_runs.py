"""Short runs of optim.RAT, for distributed checkpoints.

`python -m tests.formats.rat_runs FILE` saves them halfway, with where they must end. It keeps what
torch.distributed.checkpoint is given and not its files, whose format is torch's business.
"""

import copy
import itertools
import sys
from math import nan

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fastclip

OPTIONS = {
    "defaults": {},
    "kaczmarz": {"memory": "kaczmarz", "decay": 0.5, "damping": 0.3, "max_norm": 0.2},
    "no limit": {"max_kl": None, "max_norm": None},
}
CASES = list(itertools.product(OPTIONS, (False, True)))


def start(options):
    model = nn.Linear(3, 1)
    for weight in model.parameters():
        nn.init.ones_(weight)
    return model, fastclip.optim.RAT([{"params": [p]} for p in model.parameters()], **options)


def layout(flatten):
    return StateDictOptions(flatten_optimizer_state_dict=flatten)


def train(model, optimizer, steps):
    """Where it ends. Step 1 is not finite, if there is a limit to skip it."""
    for step in steps:
        inputs, advantages = (torch.arange(24.0).view(6, 4) ** 2 + step).sin().split(3, 1)
        advantages = advantages[:, 0] * (nan if step == 1 and optimizer.max_norm else 5)
        optimizer.zero_grad()
        optimizer.backward(fastclip.per_sample.jacobian(model, model, inputs), advantages)
        optimizer.step()
    return {"weights": model.state_dict(), "skipped_steps": optimizer.skipped_steps}


if __name__ == "__main__":
    saved = {}
    for name, flatten in CASES:
        model, optimizer = start({k: v for k, v in OPTIONS[name].items() if k != "max_kl"})
        weights = train(model, optimizer, range(3))["weights"]
        state = get_optimizer_state_dict(model, optimizer, options=layout(flatten))
        saved[name, flatten] = copy.deepcopy({"weights": weights, "state": state})
        saved[name, flatten]["end"] = train(model, optimizer, range(3, 6))
    torch.save(saved, sys.argv[1])
