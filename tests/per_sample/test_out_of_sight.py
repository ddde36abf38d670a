"""What happens where no torch function shows it: caught errors, hooks on nodes, and wrappers."""

import pytest
import torch
from torch import nn

from fastclip.per_sample import cat, jacobian
from tests import torchscript
from tests.per_sample.oracle import loop_jacobian
from tests.per_sample.zoo import bag, mlp

SAMPLES = torch.tensor([1.0, 3.0])


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class DoublingWithContext(Doubling):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def double_if_positive(x: torch.Tensor) -> torch.Tensor:
    return x * 2 if x.item() > 0 else x


class Branching(nn.Module):
    def forward(self, x):
        return double_if_positive(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling.apply,
        lambda: DoublingWithContext.apply,
        lambda: torchscript.script(double_if_positive),
        lambda: torchscript.script(Branching()),
    ],
    ids=["Function", "Function with setup_context", "script", "scripted module"],
)
def test_a_caught_refusal_of_vmap_takes_the_loop(make):
    m, double = bag(w=torch.ones(1)), make()

    def fn(x):
        y = m.w * x
        try:
            return double(y)
        except Exception:
            return y

    with pytest.warns(UserWarning, match="caught an error"):
        assert jacobian(fn, m, SAMPLES).dense().tolist() == [[2], [6]]


def double_or_give_up(x):
    try:
        return double_if_positive(x)
    except RuntimeError:
        return x


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_refusal_caught_inside_a_function_takes_the_loop(method):
    fields = {method: staticmethod(lambda *args: double_or_give_up(args[-1]))}
    function = type("Catching", (DoublingWithContext,), {"generate_vmap_rule": True, **fields})
    m = bag(w=torch.ones(1))
    with pytest.warns(UserWarning, match="caught an error"):
        jac = jacobian(lambda x: function.apply(m.w * x).square() / 4, m, SAMPLES)
    assert (jac.output.tolist(), jac.dense().tolist()) == ([1, 9], [[2], [18]])


def test_a_hook_on_an_activation_is_named():
    m = bag(w=torch.ones(1))

    def fn(x):
        (y := m.w * x).register_hook(lambda grad: 2 * grad)
        return y

    with pytest.warns(UserWarning, match="it calls register_hook"):
        assert jacobian(fn, m, SAMPLES).dense().tolist() == [[2], [6]]


def doubled(grads):
    return tuple(None if grad is None else 2 * grad for grad in grads)


@pytest.mark.parametrize("inside", [False, True])
def test_a_hook_on_a_parameters_node(inside):
    model = nn.Linear(1, 1, bias=False)
    node = model.weight.expand(1, 1).grad_fn.next_functions[0][0]
    handles = [] if inside else [node.register_prehook(doubled)]

    def fn(x):
        y = model(x[None])
        if not handles:
            handles.append(
                y.grad_fn.next_functions[1][0].next_functions[0][0].register_prehook(doubled)
            )
        return y

    with pytest.warns(UserWarning, match="fell back"):
        assert jacobian(fn, model, SAMPLES).dense().tolist() == [[2], [6]]
    handles[0].remove()
    assert jacobian(fn, model, SAMPLES).dense().tolist() == [[1], [3]]


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_a_layers_node_reached_from_above(register):
    model, x = mlp(4, 3, 1), torch.randn(5, 4)

    def fn(x):
        hidden = model[1](model[0](x))
        getattr(hidden.grad_fn.next_functions[0][0], register)(lambda grads, *_: doubled(grads))
        return model[2](hidden)

    with pytest.warns(UserWarning, match="grad_fn"):
        dense = jacobian(fn, model, x).dense()
    torch.testing.assert_close(dense, loop_jacobian(fn, model, x)[0].float())


@pytest.mark.parametrize(
    "given", [lambda ddp: ddp, nn.Module.parameters, nn.Sequential, lambda ddp: ddp.module]
)
def test_backward_refuses_a_model_that_it_would_not_average(given):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        jac = jacobian(ddp, given(ddp), SAMPLES[:, None])
        teacher = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        taught = torch.no_grad()(teacher)
        inner = jacobian(lambda x: ddp.module(x) + taught(x), ddp.module, SAMPLES[:, None])
    finally:
        torch.distributed.destroy_process_group()
    assert jac.norms().tolist() == [1, 3]
    for each in (jac, cat([inner, jac])):
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*\.module"):
            each.backward(each.output)
    assert ddp.module.weight.grad is None
    inner.backward(torch.ones(2))
    assert ddp.module.weight.grad.item() == 4
