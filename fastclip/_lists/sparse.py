"""Sparse tensors: sum repeated indices, then treat the stored values as dense tensors."""

import math
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import KERNEL_ORDERS, Batch, Request, Usage, join_norms
from fastclip._backends.choice import cpu_kernels_allowed
from fastclip._backends.memory import check_readable, writing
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


def _coo(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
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
    return Coalesced(coo, _coo(new_indices, new_values, coo.shape, True), norm)


def _coalesce_coo(coo: Tensor, order: float | None) -> Coalesced:
    if coo.is_coalesced() and coo._values().is_contiguous():
        if coo.is_cpu:  # Elsewhere the check would wait for the device, and nothing here indexes.
            _check_range(coo._indices(), coo.shape[: coo.sparse_dim()])
        return Coalesced(coo, coo)
    native = coo.is_cpu and type(coo) is Tensor and cpu_kernels_allowed()
    if native and (done := _sum_on_cpu(coo, order)):
        return done
    _check_range(coo._indices(), coo.shape[: coo.sparse_dim()])
    # torch sums in the values' own dtype, where long runs of duplicates lose every digit.
    wide = torch.promote_types(coo.dtype, torch.float32 if coo.is_mps else torch.float64)
    summed = _coo(coo._indices(), coo._values().to(wide, copy=True), coo.shape, False).coalesce()
    values = summed._values().to(coo.dtype).contiguous()
    return Coalesced(coo, _coo(summed._indices(), values, coo.shape, True))


def coalesce(tensor: Tensor, order: float | None = None) -> Coalesced:
    """Sums repeated indices, leaving ``tensor`` alone. Call it without autograd."""
    for part in _parts(tensor):
        check_readable(part)
    if tensor.layout == torch.sparse_coo:
        return _coalesce_coo(tensor, order)
    # A compressed tensor should repeat no index, but torch does not check that by default.
    entries = tensor.to_sparse_coo()
    summed = _coalesce_coo(_coo(entries._indices(), entries._values(), tensor.shape, False), None)
    if summed.tensor._nnz() == entries._nnz():
        return Coalesced(tensor, tensor)
    return Coalesced(tensor, in_layout_of(tensor, summed.tensor))


def _with_own_values(tensor: Tensor) -> Tensor:
    """An embedding's gradient may hold the very tensor that came down the graph."""
    if tensor.layout != torch.sparse_coo:
        return tensor.clone()
    return _coo(tensor._indices(), tensor._values().clone(), tensor.shape, True)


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
    long = _coo(indices, coo._values(), torch.Size(shape), False).coalesce()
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


class SparseBatch(Batch):
    def __init__(
        self, tensors: list[Tensor], usage: Usage, make: Callable[[list[Tensor], Usage], Batch]
    ) -> None:
        self.items = [coalesce(tensor, usage.order) for tensor in tensors]
        for i, item in enumerate(self.items if usage.writes else ()):
            if item.tensor is item.original:
                self.items[i] = Coalesced(item.original, _with_own_values(item.tensor))
        self.order = usage.order
        # Detached: torch cannot raise the version counter of a compressed tensor's complex values.
        values = [item.tensor.values().detach() for item in self.items]
        self.implicit_zeros = [
            (math.prod(tensor.shape) - stored.numel()) * (2 if tensor.is_complex() else 1)
            for tensor, stored in zip(tensors, values, strict=True)
        ]
        self.values = make(values, usage)
        self.parts = [self.values]
        self.device, self.dtype = self.values.device, self.values.dtype

    def reduce(self, request: Request) -> Tensor:
        order = request.order
        known = [item.norm for item in self.items if item.norm is not None]
        unchanged = request.scale is None and request.clip_value == inf
        if unchanged and order == self.order and len(known) == len(self.items):
            return join_norms(torch.stack(known), order)
        norms = self.values.reduce(request)
        if order < 0 and any(self.implicit_zeros):
            return join_norms(torch.stack([norms, torch.zeros_like(norms)]), order)
        return norms

    def stats(self) -> Tensor:
        rows = self.values.stats()
        for row, zeros in zip(rows, self.implicit_zeros, strict=True):
            if zeros:
                row[1].clamp_(max=0)
                row[2].clamp_(min=0)
                row[3].add_(zeros)
        return rows

    def transform(self, request: Request) -> None:
        self.values.transform(request)
        for item in self.items:
            item.commit()
