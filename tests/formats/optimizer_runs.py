"""A short run of each of fastclip.optim's classes.

`python -m tests.formats.optimizer_runs FILE` saves them halfway, with where they must end.
"""

import copy
import sys
from math import nan

import torch
from torch import nn

import fastclip

OPTIONS = {
    "Adam": {"amsgrad": True, "max_norm": torch.tensor([0.5]), "max_skips": 3, "fused": True},
    "AdamW": {"max_norm": fastclip.Percentile(60, 4, 0.5), "skip_above": fastclip.ZScore(warmup=3)},
    "SGD": {"momentum": 0.9, "dampening": 0.5, "max_norm": fastclip.ZScore(warmup=3, z=1.0)},
}


def start(name):
    weights = [nn.Parameter(torch.ones(3, dtype=each)) for each in (torch.bfloat16, torch.float32)]
    make = getattr(fastclip.optim, name)
    return make(weights, 0.01, norm_type=1.0, clip_value=6.0, master_weights=True, **OPTIONS[name])


def train(optimizer, steps):
    """Where it ends. Step 2 overflows."""
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        for weight in weights:
            grad = torch.tensor([1.0, -2.0, nan if step == 2 else 0.5]) * (step * 5 % 7 + 1)
            weight.grad = grad.to(weight.dtype)
        optimizer.step()
    return {
        "weights": [each.detach() for each in weights],
        "state": optimizer.state_dict()["state"],
        "clip": optimizer.last_clip.to_dict(),
        "skipped_steps": optimizer.skipped_steps,
    }


if __name__ == "__main__":
    saved = {}
    for name in OPTIONS:
        optimizer = start(name)
        weights = train(optimizer, range(6))["weights"]
        halfway = {"whole": optimizer, "state_dict": optimizer.state_dict(), "weights": weights}
        saved[name] = {key: copy.deepcopy(each) for key, each in halfway.items()}
        saved[name]["end"] = train(optimizer, range(6, 9))
    torch.save(saved, sys.argv[1])
