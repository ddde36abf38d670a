"""Each benchmark: its contenders, and how to restore their input.

A contender whose name starts with "torch" is a baseline; the fastest one counts.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import utils

import fastclip
from bench.workloads import Shape

Contenders = dict[str, Callable[[], object]]


@dataclass
class Case:
    contenders: Contenders
    restore: Callable[[], object]


class Gradients:
    """Parameters with random gradients that can be put back."""

    def __init__(self, shapes: list[Shape], dtype: torch.dtype = torch.float32) -> None:
        torch.manual_seed(0)
        self.saved = [torch.randn(shape).to(dtype) for shape in shapes]
        self.grads = [grad.clone() for grad in self.saved]
        self.parameters = [nn.Parameter(torch.empty_like(grad)) for grad in self.grads]
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad
        self.norm = fastclip.get_total_norm(self.grads).item()

    def restore(self) -> None:
        torch._foreach_copy_(self.grads, self.saved)


def _both_torch_paths(call: Callable[..., object]) -> Contenders:
    return {f"torch foreach={foreach}": partial(call, foreach=foreach) for foreach in (True, False)}


def norm(data: Gradients, times_the_norm: float) -> Case:
    arguments = data.parameters, data.norm * times_the_norm
    theirs = _both_torch_paths(partial(utils.clip_grad_norm_, *arguments))
    return Case({**theirs, "fastclip": partial(fastclip.clip_grad_norm_, *arguments)}, data.restore)


def from_module(data: Gradients) -> Case:
    """With ``model.parameters()`` walked inside the call, over one module for two tensors."""
    model = nn.Sequential(*(nn.Module() for _ in range(0, len(data.parameters), 2)))
    for i, parameter in enumerate(data.parameters):
        model[i // 2].register_parameter(f"p{i}", parameter)
    limit = data.norm / 2
    theirs = _both_torch_paths(
        lambda foreach: utils.clip_grad_norm_(model.parameters(), limit, foreach=foreach)
    )
    return Case(
        {**theirs, "fastclip": lambda: fastclip.clip_grad_norm_(model.parameters(), limit)},
        data.restore,
    )


def value(data: Gradients, limit: float) -> Case:
    theirs = _both_torch_paths(partial(utils.clip_grad_value_, data.parameters, limit))
    return Case(
        {**theirs, "fastclip": partial(fastclip.clip_grad_value_, data.parameters, limit)},
        data.restore,
    )


def scaled(data: Gradients) -> Case:
    optimizer = torch.optim.SGD(data.parameters)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(torch.ones(()))
    limit = data.norm / 2048

    def restore() -> None:
        scaler.update(1024.0)
        data.restore()

    def theirs(foreach: bool) -> None:
        scaler.unscale_(optimizer)
        utils.clip_grad_norm_(data.parameters, limit, foreach=foreach)

    clipper = fastclip.Clipper(optimizer, limit, scaler=scaler)
    return Case({**_both_torch_paths(theirs), "fastclip": clipper.clip_}, restore)


def percentile(data: Gradients) -> Case:
    """The ceiling keeps the limit under the norm, so that every call clips."""
    high = data.norm / 2
    history = deque([high] * 100, maxlen=100)

    def theirs(foreach: bool) -> None:
        utils.get_total_norm(data.grads, foreach=foreach)
        utils.clip_grad_value_(data.parameters, 1.0, foreach=foreach)
        total_norm = utils.get_total_norm(data.grads, foreach=foreach)
        limit = min(np.percentile(history, 90), high)
        history.append(total_norm.item())
        utils.clip_grads_with_norm_(data.parameters, limit, total_norm, foreach=foreach)

    rule = fastclip.Percentile(90, 100, high, high=high)
    clipper = fastclip.Clipper(data.parameters, rule, clip_value=1.0)
    return Case({**_both_torch_paths(theirs), "fastclip": clipper.clip_}, data.restore)


def stats(data: Gradients, as_floats: bool) -> Case:
    named = [(f"layer{i}", parameter) for i, parameter in enumerate(data.parameters)]

    def theirs() -> object:
        return {
            name: (torch.linalg.vector_norm(grad).item(), grad.min().item(), grad.max().item())
            for name, p in named
            if (grad := p.grad) is not None
        }

    def ours() -> object:
        result = fastclip.grad_stats(named)
        return result.to_dict() if as_floats else result

    return Case({"torch": theirs, "fastclip": ours}, data.restore)


def sparse(width: int, rows: int, draw: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    """An embedding of a million rows, looked up at ``draw`` of uniform numbers, from 0 to 1."""
    torch.manual_seed(0)
    size = 1_000_000
    draws = draw(torch.rand(rows)) * (size - 1)
    indices, values = torch.randperm(size)[draws.long()][None], torch.randn(rows, width)
    weight = nn.Parameter(torch.empty(size, width))
    limit = math.sqrt(values.numel()) / 2

    def restore() -> None:
        weight.grad = torch.sparse_coo_tensor(
            indices.clone(), values.clone(), weight.shape, check_invariants=False
        )

    def theirs() -> None:
        assert weight.grad is not None
        weight.grad = weight.grad.coalesce()
        stored = weight.grad.values()
        stored.mul_((limit / (torch.linalg.vector_norm(stored) + 1e-6)).clamp(max=1.0))

    return Case(
        {"torch": theirs, "fastclip": lambda: fastclip.clip_grad_norm_(weight, limit)}, restore
    )


DENSE: dict[str, Callable[[Gradients], Case]] = {
    "clipping": partial(norm, times_the_norm=0.5),
    "under": partial(norm, times_the_norm=1000.0),
    "value": partial(value, limit=1.0),
    "outliers": partial(value, limit=4.0),
    "module": from_module,
    "scaler": scaled,
    "percentile": percentile,
    "stats": partial(stats, as_floats=False),
    "logged": partial(stats, as_floats=True),
}
SPARSE: dict[str, Callable[[], Case]] = {
    "1M x 64, 65,536 skewed rows": partial(sparse, 64, 65_536, lambda u: (1e6**u - 1) / (1e6 - 1)),
    "1M x 64, 65,536 cubed rows": partial(sparse, 64, 65_536, lambda u: u**3),
    "1M x 16, 500,000 rows": partial(sparse, 16, 500_000, lambda u: u),
}
