"""What a tensor's memory allows: reading it, writing it, and sharing it with another."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fastclip import _torch


def _has_own_memory(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
        and _torch.has_storage(tensor)
        and not _torch.is_lazy_zero(tensor)
    )


def _extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def check_readable(tensor: Tensor) -> None:
    """Raises where torch's own operations would crash the process."""
    if torch.compiler.is_compiling() or not (tensor.is_cpu or tensor.is_cuda):
        return
    if _has_own_memory(tensor) and (size := tensor.untyped_storage().nbytes()) < _extent(tensor):
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} has a storage of only {size} bytes. It has "
            "been freed, as FSDP frees what it has sharded: pass the shards instead."
        )


def check_writable(tensor: Tensor) -> None:
    """Raises what torch's in-place operations would, but before anything has been written."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.numel() == 0:
        return
    check_readable(tensor)
    if any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation. "
            f"(A gradient of shape {tuple(tensor.shape)} has strides {tensor.stride()}.)"
        )


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of those that are listed twice, or reach into the bytes that another spans."""
    found: set[int] = set()
    first: dict[int, int] = {}
    spans = []
    for i, tensor in enumerate(tensors):
        if first.setdefault(id(tensor), i) != i:
            found |= {i, first[id(tensor)]}
        elif _has_own_memory(tensor) and (start := tensor.data_ptr()):
            spans.append((start, start + _extent(tensor), i))
    reach, farthest = 0, 0
    for start, end, i in sorted(spans):
        if start < reach:
            found |= {i, farthest}
        if end > reach:
            reach, farthest = end, i
    return found


def writing(tensor: Tensor) -> AbstractContextManager[object]:
    """The mode in which ``tensor`` may be changed in place."""
    if not torch.compiler.is_compiling() and tensor.is_inference():
        return torch.inference_mode()
    return nullcontext()


def real_pairs(tensor: Tensor) -> Tensor:
    """A writable view. Conjugation is dropped: it commutes with all that is done to the view."""
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def densified(tensor: Tensor) -> Tensor:
    """``to_dense()``, which reads beyond the values of a single entry if their strides are odd."""
    if tensor.layout != torch.sparse_coo or tensor.sparse_dim() == 0:
        return tensor.to_dense()
    tensor = tensor.coalesce()
    values = tensor.values()
    # Adding, since padding repeats the last index.
    return values.new_zeros(tensor.shape).index_put_(
        tuple(tensor.indices()), values, accumulate=True
    )


def in_memory_order(tensor: Tensor, model: Tensor | None = None) -> Tensor:
    """A view with the dimensions in the order of ``model``'s strides, or else of its own."""
    strides = (tensor if model is None else model).stride()
    return tensor.permute(sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True))
