"""Sparse gradients on a GPU: waits, graphs, repeatability and the assertion."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fastclip
from tests.gpu.hardware import never_waiting
from tests.oracle import assert_norm, assert_rounded, assert_same, norm64, wide

DEVICE = "cuda"
ROWS, LOOKUPS, WIDTH = 10_000, 20_000, 24


def lookups(power=3):
    rows = (torch.rand(1, LOOKUPS) ** power * ROWS).long()
    return rows.to(DEVICE), torch.randn(LOOKUPS, WIDTH, device=DEVICE)


def model():
    weights = [nn.Parameter(torch.zeros(shape, device=DEVICE)) for shape in [(ROWS, WIDTH), (9,)]]
    weights[1].grad = torch.ones_like(weights[1])
    return weights


def give(weights, rows, values):
    weights[0].grad = torch.sparse_coo_tensor(rows, values, (ROWS, WIDTH), check_invariants=False)


def test_nothing_waits(backend):
    weights, batch = model(), lookups()
    clipper = fastclip.Clipper(weights, 1.0, clip_value=0.5)
    adam = fastclip.optim.AdamW(weights, max_norm=1.0, state_bits=8)
    sgd = fastclip.optim.SGD(weights, momentum=0.9, max_norm=1.0)

    def calls():
        for call in (
            lambda: fastclip.get_total_norm([weights[0].grad]),
            lambda: fastclip.clip_grad_norm_(weights, 1.0),
            lambda: fastclip.clip_grad_value_(weights, 1.0),
            lambda: fastclip.grad_stats({"table": weights[0]}),
            clipper.clip_,
            adam.step,
            sgd.step,
        ):
            give(weights, *batch)
            call()

    calls()
    with never_waiting():
        calls()


def test_a_captured_clip_follows_new_rows(backend):
    weights, static, graph = model()[:1], lookups(), torch.cuda.CUDAGraph()
    give(weights, *static)
    fastclip.clip_grad_norm_(weights, 1.0)
    give(weights, *static)
    with torch.cuda.graph(graph):
        norm = fastclip.clip_grad_norm_(weights, 1.0)
    for power in (1, 3, 1000):
        rows, values = (old.copy_(new) for old, new in zip(static, lookups(power), strict=True))
        dense = torch.zeros(ROWS, WIDTH).double().index_add_(0, rows[0].cpu(), wide(values))
        graph.replay()
        assert_norm(norm, norm64([dense]))
        assert_rounded(weights[0].grad, dense / (norm64([dense]) + 1e-6))


def test_a_captured_step_follows_new_rows(backend):
    runs, static, graph = [model(), model()], lookups(), torch.cuda.CUDAGraph()
    captured, eager = (fastclip.optim.AdamW(each, max_norm=1.0) for each in runs)
    for weights, optimizer in zip(runs, (captured, eager), strict=True):
        give(weights, *static)
        optimizer.step()
    give(runs[0], *static)
    with torch.cuda.graph(graph):
        captured.step()
    for power in (1, 3, 1000):
        give(runs[1], *(old.copy_(new) for old, new in zip(static, lookups(power), strict=True)))
        graph.replay()
        eager.step()
        assert_same(runs[0], runs[1])


@pytest.mark.parametrize("power", [3, 1000])
def test_the_sums_have_the_same_bits_each_time(backend, power):
    weights, (rows, values), sums = model(), lookups(power), []
    weights[0].data = weights[0].double()
    for _ in range(5):
        give(weights, rows, values.double() / 3)
        fastclip.coalesce_grads_(weights)
        sums.append(weights[0].grad.values())
        assert_same(sums[-1], sums[0])


def test_an_index_out_of_range_is_an_assertion(backend):
    """It ends the process's use of the GPU, so it gets a process of its own."""
    program = f"""
import fastclip, torch
grad = torch.sparse_coo_tensor([[0, 3]], [1.0, 1.0], (3,), check_invariants=False).cuda()
with fastclip.use_backend({backend!r}):
    fastclip.get_total_norm([grad]).item()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "a sparse gradient's index is out of range" in result.stdout + result.stderr
