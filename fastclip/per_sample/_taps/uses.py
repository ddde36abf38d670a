"""What each use of a parameter contributes, and the block that a parameter's uses add up to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastclip.per_sample._matrix.blocks import Block, Factored, Lookups, Stored, row_ranges
from fastclip.per_sample._matrix.forms import BIAS, MANY_USES, factor_size, worth_factoring
from fastclip.per_sample._matrix.patches import Convolved, Factors, as_products
from fastclip.per_sample._matrix.precision import working


class ProductUse(NamedTuple):
    """A use in a matrix product or a convolution."""

    factors: Factors
    transposed: bool  # the layer computed x @ W, so the left factor is its input
    bias: int | None  # the position of the parameter that the layer added


class TableUse(NamedTuple):
    """A use as a table: sample i's gradient of row ``rows[i, t]`` is ``values[i, t]``."""

    rows: Tensor  # (N, T)
    values: Tensor  # (N, T, columns)
    sparse: bool


class OtherUse(NamedTuple):
    """Any other use, as each sample's gradient."""

    values: Tensor  # (N, size)
    reason: str
    weight: int | None = None  # for a bias, the position of its layer's weight
    sparse: bool = False


Use = ProductUse | TableUse | OtherUse


def by_token(tensor: Tensor, samples: int, width: int) -> Tensor:
    """``tensor`` as (N, T, width)."""
    return tensor.reshape(samples, -1, width)


class ParameterSum:
    """Adds up one parameter's parts as the backward pass finds them.

    Factors wait until they outgrow the gradients themselves, and are then multiplied out together.
    So memory stays within twice the smaller form, and many small uses cost one large product.
    """

    def __init__(self, shape: torch.Size, samples: int, *, keep_factors: bool) -> None:
        self._shape, self._samples = shape, samples
        self._products: list[Factors] = []
        self._lookups: list[TableUse] = []
        self._held = 0
        self._stored: Tensor | None = None
        self._owned = False  # whether _stored may be written: a bias's is its weight's factor
        self._form = MANY_USES
        self.kept: list[Factors] | None = [] if keep_factors else None
        self.sparse = True
        self.transposed = False
        self.only_products = True
        self.biases: set[int | None] = set()  # what this weight's layers added
        self.weights: set[int | None] = set()  # the layers that added this bias

    def add(self, part: Use) -> None:
        self.only_products &= isinstance(part, ProductUse)
        self.sparse &= not isinstance(part, ProductUse) and part.sparse
        self.weights.add(part.weight if isinstance(part, OtherUse) else None)
        if isinstance(part, OtherUse):
            if part.weight is None or self._form == MANY_USES:
                self._form = f"stored: {part.reason}"
            self._store(part.values, owned=False)
        elif isinstance(part, TableUse):
            self._lookups.append(part)
            self._held += part.values[0].numel()
        else:
            self.transposed = part.transposed  # the first use, since backward comes to it last
            self.biases.add(part.bias)
            self._products.append(part.factors)
            self._held += factor_size(part.factors.tokens, self._shape, part.factors.groups)
            if isinstance(part.factors, Convolved) and self._form == MANY_USES:
                self._form = "stored: a convolution"
            if self.kept is not None:
                self.kept.append(part.factors)
        if self._held and not self.sparse and not worth_factoring(self._held, self._shape):
            self._multiply_out()

    def _store(self, values: Tensor, *, owned: bool) -> None:
        if self._stored is None:
            self._stored, self._owned = values, owned
        elif self._owned:
            self._stored += values
        else:
            self._stored, self._owned = self._stored + values, True

    def _multiply_out(self) -> None:
        products, lookups = self._products, self._lookups
        self._products, self._lookups, self._held = [], [], 0
        like = products[0].tensors()[0] if products else lookups[0].values
        size, dtype = self._shape.numel(), working(like.dtype, like.device)
        if plain := [use for use in products if isinstance(use, Factored)]:
            joined = as_products(plain)
            if dtype == like.dtype:
                values = joined.left.mT @ joined.right
            else:
                values = like.new_empty(self._samples, joined.height, joined.width)
                for rows in row_ranges(self._samples, size, like):
                    values[rows] = joined.select(rows).matrix_rows(0, joined.height, dtype)
            self._store(values.flatten(1), owned=True)
        for use in products:
            if isinstance(use, Convolved):
                self._store(use.multiplied_out(dtype), owned=True)
        if lookups:
            table = like.new_zeros(self._samples, *self._shape)
            for index, values, _ in lookups:
                table.scatter_add_(1, index.unsqueeze(2).expand_as(values), values)
            self._store(table.flatten(1), owned=True)

    def block(self) -> Block:
        if self._stored is not None:
            if self._held:
                self._multiply_out()
            is_bias = len(self.weights) == 1 and None not in self.weights
            return Stored(self._stored, BIAS if is_bias else self._form)
        lookups = None
        if self._lookups:
            rows, values, _ = zip(*self._lookups, strict=True)
            samples = torch.arange(self._samples, device=rows[0].device).unsqueeze(1)
            entries = values[0] if len(values) == 1 else torch.cat(values, 1)
            lookups = Lookups(self._samples, self._shape[0], samples, torch.cat(rows, 1), entries)
            if not self._products:
                return lookups
        first = self._products[0]
        if len(self._products) == 1 and isinstance(first, Convolved) and first.tokens > 1:
            return first
        joined = as_products(self._products)
        return Factored(joined.left, joined.right, lookups)
