"""Host syncs, found with no GPU: the meta device has no values, and a trace would keep old ones."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.fx.experimental.proxy_tensor import make_fx

from fastclip.per_sample import cat, jacobian
from fastclip.per_sample._matrix import precision
from fastclip.rat import solve
from tests.per_sample.oracle import dense_step, forms, loop_jacobian, relative_error
from tests.per_sample.zoo import CASES, bag, mlp

pytestmark = pytest.mark.filterwarnings("error:jacobian fell back")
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


@pytest.mark.parametrize("shape", [(90, 4), (90, 200), (5000, 9000)])
@pytest.mark.parametrize("center", [False, True])
def test_no_system_needs_a_look(shape, center):
    dense = torch.ones(shape, device="meta")
    assert solve(dense, dense[:, 0], ratio=dense[:, 0], previous=dense[0], center=center).is_meta


@pytest.mark.parametrize("shape", [(5000, 9000), (20_000, 600)])
@pytest.mark.parametrize("center", [False, True])
def test_a_large_system_outside_a_graph_looks_once(shape, center, monkeypatch):
    looks = []
    monkeypatch.setattr(precision, "may_wait", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda each: looks.append(each) or [0.0] * 3)
    dense = torch.ones(shape, device="meta")
    assert solve(dense, dense[:, 0], ratio=dense[:, 0], previous=dense[0], center=center).is_meta
    assert len(looks) == 1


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
