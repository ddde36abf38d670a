"""Taps on products with a parameter matrix. Each returns None for a call that it does not cover."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastclip.per_sample._blocks import Factored
from fastclip.per_sample._parts import Gradients, Part, Product, by_token
from fastclip.per_sample._tracker import Tracker, is_batched, is_dense


def _product(
    tracker: Tracker,
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    flipped: bool,
    compute: Callable[[Tensor, Tensor | None], Tensor],
) -> Tensor | None:
    """Tap ``compute(x, bias)``: x times ``matrix`` if ``flipped``, and else times its transpose."""
    known = tracker.find_matrix(matrix)
    if known is None or not is_dense(x) or x.dim() == 0 or x.numel() == 0:
        return None
    transposed = known.transposed != flipped
    outputs, inputs = matrix.shape[::-1] if flipped else matrix.shape
    own_bias, late_bias = None, None
    if bias is not None:
        known_bias = tracker.find(bias)
        if known_bias is not None and bias.shape == (outputs,):
            own_bias = known_bias.position
        elif tracker.vmapped and (known_bias is not None or is_batched(bias)):
            bias, late_bias = None, tracker.swap(bias, "linear")
    x = tracker.lower(x, "linear, as its input")
    result = compute(x, bias)
    saved = tracker.save(x, result.dtype)
    samples, place = tracker.samples, tracker.place
    tracker.expect_factors(known.position, (x.numel() + result.numel()) // samples)

    def read(grad: Tensor) -> Iterator[tuple[int, Part]]:
        left = by_token(place(grad), samples, outputs)
        right = by_token(place(saved()), samples, inputs)
        if own_bias is not None:
            summed = left[:, 0] if left.shape[1] == 1 else left.sum(1)
            yield own_bias, Gradients(summed, "a bias that several layers share", known.position)
        if transposed:
            left, right = right, left
        yield known.position, Product(Factored(left, right), transposed, own_bias)

    result = tracker.lift(tracker.tape.tap(result, (x, bias if own_bias is None else None), read))
    return result if late_bias is None else result + late_bias.to(result.dtype)


def linear(
    tracker: Tracker, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    return _product(tracker, input, weight, bias, False, lambda x, b: F.linear(x, weight, b))


def matmul(tracker: Tracker, input: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if len(others) != 1 or options:
        return None
    return _product(tracker, input, others[0], None, True, lambda x, _: x @ others[0])


def addmm(tracker: Tracker, input: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if len(others) != 2 or options or input.dim() != 1 or others[0].dim() != 2:
        return None
    x, matrix = others
    return _product(tracker, x, matrix, input, True, lambda x, b: F.linear(x, matrix.T, b))
