"""The optimizers' whole step on a GPU: launches, waits, graphs and training."""

import copy
import warnings
from math import inf, nan

import pytest
import torch
from torch import nn

import fastclip
from tests.gpu.hardware import kernels_of, never_waiting
from tests.oracle import assert_same, through_a_file

DEVICE = "cuda"


def weights_of(count, dtype=torch.float32):
    sizes = [300_001 if i == 1 else 1 + 37 * i % 1000 for i in range(count)]
    weights = [nn.Parameter(torch.randn(n).to(DEVICE, dtype)) for n in sizes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


@pytest.mark.parametrize("count", [6, 500])
@pytest.mark.parametrize(("limit", "launches"), [(1.0, 2), (fastclip.ZScore(), 3)], ids=str)
def test_launch_count(backend, count, limit, launches):
    weights = weights_of(count, torch.bfloat16)
    groups = [{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.0}]
    optimizer = fastclip.optim.AdamW(groups, max_norm=limit, skip_above=1e6, master_weights=True)
    kernels = kernels_of(optimizer.step)
    assert len(kernels) == launches, kernels


@pytest.mark.parametrize("bits", [None, 8])
def test_small_state_takes_two_launches_and_new_random_bits_at_each_replay(backend, bits):
    eager = weights_of(400, torch.bfloat16)
    graphed = copy.deepcopy(eager)
    for mine, other in zip(graphed, eager, strict=True):
        mine.grad = other.grad
    pair = [fastclip.optim.AdamW(each, max_norm=1.0, state_bits=bits) for each in (eager, graphed)]
    for optimizer in pair:
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pair[1].step()
    for _ in range(3):
        with never_waiting():
            pair[0].step()
        graph.replay()
    assert_same(*((each.param_groups[0]["params"], list(each.state.values())) for each in pair))
    assert len(kernels := kernels_of(pair[0].step)) == 2, kernels


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.filterwarnings("ignore:RAT has never solved")
def test_no_step_waits(backend, strided):
    weights, lr = weights_of(6), torch.full((), 0.1, device=DEVICE)
    if strided:  # These are copied for the kernels.
        weights[0].grad = torch.ones(2, device=DEVICE)[::2]
        weights[2].grad = torch.ones(150, device=DEVICE)[::2]
    rule = fastclip.Percentile(90, 3, 1.0)
    optimizers = [
        fastclip.optim.Adam(weights, lr, max_norm=rule, skip_above=fastclip.ZScore(), max_skips=99),
        fastclip.optim.SGD(weights, lr, 0.9, 0.1, clip_value=0.5),
    ]
    once = [fastclip.optim.RAT(weights, lr, memory="kaczmarz")]
    if not strided:  # torch's fused step refuses such gradients.
        once.append(fastclip.Clipper(torch.optim.AdamW(weights, fused=True), rule))
    for each in (optimizers + once) * 18:  # Past two looks at the skip counts.
        each.step()
    torch.cuda.synchronize()
    with never_waiting():
        for each in optimizers * (1 if strided else 18) + once:
            each.step()  # With many more launches the driver's own queue would fill.


@pytest.mark.parametrize("count", [6, 600])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_graph_replay_follows_lr_and_max_norm_and_skips(backend, name, count):
    lr, max_norm = torch.zeros((), device=DEVICE), torch.ones((), device=DEVICE)
    ours = weights_of(count)
    theirs = [nn.Parameter(each.detach().cpu().double()) for each in ours]
    options = {"momentum": 0.9, "dampening": 0.2} if name == "SGD" else {"eps": 1e-3}
    optimizer = getattr(fastclip.optim, name)(ours, lr, max_norm=max_norm, **options)
    reference = getattr(torch.optim, name)(theirs, 0.0, **options)
    graph = torch.cuda.CUDAGraph()
    for step, (rate, limit) in enumerate([(0.1, 1.0), (0.3, 1e6), (0.1, nan), (0.01, 30.0)]):
        lr.fill_(rate), max_norm.fill_(1.0 if limit != limit else limit)
        for mine, twin in zip(ours, theirs, strict=True):
            twin.grad = mine.grad.normal_().cpu().double()
        if limit != limit:
            ours[-1].grad[0] = nan
        else:
            reference.param_groups[0]["lr"] = lr.item()
            nn.utils.clip_grad_norm_(theirs, limit)
            reference.step()
        if step == 1:
            with torch.cuda.graph(graph):
                optimizer.step()
        graph.replay() if step else optimizer.step()
        assert optimizer.last_clip.skipped == (limit != limit)
    torch.testing.assert_close([each.cpu() for each in ours], [each.float() for each in theirs])
    assert optimizer.skipped_steps == 1


def test_state_is_not_made_inside_a_graph(backend):
    weights = weights_of(2)
    fastclip.optim.Adam(weights, max_norm=1.0).step()
    optimizer = fastclip.optim.Adam(weights, max_norm=1.0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weights[0].grad.zero_()
        with pytest.raises(RuntimeError, match="one step before the capture"):
            optimizer.step()


def test_too_many_skips_are_reported_some_steps_late(backend):
    weights = weights_of(3)
    names = [(f"layer{i}", weight) for i, weight in enumerate(weights)]
    optimizer = fastclip.optim.SGD(names, max_norm=1.0, max_skips=3)
    weights[2].grad[0] = inf
    with pytest.raises(RuntimeError, match=r"max_skips=3.*not finite: layer2"):
        for _ in range(24):
            optimizer.step()
            torch.cuda.synchronize()


@pytest.mark.parametrize("front", ["plain", "fused", "clipper"])
def test_training_under_autocast_matches_torch(backend, front):
    def train(model, ours):
        scaler, scales = torch.amp.GradScaler(DEVICE, 2.0**18, growth_interval=3), []
        kind = fastclip.optim.SGD if ours else torch.optim.SGD
        options = (
            {"max_norm": 0.1, "fused": front == "fused"} if ours and front != "clipper" else {}
        )
        optimizer = kind(model.parameters(), 0.1, 0.9, **options)
        clipper = fastclip.Clipper(optimizer, 0.1, scaler=scaler)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = model(batch).float().square().mean() * (inf if step in (0, 5) else 1)
            scaler.scale(loss).backward()
            if not ours:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            clipper.step() if ours and front == "clipper" else scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 3)).to(DEVICE)
    batches = torch.randn(12, 32, 17, device=DEVICE)
    torch.testing.assert_close(train(copy.deepcopy(model), True), train(model, False))


def test_a_run_resumes_from_a_checkpoint_on_the_cpu(backend):
    def make(weights):
        rule = fastclip.Percentile(50, 2, 1.0)
        return fastclip.optim.AdamW(weights, 0.01, max_norm=rule, master_weights=True)

    first = make(weights := weights_of(6, torch.bfloat16))
    for _ in range(3):
        first.step()
    second = make(twins := [nn.Parameter(each.detach().clone()) for each in weights])
    for twin, weight in zip(twins, weights, strict=True):
        twin.grad = weight.grad
    state = through_a_file(first.state_dict())
    state["state"] = {i: {k: v.cpu() for k, v in s.items()} for i, s in state["state"].items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        second.load_state_dict(state)
    for _ in range(2):
        first.step(), second.step()
    assert_same((twins, second.last_clip), (weights, first.last_clip))


def test_a_compiled_step(backend):
    ours, theirs = weights_of(3), weights_of(3)
    with torch.no_grad():
        for mine, twin in zip(ours, theirs, strict=True):
            twin.copy_(mine), twin.grad.copy_(mine.grad)
    step = torch.compile(fastclip.optim.Adam(ours, 0.1, max_norm=1.0, capturable=True).step)
    reference = torch.optim.Adam(theirs, 0.1)
    nn.utils.clip_grad_norm_(theirs, 1.0)
    for _ in range(3):
        step(), reference.step()
    torch.testing.assert_close(ours, theirs)
