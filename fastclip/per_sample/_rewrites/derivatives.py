"""``torch.autograd.grad`` inside ``fn``, taken beneath vmap.

Samples do not meet, so the derivative of their sum holds the derivative of each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastclip import _torch
from fastclip.per_sample._taps.tracker import Tracker, is_batched, unwrapped


class DerivativeTaken(BaseException):
    """The pass must start again with no layer tapped. No ``except Exception`` may swallow this."""


def requires_grad(tracker: Tracker, tensor: Tensor, requires_grad: bool = True) -> Tensor | None:
    if not is_batched(tensor):
        return None
    beneath = unwrapped(tensor)
    if beneath.requires_grad != requires_grad:
        beneath.requires_grad = requires_grad
    return tensor


def grad(
    tracker: Tracker,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...] | None:
    if not any(isinstance(output, Tensor) and is_batched(output) for output in outputs):
        return None  # the function that torch.func.vjp returns, at work on its own tensors
    if options.get("is_grads_batched") or not all(
        isinstance(tensor, Tensor) and is_batched(tensor) for tensor in (*outputs, *inputs)
    ):
        raise NotImplementedError("torch.autograd.grad is not by a tensor of the sample's own")
    if options.get("create_graph") and tracker.tapped_a_layer:  # its backward uses the weight again
        raise DerivativeTaken
    if grad_outputs is None:
        grad_outputs = [None] * len(outputs)
    elif isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs]
    seeds = []
    for output, seed in zip(outputs, grad_outputs, strict=True):
        if seed is None and output.numel() != 1:
            raise RuntimeError("torch.autograd.grad needs grad_outputs for several elements")
        seeds.append(tracker.lower(torch.ones_like(output) if seed is None else seed, "grad"))
    lowered = [tracker.lower(output, "grad") for output in outputs]
    with _torch.outside_transforms():
        results = torch.autograd.grad(lowered, [unwrapped(x) for x in inputs], seeds, **options)
    return tuple(
        None if result is None else tracker.lift(result.movedim(_torch.get_batch_dim(x), 0))
        for x, result in zip(inputs, results, strict=True)
    )
