"""The products between the rows of two Jacobians, one parameter at a time."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.blocks import Block, Factored, Lookups, Stored
from fastclip.per_sample._matrix.forms import real_shape
from fastclip.per_sample._matrix.gram import row_ranges
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.patches import Convolved, as_products

_Summand = Stored | Factored | Lookups


def cross_gram(first: Matrix, second: Matrix) -> Tensor:
    """``first @ second.T``."""
    dtype = first.working()
    memory.require(
        first.device,
        f"the Gram matrix of {first.rows} x {second.rows} samples",
        {"the result": first.rows * second.rows * dtype.itemsize},
        "use fewer samples",
    )
    gram = torch.zeros(first.rows, second.rows, dtype=dtype, device=first.device)
    for left, right, parameter in zip(first.blocks, second.blocks, first.parameters, strict=True):
        if left and right and gram.numel():
            for a, b in itertools.product(_summands(left), _summands(right)):
                _add_pair(gram, a, b, real_shape(parameter))
    return gram


def _summands(block: Block) -> list[_Summand]:
    if isinstance(block, Convolved):
        return [as_products([block])]
    if isinstance(block, Factored) and block.lookups is not None:
        return [Factored(block.left, block.right), block.lookups]
    assert isinstance(block, _Summand)
    return [block]


def _add_pair(gram: Tensor, a: _Summand, b: _Summand, shape: torch.Size) -> None:
    if isinstance(a, Stored) and isinstance(b, Stored):
        for columns in row_ranges(shape.numel(), min(1024, max(gram.shape)), gram):
            gram.addmm_(a.values[:, columns].to(gram.dtype), b.values[:, columns].to(gram.dtype).T)
    elif isinstance(a, Lookups) and isinstance(b, Lookups):
        a.add_products(gram, b)
    elif isinstance(a, Factored) and isinstance(b, Lookups):
        gram += a.times_lookups(b, gram.dtype)
    elif isinstance(a, Lookups) and isinstance(b, Factored):
        gram += b.times_lookups(a, gram.dtype).T
    elif isinstance(a, Factored) and isinstance(b, Factored) and a.pairs_are_cheaper(b):
        _add_pairs_of_uses(gram, a, b)
    else:
        for rows in row_ranges(shape[0], max(gram.shape) * shape[1:].numel() // 4, gram):
            left, right = (_matrix_rows(block, rows, shape, gram.dtype) for block in (a, b))
            gram.addmm_(left, right.T)


def _add_pairs_of_uses(gram: Tensor, a: Factored, b: Factored) -> None:
    dtype = widest(gram.device) if a.may_cancel() or b.may_cancel() else gram.dtype
    left, right = b.left.flatten(0, 1).to(dtype).T, b.right.flatten(0, 1).to(dtype).T
    for rows in row_ranges(a.count, a.tokens * b.count * b.tokens // 4, gram):
        tile = (a.left[rows].to(dtype) @ left).mul_(a.right[rows].to(dtype) @ right)
        gram[rows] += tile.unflatten(2, (b.count, b.tokens)).sum((1, 3))


def _matrix_rows(block: _Summand, rows: slice, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Each sample's gradients of some rows of the parameter, flattened."""
    if isinstance(block, Stored):
        return block.values.unflatten(1, (shape[0], -1))[:, rows].flatten(1).to(dtype)
    if isinstance(block, Factored):
        return block.matrix_rows(rows.start, rows.stop, dtype).flatten(1)
    slab = block.values.new_zeros(block.count, len(range(shape[0])[rows]), shape[1], dtype=dtype)
    block.add_rows(slab, rows.start)
    return slab.flatten(1)
