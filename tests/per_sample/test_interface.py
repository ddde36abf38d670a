"""Outputs, containers, chunks, empty batches, weights and sparse gradients."""

import collections
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastclip import flat_grads
from fastclip.natural import KFAC
from fastclip.per_sample import cat, jacobian
from fastclip.per_sample._capture import passes
from fastclip.per_sample._jacobian import matrix_of
from fastclip.per_sample._taps import uses
from tests.per_sample.oracle import assert_methods_match, forms, held, loop_jacobian, relative_error
from tests.per_sample.zoo import CASES, bag, every_way, mlp

pytestmark = pytest.mark.filterwarnings("ignore:jacobian fell.*item")


def test_several_outputs_take_one_forward_pass():
    model, x, calls = mlp(4, 8, 6), torch.randn(5, 4), []
    jac = jacobian(lambda x: calls.append(1) or model(x).view(1, 2, 3), model, x)
    assert (len(calls), jac.shape, jac.dtype, jac.device) == (1, (30, 94), x.dtype, x.device)
    torch.testing.assert_close(jac.output, model(x))
    w = torch.randn(5, 6)
    expected = torch.autograd.grad(model(x), list(model.parameters()), w)
    jac.backward(w)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    assert torch.equal(jac.rmatvec(w), jac.rmatvec(w.flatten()))


@pytest.mark.parametrize("columns", [0, 1, 3])
def test_several_columns(columns):
    fn, model, batch = CASES["several_outputs"].build()
    jac, dense = jacobian(fn, model, *batch), loop_jacobian(fn, model, *batch)[0].float()
    v, w = torch.randn(jac.shape[1], columns), torch.randn(5, 3, columns, requires_grad=True)
    torch.testing.assert_close(jac.matvec(v), dense @ v, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(jac.rmatvec(w), dense.T @ w.flatten(0, 1), rtol=1e-4, atol=1e-4)
    assert not jac.rmatvec(w).requires_grad


@every_way
def test_containers_in_and_out(wrap, chunk_size):
    model, pair = nn.Linear(3, 2), collections.namedtuple("Pair", "x scale")
    x, scale, y = torch.randn(5, 3), torch.tensor([1.0, -1, 2, -2, 3]), torch.randint(2, (5,))

    def fn(y, inputs):
        assert inputs["absent"] is None
        logits = model(inputs["pairs"][0].x) * inputs["pairs"][0].scale
        sign = 1 if inputs["pairs"][0].scale > 0 else -1
        aux = {"logits": logits[0], "more": (sign * y, model.bias)}
        return F.cross_entropy(logits, y), aux

    inputs = collections.UserDict(pairs=[pair(x, scale)], absent=None)
    jac = jacobian(wrap(fn), model, y, inputs, has_aux=True, chunk_size=chunk_size)
    dense, _ = loop_jacobian(lambda x, s, y: F.cross_entropy(model(x) * s, y), model, x, scale, y)
    assert relative_error(jac.dense(), dense) < 1e-6
    more = (scale.sign().long() * y).unsqueeze(1), model.bias.expand(5, 2)
    torch.testing.assert_close(jac.aux, {"logits": model(x) * scale[:, None], "more": more})
    assert not jac.aux["logits"].requires_grad
    assert inputs["pairs"][0].x is x
    assert torch.equal(cat([jac, jac]).aux["more"][0], more[0].repeat(2, 1))
    assert cat([jac, jacobian(lambda x: model(x).sum(), model, x)]).aux is None
    assert torch.equal(pickle.loads(pickle.dumps(jac)).aux["logits"], jac.aux["logits"])


def test_an_iterable_of_parameters():
    model, scale, x = nn.Linear(3, 1), torch.ones((), requires_grad=True), torch.randn(4, 3)
    given = [scale, model.bias, torch.ones(2), model.weight, model.bias]
    jac = jacobian(lambda x: model(x) * scale, iter(given), x)
    torch.testing.assert_close(jac.dense(), torch.cat([model(x), torch.ones(4, 1), x], 1))
    assert forms(jac)["model[3]"] == "factored"
    assert list(forms(jacobian(model, model.named_parameters(), x))) == ["weight", "bias"]


@every_way
def test_a_parameter_outside_the_model_gets_one_warning(wrap, chunk_size):
    model, x = mlp(3, 4, 1), torch.randn(5, 3)
    with pytest.warns(UserWarning) as caught:
        jac = jacobian(wrap(model), model[2], x, chunk_size=chunk_size)
    (warning,) = [each for each in caught if "fell back" not in str(each.message)]
    assert "2 trainable parameter(s) outside model" in str(warning.message)
    assert warning.filename == __file__
    assert relative_error(jac.dense(), loop_jacobian(model, model[2], x)[0]) < 1e-6


def test_a_batch_that_requires_grad_serves_derivatives():
    model, x = mlp(2, 5, 1), torch.randn(4, 2, requires_grad=True)

    def fn(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    jac = jacobian(fn, model, x)
    assert x.grad is None
    assert relative_error(jac.dense(), loop_jacobian(fn, model, x)[0]) < 1e-6


def test_a_batch_that_requires_grad_may_still_be_written_to():
    model, x = nn.Linear(2, 1, bias=False), torch.randn(4, 2, requires_grad=True)
    assert torch.equal(jacobian(lambda x: model(x.relu_()), model, x).dense(), x.relu())


def test_a_chunk_is_freed_before_the_next_runs():
    model, markers, alive = mlp(4, 8, 1), [], []

    def fn(x):
        alive.append(sum(marker() is not None for marker in markers))
        marker = torch.ones(1)
        markers.append(weakref.ref(marker.untyped_storage()))
        return model(x) * marker  # only the graph holds on to marker

    jacobian(fn, model, torch.randn(10, 4), chunk_size=3)
    assert alive == [0, 0, 0, 0]


@pytest.mark.usefixtures("linear_algebra")
def test_an_empty_batch():
    m = bag(net=mlp(4, 8, 3), unused=torch.ones(2))
    x = torch.randn(5, 4)

    def fn(x):
        return m.net(x), {"x": x[0]}

    empty, full = (jacobian(fn, m, batch, has_aux=True) for batch in (x[:0], x))
    size = full.shape[1]
    assert (empty.shape, empty.output.shape, empty.aux["x"].shape) == ((0, size), (0, 3), (0, 4))
    results = empty.gram(), empty.gram(full), full.gram(empty), empty.norms(), empty.dense()
    assert [result.shape for result in results] == [(0, 0), (0, 15), (15, 0), (0,), (0, size)]
    assert empty.matvec(torch.ones(size)).shape == (0,)
    assert torch.equal(empty.diag(), torch.zeros(size))
    empty.backward(torch.ones(0, 3, dtype=torch.float64))
    assert m.unused.grad is None
    assert all(p.grad.eq(0).all() for p in m.net.parameters())
    assert forms(cat([empty, full, empty])) == forms(full)
    assert cat([empty, empty]).shape == (0, size)
    assert "no samples" in str(empty)


def test_an_empty_batch_for_which_zeros_are_no_sample():
    model = nn.Linear(1, 1)
    fn = lambda x: torch.distributions.Normal(model(x), x).entropy()  # noqa: E731
    assert jacobian(fn, model, torch.ones(0, 1)).shape == (0, 2)


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    ["few_tokens", "embeddings", "tied_table_few_tokens", "convolutions_at_few_positions"],
)
def test_a_row_of_weight_zero_adds_nothing(name, dtype):
    fn, model, (x,) = CASES[name].build()
    poison = torch.tensor([1, torch.inf, 1, torch.nan, 1])
    if x.is_floating_point():
        x[1] = torch.inf
    jac = jacobian(lambda x, poison: fn(x) * poison, model, x, poison)
    w = torch.tensor([1, 0, -2, 0, 3], dtype=dtype)
    expected = w[::2].double() @ loop_jacobian(fn, model, x[::2])[0]
    jac.backward(w)
    assert relative_error(flat_grads(model.parameters()), expected) < 1e-5
    assert relative_error(jac.rmatvec(w), expected) < 1e-5
    assert not jac.rmatvec(w + 1).isfinite().all()


@every_way
@pytest.mark.usefixtures("linear_algebra")
def test_sparse_tables_get_sparse_gradients(wrap, chunk_size):
    m = bag(
        large=nn.Embedding(50, 3, sparse=True),
        small=nn.Embedding(2, 3, sparse=True),
        bags=nn.EmbeddingBag(50, 3, sparse=True),
        tied=nn.Embedding(50, 3, sparse=True),
        dense=nn.Embedding(50, 3),
    )

    def fn(x):
        rows = m.large(x) * m.small(x % 2) + m.bags(x)[:, None] * m.dense(x) + m.tied(x)
        return (rows @ m.tied.weight.T).sin().sum((1, 2))

    x, w = torch.randint(20, (5, 4)), torch.randn(5)
    expected = torch.autograd.grad(fn(x), list(m.parameters()), w)
    jac = jacobian(wrap(fn), m, x, chunk_size=chunk_size)
    for times in (1, 2):
        jac.backward(w, sparse=True)
        for parameter, grad in zip(m.parameters(), expected, strict=True):
            assert parameter.grad.layout == grad.layout
            assert relative_error(parameter.grad.to_dense(), times * grad.to_dense()) < 1e-4
    assert torch.equal(m.large.weight.grad.coalesce().indices()[0], x.unique())
    torch.optim.SparseAdam([m.large.weight, m.small.weight, m.bags.weight]).step()
    m.zero_grad()
    jac.backward(w)
    assert not m.large.weight.grad.is_sparse


@pytest.mark.parametrize(
    "name", ["stacked_gru", "projected_lstm", "recurrent_cells", "convolutions_at_few_positions"]
)
def test_weights_that_stay_factored(name):
    fn, model, batch = CASES[name].build()
    described = forms(jacobian(fn, model, *batch))
    assert all(form.startswith("factored") for form in described.values()), described


def test_dropout_between_recurrent_layers():
    layer = nn.RNN(1, 40, 2, dropout=0.5, nonlinearity="relu", bias=False)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    jac = jacobian(lambda x: layer(x)[0][0, 0], layer, torch.ones(6, 1))
    second_inputs = jac.dense()[:, 1640:1680]  # the first row of the second layer's weight
    assert set(second_inputs.flatten().tolist()) == {0, 2}
    assert len(second_inputs.unique(dim=0)) == 6


def test_dropout_in_attention_differs_by_sample():
    m = bag(value=torch.ones(40, 1))
    query, key = torch.zeros(6, 1, 1), torch.zeros(40, 1)
    jac = jacobian(
        lambda q: F.scaled_dot_product_attention(q[0], key, m.value, dropout_p=0.5), m, query
    )
    assert set((40 * jac.dense()).round().flatten().tolist()) == {0, 2}
    assert len(jac.dense().unique(dim=0)) == 6


def test_many_uses_are_multiplied_out_together(monkeypatch):
    layer, x, products = nn.Linear(16, 16), torch.randn(3, 16), []
    join = uses.as_products
    monkeypatch.setattr(uses, "as_products", lambda uses: products.append(len(uses)) or join(uses))

    def fn(x):
        for _ in range(20):
            x = x + layer(x).sin() / 4
        return x.sum()

    assert relative_error(jacobian(fn, layer, x).dense(), loop_jacobian(fn, layer, x)[0]) < 1e-5
    assert products == [8, 8, 4]


def test_a_branch_on_random_numbers_is_not_biased():
    model = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="random numbers"):
        jac = jacobian(lambda x: model(x) * bool(torch.rand(()) < 0.2), model, torch.ones(200, 1))
    assert 20 < jac.dense()[:, 0].sum() < 60


def test_samples_that_all_go_their_own_way_take_the_slow_path():
    model = nn.Linear(1, 1)

    def fn(x):
        while x > 0:
            x = x - 1
        return model(x - 1)

    with pytest.warns(UserWarning, match="too many branches"):
        assert jacobian(fn, model, torch.arange(16.0)[:, None]).dense()[:, 0].eq(-1).all()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_hugging_face_attention_masks(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=40, num_hidden_layers=1, **sizes)
    model = transformers.AutoModel.from_config(config).double()
    tokens = torch.randint(40, (4, 5))
    mask = (torch.arange(5) < torch.tensor([[5], [2], [5], [4]])).long()
    inputs = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": mask})

    def fn(inputs):
        return model(**inputs).last_hidden_state.sin().sum()

    assert jacobian(fn, model.train(), inputs).norms().isfinite().all()  # with dropout, and no loop
    jac = jacobian(fn, model.eval(), inputs)
    dense, _ = loop_jacobian(
        lambda t, m: fn({"input_ids": t, "attention_mask": m}), model, tokens, mask
    )
    assert relative_error(jac.dense(), dense) < 1e-6  # Llama normalises in float32


@every_way
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("many_tokens", [(0, 1), (2, 3)]),
        ("tied_weights", [(0, None), (2, None)]),
        ("matrix_products", [(0, None), (1, None), (2, None)]),
        ("convolution_used_twice", [(0, 1)]),
        ("convolutions_over_frames", [(0, 1), (2, 3)]),
        ("convolutions", [(0, 1), (2, 3), (4, 5), (8, 9), (10, None), (11, 12)]),
    ],
)
def test_layers_hold_the_factors_of_their_gradients(name, layers, wrap, chunk_size):
    fn, model, batch = CASES[name].build()
    jac = jacobian(wrap(fn), model, *batch, chunk_size=chunk_size)
    matrix = matrix_of(cat([jac, jac]))
    assert [(layer.weight, layer.bias) for layer in matrix.layers] == layers
    columns = loop_jacobian(fn, model, *batch)[0].repeat(2, 1).split(matrix.sizes, 1)
    for layer in matrix.layers:
        products = torch.cat([grads.mT @ inputs for grads, inputs in layer.slabs()], 1)
        assert (len(products), *products.shape[2:]) == layer.shape
        rows = (products.mT if layer.transposed else products).transpose(0, 1).flatten(1)
        assert relative_error(rows, columns[layer.weight]) < 1e-5


def test_large_factors_of_a_stored_layer_are_kept_only_for_kfac(monkeypatch):
    monkeypatch.setattr(passes, "_SPARE_FACTOR_BYTES", 100)
    fn, model, batch = CASES["many_tokens"].build()
    lean = jacobian(fn, model, *batch)
    assert (matrix_of(lean).dropped, held(lean)) == ([0, 2], 4 * lean.shape.numel())
    fisher = KFAC(model)
    jac = jacobian(fn, model, *batch)
    assert [layer.weight for layer in matrix_of(jac).layers] == [0, 2]
    fisher.update(jac)
    assert matrix_of(cat([jac, lean])).layers == []
    assert_methods_match(lean, model, jac.dense().double(), 1e-5)


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_recipe_for_clipping_drops_a_sample_that_is_not_finite(value):
    text = (Path(__file__).parents[2] / "docs/per-sample.md").read_text()
    (recipe,) = [line for line in text.splitlines() if line.startswith("jac.backward((max_norm")]
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [value, 0.0], [0.3, 0.4]])
    exec(recipe, {"jac": jacobian(model, model, x), "max_norm": 1.0})
    torch.testing.assert_close(model.weight.grad, torch.tensor([[0.3, 0.4]]))
