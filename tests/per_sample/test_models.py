"""Every method against a float64 loop, on awkward models and on random ones."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastclip
from fastclip.per_sample import cat, jacobian
from tests.per_sample.oracle import assert_methods_match, forms, loop_jacobian, relative_error
from tests.per_sample.zoo import CASES, bag, unvmappable

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections",
    "ignore:There is a performance drop",
    "ignore:Using a non-full backward hook",
)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def expect_loop(loops):
    return pytest.warns(UserWarning, match="loop") if loops else contextlib.nullcontext()


def check(fn, model, batch, loops, tolerance, chunk_size=None):
    before = [tensor.clone() for tensor in batch]
    with expect_loop(loops):
        jac = jacobian(fn, model, *batch, chunk_size=chunk_size)
    assert all(p.grad is None for p in model.parameters())
    assert all(map(torch.equal, batch, before))
    dense, outputs = loop_jacobian(fn, model, *batch)
    assert relative_error(jac.output, outputs.double()) <= tolerance
    assert not jac.output.requires_grad
    assert_methods_match(jac, model, dense, tolerance)


@pytest.mark.parametrize("way", ["float64", "float32", "forced loop", "torch operations", "chunks"])
@pytest.mark.parametrize("name", CASES)
def test_zoo(name, way):
    build, loops = CASES[name]
    backend = fastclip.use_backend("torch" if way == "torch operations" else "cpu")
    with default_dtype(torch.float32 if way == "float32" else torch.float64), backend:
        fn, model, batch = build()
        if way == "forced loop":
            fn, loops = unvmappable(fn), True
        check(
            fn,
            model,
            batch,
            loops,
            2e-5 if way == "float32" else 1e-12,
            2 if way == "chunks" else None,
        )


def random_model(rng):
    """A random program over a small pool of parameters, so that most are used in several ways."""
    width = rng.choice([3, 9, 20])
    m = bag(
        layers=nn.ModuleList(nn.Linear(width, width, bias=rng.random() < 0.7) for _ in range(4)),
        norm=nn.LayerNorm(width),
        conv=nn.Conv1d(width, width, 3, padding=1),
        table=nn.Embedding(width, width),
        gain=torch.randn(width),
    )
    if rng.random() < 0.3:
        m.layers[1].weight = rng.choice([m.layers[0].weight, m.table.weight])
    if rng.random() < 0.3:
        nn.utils.parametrizations.weight_norm(m.layers[2])
    for parameter in m.parameters():
        parameter.requires_grad_(parameter is m.gain or rng.random() < 0.85)
    operations = [
        lambda x, index, layer: layer(x),
        lambda x, index, layer: layer(x).relu_() + 0.1,
        lambda x, index, layer: x + layer(x.mean(1, keepdim=True)),
        lambda x, index, layer: F.linear(x, layer.weight, m.gain),
        lambda x, index, layer: F.linear(x, layer.weight.T, layer.bias),
        lambda x, index, layer: x @ layer.weight,
        lambda x, index, layer: x * layer.weight[0],
        lambda x, index, layer: x + layer.weight[index],
        lambda x, index, layer: x + F.linear(x, layer.weight.detach()),
        lambda x, index, layer: x + m.table(index),
        lambda x, index, layer: x @ m.table.weight.T,
        lambda x, index, layer: m.norm(x),
        lambda x, index, layer: m.conv(x.mT).mT,
        lambda x, index, layer: F.scaled_dot_product_attention(layer(x), x, x),
    ]

    def draw():
        """A function of this model, with K outputs, and a batch for it."""
        steps = [(rng.choice(operations), rng.choice(m.layers)) for _ in range(rng.randint(1, 7))]

        def fn(x, index):
            for operation, layer in steps:
                x = operation(x, index, layer).sin()
            return (x * m.gain).sum((0, 1)).cumsum(0)[-outputs:]

        shape = (rng.choice([1, 2, 7]), rng.choice([1, 1, 2, 5]))
        return fn, [torch.randn(*shape, width), torch.randint(width, shape)]

    outputs = rng.choice([1, 1, 3])
    return m, draw


@pytest.mark.parametrize("seed", range(120))
def test_random_models(seed):
    torch.manual_seed(seed)
    loops, rng = seed % 4 == 3, random.Random(seed)
    with default_dtype(torch.float64):
        model, draw = random_model(rng)
        fn, batch = draw()
        check(unvmappable(fn) if loops else fn, model, batch, loops, 1e-11, rng.choice([None, 3]))


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("seed", range(40))
def test_two_jacobians_that_use_a_model_differently(seed):
    torch.manual_seed(seed)
    with default_dtype(torch.float64):
        model, draw = random_model(random.Random(seed))
        problems = [draw(), draw()]
        a, b = (jacobian(fn, model, *batch) for fn, batch in problems)
        first, second = (loop_jacobian(fn, model, *batch)[0] for fn, batch in problems)
    assert relative_error(a.gram(b), first @ second.T) < 1e-11
    assert torch.equal(cat([a, b]).output, torch.cat([a.output, b.output]))
    assert_methods_match(cat([a, b]), model, torch.cat([first, second]), 1e-11)


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize(
    "name",
    ["some_tokens", "embeddings", "tied_table_few_tokens", "convolutions_at_few_positions"],
)
def test_cross_gram_and_cat_of_each_form(name):
    with default_dtype(torch.float64):
        fn, model, (x,) = CASES[name].build()
    a, b = jacobian(fn, model, x[:2]), jacobian(fn, model, x[2:])
    dense = loop_jacobian(fn, model, x)[0]
    assert relative_error(a.gram(b), dense[:2] @ dense[2:].T) < 1e-12
    assert_methods_match(cat([a, b]), model, dense, 1e-12)
    assert forms(cat([a, b])) == forms(jacobian(fn, model, x))
