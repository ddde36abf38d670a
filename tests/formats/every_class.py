"""A short run of each class that can be stored, in the calls that every release has.

`python -m tests.formats.every_class FILE` saves them halfway, with where they must end.
"""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from math import nan

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import fastclip
from fastclip import Clipper, Percentile, ZScore, optim

FIRST = [1.0, 1.5, 0.75, 1.25, nan, 1.125, 0.5, nan, nan]
"""What each step's gradient is multiplied by. The runs are saved after two skips in a row."""
SECOND = [1.25, 0.75, 1.75, 1.0, 500.0, nan, 0.875, 2.0]
THRESHOLDS = {
    "percentile": Percentile(60, 4, 0.5, low=0.25, high=90.0),
    "filling": Percentile(60, 8, 0.5),
    "zscore": ZScore(alpha=0.9, z=1.0, warmup=3, high=90.0),
    "seeding": ZScore(z=10.0, warmup=9),
}
BOTH = {"max_norm": THRESHOLDS["percentile"], "skip_above": ZScore(z=2.5, warmup=4)}


def network(dtype=torch.float32):
    model = nn.Linear(2, 2, dtype=dtype)
    for each in model.parameters():
        nn.init.constant_(each, 0.5)
    return model


def own(kind, dtype=torch.float32, **options):
    model = network(dtype)
    return {"model": model, "optimizer": kind(model.parameters(), 0.125, **options)}


def clipped(kind, scale=None, **options):
    run = own(kind)
    if scale is not None:
        run["scaler"] = options["scaler"] = torch.amp.GradScaler("cpu", scale)
    return run | {"clipper": Clipper(run["optimizer"], **options)}


def over_a_module():
    run = own(torch.optim.SGD)
    return run | {"module_clipper": Clipper(run["model"], **BOTH)}


def mastered():
    model = network(torch.float16)
    master, scaler = fastclip.MasterWeights(model), torch.amp.GradScaler("cpu", 8.0)
    optimizer = torch.optim.Adamax(master.parameters(), 0.01)
    run = {"model": model, "master": master, "optimizer": optimizer, "scaler": scaler}
    return run | {"clipper": Clipper(optimizer, scaler=scaler, master=master, **BOTH)}


RUNS = {
    "clipper over torch's": partial(clipped, torch.optim.Adam, 8.0, max_skips=2, **BOTH),
    "clipper over ours": partial(clipped, optim.AdamW, 8.0, norm_type=1.0, **BOTH),
    "clipper with tensors": partial(
        clipped, torch.optim.RMSprop, max_norm=torch.tensor(4.0), skip_above=torch.tensor([9.0])
    ),
    "clipper with a clamp": partial(clipped, torch.optim.SGD, max_norm=5.0, clip_value=3.0),
    "clipper filling": partial(clipped, optim.SGD, max_norm=THRESHOLDS["filling"]),
    "clipper zscore": partial(clipped, torch.optim.SGD, max_norm=THRESHOLDS["zscore"]),
    "clipper seeding": partial(clipped, torch.optim.SGD, skip_above=THRESHOLDS["seeding"]),
    "clipper over a module": over_a_module,
    "clipper with master": mastered,
    "plain Adam": partial(own, optim.Adam),
    "plain AdamW": partial(own, optim.AdamW, amsgrad=True),
    "plain SGD": partial(own, optim.SGD, momentum=0.5),
    "plain bfloat16": partial(own, optim.AdamW, torch.bfloat16),
    "Adam": partial(own, optim.Adam, max_skips=2, **BOTH),
    "AdamW": partial(own, optim.AdamW, max_norm=torch.tensor(4.0), skip_above=9.0),
    "SGD": partial(own, optim.SGD, momentum=0.5, skip_above=THRESHOLDS["seeding"]),
    "bfloat16": partial(own, optim.SGD, torch.bfloat16, momentum=0.5, max_norm=0.5),
    "float16": partial(own, optim.AdamW, torch.float16, master_weights=True, max_norm=4.0),
    **{
        f"RAT {memory}": partial(
            own, optim.RAT, max_norm=0.5, memory=memory, damping=0.25, decay=0.5, max_skips=2
        )
        for memory in ("gradient", "kaczmarz", None)
    },
}


def factors_for(name, factors):
    """A plain optimizer skips nothing, so it is spared the spikes and NaN."""
    return [each for each in factors if each < 100 or not name.startswith("plain")]


def backward(run, factor):
    model, optimizer = run["model"], run["optimizer"]
    optimizer.zero_grad()
    if isinstance(optimizer, optim.RAT):
        inputs = torch.tensor([[1.0, 2.0], [-1.0, 0.5], [0.25, 1.0]])
        jac = fastclip.per_sample.jacobian(lambda x: model(x).tanh().sum(1), model, inputs)
        optimizer.backward(jac, torch.tensor([1.0, -2.0, 0.5]))
        model.bias.grad *= factor
        return
    weight, bias = model.weight.float(), model.bias.float()
    loss = (weight * torch.tensor([[1.0, -2.0], [0.5, 3.0]])).sum() * factor + bias.sum()
    (run["scaler"].scale(loss) if "scaler" in run else loss).backward()


def train(run, factors):
    """Where it ends."""
    optimizer = run["optimizer"]
    counter = run.get("clipper", run.get("module_clipper", optimizer))
    for factor in factors:
        backward(run, factor)
        if "clipper" in run:
            counter.step()
        elif counter is optimizer or not counter.clip_().skipped:
            optimizer.step()
        if "scaler" in run:
            run["scaler"].update()
    weights = [each.detach().clone() for each in run["model"].parameters()]
    return {"weights": weights, "skipped_steps": int(counter.skipped_steps)}


@contextmanager
def under_zero():
    """ZeRO copies `max_norm` into both groups, where it is still one limit for the two."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = network()
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.25}]
        kind = partial(optim.SGD, process_group=dist.group.WORLD)
        optimizer = ZeroRedundancyOptimizer(groups, kind, lr=0.125, momentum=0.5, max_norm=1.0)
        yield {"model": model, "optimizer": optimizer}
    finally:
        dist.destroy_process_group()


def train_under_zero(run, factors):
    for factor in factors:
        backward(run, factor)
        run["optimizer"].step()
    weights = [each.detach().clone() for each in run["model"].parameters()]
    return {"weights": weights, "skipped_steps": int(run["optimizer"].optim.skipped_steps)}


def measured():
    """A spike's result, and its statistics."""
    run = clipped(torch.optim.SGD, max_norm=1.0, clip_value=5.0, skip_above=2.0)
    backward(run, 2.0)
    return {"stats": fastclip.grad_stats(run["model"]), "result": run["clipper"].clip_()}


def states_of(run):
    return copy.deepcopy({key: each.state_dict() for key, each in run.items()})


if __name__ == "__main__":
    saved = {"thresholds": THRESHOLDS, "runs": {}, **measured()}
    saved["result_dict"], saved["stats_dict"] = (saved[k].to_dict() for k in ("result", "stats"))
    for name, start in RUNS.items():
        run = start()
        train(run, factors_for(name, FIRST))
        run["optimizer"].zero_grad()
        saved["runs"][name] = {"whole": copy.deepcopy(run), "states": states_of(run)}
        saved["runs"][name]["end"] = train(run, factors_for(name, SECOND))
    with under_zero() as run:
        train_under_zero(run, FIRST)
        run["optimizer"].consolidate_state_dict()
        saved["zero"] = {"states": states_of(run), "end": train_under_zero(run, SECOND)}
    saved["refused"] = {
        "max_norm=0": clipped(torch.optim.SGD, max_norm=0.0),
        "measures": clipped(partial(optim.SGD, skip_above=3.0), max_norm=1.0),
    }
    torch.save(saved, sys.argv[1])
