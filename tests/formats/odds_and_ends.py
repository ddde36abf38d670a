"""What the other files leave out: statistics, functions, and Clippers with odd targets and limits.

`python -m tests.formats.odds_and_ends FILE` saves them, with the results that they must give.
"""

import copy
import sys
from operator import attrgetter

import torch
from torch import nn

import fastclip

FUNCTIONS = """adaptive_clip_grad_ clip_grad_norm_ clip_grad_value_ clip_grads_with_norm_
coalesce_grads_ flat_grads get_total_norm grad_stats info patch set_grads_from_flat unpatch
use_backend per_sample.jacobian rat.solve""".split()  # noqa: SIM905


def backward(model):
    model.zero_grad()
    (3 * model.weight.sum() + 4 * model.bias.sum()).backward()


def clipped(model, clipper):
    backward(model)
    clipper.clip_()
    return fastclip.flat_grads(model.parameters())


if __name__ == "__main__":
    model = nn.Linear(1, 1)
    clippers = {
        "module": fastclip.Clipper(model, 1.0, norm_type="inf"),
        "list": fastclip.Clipper(model.parameters(), fastclip.Percentile(50, 2, 2.0)),
        "max_norm=0": fastclip.Clipper(model, 0.0),
        "clip_value=0": fastclip.Clipper(model, 1.0, clip_value=0.0),
        "high=0": fastclip.Clipper(model, fastclip.ZScore(high=0.0)),
    }
    if hasattr(fastclip, "optim"):
        clippers["skip_above=0"] = fastclip.Clipper(model, 1.0, skip_above=0.0)
    saved = copy.deepcopy({"model": model, "clippers": clippers})
    saved["ends"] = {name: clipped(model, each) for name, each in clippers.items()}
    backward(model)
    saved["stats"] = fastclip.grad_stats(model)
    saved["stats_dict"] = saved["stats"].to_dict()
    saved["functions"] = attrgetter(*FUNCTIONS)(fastclip)
    torch.save(saved, sys.argv[1])
