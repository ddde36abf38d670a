"""Remainders and 8-bit moments in the trainers' checkpoints."""

from functools import partial

import pytest
import torch
from torch import nn

import fastclip
from tests.integrations.runs import Net
from tests.oracle import assert_same


class Narrow(Net):
    def __init__(self, dtype):
        super().__init__()
        self.long = nn.Parameter(torch.ones(4096, dtype=dtype))

    def forward(self, x):
        slopes = torch.linspace(1e-5, 1e-2, 4096) * x.sum().sin()
        return {"loss": super().forward(x)["loss"] + (self.long * slopes).sum()}


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, None), (torch.float16, 8)], ids=str)
@pytest.mark.parametrize("whose", ["torch's", "ours"])
def test_a_resumed_run_continues_bit_for_bit(run, whose, dtype, bits):
    def train(**more):
        callback, optimizer = run.ClipCallback(state_bits=bits), torch.optim.AdamW
        if whose == "ours":
            callback = run.ClipCallback()
            optimizer = partial(fastclip.optim.AdamW, state_bits=bits)
        weights = run(
            callback, [1, 2, 3, 4], optimizer=optimizer, net=partial(Narrow, dtype), **more
        )
        state = run.optimizer.state[run.net.long]
        assert state["exp_avg"].dtype == (torch.int8 if bits else torch.bfloat16)
        return weights, state["weight_remainder"]

    assert_same(train(save=True), train(resume=2))
