"""The replacements for `torch.nn.utils`."""

import sys
from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastclip import _torch
from fastclip._arguments import (
    Tensors,
    as_bound,
    as_limit,
    as_list,
    as_number,
    as_scalar_tensor,
    check_tensors,
    is_dtensor,
)
from fastclip._backends.batch import Request, Usage, is_limit, widest, working_dtype
from fastclip._backends.memory import check_readable
from fastclip._backends.reference import check_dtype, norm_dtype
from fastclip._lists import batch_of
from fastclip._native import C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _refuse_nonfinite(norm: Tensor, order: float) -> None:
    if not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so "
            "it cannot be clipped. To disable this error and scale the gradients by the "
            "non-finite norm anyway, set `error_if_nonfinite=False`"
        )


def _differentiable_norm(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> Tensor:
    check_tensors(tensors, "tensors")
    for tensor in tensors:
        if is_dtensor(tensor) or tensor.layout != torch.strided:
            raise NotImplementedError("differentiable=True takes only plain dense tensors")
        check_dtype(tensor, clamps=False)
        check_readable(tensor)
    if not tensors:
        return torch.tensor(0.0, dtype=dtype)
    device, wide = tensors[0].device, widest(tensors[0].device)
    norms = [
        torch.linalg.vector_norm(each, order, dtype=torch.promote_types(each.dtype, wide))
        for each in tensors
        if each.numel()
    ] or [torch.zeros((), device=device)]
    norm = torch.linalg.vector_norm(torch.stack([each.to(device) for each in norms]), order)
    return norm.to(dtype or norm_dtype([each.dtype for each in tensors]))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Scales gradients in place by ``min(max_norm / (total_norm + 1e-6), 1)``.

    Args:
        parameters: a tensor or an iterable of tensors. Those without a gradient are skipped.
        max_norm: a number or a one-element tensor. ``inf`` measures and writes nothing.
        norm_type: the order of the norm, which may be ``"inf"``.
        error_if_nonfinite: raise ``RuntimeError``, before any write, if the norm is NaN or inf.
        foreach: accepted as in torch; it changes nothing.
        process_group: ranks that hold disjoint parts of the gradient, all of which must call.

    Returns:
        The norm of all the gradients as one vector, before clipping; float32 for float16.

    Example:
        >>> loss.backward()
        >>> total_norm = fastclip.clip_grad_norm_(model.parameters(), 1.0)
        >>> optimizer.step()
    """
    if type(parameters) is not list:
        parameters = as_list(parameters)
    if process_group is None and not is_dynamo_compiling():
        if "torch.distributed.fsdp" in sys.modules and _torch.has_fsdp1_shards(parameters):
            raise ValueError(
                "FSDP has sharded these parameters, so their norm would be one rank's. Pass "
                "process_group=model.process_group, or call model.clip_grad_norm_()."
            )
        norm = None if error_if_nonfinite else C.direct_clip(parameters, norm_type, max_norm)
        if norm is not None:
            return norm
    limit, order = as_limit(max_norm), as_number(norm_type, "norm_type")
    writes = is_limit(limit)
    batch = batch_of(parameters, Usage(order, grads=True, writes=writes), process_group)
    if batch is None:
        return torch.tensor(0.0)
    if not error_if_nonfinite:
        return batch.publish(batch.clip(order, limit))
    norm = batch.reduce(Request(order))[0].to(working_dtype(batch.dtype))
    _refuse_nonfinite(norm, order)
    if writes:
        batch.transform(Request(max_norm=limit, total_norm=norm))
    return batch.publish(norm.to(batch.dtype))


def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    dtype: torch.dtype | None = None,
    process_group: "ProcessGroup | None" = None,
    differentiable: bool = False,
) -> Tensor:
    """Returns the norm of ``tensors`` as one vector.

    Args:
        tensors: a tensor or an iterable of tensors: the gradients themselves, not their parameters.
        norm_type: the order of the norm, which may be ``"inf"``.
        error_if_nonfinite: raise ``RuntimeError`` if the norm is NaN or inf.
        foreach: accepted as in torch; it changes nothing.
        dtype: of the result. By default that of the tensors, but float32 for float16.
        process_group: ranks that hold disjoint parts of the vector, all of which must call.
        differentiable: make the norm of plain dense tensors part of the autograd graph, as for a
            gradient penalty. Its derivative at a norm of zero is zero.
    """
    order = as_number(norm_type, "norm_type")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` must be a real floating-point torch.dtype, not {dtype!r}")
    tensors = as_list(tensors, "tensors")
    if differentiable:
        if process_group is not None:
            raise NotImplementedError("differentiable=True takes no `process_group`")
        norm = _differentiable_norm(tensors, order, dtype)
        if error_if_nonfinite:
            _refuse_nonfinite(norm, order)
        return norm
    batch = batch_of(tensors, Usage(order), process_group)
    if batch is None:
        return torch.tensor(0.0, dtype=dtype)
    norm = batch.clip(order, inf) if dtype is None else batch.reduce(Request(order))[0].to(dtype)
    if error_if_nonfinite:
        _refuse_nonfinite(norm, order)
    return batch.publish(norm)


def clip_grads_with_norm_(
    parameters: Tensors,
    max_norm: float | Tensor,
    total_norm: float | Tensor,
    foreach: bool | None = None,
) -> None:
    """Scales gradients in place by ``min(max_norm / (total_norm + 1e-6), 1)``.

    Args:
        parameters: a tensor or an iterable of tensors. Those without a gradient are skipped.
        max_norm: a number or a one-element tensor. ``inf`` writes nothing.
        total_norm: a number or a one-element tensor, usually from :func:`get_total_norm`.
        foreach: accepted as in torch; it changes nothing.
    """
    limit = as_limit(max_norm)
    if isinstance(total_norm, Tensor):
        total_norm = as_scalar_tensor(total_norm, "total_norm")
    elif (total_norm := as_number(total_norm, "total_norm")) < 0:
        raise ValueError(f"`total_norm` cannot be negative, but is {total_norm}")
    writes = is_limit(limit)
    batch = batch_of(as_list(parameters), Usage(grads=True, writes=writes))
    if batch is None or not writes:
        return
    if not isinstance(total_norm, Tensor):
        total_norm = torch.tensor(total_norm, dtype=working_dtype(batch.dtype), device="cpu")
    elif total_norm.dtype not in (torch.float32, torch.float64):
        total_norm = total_norm.float()
    batch.transform(Request(max_norm=limit, total_norm=total_norm))


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps gradients in place to ``[-clip_value, clip_value]``. NaN stays NaN.

    Args:
        parameters: a tensor or an iterable of tensors. Those without a gradient are skipped.
        clip_value: the largest magnitude allowed.
        foreach: accepted as in torch; it changes nothing.
    """
    if type(parameters) is not list:
        parameters = as_list(parameters)
    if not is_dynamo_compiling() and C.direct_clamp(parameters, clip_value):
        return
    clip_value = as_bound(clip_value, "clip_value")
    batch = batch_of(parameters, Usage(grads=True, writes=True, clamps=True))
    if batch is not None:
        batch.transform(Request(clip_value=clip_value))
