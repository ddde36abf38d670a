"""The N x P matrix of per-sample gradients, as a row of blocks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastclip._backends.batch import widest
from fastclip._backends.memory import densified
from fastclip._clip.flat import new_grad
from fastclip._migrations import jacobian_state
from fastclip._torch import in_compiled_code
from fastclip.per_sample._matrix import memory, precision
from fastclip.per_sample._matrix.blocks import Lookups
from fastclip.per_sample._matrix.cross import cross_gram
from fastclip.per_sample._matrix.gram import mirror
from fastclip.per_sample._matrix.join import concatenate
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.precision import without_autocast
from fastclip.per_sample._trees import named_tensors, with_tensors

# A float32 sum of w_i H_i errs by about 3e-7 of the root sum of squares of its terms. It is redone
# in float64 when that is more than this many times the result, which keeps it within 1e-5.
_MAX_CANCELLATION = 20.0
# Up to this many elements of H, float64 costs less than finding out whether it is needed.
_CHEAPER_THAN_A_CHECK = 2**19


def _check_real(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a real tensor, not {kind}")


def check_vector(name: str, value: Tensor, length: int, meaning: str) -> None:
    """Raise unless ``value`` is a real tensor of shape ``(length,)``."""
    _check_real(name, value)
    if value.shape != (length,):
        raise ValueError(
            f"{name} must have shape ({length},), one element for each {meaning}, "
            f"but has shape {tuple(value.shape)}"
        )


@dataclasses.dataclass(eq=False, repr=False)
class Jacobian:
    """H, the matrix of per-sample gradients. Made by :func:`jacobian`.

    It has a column for each of the P trainable parameter elements, and a row for each of the N
    samples. If ``fn`` returns K elements there are N K rows, with each sample's together.

    Results are float32, or float64 if a parameter is. They do not depend on autocast or TF32, nor
    on later changes to the model or the batch, and they are not differentiable.

    Attributes:
        output: What ``fn`` returned, detached: (N,), or (N, K).
        aux: With ``has_aux``, what else ``fn`` returned, stacked over the samples and detached.
    """

    output: Tensor
    _matrix: Matrix
    aux: Any = None

    @property
    def shape(self) -> torch.Size:
        """(rows, P)."""
        return torch.Size((self._matrix.rows, self._matrix.size))

    @property
    def device(self) -> torch.device:
        """Where the results are."""
        return self._matrix.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the results."""
        return self._matrix.dtype

    def gram(self, other: Jacobian | None = None) -> Tensor:
        """Return ``H @ H.T``, or ``H @ H_other.T`` for a Jacobian of the same parameters."""
        if in_compiled_code():
            return cast(Tensor, torch.compiler.disable(Jacobian.gram)(self, other))
        matrix = self._matrix
        if matrix.rows and (other is None or other is self):
            return self._compute(lambda: mirror(matrix.gram(matrix.working()).lower()))
        second = matrix if other is None else _comparable(self, other, "other")
        return self._compute(lambda: cross_gram(matrix, second))

    def matvec(self, v: Tensor) -> Tensor:
        """Return ``H @ v``, for ``v`` of shape (P,), or (P, C) for several columns."""
        _check_real("v", v)
        if v.dim() != 2 or len(v) != self.shape[1]:
            check_vector("v", v, self.shape[1], "trainable parameter element")
        matrix = self._matrix
        dtype = torch.promote_types(matrix.working(), v.dtype)
        return self._by_column(lambda x: matrix.matvec(x.to(self.device, dtype)), v, matrix.rows)

    def rmatvec(self, w: Tensor) -> Tensor:
        """Return ``H.T @ w``, for one weight a row, or (rows, C) for several columns.

        The rows of ``w`` may also have the shape of ``output``. A row with weight zero adds
        nothing, even if it is not finite. A sum of float64 weights is taken in float64 whenever it
        cancels.
        """
        w = self._by_row(w)
        if w.dim() != 2 or len(w) != self.shape[0]:
            check_vector("w", w, self.shape[0], "row")
        return self._by_column(functools.partial(_flat_sum, self._matrix), w, self.shape[1])

    def backward(self, w: Tensor, *, sparse: bool = False) -> None:
        """Add ``H.T @ w`` to the parameters' ``.grad``.

        This is the gradient of ``(w * output).sum()``, as accurate as :meth:`rmatvec`. As in
        autograd, a parameter that ``fn`` did not use is left alone. No hooks run.

        Args:
            w: One weight a row, flat or in the shape of ``output``.
            sparse: Give a table that is only looked up with ``sparse=True`` a sparse gradient.

        Raises:
            RuntimeError: If the model is wrapped in ``DistributedDataParallel``, which would not
                average the result.
        """
        if wrapper := self._matrix.replicated_by:
            raise RuntimeError(
                f"this Jacobian is of {wrapper}, which would not average what backward adds, so "
                "the replicas would drift apart; use the wrapper's .module as model and in fn, "
                "and give optim.RAT a replica_group, or for another optimizer average .grad"
            )
        w = self._by_row(w)
        check_vector("w", w, self.shape[0], "row")
        with without_autocast(self.device):
            _accumulate(_gradients(self._matrix, w.detach(), sparse=sparse))

    def norms(self) -> Tensor:
        """Return the norm of each row."""
        wide = widest(self.device)  # because the squares can leave float32's range
        return self._compute(lambda: self._matrix.squared_norms(wide).sqrt())

    def diag(self) -> Tensor:
        """Return the diagonal of ``H.T @ H``, (P,)."""
        return self._compute(lambda: self._matrix.diag(self._matrix.working()))

    def dense(self) -> Tensor:
        """Return H itself."""
        return self._compute(lambda: self._matrix.dense(self._matrix.working()))

    def __repr__(self) -> str:
        matrix = self._matrix
        counted: set[int] = set()
        rows, total = [("parameter", "elements", "held", "form")], 0
        kept = {
            layer.weight: [use for piece in layer.pieces for use in piece]
            for layer in matrix.layers
        }
        for position, block in enumerate(matrix.blocks):
            held = 0
            for owner in (block, *kept.get(position, ())) if block else ():
                for storage in (tensor.untyped_storage() for tensor in owner.tensors()):
                    held += 0 if storage.data_ptr() in counted else storage.nbytes()
                    counted.add(storage.data_ptr())
            total += held
            size, form = matrix.sizes[position], block.form if block else "unused"
            rows.append((matrix.names[position], f"{size:,}", memory.format_bytes(held), form))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        whole = memory.format_bytes(self.shape.numel() * self.dtype.itemsize)
        title = (
            f"Jacobian, {matrix.rows:,} x {matrix.size:,}, {self.dtype} on {self.device}: "
            f"holds {total:,} bytes (dense: {whole})"
        )
        lines = ("{:<{w[0]}}  {:>{w[1]}}  {:>{w[2]}}  {}".format(*row, w=widths) for row in rows)
        return "\n  ".join([title, *lines])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(jacobian_state(state))

    def _by_row(self, w: Tensor) -> Tensor:
        _check_real("w", w)
        return w.flatten(0, 1) if w.shape[:2] == self.output.shape and w.dim() > 1 else w

    def _compute(self, work: Callable[[], Tensor]) -> Tensor:
        with without_autocast(self.device):
            return work().to(self.dtype)

    def _by_column(self, product: Callable[[Tensor], Tensor], given: Tensor, length: int) -> Tensor:
        if given.dim() == 1:
            return self._compute(lambda: product(given.detach()))
        result = torch.empty(length, given.shape[1], dtype=self.dtype, device=self.device)
        for i, column in enumerate(given.detach().T):
            result[:, i] = self._compute(functools.partial(product, column))
        return result


def _masked_sums(matrix: Matrix, w: Tensor) -> list[Tensor | None]:
    """Each block's share of ``H.T @ w``. A row of weight zero adds nothing, even if not finite."""
    if precision.may_look(w):
        sums = matrix.sums(w, masks=False)
        if w.all() or all(each is None or each.sum().isfinite() for each in sums):
            return sums
    return matrix.sums(w, masks=True)


def _weighted_sums(matrix: Matrix, w: Tensor) -> list[Tensor | None]:
    """``_masked_sums``, in float64 if ``w`` is and the sum cancels."""
    if w.dtype != torch.float64 or widest(matrix.device) != torch.float64:
        return _masked_sums(matrix, w.to(matrix.device, matrix.working()))
    w = w.to(matrix.device)
    worth_a_check = matrix.rows * matrix.size > _CHEAPER_THAN_A_CHECK and precision.may_look(w)
    if worth_a_check and (dtype := matrix.working()) != w.dtype:
        sums = _masked_sums(matrix, w.to(dtype))
        if matrix.known_squared_norms is None:
            matrix.known_squared_norms = matrix.squared_norms(dtype).double()
        terms = float(w.square() @ matrix.known_squared_norms.where(w != 0, 0)) ** 0.5
        result = math.hypot(*(float(torch.linalg.vector_norm(s)) for s in sums if s is not None))
        if terms <= _MAX_CANCELLATION * result and 1e-15 < result < 1e15:
            return sums
    return _masked_sums(matrix, w)


def _flat_sum(matrix: Matrix, w: Tensor) -> Tensor:
    sums = _weighted_sums(matrix, w)
    total = torch.empty(matrix.size, dtype=matrix.dtype, device=matrix.device)
    for out in reversed(total.split(list(matrix.sizes))):
        out[:] = 0 if (share := sums.pop()) is None else share.flatten()
    return total


def _as_grad(parameter: Tensor, share: Tensor) -> Tensor:
    if (
        type(parameter) is not nn.Parameter
        or parameter.is_complex()
        or not parameter.is_contiguous()
    ):
        return new_grad(parameter, share)
    return share.view_as(parameter).to(parameter.device, parameter.grad_dtype or parameter.dtype)


def _as_sparse_grad(table: Tensor, rows: Tensor, entries: Tensor) -> Tensor:
    """Rows may repeat, with zeros. Only the CPU drops those: to count them, a device would wait."""
    grad: Tensor = torch.ops.aten.embedding_sparse_backward(
        entries, rows, len(table), -1, scale_grad_by_freq=False
    ).to(table.device, table.grad_dtype or table.dtype)
    return grad.coalesce() if precision.may_look(table) else grad


def _gradients(matrix: Matrix, w: Tensor, *, sparse: bool) -> list[tuple[Tensor, Tensor]]:
    """Each used parameter with its share of ``H.T @ w``, laid out as its ``.grad`` would be."""
    tables = matrix.sparse if sparse else ()
    lookups = {at: block for at in tables if isinstance(block := matrix.blocks[at], Lookups)}
    if lookups:
        blocks = [None if at in lookups else block for at, block in enumerate(matrix.blocks)]
        matrix = dataclasses.replace(matrix, blocks=blocks, known_squared_norms=None)
    sums, grads = _weighted_sums(matrix, w), []
    for at, parameter in reversed(list(enumerate(matrix.parameters))):
        if (share := sums.pop()) is not None:  # popped, so that only one is ever held twice
            grad = _as_grad(parameter, share)
            if at in tables:
                used = grad.any(1)
                rows = torch.arange(len(used), device=used.device).where(used, used.byte().argmax())
                grad = _as_sparse_grad(parameter, rows, grad)
            grads.append((parameter, grad))
        elif at in lookups:  # such a table may be far too large to fill with zeros
            weights = w.to(matrix.device, torch.promote_types(w.dtype, matrix.dtype))
            rows, entries = lookups[at].rows, lookups[at].weighted_entries(weights)
            summed = torch.zeros_like(entries).index_add_(
                0, torch.searchsorted(rows, rows), entries
            )
            grads.append((parameter, _as_sparse_grad(parameter, rows, summed)))
    return grads


def _accumulate(grads: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, grad in grads:
        if parameter.grad is None:
            parameter.grad = grad
        elif parameter.grad.layout == torch.strided or grad.is_sparse:
            with torch.no_grad():
                parameter.grad.add_(grad)
        else:
            parameter.grad = grad.add_(densified(parameter.grad.detach()))


def _comparable(first: Jacobian, other: object, name: str) -> Matrix:
    """The matrix of ``other``, which must have the columns of ``first``."""
    if not isinstance(other, Jacobian):
        raise TypeError(f"{name} must come from per_sample.jacobian, not {type(other).__name__}")
    a, b = first._matrix, other._matrix
    if list(map(id, a.parameters)) != list(map(id, b.parameters)) or a.sizes != b.sizes:
        raise ValueError(f"{name} must be a Jacobian of the same parameters, in the same order")
    if (a.dtype, a.device) != (b.dtype, b.device):
        raise ValueError(
            f"{name} is {b.dtype} on {b.device}, but must be {a.dtype} on {a.device}; take both "
            "Jacobians before the model is converted, or both after"
        )
    return b


def cat(jacobians: Iterable[Jacobian]) -> Jacobian:
    """Join the rows of Jacobians of the same parameters. What was factored stays so.

    Args:
        jacobians: One or more, with the same number of outputs a sample. They are copied.

    Returns:
        A :class:`Jacobian` of all their samples. It has an ``aux`` if theirs are all alike.

    Example:
        >>> jac = cat([jacobian(residual, model, inside), jacobian(mismatch, model, boundary)])
    """
    listed = list(jacobians)
    if not listed:
        raise ValueError("jacobians is empty; cat needs at least one")
    for i, jac in enumerate(listed):
        _comparable(listed[0], jac, f"jacobians[{i}]")
    listed = [jac for jac in listed if jac.shape[0]] or listed[:1]
    shapes = [tuple(jac.output.shape) for jac in listed]
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            f"jacobians must have the same number of outputs a sample, but their outputs have "
            f"shapes {shapes}; let each fn return one element, and repeat the samples"
        )
    output = torch.cat([jac.output for jac in listed])
    with without_autocast(listed[0].device):
        matrix = concatenate([jac._matrix for jac in listed])
    return Jacobian(output, matrix, _cat_aux([jac.aux for jac in listed]))


def _cat_aux(trees: list[Any]) -> Any:
    found = [dict(named_tensors(tree, "aux")) for tree in trees]
    shapes = [{path: tensor.shape[1:] for path, tensor in each.items()} for each in found]
    if any(each != shapes[0] for each in shapes):
        return None
    return with_tensors(trees[0], [torch.cat([each[path] for each in found]) for path in found[0]])


def matrix_of(jac: Jacobian) -> Matrix:
    """The interface through which the rest of fastclip uses a Jacobian."""
    return jac._matrix
