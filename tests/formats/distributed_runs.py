"""Optimizers whose state has more keys today, as torch.distributed.checkpoint takes them.

`python -m tests.formats.distributed_runs FILE` saves them halfway, with where they must end.
"""

import copy
import sys
from functools import partial

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from fastclip import optim
from tests.formats.every_class import own, train

FIRST, SECOND = [1.0, 1.5, 0.75], [-1.25, -0.75]
RUNS = {
    "AdamW": partial(own, optim.AdamW, torch.bfloat16, max_norm=1.0),
    "float16": partial(own, optim.Adam, torch.float16),
    "SGD": partial(own, optim.SGD, torch.bfloat16, momentum=0.5, max_norm=1.0),
}


def state_of(run, *, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    return get_optimizer_state_dict(run["model"], run["optimizer"], options=options)


if __name__ == "__main__":
    saved = {}
    for name, start in RUNS.items():
        train(run := start(), FIRST)
        states = {flatten: state_of(run, flatten=flatten) for flatten in (False, True)}
        saved[name] = copy.deepcopy({"model": run["model"].state_dict(), "states": states})
        saved[name]["end"] = train(run, SECOND)
    torch.save(saved, sys.argv[1])
