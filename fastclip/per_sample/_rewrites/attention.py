"""Attention under vmap, on torch's fused kernels and with no process-wide switch."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip import _torch
from fastclip.per_sample._taps.tracker import Tracker, is_batched, is_dense


def call_in_sight(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a function of ``F`` without its hand-over to the mode, which then sees inside it."""
    checks = ("has_torch_function", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    opened = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened(*args, **kwargs)


multi_head_attention = functools.partial(call_in_sight, F.multi_head_attention_forward)


def scaled_dot_product_attention(
    tracker: Tracker,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *others: Any,
    **options: Any,
) -> Tensor | None:
    """Fold the samples into the batch: vmap would run a fused kernel on one at a time."""
    given = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if not all(is_dense(t) and t.numel() for t in given) or min(t.dim() for t in given[:3]) < 2:
        return None
    dims = max(tensor.dim() for tensor in given[:3])
    batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in given[:3]))

    def fold(tensor: Tensor) -> Tensor:
        lowered = tracker.lower(tensor, "attention")
        ones = [1] * (len(batch) + 3 - tensor.dim())
        lowered = lowered.view(tracker.samples, *ones, *tensor.shape)
        return lowered.expand(-1, *batch, -1, -1, -1).flatten(0, -4)

    if attn_mask is not None and (
        is_batched(attn_mask) or attn_mask.requires_grad or attn_mask.dim() > 2
    ):
        attn_mask = fold(attn_mask)
    query, key, value = fold(query), fold(key), fold(value)
    with _torch.outside_transforms():  # or vmap would give dropout another sample dimension
        result = F.scaled_dot_product_attention(query, key, value, attn_mask, *others, **options)
    return tracker.lift(result.view(tracker.samples, *batch, *result.shape[-min(dims, 3) :]))
