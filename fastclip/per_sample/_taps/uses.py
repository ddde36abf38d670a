"""What each use of a parameter contributes, and the block that a parameter's uses add up to."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip.per_sample._matrix.blocks import Block, Factored, Lookups, Stored
from fastclip.per_sample._matrix.forms import BIAS, MANY_USES, factor_size
from fastclip.per_sample._matrix.gram import row_ranges
from fastclip.per_sample._matrix.patches import Convolved, Factors, as_products
from fastclip.per_sample._matrix.precision import without_autocast, working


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
    """Adds up one parameter's uses as the backward pass finds them.

    Factors wait until they outgrow the gradients themselves, and are then multiplied out together.
    So memory stays within twice the smaller form, and many small uses cost one large product.
    """

    def __init__(
        self,
        shape: torch.Size,
        samples: int,
        pays: Callable[[int, torch.Size], bool],
        *,
        keep_factors: bool,
    ) -> None:
        """``pays`` says whether factors of so many elements a sample should stand for a shape."""
        self._shape, self._samples, self._pays = shape, samples, pays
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

    def add(self, use: Use) -> None:
        self.only_products &= isinstance(use, ProductUse)
        self.sparse &= not isinstance(use, ProductUse) and use.sparse
        self.weights.add(use.weight if isinstance(use, OtherUse) else None)
        if isinstance(use, OtherUse):
            if use.weight is None or self._form == MANY_USES:
                self._form = f"stored: {use.reason}"
            self._store(use.values, owned=False)
        elif isinstance(use, TableUse):
            self._lookups.append(use)
            self._held += use.values[0].numel()
        else:
            self.transposed = use.transposed  # the first use, since backward comes to it last
            self.biases.add(use.bias)
            self._products.append(use.factors)
            self._held += factor_size(use.factors.tokens, self._shape, use.factors.groups)
            if isinstance(use.factors, Convolved) and self._form == MANY_USES:
                self._form = "stored: a convolution"
            if self.kept is not None:
                self.kept.append(use.factors)
        if self._held and not self.sparse and not self._pays(self._held, self._shape):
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
        with without_autocast(like.device):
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
