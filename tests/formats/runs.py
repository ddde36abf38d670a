"""A short training run, in the calls that every release has.

`python -m tests.formats.runs FILE` saves one halfway, with the weights at which it must end.
"""

import copy
import sys

import torch
from torch import nn

import fastclip

LIMITS = {
    "fixed": 0.5,
    "tensor": torch.tensor(0.5),
    "percentile": fastclip.Percentile(60, 4, 0.5, high=9.0),
    "filling": fastclip.Percentile(60, 8, 0.5),
    "zscore": fastclip.ZScore(warmup=3, z=1.0),
}


def start(limit):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2).bfloat16(), nn.Linear(2, 1))
    master, scaler = fastclip.MasterWeights(model), torch.amp.GradScaler("cpu", 8.0)
    optimizer = torch.optim.SGD(master.parameters(), 0.01, momentum=0.9)
    clipper = fastclip.Clipper(optimizer, limit, clip_value=6.0, scaler=scaler, master=master)
    run = {"model": model, "master": master, "optimizer": optimizer}
    return run | {"scaler": scaler, "clipper": clipper}


def train(run, steps):
    for step in steps:
        run["optimizer"].zero_grad()
        loss = sum(p.float().sum() for p in run["model"].parameters()) * (step * 5 % 7 + 1) / 4
        run["scaler"].scale(loss).backward()
        result = run["clipper"].step()
        run["scaler"].update()
    return [each.detach() for each in run["master"].parameters()], result


if __name__ == "__main__":
    saved = {}
    for name, limit in LIMITS.items():
        run = start(limit)
        result = train(run, range(5))[1]
        states = {key: each.state_dict() for key, each in run.items()}
        saved[name] = copy.deepcopy({"whole": run, "states": states, "result": result})
        saved[name]["end"] = train(run, range(5, 12))[0]
    torch.save(saved, sys.argv[1])
