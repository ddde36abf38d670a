"""The preconditioners, and a Jacobian with every form of block, in the calls of every release.

`python -m tests.formats.natural_runs FILE` saves them, with the results that they must give.
"""

import sys

import torch
from torch import nn

from fastclip import natural
from fastclip.per_sample import jacobian

KINDS = ("Diagonal", "KFAC", "EKFAC", "ConjugateGradient")


def make_model():
    layers = nn.Embedding(30, 4), nn.Conv1d(4, 6, 3), nn.Conv1d(6, 2, 1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 3), nn.LayerNorm(3))


def jacobian_of(model, tokens):
    return jacobian(lambda x: model(x).log_softmax(1)[:, 0], model, tokens)


def step_of(fisher, model):
    return fisher.solve(torch.linspace(-1, 1, sum(p.numel() for p in model.parameters())))


if __name__ == "__main__":
    torch.manual_seed(0)
    model, (first, second) = make_model(), torch.randint(30, (2, 5, 4))
    saved = {"model": model, "next": second}
    for kind in KINDS:
        fisher, twin = (getattr(natural, kind)(model) for _ in range(2))
        for each in (fisher, twin):
            each.update(jacobian_of(model, first))
        twin.update(jacobian_of(model, second))
        steps = [step_of(each, model) for each in (fisher, twin)]
        saved[kind] = {"whole": fisher, "state": fisher.state_dict(), "steps": steps}
    jac = jacobian_of(model, first)
    saved["jacobian"] = {"whole": jac, "dense": jac.dense()}
    torch.save(saved, sys.argv[1])
