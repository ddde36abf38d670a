"""Whole training runs on several ranks, against the same run in one process."""

import copy
import warnings
from math import inf

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import fastclip
from tests.distributed.shards import agreed, from_shards, parameters_for, spread, whole
from tests.oracle import assert_same
from tests.per_sample.oracle import loop_jacobian, relative_error

STEPS, OVERFLOW, MAX_NORM = 4, 1, 0.1


def network():
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 3)
    )


class Layout:
    """Spreads a model. `held` is this rank's part, with the names that it has in the whole."""

    process_group = None

    def __init__(self, name, ranks, model):
        self.name, self.held, self.run = name, model, model
        self.share = ranks.rank, 4
        if name == "ddp":
            self.run = DistributedDataParallel(model, gradient_as_bucket_view=True)
        elif name == "fsdp2":
            fully_shard(model[0], mesh=ranks.line)
            fully_shard(model, mesh=ranks.line)
        elif name == "offloaded":  # Pinned memory needs an accelerator.
            fully_shard(model, mesh=ranks.line, offload_policy=CPUOffloadPolicy(pin_memory=False))
        elif name == "hsdp":
            fully_shard(model, mesh=ranks.grid)
        elif name == "fsdp2+tp":
            parallelize_module(model, ranks.pair, {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(model, mesh=ranks.across)
            self.share = ranks.across.get_local_rank(), 2
        else:
            self.process_group, self.last = ranks.pair.get_group(), ranks.side == 1
            self.held = model[2:] if self.last else model[:2]
            self.stage = PipelineStage(
                self.held, ranks.side, 2, torch.device("cpu"), group=self.process_group
            )
            self.schedule = ScheduleGPipe(self.stage, 2, lambda *pair: self.scale(mse_loss(*pair)))

    def backward(self, x, y, scale):
        if self.name != "pipeline":
            index, count = self.share
            scale(mse_loss(self.run(x.chunk(count)[index]), y.chunk(count)[index])).backward()
            return
        self.scale = scale
        if self.last:
            self.schedule.step(target=y)
        else:
            scale(torch.zeros(()))  # A scaler has no scale until it has been used.
            self.schedule.step(x)


def assert_same_weights(part, model, **tolerances):
    expected = dict(model.named_parameters())
    for name, parameter in part.named_parameters():
        torch.testing.assert_close(whole(parameter), expected[name], **tolerances)


LAYOUTS = ["ddp", "fsdp2", "offloaded", "hsdp", "fsdp2+tp", "pipeline"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_drop_in_trains_as_torch_does_alone(ranks, name):
    alone = network()
    layout = Layout(name, ranks, copy.deepcopy(alone))
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.5, foreach=False) for each in (alone, layout.held)
    ]
    for x, y in zip(torch.randn(STEPS, 8, 6), torch.randn(STEPS, 8, 3), strict=True):
        mse_loss(alone(x), y).backward()
        expected = nn.utils.clip_grad_norm_(alone.parameters(), MAX_NORM)
        assert expected > MAX_NORM
        layout.backward(x, y, lambda loss: loss)
        norm = fastclip.clip_grad_norm_(
            layout.held.parameters(), MAX_NORM, process_group=layout.process_group
        )
        torch.testing.assert_close(agreed(norm), expected, rtol=1e-5, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(layout.held, alone)


@pytest.mark.parametrize(
    ("name", "fused"), [(name, False) for name in LAYOUTS] + [("fsdp2", True), ("pipeline", True)]
)
def test_all_ranks_skip_an_overflow_together(ranks, name, fused):
    alone = network()
    layout = Layout(name, ranks, copy.deepcopy(alone))
    reference = torch.optim.AdamW(alone.parameters(), 0.1, eps=1e-2)
    optimizer = torch.optim.AdamW(layout.held.parameters(), 0.1, eps=1e-2, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    clipper = fastclip.Clipper(
        optimizer, MAX_NORM, clip_value=0.2, scaler=scaler, process_group=layout.process_group
    )
    for step in range(STEPS):
        x, y = torch.randn(8, 6), torch.randn(8, 3)
        layout.backward(x, y, scaler.scale)
        if step == OVERFLOW:
            # DDP has averaged its gradients by now, and each pair of ranks is its own pipeline.
            if ranks.rank in {"ddp": range(4), "pipeline": (1, 3)}.get(name, [3]):
                grad = next(layout.held.parameters()).grad
                getattr(grad, "_local_tensor", grad)[0, 0] = inf
        else:
            mse_loss(alone(x), y).backward()
            nn.utils.clip_grad_value_(alone.parameters(), 0.2)
            nn.utils.clip_grad_norm_(alone.parameters(), MAX_NORM)
            reference.step()
        assert agreed(clipper.step().found_inf) == (step == OVERFLOW)
        scaler.update()
        optimizer.zero_grad()
        reference.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_weights(layout.held, alone)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_master_weights_of_shards(ranks, dtype, fused):
    """The last gradient's placement changes from step to step, and is not always its weight's."""
    layouts = [Shard(0), Shard(1), Replicate()]
    weights = [torch.randn(3, 5).to(dtype) for _ in layouts]
    alone = [nn.Parameter(each.clone()) for each in weights]
    sharded = [
        nn.Parameter(spread(each, ranks.pair, layout))
        for each, layout in zip(weights, layouts, strict=True)
    ]
    runs = []
    for parameters in (alone, sharded):
        master, scaler = fastclip.MasterWeights(parameters), torch.amp.GradScaler("cpu", 4.0)
        optimizer = torch.optim.AdamW(master.parameters(), 0.1, eps=0.1, fused=fused)
        runs.append((master, scaler, fastclip.Clipper(optimizer, 1, scaler=scaler, master=master)))
    for step in range(STEPS):
        layouts[-1] = Partial() if step % 2 == 0 and not fused else Replicate()
        for one, many, layout in zip(alone, sharded, layouts, strict=True):
            one.grad = torch.randn(3, 5).to(dtype)
            one.grad[2, 4] = inf if step == OVERFLOW else 1.0
            many.grad = spread(one.grad, ranks.pair, layout)
        if step == STEPS - 1:  # As a loaded checkpoint does.
            with torch.no_grad():
                for parameters in (alone, sharded):
                    parameters[0][:, :2] *= 2
        results = []
        for _, scaler, clipper in runs:
            scaler.scale(torch.zeros(()))
            results.append(clipper.step().to_dict())
            scaler.update()
        torch.testing.assert_close(*results, equal_nan=True, rtol=1.3e-6, atol=1e-5)
        assert results[1]["found_inf"] == (step == OVERFLOW)
    copies = [master.parameters() for master, *_ in runs]
    for parameter, one, many in zip(sharded, *copies, strict=True):
        torch.testing.assert_close(whole(many), one)
        assert_same(whole(parameter), whole(many).to(dtype))


def test_master_weights_reach_fsdp2s_forward_pass(ranks):
    model, x = network().bfloat16(), torch.randn(8, 6).bfloat16()
    alone = copy.deepcopy(model)
    fully_shard(model, mesh=ranks.pair)
    before = alone(x)
    for each in (alone, model):
        master = fastclip.MasterWeights(each)
        each(x).square().mean().backward()
        fastclip.Clipper(torch.optim.SGD(master.parameters(), 2.0), MAX_NORM, master=master).step()
    assert (alone(x) - before).abs().max() > 0.1
    torch.testing.assert_close(model(x), alone(x))


@pytest.mark.parametrize("kind", ["Percentile", "ZScore"])
def test_thresholds_follow_the_global_norm(ranks, kind):
    rule = fastclip.Percentile(50, 2, 1.0) if kind == "Percentile" else fastclip.ZScore(warmup=3)
    (one,), (many,) = (
        parameters_for([torch.zeros(2)]),
        parameters_for([from_shards(ranks.pair, [0], [0])]),
    )
    alone, sharded = fastclip.Clipper([one], rule), fastclip.Clipper([many], rule)
    for values in ([3, 4], None, [0, 0], [6, None], [inf, 1], [5, 12], None, [300, 400], [3, 4]):
        one.grad = many.grad = None
        if values is not None:
            one.grad = torch.tensor([value or 0.0 for value in values], dtype=torch.float32)
            if values[ranks.side] is not None:
                many.grad = spread(one.grad, ranks.pair, Shard(0))
        assert_same(sharded.clip_()._report, alone.clip_()._report)
        assert_same(*(each.state_dict()["threshold"]["state"] for each in (sharded, alone)))


def test_a_shared_gradient_is_unscaled_once(ranks):
    grad = from_shards(ranks.pair, [12], [16])
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(torch.zeros(()))
    optimizer = torch.optim.SGD(parameters_for([grad, grad]))
    result = fastclip.Clipper(optimizer, inf, scaler=scaler).clip_()
    assert grad.full_tensor().tolist() == [6, 8]
    assert result.raw_norm.item() == pytest.approx(200**0.5)


@pytest.mark.parametrize("find_unused", [False, True])
def test_the_jacobian_of_a_ddp_model_is_the_ranks_own(ranks, find_unused):
    alone, x = network(), torch.randn(5, 6) + ranks.rank
    model = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=find_unused)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if find_unused else "error", "jacobian fell back")
        jac = fastclip.per_sample.jacobian(lambda x: model(x).sin().sum(), model, x)
    expected = loop_jacobian(lambda x: alone(x).sin().sum(), alone, x)[0]
    assert relative_error(jac.dense(), expected) < 1e-5
