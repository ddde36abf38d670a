"""Adaptive gradient clipping (AGC): each unit's gradient is limited by the size of its weights."""

from math import inf

import torch
from torch import Tensor

from fastclip._arguments import Tensors, as_bound, as_list, is_dtensor
from fastclip._backends.batch import Usage, widest, working_dtype
from fastclip._backends.choice import cpu_kernels_allowed
from fastclip._backends.memory import (
    check_readable,
    check_writable,
    overlapping,
    real_pairs,
    writing,
)
from fastclip._backends.reference import check_dtype
from fastclip._lists import first_of_each, warn_if_gradients
from fastclip._lists.sparse import SPARSE_LAYOUTS, Coalesced, coalesce, in_layout_of
from fastclip._native import C


def _squares(rows: Tensor) -> Tensor:
    """The sum of squares of each slice along dimension 0."""
    rows = real_pairs(rows).unsqueeze(-1)
    dims = tuple(range(1, rows.dim()))
    return torch.linalg.vector_norm(rows, dim=dims, dtype=widest(rows.device)).square()


def _as_units(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 1 else tensor.unsqueeze(0)


def _entries(tensor: Tensor) -> Tensor:
    """A sparse tensor as coalesced COO, with units along its first sparse dimension."""
    coo = coalesce(tensor).tensor.to_sparse_coo()
    if coo.sparse_dim() == 0:
        coo = coo.to_dense().to_sparse(min(coo.dim(), 1))
    return (coo if coo.dim() > 1 else coo.unsqueeze(0)).coalesce()


def _factors(weights: Tensor, grads: Tensor, clip_factor: float, eps: float) -> Tensor:
    """From the units' sums of squares."""
    limit, norm = weights.sqrt().clamp(min=eps) * clip_factor, grads.sqrt()
    return torch.where(norm < limit, 1.0, limit / norm.clamp(min=1e-6))


def _weight_squares(weight: Tensor, units: Tensor | None) -> Tensor:
    if weight.layout not in SPARSE_LAYOUTS:
        return _squares(_as_units(weight) if units is None else _as_units(weight)[units])
    entries = _entries(weight)
    each = _squares(entries.values())
    squares = each.new_zeros(len(entries)).index_add_(0, entries.indices()[0], each)
    return squares if units is None else squares[units]


def _scale_rows_(rows: Tensor, factors: Tensor) -> None:
    rows = real_pairs(rows)
    rows.mul_(factors.to(working_dtype(rows.dtype)).view(-1, *[1] * (rows.dim() - 1)))


def _clipped_sparse(weight: Tensor, grad: Tensor, clip_factor: float, eps: float) -> Coalesced:
    entries = _entries(grad).clone()
    units, unit_of = entries.indices()[0].unique_consecutive(return_inverse=True)
    each = _squares(entries.values())
    squares = each.new_zeros(len(units)).index_add_(0, unit_of, each)
    factors = _factors(_weight_squares(weight, units), squares, clip_factor, eps)
    _scale_rows_(entries.values(), factors[unit_of])
    if grad.dim() < 2:
        entries = entries[0].to_sparse_coo()  # A lone number comes out dense.
    return Coalesced(grad, in_layout_of(grad, entries.coalesce()))


def _clip_natively_(weight: Tensor, grad: Tensor, clip_factor: float, eps: float) -> bool:
    lists, rest = C.split([weight, grad], None, Usage())
    if rest or len(lists) != 1 or lists[0].gpu >= 0:
        return False
    units = grad.size(0) if grad.dim() > 1 else 1
    if units > 1 and not weight.stride(0) == grad.stride(0) == grad.numel() // units:
        return False
    torch.autograd.graph.increment_version(grad)
    C.cpu_clip_units(lists[0], units, clip_factor, eps)
    return True


def adaptive_clip_grad_(parameters: Tensors, clip_factor: float = 0.01, eps: float = 1e-3) -> None:
    """Clips each unit's gradient in place to ``clip_factor * max(norm of its weights, eps)``.

    A unit is a slice along dimension 0, or the whole of a tensor with fewer than two dimensions.
    The method is from Brock et al., High-Performance Large-Scale Image Recognition Without
    Normalization (2021).

    Args:
        parameters: a tensor or an iterable of tensors. Those without a gradient are skipped.
        clip_factor: the largest ratio of a gradient's norm to its weights'.
        eps: the smallest weight norm, so that zero weights can move.
    """
    clip_factor, eps = as_bound(clip_factor, "clip_factor"), as_bound(eps, "eps")
    parameters = first_of_each(as_list(parameters))[0]
    grads, _ = C.collect(parameters, Usage(grads=True))
    if not grads:
        warn_if_gradients(parameters, stacklevel=2)
    weights = [parameter for parameter in parameters if parameter.grad is not None]
    if any(map(is_dtensor, (*parameters, *grads))):
        raise NotImplementedError("adaptive_clip_grad_ does not take DTensor parameters")
    for weight, grad in zip(weights, grads, strict=True):
        check_readable(weight)
        check_dtype(grad, clamps=False)
        check_writable(grad)
        if grad.is_mkldnn or grad.is_nested:
            raise NotImplementedError("adaptive_clip_grad_ takes no mkldnn or nested gradients")
    if clip_factor == inf:
        return

    # Each has its own factors, so gradients that share memory must first be parted.
    for i in overlapping(grads):
        grads[i] = weights[i].grad = grads[i].detach().clone()
    pairs = [(weight, grad) for weight, grad in zip(weights, grads, strict=True) if grad.numel()]
    native = cpu_kernels_allowed()
    with torch.no_grad():
        # These can still raise, over an index, so they come before any write.
        staged = [
            _clipped_sparse(weight, grad, clip_factor, eps)
            for weight, grad in pairs
            if grad.layout in SPARSE_LAYOUTS
        ]
        for weight, grad in pairs:
            if grad.layout in SPARSE_LAYOUTS or grad._is_zerotensor():
                continue
            if not (native and _clip_natively_(weight, grad, clip_factor, eps)):
                squares = _weight_squares(weight, None), _squares(_as_units(grad))
                with writing(grad), torch.no_grad():
                    _scale_rows_(_as_units(grad), _factors(*squares, clip_factor, eps))
        for each in staged:
            each.commit()
