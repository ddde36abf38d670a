"""Complex parameters, whose elements are pairs of real columns."""

import pytest
import torch
from torch import nn

from fastclip import flat_grads, set_grads_from_flat
from fastclip.per_sample import cat, jacobian
from fastclip.rat import solve
from tests.per_sample.oracle import dense_step, relative_error
from tests.per_sample.zoo import bag, every_way

pytestmark = pytest.mark.filterwarnings("ignore:jacobian fell back")


def wave_function(dtype):
    m = bag(
        real=nn.Linear(4, 4, dtype=dtype.to_real()),
        conv=nn.Conv1d(1, 1, 3, padding=1, dtype=dtype),
        layer=nn.Linear(4, 3, dtype=dtype),
        table=torch.randn(3, 2, dtype=dtype).T,
        phase=torch.randn((), dtype=dtype),
    )

    def log_psi(x):
        hidden = m.layer(m.conv(m.real(x).to(dtype)))
        looked_up = m.table[(x[:, 0] > 0).long()] + (hidden @ m.table.H).sum()
        total = (hidden * looked_up).cosh().log().sum() + m.phase.conj() * m.phase.imag
        return torch.view_as_real(total + m.phase.real * x[0, 0])

    return log_psi, m


def as_columns(tensors):
    pairs = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([each.flatten() for each in pairs]).double()


@every_way
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_every_product_and_a_step_of_minsr(dtype, wrap, chunk_size):
    (fn, model), x = wave_function(dtype), torch.randn(5, 4, dtype=dtype.to_real())
    parameters = list(model.parameters())
    outputs = [output for sample in x for output in fn(sample[None])]
    rows = [torch.autograd.grad(output, parameters, retain_graph=True) for output in outputs]
    dense = torch.stack([as_columns(row) for row in rows])
    jac = jacobian(wrap(fn), model, x, chunk_size=chunk_size)
    assert (jac.shape, jac.dtype) == (dense.shape, dtype.to_real())
    assert relative_error(jac.dense(), dense) < 1e-5
    assert relative_error(jac.gram(cat([jac, jac])), (dense @ dense.T).repeat(1, 2)) < 1e-5

    energies, previous = torch.randn(10), torch.randn(jac.shape[1])
    step = dense_step(dense, energies, torch.full((10,), 2.0), 0.1, previous)[1]
    jac.backward(solve(jac, energies, previous=previous) / 5)
    assert [(p.grad.dtype, p.grad.stride()) for p in parameters] == [
        (p.dtype, p.stride()) for p in parameters
    ]
    assert relative_error(as_columns([p.grad for p in parameters]), step) < 1e-4
    assert relative_error(flat_grads(parameters), step) < 1e-4
    set_grads_from_flat(parameters, previous)
    assert torch.equal(as_columns([p.grad for p in parameters]), previous.double())
    with pytest.raises(TypeError, match="flat must be real"):
        set_grads_from_flat(parameters, previous.to(dtype))


@pytest.mark.filterwarnings("error:jacobian fell back")
def test_they_do_not_take_the_loop():
    fn, model = wave_function(torch.complex64)
    assert jacobian(fn, model, torch.randn(5, 4)).shape == (10, 20 + 2 * (4 + 15 + 6 + 1))
