"""One parameter's columns of H, in each of the forms they are kept in.

Every method computes in the dtype of its tensor argument, or in the ``dtype`` it is given, so
that the same float32 factors also serve float64 algebra.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample._matrix import precision
from fastclip.per_sample._matrix.gram import SCRATCH, Term, add_terms, plain_term, row_ranges

# Squares of a sample's uses are summed in float64 once they exceed the result this many times.
_MAX_CANCELLATION = 8.0


def without_rows(tensor: Tensor, dropped: Tensor) -> Tensor:
    """``tensor`` with zeros in the rows that ``dropped``, (N, 1), marks."""
    if tensor.dim() != 2:
        dropped = dropped.view(-1, *[1] * (tensor.dim() - 1))
    return torch.where(dropped, 0, tensor)


class Block(abc.ABC):
    """The (N, size) gradients of one parameter. N counts H's rows here, and a row is a sample."""

    form: str  # how print(jac) describes it

    @abc.abstractmethod
    def tensors(self) -> list[Tensor]:
        """What the block keeps alive."""

    @abc.abstractmethod
    def select(self, rows: slice) -> Block:
        """The same columns of a range of H's rows."""

    @abc.abstractmethod
    def matvec(self, vector: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def rmatvec(self, weights: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def masked_rmatvec(self, weights: Tensor, dropped: Tensor) -> Tensor:
        """``rmatvec``, at the cost of a copy, with the rows that ``dropped`` marks as zeros."""

    @abc.abstractmethod
    def squared_norms(self, dtype: torch.dtype) -> Tensor: ...

    @abc.abstractmethod
    def diag(self, dtype: torch.dtype) -> Tensor: ...

    @abc.abstractmethod
    def add_dense(self, out: Tensor) -> None:
        """Add the gradients to ``out``, (N, size)."""

    @abc.abstractmethod
    def add_gram(self, gram: Tensor) -> None:
        """Add the block's share of the Gram matrix to the lower triangle."""


class Stored(Block):
    """Gradients held whole."""

    def __init__(self, values: Tensor, form: str) -> None:
        self.values = values
        self.form = form

    def tensors(self) -> list[Tensor]:
        return [self.values]

    def select(self, rows: slice) -> Stored:
        return Stored(self.values[rows], self.form)

    def _slabs(self) -> list[Tensor]:
        """Ranges of columns, so that no conversion or square doubles the memory held."""
        rows, size = self.values.shape
        ranges = row_ranges(size, min(rows // 2, SCRATCH // 1024), self.values)
        return [self.values[:, some] for some in ranges] if len(ranges) > 1 else [self.values]

    def _by_slab(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        results = [*map(compute, self._slabs())]
        return results[0] if len(results) == 1 else torch.cat(results)

    def matvec(self, vector: Tensor) -> Tensor:
        if vector.dtype == self.values.dtype or len(slabs := self._slabs()) == 1:
            return self.values.to(dtype=vector.dtype).mv(vector)
        total = vector.new_zeros(len(self.values))
        for slab, piece in zip(slabs, vector.split(slabs[0].shape[1]), strict=True):
            total.addmv_(slab.to(vector.dtype), piece)
        return total

    def rmatvec(self, weights: Tensor) -> Tensor:
        if weights.dtype == self.values.dtype:
            return weights @ self.values
        return self._by_slab(lambda slab: weights @ slab.to(dtype=weights.dtype))

    def masked_rmatvec(self, weights: Tensor, dropped: Tensor) -> Tensor:
        return self._by_slab(
            lambda slab: without_rows(slab, dropped).to(weights.dtype).t().mv(weights)
        )

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        norms = [torch.linalg.vector_norm(slab.to(dtype), dim=1) for slab in self._slabs()]
        return torch.stack(norms).square().sum(0)

    def diag(self, dtype: torch.dtype) -> Tensor:
        return self._by_slab(lambda slab: slab.to(dtype).square().sum(0))

    def add_dense(self, out: Tensor) -> None:
        out += self.values

    def gram_term(self, dtype: torch.dtype) -> Term | None:
        """Its share of the Gram matrix, if that can be summed in one go with those of others."""
        fits = dtype == self.values.dtype or len(self._slabs()) == 1
        return plain_term(self.values) if fits else None

    def add_gram(self, gram: Tensor) -> None:
        for slab in self._slabs():
            add_terms(gram, [plain_term(slab.to(gram.dtype))])


class Lookups(Block):
    """Gradients of a table that each sample reads a few rows of.

    Entry m holds ``values[m]``, the gradient of sample ``samples[m]`` for row ``rows[m]``. Entries
    are sorted by row, with one for each (row, sample) pair. Those left over once repeats are summed
    come last, and hold zeros: dropping them would cost a host sync.
    """

    form = "factored: rows looked up"

    def __init__(
        self, count: int, height: int, samples: Tensor, rows: Tensor, values: Tensor
    ) -> None:
        """Takes entries in any order. ``samples`` is broadcast to ``rows``."""
        self.count, self.height = count, height
        keys, order = (rows * count + samples).flatten().sort(stable=True)
        slots = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
        entries = values.flatten(0, -2)
        destinations = torch.empty_like(slots).scatter_(0, order, slots)
        used = int(slots[-1]) + 1 if precision.may_look(keys) and len(keys) else len(keys)
        self.values = entries.new_zeros(used, entries.shape[1]).index_add_(0, destinations, entries)
        keys = keys[-1:].repeat(used).scatter_(0, slots, keys)
        self.rows, self.samples = keys // count, keys % count

    def tensors(self) -> list[Tensor]:
        return [self.values, self.rows, self.samples]

    def select(self, rows: slice) -> Lookups:
        part, (start, stop, _) = copy.copy(self), rows.indices(self.count)
        inside = (self.samples >= start) & (self.samples < stop)
        part.count, samples = stop - start, self.samples - start
        if precision.may_look(inside):
            part.rows, part.samples = self.rows[inside], samples[inside]
            part.values = self.values[inside]
        else:
            part.samples = samples.clamp(0, part.count - 1)
            part.values = self.values.where(inside[:, None], 0)
        return part

    def _by_sample(self, entries: Tensor) -> Tensor:
        return entries.new_zeros(self.count).index_add_(0, self.samples, entries.sum(1))

    def _by_row(self, entries: Tensor) -> Tensor:
        table = entries.new_zeros(self.height, entries.shape[1])
        return table.index_add_(0, self.rows, entries).flatten()

    def matvec(self, vector: Tensor) -> Tensor:
        table = vector.view(self.height, self.values.shape[1])
        return self._by_sample(table[self.rows] * self.values.to(vector.dtype))

    def rmatvec(self, weights: Tensor) -> Tensor:
        return self._by_row(self.values.to(weights.dtype) * weights[self.samples].unsqueeze(1))

    def weighted_entries(self, weights: Tensor) -> Tensor:
        """Each entry times its sample's weight, and zero where that is zero."""
        own = weights[self.samples].unsqueeze(1)
        return without_rows(self.values.to(weights.dtype) * own, own == 0)

    def masked_rmatvec(self, weights: Tensor, dropped: Tensor) -> Tensor:
        return self._by_row(self.weighted_entries(weights))

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        return self._by_sample(self.values.to(dtype).square())

    def diag(self, dtype: torch.dtype) -> Tensor:
        return self._by_row(self.values.to(dtype).square())

    def add_dense(self, out: Tensor) -> None:
        self.add_rows(out.unflatten(1, (self.height, self.values.shape[1])), 0)

    def add_rows(self, slab: Tensor, start: int) -> None:
        """Add to ``slab``, (N, rows, columns), the entries of the rows from ``start`` on."""
        rows = self.rows - start
        inside = (rows >= 0) & (rows < slab.shape[1])
        if precision.may_look(rows):
            where, values = (self.samples[inside], rows[inside]), self.values[inside]
        else:
            where, values = (self.samples, rows * inside), self.values.where(inside[:, None], 0)
        slab.index_put_(where, values.to(slab.dtype), accumulate=True)

    def add_gram(self, gram: Tensor) -> None:
        self.add_products(gram, self, lower=True)

    def add_products(self, gram: Tensor, other: Lookups, *, lower: bool = False) -> None:
        """Only entries of the same row meet, and both lists are sorted by row."""
        for start in range(0, len(self.rows), 256):
            here, first, stop = slice(start, start + 256), 0, len(other.rows)
            rows = self.rows[here]
            if precision.may_look(rows):
                ends = torch.stack([rows[0], rows[-1] + 1])
                first, stop = torch.searchsorted(other.rows, ends).tolist()
            if lower:  # A row has at most N entries, whose samples ascend.
                first, stop = max(first, start - self.count + 1), here.stop
            band = slice(first, stop)
            tile = self.values[here].to(gram.dtype) @ other.values[band].to(gram.dtype).T
            tile.masked_fill_(rows[:, None] != other.rows[band], 0)
            spread = gram.new_zeros(len(tile), other.count).index_add_(1, other.samples[band], tile)
            gram.index_add_(0, self.samples[here], spread)


class Factored(Block):
    """Gradients of a matrix: sample i has ``sum over t of outer(left[i, t], right[i, t])``.

    A table that is both looked up and multiplied by, as in a tied language model, adds ``lookups``.
    """

    groups = 1  # only a convolution has more

    def __init__(self, left: Tensor, right: Tensor, lookups: Lookups | None = None) -> None:
        self.left, self.right, self.lookups = left, right, lookups
        self.count, self.tokens, self.height = left.shape
        self.width = right.shape[2]
        self._rank_one = self.tokens == 1 and lookups is None
        self.form = "factored" if self.tokens == 1 else f"factored: {self.tokens} uses a sample"
        if lookups is not None:
            self.form += ", and rows looked up"

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right, *(self.lookups.tensors() if self.lookups else [])]

    def select(self, rows: slice) -> Factored:
        return Factored(
            self.left[rows], self.right[rows], self.lookups and self.lookups.select(rows)
        )

    def sides(self, rows: slice) -> tuple[Tensor, Tensor]:
        """``left`` and ``right`` of some of H's rows, as the one group of a grouped layer."""
        return self.left[None, rows], self.right[None, rows]

    def matrix_rows(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """The gradients of some rows of the matrix, (N, rows, columns)."""
        slab = self.left[:, :, start:stop].to(dtype).mT @ self.right.to(dtype)
        if self.lookups is not None:
            self.lookups.add_rows(slab, start)
        return slab

    def _slabs(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """The gradients themselves, (N, size), a few rows of the matrix at a time."""
        converted = Factored(self.left, self.right.to(dtype), self.lookups)
        for rows in row_ranges(self.height, self.count * self.width // 2, self.left):
            yield converted.matrix_rows(rows.start, rows.stop, dtype).flatten(1)

    def _ranges(self) -> list[slice]:
        """Rows to take at once: enough that reading the whole matrix for each range is cheap."""
        size = min(self.height + self.width, SCRATCH // 2048)
        return row_ranges(self.count, self.tokens * size, self.left)

    def matvec(self, vector: Tensor) -> Tensor:
        matrix, total = vector.view(self.height, self.width), vector.new_empty(self.count)
        for rows in self._ranges():
            left, right = self.left[rows], self.right[rows]
            if self.height <= self.width:  # the narrower side is the one that is materialised
                total[rows] = (right.to(vector.dtype) @ matrix.T).mul_(left).sum((1, 2))
            else:
                total[rows] = (left.to(vector.dtype) @ matrix).mul_(right).sum((1, 2))
        return total if self.lookups is None else total + self.lookups.matvec(vector)

    def rmatvec(self, weights: Tensor) -> Tensor:
        if self.lookups is None:
            total = weights.new_zeros(self.height, self.width)
        else:
            total = self.lookups.rmatvec(weights).view(self.height, self.width)
        for rows in self._ranges():
            left, right = self.left[rows].to(weights.dtype), self.right[rows].to(weights.dtype)
            if self.height <= self.width:
                left = left * weights[rows, None, None]
            else:
                right = right * weights[rows, None, None]
            total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
        return total.flatten()

    def masked_rmatvec(self, weights: Tensor, dropped: Tensor) -> Tensor:
        masked = Factored(without_rows(self.left, dropped), without_rows(self.right, dropped))
        total = masked.rmatvec(weights)
        if self.lookups is not None:
            total += self.lookups.masked_rmatvec(weights, dropped)
        return total

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        if self._rank_one:
            left = torch.linalg.vector_norm(self.left, dim=(1, 2), dtype=dtype)
            return (left * torch.linalg.vector_norm(self.right, dim=(1, 2), dtype=dtype)).square()
        size = self.tokens * max(self.height, self.width, self.tokens)
        ranges = row_ranges(self.count, size, self.left)
        if not precision.may_look(self.left):  # where each range would take every lookup
            ranges = ranges if self.lookups is None else [slice(None)]
        return torch.cat([self.select(rows)._careful_squares().to(dtype) for rows in ranges])

    def _careful_squares(self) -> Tensor:
        """The uses can cancel, and squares lose twice the digits: those are taken in float64."""
        if precision.may_look(self.left):
            total, apart = self._squares(precision.working(self.left.dtype, self.left.device))
            if ((apart <= _MAX_CANCELLATION * total) & (total > 1e-15) & (total < 1e30)).all():
                return total
        return self._squares(widest(self.left.device))[0].clamp_min(0)

    def _squares(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each sample's squared norm, and what it would be if its uses were orthogonal."""
        left, right = self.left.to(dtype), self.right.to(dtype)
        products = (left @ left.mT).mul_(right @ right.mT)
        total, apart = products.sum((1, 2)), products.diagonal(0, 1, 2).sum(1)
        if (lookups := self.lookups) is not None:
            own = lookups.squared_norms(dtype)
            total, apart = total + own, apart + own
            for here in row_ranges(len(lookups.rows), self.tokens * self.width, left):
                samples = lookups.samples[here]
                mixed = (right[samples] @ lookups.values[here, :, None].to(dtype)).squeeze(2)
                mixed *= left[samples, :, lookups.rows[here]]
                total.index_add_(0, samples, mixed.sum(1), alpha=2)
        return total, apart

    def diag(self, dtype: torch.dtype) -> Tensor:
        if self._rank_one:
            left, right = self.left[:, 0].to(dtype), self.right[:, 0].to(dtype)
            return (left.square().T @ right.square()).flatten()
        return torch.cat([slab.square().sum(0) for slab in self._slabs(dtype)])

    def add_dense(self, out: Tensor) -> None:
        start = 0
        for slab in self._slabs(out.dtype):
            out[:, start : start + slab.shape[1]] += slab
            start += slab.shape[1]

    def pairs_are_cheaper(self, other: Factored) -> bool:
        """Multiply-adds for each pair of samples: every pair of uses, or the gradients whole."""
        forming = self.tokens / other.count + other.tokens / self.count
        by_pairs = self.tokens * other.tokens * (self.height + self.width)
        return by_pairs <= self.height * self.width * (1 + forming)

    def add_gram(self, gram: Tensor) -> None:
        if not self.pairs_are_cheaper(self):
            for slab in self._slabs(gram.dtype):
                add_terms(gram, [plain_term(slab)])
            return
        wide = widest(gram.device)
        if gram.dtype != wide and self.may_cancel():
            share = torch.zeros_like(gram, dtype=wide)
            self.add_gram(share)
            gram += share
            return
        add_terms(gram, [Term(self.left, self.right, 0.0)])
        if self.lookups is not None:
            self.lookups.add_gram(gram)
            mixed = self.times_lookups(self.lookups, gram.dtype)
            gram.add_(mixed).add_(mixed.T)

    def may_cancel(self) -> bool:
        """Whether some sample's uses nearly undo each other, as in ``f(x) - f(x + step)``."""
        if self.tokens == 1:
            return False
        if not precision.may_look(self.left):
            return True
        total, apart = Factored(self.left, self.right)._squares(self.left.dtype)
        return bool((apart > _MAX_CANCELLATION * total).any())

    def times_lookups(self, lookups: Lookups, dtype: torch.dtype) -> Tensor:
        """The products of each sample's outer products with each sample of ``lookups``."""
        right = self.right.to(dtype)
        mixed = right.new_zeros(self.count, lookups.count)
        for here in row_ranges(len(lookups.rows), self.count * self.tokens, right):
            tile = right @ lookups.values[here].to(dtype).T
            tile *= self.left.index_select(2, lookups.rows[here])
            mixed.index_add_(1, lookups.samples[here], tile.sum(1))
        return mixed
