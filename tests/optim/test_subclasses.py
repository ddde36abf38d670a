"""Parameters whose memory is not their values get the update that torch's class gives them."""

import copy
from math import nan

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclip
from tests.optim.twins import NAMES, held, ours, theirs, weights

aten = torch.ops.aten


class Quantised(torch.Tensor):
    """Whole 256ths. Like torchao's training weights, it has only the operations that torch uses."""

    def __new__(cls, codes, dtype=torch.float32):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype)

    def __init__(self, codes, dtype=None):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if op is aten.detach.default:
            return cls(first.codes, first.dtype)
        plain = [x.codes / 256 if isinstance(x, cls) else x for x in args]
        if op.overloadpacket in (aten.zeros_like, aten.full_like, aten.add):
            return op(*plain, **kwargs)
        assert op.overloadpacket in (aten.add_, aten.addcdiv_, aten.mul_), op
        first.codes.copy_((op(*plain, **kwargs) * 256).round())
        return first


def parameters(dtype=torch.float32):
    return [nn.Parameter(Quantised(torch.arange(6, dtype=torch.int16), dtype)), *weights()]


@pytest.mark.parametrize("by_clipper", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_weight(name, by_clipper):
    options = {"weight_decay": 0.1}
    base = theirs(name, parameters(), **options)
    if by_clipper:
        step = fastclip.Clipper(mine := theirs(name, parameters(), **options), 1.0).step
    else:
        step = (mine := ours(name, parameters(), max_norm=1.0, **options)).step
    for size in (1, nan, 2, 3):
        for own, twin in zip(held(mine), held(base), strict=True):
            own.grad = torch.randn(own.shape) * size
            twin.grad = own.grad.clone()
        before = held(mine)[0].grad
        step()
        assert held(mine)[0].grad is before
        mine.load_state_dict(copy.deepcopy(mine.state_dict()))
        if nn.utils.clip_grad_norm_(held(base), 1.0).isfinite():
            base.step()
    assert held(mine)[0].codes.tolist() == held(base)[0].codes.tolist() != list(range(6))
    assert_close(held(mine)[1:], held(base)[1:])


def test_a_sparse_weight():
    weight = nn.Parameter(torch.tensor([0.0, 1.0, 1.0]).to_sparse())
    weight.grad = torch.tensor([0.0, 3.0, 4.0]).to_sparse()
    fastclip.optim.SGD([weight], 1.0, max_norm=1.0).step()
    assert_close(weight.detach().to_dense(), torch.tensor([0.0, 0.4, 0.2]))


def test_master_weights_are_refused():
    optimizer = ours(parameters=parameters(torch.bfloat16)[:1], master_weights=True)
    held(optimizer)[0].grad = torch.ones(6, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="no copy of a Quantised"):
        optimizer.step()


def test_a_fake_weight_is_stepped_without_a_look_at_any_value():
    with torch._subclasses.FakeTensorMode():
        optimizer = ours(parameters=[nn.Parameter(torch.zeros(2))])
        held(optimizer)[0].grad = torch.ones(2)
        optimizer.step()
        optimizer.found_inf = torch.zeros(())
        optimizer.step()
    assert optimizer.state[held(optimizer)[0]]["exp_avg"].shape == (2,)
