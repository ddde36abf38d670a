"""When the clip's factor is left to torch's fused optimizer, and when it must not be."""

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fastclip


class Subclass(optim.AdamW):
    pass


@pytest.mark.parametrize(
    "obstacle",
    [
        None,
        "small",
        "unfused",
        "class",
        "hook",
        "global hook",
        "master",
        "overlap",
        "bfloat16",
        "two",
    ],
)
def test_the_optimizer_sees_clipped_gradients_unless_nobody_else_can(
    obstacle, monkeypatch, request
):
    monkeypatch.setattr("fastclip.optim._stepping._HANDOVER_FROM", 5 if obstacle == "small" else 4)
    dtype = torch.bfloat16 if obstacle in ("master", "bfloat16") else torch.float32
    weights = [nn.Parameter(torch.zeros(2, dtype=dtype)) for _ in range(2)]
    weights[0].grad = torch.ones_like(weights[0])
    weights[1].grad = weights[0].grad.view(2) if obstacle == "overlap" else weights[0].grad.clone()
    master = fastclip.MasterWeights(weights) if obstacle == "master" else None
    held = master.parameters() if master else weights
    optimizer = (Subclass if obstacle == "class" else optim.AdamW)(
        held, fused=obstacle != "unfused"
    )
    if obstacle == "hook":
        optimizer.register_step_pre_hook(lambda *_: None)
    if obstacle == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(lambda *_: None).remove)
    seen = []
    monkeypatch.setattr(optimizer, "step", lambda: seen.extend(each.grad.mean() for each in held))
    others = [optim.SGD([nn.Parameter(torch.ones(1))])] if obstacle == "two" else []
    fastclip.Clipper([optimizer, *others], 1.0, master=master).step()
    assert [each.item() for each in seen] == pytest.approx([0.5 if obstacle else 1] * 2)
