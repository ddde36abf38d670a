"""Taps on products with a parameter matrix. Each returns None for a call that it does not cover."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastclip import _torch
from fastclip.per_sample._matrix.blocks import Factored
from fastclip.per_sample._taps.tracker import Tracker, is_batched, is_dense
from fastclip.per_sample._taps.uses import OtherUse, ProductUse, Use, by_token


def _product(
    tracker: Tracker,
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    compute: Callable[[Tensor, Tensor | None], Tensor],
    *,
    flipped: bool,
) -> Tensor | None:
    """Tap ``compute(x, bias)``: x times ``matrix`` if ``flipped``, and else times its transpose."""
    ref = tracker.find_matrix(matrix)
    if ref is None or not is_dense(x) or x.dim() == 0 or x.numel() == 0:
        return None
    transposed = ref.transposed != flipped
    outputs, inputs = matrix.shape[::-1] if flipped else matrix.shape
    own_bias, late_bias = None, None
    if bias is not None:
        bias_ref = tracker.find(bias)
        if bias_ref is not None and bias.shape == (outputs,):
            own_bias = bias_ref.position
        elif tracker.vmapped and (bias_ref is not None or is_batched(bias)):
            bias, late_bias = None, tracker.swap(bias, "linear")
    samples, place = tracker.samples, tracker.place

    def read(grad: Tensor) -> Iterator[tuple[int, Use]]:
        left, right = place(grad), by_token(place(saved()), samples, inputs)
        if own_bias is not None:
            summed = left.squeeze(1) if left.shape[1] == 1 else left.sum(1)
            yield own_bias, OtherUse(summed, "a bias that several layers share", ref.position)
        if transposed:
            left, right = right, left
        yield ref.position, ProductUse(Factored(left, right), transposed, own_bias)

    x = tracker.lower(x, "linear, as its input")
    with _torch.outside_transforms():  # vmap has no part in these, and would double their cost
        result = compute(x, bias)
        saved, size = tracker.save(x, result.dtype), result.numel()
        tracker.expect_factors(ref.position, (x.numel() + size) // samples)
        shape = samples, size // (samples * outputs), outputs
        result = tracker.tape.tap(result, (x, bias if own_bias is None else None), read, shape)
    result = tracker.lift(result)
    return result if late_bias is None else result + late_bias.to(result.dtype)


def linear(
    tracker: Tracker, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    return _product(
        tracker, input, weight, bias, lambda x, b: F.linear(x, weight, b), flipped=False
    )


def matmul(tracker: Tracker, input: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if len(others) != 1 or options:
        return None
    return _product(tracker, input, others[0], None, lambda x, _: x @ others[0], flipped=True)


def addmm(tracker: Tracker, input: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if len(others) != 2 or options or input.dim() != 1 or others[0].dim() != 2:
        return None
    x, matrix = others
    return _product(tracker, x, matrix, input, lambda x, b: F.linear(x, matrix.T, b), flipped=True)
