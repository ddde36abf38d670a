"""Host syncs, counted with no GPU: on the meta device, any look at a value raises."""

import pytest
import torch

from fastclip.per_sample import cat, jacobian
from fastclip.rat import solve
from tests.per_sample.zoo import CASES


@pytest.mark.parametrize(
    "name",
    [
        "trunk_called_twice", "convolutions", "embeddings", "tied_table_few_tokens", "norm_layers",
        "convolutions_at_few_positions", "stacked_gru", "laplacian_by_autograd",
    ],
)  # fmt: skip
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_an_update_looks_at_the_device_once(name, chunk_size, monkeypatch):
    fn, model, batch = CASES[name].build()
    model.to("meta")
    jac = jacobian(fn, model, *(tensor.to("meta") for tensor in batch), chunk_size=chunk_size)
    vector, previous = torch.ones(5, device="meta"), torch.ones(jac.shape[1], device="meta")
    for result in (jac.gram(), jac.norms(), jac.diag(), jac.dense(), jac.matvec(previous)):
        assert result.is_meta
    assert jac.gram(cat([jac, jac])).is_meta

    looks = []

    def all_is_well(tensor):
        looks.append(tensor)
        return [0.0] * len(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", all_is_well)
    jac.backward(vector * solve(jac, vector, ratio=vector, previous=previous))
    assert len(looks) == 1
    assert all(parameter.grad.is_meta for parameter in model.parameters())
