"""Sparse tensors: sum repeated indices, then treat the stored values as dense tensors."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import (
    KERNEL_ORDERS,
    Batch,
    Findings,
    Request,
    Scalar,
    Update,
    Usage,
    is_limit,
    join_norms,
)
from fastclip._backends.choice import cpu_kernels_allowed, kernels_for
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.memory import check_readable, writing
from fastclip._backends.reference import check_dtype
from fastclip._backends.runs import Runs, sum_in_torch
from fastclip._backends.sparse_check import check_sums, is_proven
from fastclip._native import C

SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


class Coalesced(NamedTuple):
    original: Tensor
    tensor: Tensor
    """``original`` itself, or its equal with each index once."""
    norm: Tensor | None = None
    """As `Batch.reduce` gives it, if it came with the summing."""
    ranks: Tensor | None = None
    """`Runs.ranks`, if ``tensor`` ends in padding and so does not count as coalesced."""

    def commit(self) -> None:
        """Makes ``original`` hold ``tensor``, and remain the object that it was."""
        original, tensor = self.original, self.tensor
        if tensor is not original:
            with writing(original), torch.no_grad():
                if original.layout == torch.sparse_coo and not original.is_inference():
                    original.data = tensor
                else:
                    original.resize_as_sparse_(tensor).copy_(tensor)
        torch.autograd.graph.increment_version(original)


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The dense tensors that it is made of, with the values last."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in _BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _check_range(indices: Tensor, sizes: torch.Size) -> None:
    if indices.numel() == 0:
        return
    lows, highs = torch.stack(indices.aminmax(dim=1)).tolist()
    for dim, (low, high, size) in enumerate(zip(lows, highs, sizes, strict=True)):
        if low < 0 or high >= size:
            raise IndexError(
                f"a sparse gradient has index {low if low < 0 else high} in dimension {dim}, "
                f"whose size is {size}"
            )


def _coo(indices: Tensor, values: Tensor, shape: torch.Size, *, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _sum_on_cpu(coo: Tensor, order: float | None) -> Coalesced | None:
    indices = coo._indices().contiguous()
    values = coo._values().resolve_conj().resolve_neg().contiguous()
    groups = C.RowGroups(indices, len(values), coo.shape[: coo.sparse_dim()])
    new_indices = indices.new_empty(len(indices), groups.count)
    new_values = values.new_empty(groups.count, *values.shape[1:])
    lists, rest = C.split([values, new_values], None, Usage())
    if rest:
        return None
    measures = order in KERNEL_ORDERS and (order == 2 or not values.is_complex())
    norm = groups.sum(lists[0], new_indices, order if measures else None)
    return Coalesced(coo, _coo(new_indices, new_values, coo.shape, coalesced=True), norm)


def flattened(coo: Tensor) -> Tensor:
    """Each stored row's place in the table. An index out of range gives a place out of range."""
    indices = coo._indices()
    if len(indices) == 1:
        return indices[0]
    flat = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, coo.shape, strict=False):
        flat = torch.where((flat >= 0) & (index >= 0) & (index < size), flat * size + index, -1)
    return flat


def _unflattened(flat: Tensor, sizes: torch.Size) -> Tensor:
    if len(sizes) < 2:
        return flat.unsqueeze(0)[: len(sizes)]
    return torch.stack([flat // sizes[d + 1 :].numel() % size for d, size in enumerate(sizes)])


def with_every_row(dense: Tensor, sparse_dim: int) -> Tensor:
    sizes = dense.shape[:sparse_dim]
    indices = _unflattened(torch.arange(sizes.numel(), device=dense.device), sizes)
    values = dense.contiguous().view(sizes.numel(), *dense.shape[sparse_dim:])
    return _coo(indices, values, dense.shape, coalesced=True)


def has_every_row(coo: Tensor) -> bool:
    values = coo._values()
    return coo.is_coalesced() and values.is_contiguous() and values.numel() == coo.shape.numel()


def _sum_by_sorting(coo: Tensor) -> Coalesced:
    sizes = coo.shape[: coo.sparse_dim()]
    runs = Runs.of(flattened(coo), sizes.numel())
    values = coo._values().resolve_conj().resolve_neg().contiguous()
    sums = values.new_empty(runs.capacity, *values.shape[1:])
    lists, rest = C.split([values, sums], None, Usage())
    kernels = kernels_for(lists[0]) if sums.numel() and not rest else None
    fits = kernels is not None and kernels is not CpuBatch
    if kernels and fits and is_proven(check_sums, kernels, coo.device, coo.dtype.to_real()):
        kernels(lists[0]).sum_runs(runs, distinct := runs.keys.new_empty(runs.capacity))
    else:
        distinct, sums = sum_in_torch(runs, values)
    padded = _coo(_unflattened(distinct, sizes), sums, coo.shape, coalesced=False)
    item = Coalesced(coo, padded, ranks=runs.ranks)
    return trimmed([item])[0] if coo.is_cpu and not fits else item


def _sum_coo(coo: Tensor, order: float | None) -> Coalesced:
    is_done = coo.is_coalesced() and coo._values().is_contiguous()
    native = coo.is_cpu and type(coo) is Tensor and cpu_kernels_allowed()
    if is_done and native:  # torch takes that mark on trust, and here it is cheap to check.
        keys = flattened(coo)
        is_done = bool((keys[1:] > keys[:-1]).all())
    if not is_done and native and (done := _sum_on_cpu(coo, order)):
        return done
    sizes = coo.shape[: coo.sparse_dim()]
    if coo.is_cpu or 0 in sizes:  # A device asserts instead, where it uses the indices.
        _check_range(coo._indices(), sizes)
    if is_done:
        return Coalesced(coo, coo)
    if len(coo._values()) > 1:
        return _sum_by_sorting(coo)
    values = coo._values().new_empty(coo._values().shape).copy_(coo._values())
    return Coalesced(coo, _coo(coo._indices(), values, coo.shape, coalesced=True))


def summed(tensor: Tensor, order: float | None = None) -> Coalesced:
    """Sums repeated indices, leaving ``tensor`` alone. Call it without autograd.

    For a COO tensor it does not wait for the device, and so there the result has padding.
    """
    for part in _parts(tensor):
        check_readable(part)
    if tensor.layout == torch.sparse_coo:
        return _sum_coo(tensor, order)
    # A compressed tensor should repeat no index, but torch does not check that by default.
    entries = tensor.to_sparse_coo()
    distinct = coalesce(_coo(entries._indices(), entries._values(), tensor.shape, coalesced=False))
    if distinct.tensor._nnz() == entries._nnz():
        return Coalesced(tensor, tensor)
    return Coalesced(tensor, in_layout_of(tensor, distinct.tensor))


@torch.no_grad()
def each_summed(grads: list[Tensor]) -> list[Coalesced]:
    """Those that are sparse."""
    sparse = [grad for grad in grads if grad.layout in SPARSE_LAYOUTS]
    for grad in sparse:
        check_dtype(grad, clamps=False)
    return [summed(grad) for grad in sparse]


def trimmed(items: list[Coalesced]) -> list[Coalesced]:
    """The same without padding. It waits once for each device."""
    items = list(items)
    lasts: dict[torch.device, dict[int, Tensor]] = {}
    for i, item in enumerate(items):
        if item.ranks is not None:
            lasts.setdefault(item.ranks.device, {})[i] = item.ranks[-1]
    for each in lasts.values():
        for i, last in zip(each, torch.stack(list(each.values())).tolist(), strict=True):
            indices, values = _parts(items[i].tensor)
            parts = indices[:, : last + 1].contiguous(), values[: last + 1]
            original = items[i].original
            items[i] = Coalesced(original, _coo(*parts, original.shape, coalesced=True))
    return items


def coalesce(tensor: Tensor) -> Coalesced:
    return trimmed([summed(tensor)])[0]


@contextmanager
def summed_in_place(grads: list[Tensor]) -> Iterator[None]:
    """Gives each sparse gradient its sums. Inside the block those with padding count as coalesced,
    so that a step's norm, update and unscaling share one sort."""

    def mark(grad: Tensor, *, coalesced: bool) -> None:
        Coalesced(
            grad, _coo(grad._indices(), grad._values(), grad.shape, coalesced=coalesced)
        ).commit()

    items = each_summed(grads)
    try:
        for item in items:
            item.commit()
            if item.ranks is not None:
                mark(item.original, coalesced=True)
        yield
    finally:
        for item in items:
            if item.ranks is not None:
                mark(item.original, coalesced=False)


def _with_own_values(tensor: Tensor) -> Tensor:
    """An embedding's gradient may hold the very tensor that came down the graph."""
    if tensor.layout != torch.sparse_coo:
        return tensor.clone()
    return _coo(tensor._indices(), tensor._values().clone(), tensor.shape, coalesced=True)


def in_layout_of(model: Tensor, coo: Tensor) -> Tensor:
    if model.layout == torch.sparse_coo:
        return coo
    dims = model.dim() - model.dense_dim() - 2
    blocked = model.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = model.values().shape[dims + 1 : dims + 3] if blocked else None
    if dims == 0:
        return coo.to_sparse(layout=model.layout, blocksize=blocksize)

    # torch converts one matrix, so the batch is laid end to end along the compressed dimension.
    batch, shape = model.shape[:dims], list(model.shape[dims:])
    along, indices = 0 if model.layout in _BY_ROWS else 1, coo._indices()[dims:].clone()
    for dim in reversed(range(dims)):
        indices[along] += coo._indices()[dim] * shape[along]
        shape[along] *= batch[dim]
    long = _coo(indices, coo._values(), torch.Size(shape), coalesced=False).coalesce()
    starts, others, values = _parts(long.to_sparse(layout=model.layout, blocksize=blocksize))
    lines = (len(starts) - 1) // math.prod(batch)
    starts = starts.unfold(0, lines + 1, lines)
    starts = starts - starts[:, :1]
    if starts[:, -1].min() != starts[:, -1].max():
        raise ValueError(
            "a batched sparse gradient repeats indices in only some of its matrices, so its layout "
            "cannot hold their sums: convert it with to_sparse_coo()"
        )
    each = (*batch, len(others) // len(starts))
    parts = starts.view(*batch, -1), others.view(each), values.unflatten(0, each)
    return torch.sparse_compressed_tensor(
        *parts, model.shape, layout=model.layout, device=model.device, check_invariants=False
    )


def _stored(tensor: Tensor) -> Tensor:
    # Detached: torch cannot raise the version counter of a compressed tensor's complex values.
    return _parts(tensor)[-1].detach()


class SparseBatch(Batch):
    """A list with the sums of each sparse tensor's rows in that tensor's place."""

    @torch.no_grad()
    def __init__(
        self,
        tensors: list[Tensor],
        usage: Usage,
        outs: list[Tensor] | None,
        make: Callable[..., Batch],
    ) -> None:
        self.items: list[Coalesced] = []
        self.implicit_zeros: dict[int, int] = {}
        values, outs, known = list(tensors), outs and list(outs), {}
        for i, tensor in enumerate(tensors):
            if tensor.layout not in SPARSE_LAYOUTS:
                continue
            item = summed(tensor, usage.order)
            if usage.writes and item.tensor is tensor:
                item = Coalesced(tensor, _with_own_values(tensor))
            self.items.append(item)
            values[i] = _stored(item.tensor)
            if outs is not None:
                outs[i] = values[i]
            if zeros := math.prod(tensor.shape) - values[i].numel():
                self.implicit_zeros[i] = zeros * (2 if tensor.is_complex() else 1)
            if item.norm is not None:
                known[i] = item.norm
        self.values = make(values, usage, outs)
        self.parts = [self.values]
        self.device, self.dtype = self.values.device, self.values.dtype
        self.order = usage.order
        # The CPU has measured its sums while they were in cache, so only the others are read.
        self.known = list(known.values()) if self.device.type == "cpu" else []
        others = [each for i, each in enumerate(values) if i not in known]
        self.others = make(others, Usage(usage.order)) if self.known and others else None

    def _knows(self, request: Request) -> bool:
        unchanged = request.scale is None and request.clip_value == inf
        return bool(self.known) and unchanged and request.order == self.order

    def _commit(self) -> None:
        for item in self.items:
            item.commit()

    def reduce(self, request: Request) -> Tensor:
        order = request.order
        if self._knows(request):
            others = [] if self.others is None else [self.others.reduce(request).cpu()]
            return join_norms(torch.stack(self.known + others), order)
        norms = self.values.reduce(request)
        if order < 0 and self.implicit_zeros:
            return join_norms(torch.stack([norms, torch.zeros_like(norms)]), order)
        return norms

    def stats(self) -> Tensor:
        rows = self.values.stats()
        for i, zeros in self.implicit_zeros.items():
            rows[i, 1].clamp_(max=0)
            rows[i, 2].clamp_(min=0)
            rows[i, 3].add_(zeros)
        return rows

    def transform(self, request: Request) -> None:
        self.values.transform(request)
        self._commit()

    def run(self, request: Request, update: Update | None = None) -> Findings:
        if request.order < 0 or self._knows(request):
            return super().run(request, update)
        findings = self.values.run(request, update)
        if request.writes and update is None:
            self._commit()
        return findings

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        if order < 0 or self._knows(Request(order)):
            return super().clip(order, max_norm)
        norm = self.values.clip(order, max_norm)
        if is_limit(max_norm):
            self._commit()
        return norm
