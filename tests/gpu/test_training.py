"""Training steps on a GPU, against the same steps in plain torch."""

import copy
from math import inf

import pytest
import torch
from torch import nn

import fastclip
from tests.clip import test_adaptive
from tests.gpu.hardware import never_waiting
from tests.oracle import REALS, assert_norm, assert_rounded, assert_same, norm64, wide

DEVICE = "cuda"


def mlp():
    return nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 3)).to(DEVICE)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_skips_the_steps_that_torch_skips(backend, fused):
    def train(model, ours):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=256.0, growth_interval=2)
        clipper = fastclip.Clipper(optimizer, 0.1, scaler=scaler) if ours else None
        scales = []
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean() * (inf if step in (2, 3) else 1)).backward()
            if ours:
                clipper.step()
            else:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    model, batches = mlp(), torch.randn(8, 32, 17, device=DEVICE)
    torch.testing.assert_close(train(copy.deepcopy(model), True), train(model, False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_master_weights_with_a_fused_optimizer_never_wait(backend, dtype):
    model, batch = mlp().to(dtype), torch.randn(32, 17, dtype=dtype, device=DEVICE)
    master, scaler = fastclip.MasterWeights(model), torch.amp.GradScaler(DEVICE, init_scale=256.0)
    optimizer = torch.optim.SGD(master.parameters(), 0.5, momentum=0.9, fused=True)
    clipper = fastclip.Clipper(optimizer, 0.1, scaler=scaler, master=master)

    def backward():
        optimizer.zero_grad()
        scaler.scale(model(batch).float().square().mean()).backward()

    backward()
    before = [wide(parameter) for parameter in model.parameters()]
    grads = [wide(parameter.grad) / 256 for parameter in model.parameters()]
    assert_norm(clipper.step().total_norm, norm64(grads))
    scaler.update()
    factor = min(0.1 / (norm64(grads) + 1e-6), 1)
    for wider, old, grad in zip(master.parameters(), before, grads, strict=True):
        torch.testing.assert_close(wide(wider), old - 0.5 * factor * grad, rtol=1e-5, atol=1e-7)

    for _ in range(2):  # Loading the kernels of a later step may wait.
        backward()
        clipper.step()
        scaler.update()
    backward()
    with never_waiting():
        clipper.step()
        scaler.update()
    for parameter, wider in zip(model.parameters(), master.parameters(), strict=True):
        assert_same(parameter, wider.to(dtype))


def test_sparse_gradients_under_loss_scaling(backend):
    model = nn.Sequential(nn.Embedding(1000, 17, sparse=True), mlp()).to(DEVICE)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    rows = torch.randint(20, (500,), device=DEVICE)
    scaler.scale(model(rows).square().sum()).backward()
    grads = [wide(parameter.grad) / 64 for parameter in model.parameters()]

    result = fastclip.Clipper(torch.optim.SGD(model.parameters()), 1.0, scaler=scaler).clip_()
    assert_norm(result.total_norm, norm64(grads))
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        assert_rounded(parameter.grad, grad / (norm64(grads) + 1e-6))


@pytest.mark.parametrize(
    "compiler", [{"backend": "aot_eager"}, {}, {"mode": "reduce-overhead"}], ids=str
)
def test_a_compiled_clip(backend, compiler):
    torch.compiler.reset()
    model = mlp()
    parameters = list(model.parameters())
    clip = torch.compile(
        lambda: fastclip.clip_grad_norm_(parameters, 0.1), fullgraph=True, **compiler
    )
    for parameter in parameters:  # CUDA graphs write only to inputs that stay in place.
        parameter.grad = torch.zeros_like(parameter)
        torch._dynamo.mark_static_address(parameter.grad)
    for batch in torch.randn(4, 32, 17, device=DEVICE):
        model.zero_grad(set_to_none=False)
        model(batch).square().sum().backward()
        grads = [wide(parameter.grad) for parameter in parameters]
        assert_norm(clip(), norm64(grads))
        for parameter, grad in zip(parameters, grads, strict=True):
            assert_rounded(parameter.grad, grad * 0.1 / (norm64(grads) + 1e-6))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_adaptive_clipping(backend, dtype):
    shapes = [(), (7,), (5, 9), (3, 2, 4)]
    weights, grads = ([torch.randn(shape).to(DEVICE, dtype) for shape in shapes] for _ in "wg")
    test_adaptive.check(weights, grads, 0.5)
