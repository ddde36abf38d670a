"""Parameters whose memory is not their values, such as quantised ones. Only torch's class knows
which of their operations it may use, so it takes their step."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._backends.batch import Request, working_dtype
from fastclip._backends.reference import Scaling
from fastclip._clip.coalesce import coalesce_
from fastclip._rules import Method, Row


def is_opaque(weight: Tensor, method: Method) -> bool:
    own = _torch.local(weight)
    wraps = type(own).__torch_dispatch__ is not Tensor.__torch_dispatch__
    found = (wraps and not _torch.is_fake(own)) or own.layout != torch.strided or own.is_nested
    if found and method.storage.master_weights and weight.dtype.itemsize == 2:
        raise ValueError(
            f"master_weights=True can keep no copy of a {type(own).__name__} of layout {own.layout}"
        )
    return found


def step_by_torchs_class(
    rows: list[Row], state: dict[Tensor, Any], method: Method, request: Request
) -> None:
    if not rows or (request.found_inf is not None and request.found_inf):
        return
    scaling = Scaling.of(request)
    optimizer: Any = object.__new__(method.rule.torch_class)
    for group, weight, grad, *_ in rows:
        if grad.layout == torch.strided:
            clipped = scaling(grad, working_dtype(grad.dtype)).to(grad.dtype)
        else:
            coalesce_([clipped := grad.clone()])
            clipped.values().copy_(scaling(clipped.values(), working_dtype(grad.dtype)))
        alone = {**group, "params": [weight], "foreach": False, "fused": False}
        vars(optimizer).update(defaults=alone, param_groups=[alone], state=state)
        before, weight.grad = weight.grad, clipped
        try:
            inspect.unwrap(type(optimizer).step)(optimizer)  # The hooks have seen this step.
        finally:
            weight.grad = before
