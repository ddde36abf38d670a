"""The Gram matrix of factored layers: the sum of ``(G Gᵀ) ⊙ (A Aᵀ + constant)``, in one launch.

A program keeps one tile of the lower triangle in registers while it goes through the layers. All
that it needs to know comes as arguments, which a captured graph owns and replays.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from . import launch

# The words begin with these. Addresses are 0 for what is not wanted.
GRAM, ROWS, TERMS, ADDS, SCALE, DAMPING, DIAGONAL, FIRST_TERM = map(tl.constexpr, range(8))
# Each term then has these, so the address of term 2's right side is word 7 + 2 * 5 + 2.
LEFT, LEFT_WIDTH, RIGHT, RIGHT_WIDTH, CONSTANT, FIELDS = map(tl.constexpr, range(6))
# 2.6 KB of arguments, where every GPU takes 4 KB.
MAX_TERMS = tl.constexpr(64)
_WORDS = FIRST_TERM.value + MAX_TERMS.value * FIELDS.value
# Columns of a factor in each product: the fewest that tl.dot takes.
STEP = tl.constexpr(16)

_TYPES = {torch.float32: tl.float32, torch.float64: tl.float64}
# Three tiles are live. float64 serves small systems, where small tiles fill more multiprocessors.
_TILES = {torch.float32: 64, torch.float64: 32}


@triton.jit
def _field(words: tl.tuple, term: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """Arguments have no addresses, so an index into them is a chain of selections."""
    word = tl.zeros((), tl.int64)
    for each in tl.static_range(MAX_TERMS):
        word = tl.where(term == each, words[FIRST_TERM + each * FIELDS + field], word)
    return word


@triton.jit
def _products(
    factor: tl.tensor, width: tl.tensor, i: tl.tensor, j: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """``total`` plus the products of rows ``i`` with rows ``j`` of a contiguous matrix."""
    start = tl.zeros((), tl.int64)
    while start < width:
        k = start + tl.arange(0, STEP)
        first = tl.load(factor + i[:, None] * width + k[None, :], k[None, :] < width, 0)
        second = tl.load(factor + j[None, :] * width + k[:, None], k[:, None] < width, 0)
        first, second = first.to(total.dtype), second.to(total.dtype)
        # The default is TF32, which keeps only three digits.
        total = tl.dot(first, second, total, input_precision="ieee", out_dtype=total.dtype)
        start += STEP
    return total


@triton.jit
def gram_kernel(
    words: tl.tuple, SOURCE: tl.constexpr, SUM: tl.constexpr, TILE: tl.constexpr
) -> None:
    rows = words[ROWS].to(tl.int64)
    tiles = (rows + TILE - 1) // TILE
    down, across = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if across <= down:
        row, column = down * TILE + tl.arange(0, TILE), across * TILE + tl.arange(0, TILE)
        inside = (row[:, None] < rows) & (column[None, :] <= row[:, None])
        # Rows past the end read the last one, and are not stored.
        i, j = tl.minimum(row, rows - 1), tl.minimum(column, rows - 1)
        zeros = tl.zeros((TILE, TILE), SUM)
        total, term = zeros, tl.zeros((), tl.int32)
        while term < words[TERMS]:
            left = _field(words, term, LEFT).to(tl.pointer_type(SOURCE))
            right = _field(words, term, RIGHT).to(tl.pointer_type(SOURCE))
            grads = _products(left, _field(words, term, LEFT_WIDTH), i, j, zeros)
            inputs = _products(right, _field(words, term, RIGHT_WIDTH), i, j, zeros)
            total += grads * (inputs + _field(words, term, CONSTANT).to(SUM))
            term += 1
        places = words[GRAM].to(tl.int64).to(tl.pointer_type(SUM)) + i[:, None] * rows + j[None, :]
        if words[ADDS] != 0:
            total += tl.load(places, inside, 0)
        if words[SCALE] != 0:
            scale = words[SCALE].to(tl.int64).to(tl.pointer_type(tl.float64))
            diagonal = words[DIAGONAL].to(tl.int64).to(tl.pointer_type(tl.float64))
            damping = words[DAMPING].to(tl.int64).to(tl.float64, bitcast=True).to(SUM)
            on_diagonal = row[:, None] == column[None, :]
            own = diagonal + tl.broadcast_to(i[:, None], (TILE, TILE))
            tl.store(own, total.to(tl.float64), inside & on_diagonal)
            total *= tl.load(scale + i).to(SUM)[:, None]
            total *= tl.load(scale + j).to(SUM)[None, :]
            total = tl.where(on_diagonal, total + damping, total)
        tl.store(places, total, inside)


@lru_cache(maxsize=256)
def _launcher(device: torch.device, programs: int, *constants: Any) -> Any:
    grid = programs, 1, 1
    if launch.INTERPRETED:
        return gram_kernel[grid]
    # Triton compiles for an integer's width and divisibility. These claim nothing of the real ones.
    words = (2**62 + 1,) * _WORDS
    threads = 4 * constants[-1]  # With fewer for its tile, a program spills registers.
    warps = threads // driver.active.get_current_target().warp_size
    options = {"num_warps": warps, "enable_fp_fusion": True}
    return gram_kernel.warmup(words, *constants, grid=grid, **options)[grid]


def _side(factor: Tensor) -> tuple[int, int]:
    address = factor.data_ptr()
    return address, factor.shape[-1] if address else 0  # torch's lazy zeros have no memory.


def add_terms(
    gram: Tensor,
    terms: Sequence[tuple[Tensor, Tensor, float]],
    damped: tuple[Tensor, float, Tensor] | None,
    *,
    overwrite: bool,
) -> None:
    """Adds one or more terms of one dtype to the lower triangle. All tensors are contiguous.

    ``damped`` is a float64 scale, a damping, and a float64 place for the diagonal of the sum. The
    sum is then scaled on both sides, and the damping is added to its diagonal.
    """
    rows, tile, most = len(gram), _TILES[gram.dtype], MAX_TERMS.value
    constants = _TYPES[terms[0][0].dtype], _TYPES[gram.dtype], tile
    with launch.on_device(gram.device):
        run = _launcher(gram.device, (-(-rows // tile)) ** 2, *constants)
        for start in range(0, len(terms), most):
            some, ending = terms[start : start + most], (0, 0, 0)
            if damped is not None and start + most >= len(terms):
                (bits,) = struct.unpack("q", struct.pack("d", damped[1]))
                ending = damped[0].data_ptr(), bits, damped[2].data_ptr()
            words = [gram.data_ptr(), rows, len(some), int(start > 0 or not overwrite), *ending]
            for left, right, constant in some:
                words += (*_side(left), *_side(right), int(constant))
            run((*words, *[0] * (_WORDS - len(words))), *constants)
