"""Taps on normalisation layers, which under vmap would each save a second activation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip.per_sample._matrix.gram import row_ranges
from fastclip.per_sample._taps.tracker import Tracker, is_dense
from fastclip.per_sample._taps.uses import OtherUse, Use


def _tap(
    tracker: Tracker,
    name: str,
    normalise: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    inner: int,
) -> Tensor | None:
    """``inner`` counts the consecutive elements of the input that share one of the weight."""
    ref, bias_ref = tracker.find(weight), tracker.find(bias)
    if not tracker.vmapped or weight is None or ref is None or ref.transposed:
        return None
    if bias is not None and (bias_ref is None or bias_ref.transposed):
        return None
    x = tracker.lower(input, name)
    result = normalise(x, weight, bias)
    saved, place = tracker.save(x, x.dtype), tracker.place

    def read(grad: Tensor) -> Iterator[tuple[int, Use]]:
        grads = place(grad).view(len(grad), -1, weight.numel(), inner)
        values = grads.new_empty(len(grad), weight.numel())
        for rows in row_ranges(len(grad), grads[0].numel(), grads):
            normalised = normalise(place(saved()[rows]), None, None).view_as(grads[rows])
            values[rows] = normalised.mul_(grads[rows]).sum((1, 3))
        yield ref.position, OtherUse(values, f"used by {name}")
        if bias_ref is not None:
            yield bias_ref.position, OtherUse(grads.sum((1, 3)), f"used by {name}")

    return tracker.lift(tracker.tape.tap(result, (x,), read))


def layer_norm(
    tracker: Tracker,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, normalized_shape, weight, bias, eps)

    if not is_dense(input) or input.numel() == 0 or input.dim() < len(normalized_shape):
        return None
    return _tap(tracker, "layer_norm", normalise, input, weight, bias, 1)


def group_norm(
    tracker: Tracker,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.group_norm(x.flatten(0, 1), num_groups, weight, bias, eps).view(x.shape)

    if not is_dense(input) or input.numel() == 0 or input.dim() < 2:
        return None
    return _tap(tracker, "group_norm", normalise, input, weight, bias, input.shape[2:].numel())


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """vmap has no rule for the fused operation, and would run it one sample at a time."""
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))
