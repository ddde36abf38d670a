"""Host syncs, found with no GPU: the meta device has no values, and a trace would keep old ones."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.fx.experimental.proxy_tensor import make_fx

from fastclip.per_sample import cat, jacobian
from fastclip.per_sample._matrix import gram, precision
from fastclip.rat import _late, solve
from tests.per_sample.oracle import dense_step, forms, loop_jacobian, relative_error
from tests.per_sample.zoo import CASES, bag, mlp

MODELS = [
    "trunk_called_twice", "convolutions", "embeddings", "tied_table_few_tokens", "norm_layers",
    "convolutions_at_few_positions", "stacked_gru", "laplacian_by_autograd",
]  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_an_update_never_looks_at_the_device(name, chunk_size):
    fn, model, batch = CASES[name].build()
    model.to("meta")
    jac = jacobian(fn, model, *(tensor.to("meta") for tensor in batch), chunk_size=chunk_size)
    vector, previous = torch.ones(5, device="meta"), torch.ones(jac.shape[1], device="meta")
    for result in (jac.gram(), jac.norms(), jac.diag(), jac.dense(), jac.matvec(previous)):
        assert result.is_meta
    assert jac.gram(cat([jac, jac])).is_meta
    jac.backward(vector * solve(jac, vector, ratio=vector, previous=previous))
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("shape", [(90, 4), (90, 200), (5000, 9000), (20_000, 600)])
@pytest.mark.parametrize("center", [False, True])
def test_a_warm_up_runs_the_float64_products_that_a_graph_captures(shape, center, monkeypatch):
    dense, runs = torch.ones(shape, device="meta"), []
    monkeypatch.setattr(_late, "note", lambda troubles: runs[-1].append("troubles counted"))
    monkeypatch.setattr(gram, "gram_kernel", lambda *key: runs[-1].append(key[2]))
    monkeypatch.setattr(gram, "_suits_triton", lambda *_: True)
    for may_wait in (True, False):
        runs.append([])
        monkeypatch.setattr(precision, "may_wait", lambda tensor, answer=may_wait: answer)
        solve(dense, dense[:, 0], ratio=dense[:, 0], previous=dense[0], center=center)
    assert runs[0] == runs[1]
    assert set(runs[0]) == {torch.float64, "troubles counted"}


def test_a_device_without_float64_sums_wide_layers_in_short_chains(monkeypatch):
    def in_one_chain(first, second):
        return torch.from_numpy((first[:, :, None] * second).numpy().cumsum(1)[:, -1].copy())

    for owner in (torch, torch.Tensor):
        monkeypatch.setattr(owner, "mm", in_one_chain)
    monkeypatch.setattr(gram, "widest", lambda device: torch.float32)
    pixels, total = torch.randint(1, 5, (4, 1, 28_224)) * (50 / 255), torch.zeros(4, 4)
    gram._add_by_tiles(total, [gram.Term(torch.ones(4, 1, 1), pixels, 0.0)])
    exact = pixels[:, 0].double() @ pixels[:, 0].double().T
    assert relative_error(total.tril(), exact.tril()) < 3e-6


def table(stored):
    """A sparse table, kept as the rows looked up, or whole because it has a hook."""
    model = nn.Embedding(9, 2, sparse=True)
    if stored:
        model.weight.register_hook(lambda grad: grad)
    return model, torch.tensor([[3, 5], [3, 5], [7, 7]])


@pytest.mark.parametrize("stored", [False, True])
def test_a_sparse_backward_never_counts_the_rows(stored, monkeypatch):
    model, tokens = table(stored)
    with pytest.warns(UserWarning, match="hook") if stored else nullcontext():
        jac = jacobian(lambda x: model(x).sum(), model, tokens)
    monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    with torch.profiler.profile() as profile:
        jac.backward(torch.tensor([1e9 + 1, -1e9, 2], dtype=torch.float64), sparse=True)
    names = {event.name for event in profile.events()}
    assert not names & {"aten::_coalesce", "aten::nonzero", "aten::_to_sparse", "aten::item"}
    grad = model.weight.grad.coalesce()
    assert grad.indices().tolist() == [[3, 5, 7]]
    assert grad.values().tolist() == [[1, 1], [1, 1], [4, 4]]


def policy(hidden):
    m = bag(mean=mlp(4, hidden, 2), log_std=torch.zeros(2))

    def log_prob(x, action):
        return Normal(m.mean(x), m.log_std.exp(), validate_args=False).log_prob(action).sum(-1)

    return log_prob, m, [torch.randn(60, 4), torch.randn(60, 2)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: policy(16),
        lambda: policy(1),
        CASES["convolutions_at_few_positions"].build,
        CASES["tied_table_few_tokens"].build,
    ],
    ids=["sample space", "parameter space", "convolutions", "tables"],
)
def test_a_trace_gives_the_answer_for_new_data(build):
    fn, model, batch = build()
    count, size = len(batch[0]), sum(p.numel() for p in model.parameters())

    def update(advantages, ratio, previous, *batch):
        jac = jacobian(fn, model, *batch)
        return jac.rmatvec(ratio * solve(jac, advantages, ratio=ratio, previous=previous) / count)

    trace = make_fx(update)(torch.ones(count), torch.ones(count), torch.zeros(size), *batch)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    batch = [(x * 2 if x.is_floating_point() else x).flip(0).roll(1, -1) for x in batch]
    advantages, ratio, previous = torch.randn(count), torch.rand(count), torch.randn(size)
    ratio[1] = 0
    expected = dense_step(loop_jacobian(fn, model, *batch)[0], advantages, ratio, 0.1, previous)[1]
    with torch.no_grad():
        assert relative_error(trace(advantages, ratio, previous, *batch), expected) < 1e-4
        ratio[0] = -1
        assert trace(advantages, ratio, previous, *batch).isnan().all()


@pytest.mark.parametrize(
    ("device", "samples", "form"),
    [("cpu", 2, "factored"), ("meta", 256, "stored"), ("meta", 4096, "factored")],
)
def test_a_device_stores_what_would_cost_more_in_launches_than_in_bytes(device, samples, form):
    model = nn.Conv2d(32, 32, 3, 2, 1, device=device)
    jac = jacobian(lambda x: model(x).sum(), model, torch.ones(samples, 32, 8, 8, device=device))
    assert forms(jac)["weight"].startswith(form)
