"""Kronecker factors of convolutions and many-token layers, against patches cut one by one."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn

from fastclip import natural, use_backend
from fastclip.natural import _averaged, _blocks
from fastclip.per_sample import cat, jacobian
from tests.natural import dense

# name -> the layer, and the shape of a sample
LAYERS = {
    "many tokens": (lambda: nn.Linear(3, 4), (20, 3)),
    "1-d": (lambda: nn.Conv1d(2, 3, 3, padding="same", dilation=2), (2, 9)),
    "2-d": (lambda: nn.Conv2d(2, 3, (2, 3), stride=(2, 1), padding=1), (2, 5, 4)),
    "few positions": (lambda: nn.Conv2d(4, 8, 2, bias=False), (4, 3, 2)),
    "3-d": (lambda: nn.Conv3d(1, 2, 2, padding=1, padding_mode="circular"), (1, 3, 2, 3)),
    "groups": (lambda: nn.Conv2d(4, 6, 2, groups=2), (4, 4, 3)),
    "depthwise": (lambda: nn.Conv1d(3, 3, 2, groups=3), (3, 7)),
}


def scores(outputs, count):
    """``count`` numbers for each sample."""
    return torch.stack([(outputs + k).sin().flatten(1).mean(1) * 3 for k in range(count)], 1)


def expected(kind, layer, inputs, count):
    """The estimate of F. A token's input is the derivative of an output in its own weights."""
    layer, inputs, groups = (
        copy.deepcopy(layer).double(),
        inputs.double(),
        getattr(layer, "groups", 1),
    )
    outputs, size = layer(inputs), sum(p.numel() for p in layer.parameters())
    values = scores(outputs, count)

    def by_token(tensor):  # (N, T, channels)
        return tensor if isinstance(layer, nn.Linear) else tensor.flatten(2).mT

    def flat_grads(tensor):
        rows = [
            torch.autograd.grad(each, list(layer.parameters()), retain_graph=True)
            for each in tensor.flatten()
        ]
        return torch.stack([torch.cat([grad.flatten() for grad in row]) for row in rows])

    grads = [torch.autograd.grad(v.sum(), outputs, retain_graph=True)[0] for v in values.T]
    grads, rows = by_token(torch.cat(grads)).flatten(0, 1), flat_grads(values)
    places = torch.arange(layer.weight.numel()).view(len(layer.weight), -1)
    if layer.bias is not None:
        places = torch.cat([places, places.numel() + torch.arange(len(places))[:, None]], 1)
    matrix = torch.zeros(size, size).double()
    for channels in torch.arange(len(places)).chunk(groups):
        patches = flat_grads(by_token(outputs)[..., channels[0]])[:, places[channels[0]]]
        g = grads[:, channels].T @ grads[:, channels] / len(inputs)
        a, here = patches.T @ patches / len(patches), places[channels].flatten()
        block = torch.kron(g, a)
        if kind == "EKFAC":
            basis = torch.kron(*(torch.linalg.eigh(m).eigenvectors.contiguous() for m in (g, a)))
            block = basis * (rows[:, here] @ basis).square().sum(0) / len(inputs) @ basis.T
        matrix[here[:, None], here] = block
    return matrix


@pytest.mark.parametrize("kind", ["KFAC", "EKFAC"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("count", "route"), [(1, "whole"), (2, "chunks"), (1, "cat")])
def test_factors_match_dense(kind, name, count, route, monkeypatch):
    layer, inputs = LAYERS[name][0](), torch.randn(10, *LAYERS[name][1])
    if route == "chunks":
        monkeypatch.setattr(_blocks, "SCRATCH", 100)

    def take(x):
        size = 3 if route == "chunks" else None
        return jacobian(lambda x: scores(layer(x), count), layer, x, chunk_size=size)

    jac = cat([take(part) for part in inputs.split(6)]) if route == "cat" else take(inputs)
    fisher, restored = getattr(natural, kind)(layer), getattr(natural, kind)(layer)
    with use_backend("torch" if route == "cat" else "cpu"):
        fisher.update(jac)
    restored.load_state_dict(fisher.state_dict())
    matrix = expected(kind, layer, inputs, count)
    for each in (fisher, restored):
        dense.assert_holds(each, matrix)


@pytest.mark.parametrize("make", [natural.KFAC, natural.EKFAC])
def test_a_kernel_that_covers_its_input_is_a_linear_layer(make):
    convolution, linear = nn.Conv2d(2, 5, (3, 4)), nn.Linear(24, 5)
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    inputs, gradient, steps = torch.randn(40, 2, 3, 4), torch.randn(125), []
    for layer, x in ((convolution, inputs), (linear, inputs.flatten(1))):
        fisher = make(layer)
        fisher.update(jacobian(lambda x, layer=layer: scores(layer(x), 1), layer, x))
        steps.append(fisher.solve(gradient))
    dense.assert_near(steps[0], steps[1].double())


def test_large_factors_are_kept_only_while_an_estimate_can_read_them():
    layer, inputs = nn.Linear(8, 8), torch.randn(40, 16384, 8)

    def take():
        return jacobian(lambda x: layer(x).mean(), layer, inputs)

    early, fisher = take(), natural.KFAC(layer)
    with pytest.raises(ValueError, match=r"weight.*make the KFAC before calling jacobian"):
        fisher.update(early)
    assert "Kronecker" not in repr(fisher)
    layer, fisher = pickle.loads(pickle.dumps((layer, fisher)))
    fisher.update(take())
    assert "Kronecker  weight, bias" in repr(fisher)
    del fisher
    gc.collect()
    late = take()
    with pytest.raises(ValueError, match="let the factors of weight go"):
        natural.KFAC(layer).update(late)


@pytest.mark.parametrize("name", ["many tokens", "few positions"])
def test_a_very_wide_layer_keeps_its_diagonal(name, monkeypatch):
    monkeypatch.setattr(_averaged, "_NARROW", 3)
    layer, inputs = LAYERS[name][0](), torch.randn(10, *LAYERS[name][1])
    fisher = natural.KFAC(layer)
    fisher.update(jac := jacobian(lambda x: scores(layer(x), 1), layer, inputs))
    dense.assert_holds(fisher, jac.diag().double().diag() / 10)
