"""16-bit weights and small state under the callbacks, and in the trainers' checkpoints."""

from functools import partial

import pytest
import torch
from torch import nn

import fastclip
from tests.integrations.runs import Net
from tests.oracle import assert_same, scaler_at


class Narrow(Net):
    def __init__(self, dtype):
        super().__init__()
        self.long = nn.Parameter(torch.ones(4096, dtype=dtype))

    def forward(self, x):
        slopes = torch.linspace(1e-5, 1e-2, 4096) * x.sum().sin()
        return {"loss": super().forward(x)["loss"] + (self.long * slopes).sum()}


def halved(dtype, weight=0.0):
    net = Net().to(dtype)
    for each in net.parameters():
        nn.init.constant_(each, weight)
    return net


def test_a_bfloat16_weight_trains_under_torchs_adamw(run):
    optimizer = partial(torch.optim.AdamW, lr=1e-4, weight_decay=0, fused=True)
    net = partial(halved, torch.bfloat16, 1.0)
    weights = run(run.ClipCallback(), [1] * 300, optimizer=optimizer, net=net, log_every=100)
    assert weights.tolist() == pytest.approx([0.97, 1, 1, 0.97], abs=2**-8)


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.b.weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16), requires_grad=False)

    def forward(self, x):
        loss = super().forward(x)
        self.b.weight.requires_grad_(bool(self.a.weight.any()))
        return loss


def test_so_does_one_that_is_unfrozen_in_mid_run(run):
    optimizer = partial(torch.optim.Adam, lr=1e-3)
    weights = run(run.ClipCallback(), [1] * 22, optimizer=optimizer, net=Thawing)
    assert weights.tolist() == pytest.approx([-0.022, 0, 1, 0.98], abs=2**-8)


@pytest.mark.parametrize(
    ("dtype", "options", "moments"),
    [
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.bfloat16, {"master_weights": True}, torch.float32),
        (torch.float16, {"state_bits": 8}, torch.int8),
        (torch.float32, {"state_bits": 8}, torch.int8),
    ],
    ids=str,
)
@pytest.mark.parametrize("whose", ["torch's", "ours"])
def test_a_resumed_run_continues_bit_for_bit(run, whose, dtype, options, moments):
    def train(**more):
        callback, optimizer = run.ClipCallback(**options), torch.optim.AdamW
        if whose == "ours":
            callback, optimizer = run.ClipCallback(), partial(fastclip.optim.AdamW, **options)
        net = partial(Narrow, dtype)
        weights = run(callback, [1, 2, 3, 4], optimizer=optimizer, net=net, **more)
        state = run.optimizer.state[run.net.long]
        assert state["exp_avg"].dtype == moments
        return weights, [state[key] for key in sorted(state)]

    assert_same(train(save=True), train(resume=2))


def test_a_float32_checkpoint_is_torchs_and_resumes_without_the_callback(run):
    def train(callback, **more):
        return run(callback, [1, 2, 3, 4], optimizer=torch.optim.AdamW, **more)

    whole, saved = train(run.ClipCallback(), save=True), run.optimizer.state_dict()
    torch.testing.assert_close(train(None, resume=2), whole)
    torch.testing.assert_close(saved["state"], run.optimizer.state_dict()["state"])
    assert saved["param_groups"] == run.optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("options", [{"master_weights": True}, {"state_bits": 8}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.Adamax, fastclip.optim.Adam])
def test_a_storage_that_it_cannot_give_the_optimizer_is_refused(run, optimizer, options):
    with pytest.raises(ValueError, match=min(options)):
        run(run.ClipCallback(**options), optimizer=optimizer)


def test_float16_weights_train_under_the_trainers_scaler(run):
    scaler, net = scaler_at(1024.0), partial(halved, torch.float16)
    weights = run(run.ClipCallback(), [1, 100, 2], scaler=scaler, net=net)
    assert weights.tolist() == pytest.approx([-1.2, 0, 0, -1.6], abs=1e-3)
    assert scaler.get_scale() == 512
