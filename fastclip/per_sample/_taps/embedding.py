"""Taps on lookups in a parameter table. Each returns None for a call that it does not cover."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip import _torch
from fastclip.per_sample._taps.tracker import Tracker, is_dense
from fastclip.per_sample._taps.uses import TableUse, Use, by_token


def embedding(
    tracker: Tracker,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if max_norm is not None and tracker.vmapped:  # each sample would see the others' rows rescaled
        raise NotImplementedError("an embedding with max_norm rewrites its table")
    ref = tracker.find_matrix(weight)
    nested = tracker.inside_another_transform()
    if ref is None or ref.transposed or input.numel() == 0 or nested:
        if padding_idx is None or not tracker.vmapped:
            return None
        # vmap stacks per-sample tables, and would apply padding_idx to the first one alone.
        table = tracker.swap(weight, "embedding")
        found = F.embedding(input, table, None, max_norm, norm_type, scale_grad_by_freq)
        return found.where((input != padding_idx % len(weight)).unsqueeze(-1), found.detach())
    index = tracker.lower(input, "embedding")
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    result = F.embedding(index, weight, *options)
    rows = index.reshape(tracker.samples, -1).to(torch.int64, copy=True).contiguous()
    place = tracker.place
    if not sparse:
        tracker.expect_factors(ref.position, result.numel() // len(rows))

    def read(grad: Tensor) -> Iterator[tuple[int, Use]]:
        values = by_token(grad, len(rows), weight.shape[1])
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if padding_idx is not None:
            values = values.masked_fill((rows == padding_idx % len(weight)).unsqueeze(2), 0)
        if scale_grad_by_freq:  # by the frequency within the sample
            ordered = rows.sort().values
            first = torch.searchsorted(ordered, rows)
            values = values / (torch.searchsorted(ordered, rows, right=True) - first).unsqueeze(2)
        yield ref.position, TableUse(place(rows), place(values), sparse)

    return tracker.lift(tracker.tape.tap(result, (), read))


def raw_embedding(
    tracker: Tracker,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    padding = padding_idx if 0 <= padding_idx < len(weight) else None
    return embedding(tracker, indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def _may_become_embedding(tracker: Tracker, table: Tensor) -> bool:
    """Checkpointing runs the original operation again, and must find the same tensors saved."""
    return tracker.find_matrix(table) is not None and not _torch.has_saved_tensor_hooks()


def _takes_all(index: object) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def getitem(tracker: Tracker, table: Tensor, index: Any) -> Tensor | None:
    if not _may_become_embedding(tracker, table):
        return None
    if type(index) is tuple and len(index) in (1, 2) and all(map(_takes_all, index[1:])):
        index = index[0]
    if isinstance(index, slice):  # as in positions[:length]
        rows = range(len(table))[index]
        if rows.step < 0 or 2 * len(rows) > len(table):
            return None
        index = torch.arange(rows.start, max(rows.start, rows.stop), rows.step, device=table.device)
    if not is_dense(index) or index.dtype not in (torch.int32, torch.int64):
        return None
    index = index.to(table.device)
    return embedding(tracker, torch.where(index < 0, index + len(table), index), table)


def index_select(tracker: Tracker, input: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if len(others) != 2 or options or others[0] not in (0, -2) or others[1].dim() != 1:
        return None
    return embedding(tracker, others[1], input) if _may_become_embedding(tracker, input) else None


def embedding_bag(
    tracker: Tracker,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    per_sample_weights: Tensor | None,
    padding_idx: int | None,
    sparse: bool,
    **options: Any,
) -> Tensor | None:
    """Look the rows up, then pool them: vmap has no rule for the fused operation."""
    if not _may_become_embedding(tracker, weight) or scale_grad_by_freq or input.is_nested:
        return None
    rows = embedding(tracker, input.flatten(), weight, None, max_norm, norm_type, sparse=sparse)
    if rows is None:
        return None
    scales = tracker.swap(per_sample_weights, "embedding_bag")
    kept = input != (-1 if padding_idx is None else padding_idx % len(weight))
    if (
        input.dim() == 2
        and offsets is None
        and (mode == "sum" or (mode == "mean" and scales is None))
    ):
        rows = rows.unflatten(0, input.shape).where(kept.unsqueeze(2), 0)
        total = (rows if scales is None else rows * scales.unsqueeze(2)).sum(1)
        return total if mode == "sum" else total / kept.sum(1, keepdim=True).clamp_min(1)
    if tracker.vmapped:
        raise NotImplementedError("it has no rule for embedding_bag with offsets or mode='max'")
    index = torch.arange(len(rows), dtype=input.dtype, device=input.device).view_as(input)
    return F.embedding_bag(
        index.where(kept, len(rows)),
        F.pad(rows, (0, 0, 0, 1)),
        offsets,
        mode=mode,
        per_sample_weights=scales,
        padding_idx=len(rows),
        **options,
    )
