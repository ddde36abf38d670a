"""The N x P matrix of per-sample gradients, as a row of blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip._flat import new_grad
from fastclip.per_sample import _memory, _precision
from fastclip.per_sample._blocks import Stored
from fastclip.per_sample._eager import in_compiled_code
from fastclip.per_sample._gram import mirror
from fastclip.per_sample._matrix import LinearLayer as LinearLayer  # old pickles name it here
from fastclip.per_sample._matrix import Matrix
from fastclip.per_sample._precision import plain_algebra

# A float32 sum of w_i H_i errs by about 3e-7 of the root sum of squares of its terms. It is redone
# in float64 when that is more than this many times the result, which keeps it within 1e-5.
_MAX_CANCELLATION = 20.0


def check_vector(name: str, value: Tensor, length: int, meaning: str) -> None:
    """Raise unless ``value`` is a real tensor of shape ``(length,)``."""
    if not isinstance(value, Tensor) or value.is_complex():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a real tensor, not {kind}")
    if value.shape != (length,):
        raise ValueError(
            f"{name} must have shape ({length},), one element for each {meaning}, "
            f"but has shape {tuple(value.shape)}"
        )


@dataclasses.dataclass(eq=False, repr=False)
class Jacobian:
    """H, the N x P matrix of per-sample gradients. Made by :func:`jacobian`.

    Results are float32, or float64 if a parameter is. They do not depend on autocast or TF32, nor
    on later changes to the model or the batch, and they are not differentiable.

    Attributes:
        output: (N,), what ``fn`` returned, detached.
    """

    output: Tensor
    _matrix: Matrix

    @property
    def shape(self) -> torch.Size:
        """(N, P)."""
        return torch.Size((self._matrix.rows, self._matrix.size))

    def gram(self) -> Tensor:
        """Return ``H @ H.T``, (N, N)."""
        if in_compiled_code():
            return cast(Tensor, torch.compiler.disable(Jacobian.gram)(self))
        with plain_algebra(self._matrix.device):
            return mirror(self._matrix.gram(self._matrix.working()).lower()).to(self._matrix.dtype)

    def matvec(self, v: Tensor) -> Tensor:
        """Return ``H @ v``, (N,), for ``v`` of shape (P,)."""
        check_vector("v", v, self.shape[1], "trainable parameter element")
        with plain_algebra(self._matrix.device):
            dtype = torch.promote_types(self._matrix.working(), v.dtype)
            return self._matrix.matvec(v.to(self._matrix.device, dtype)).to(self._matrix.dtype)

    def rmatvec(self, w: Tensor) -> Tensor:
        """Return ``H.T @ w``, (P,), for ``w`` of shape (N,).

        A sum of float64 weights is taken in float64 whenever it cancels.
        """
        return self._weighted_sum(w).to(self._matrix.dtype)

    def backward(self, w: Tensor) -> None:
        """Add ``H.T @ w`` to the parameters' ``.grad``, for ``w`` of shape (N,).

        This is the gradient of ``(w * output).sum()``, as accurate as :meth:`rmatvec`. As in
        autograd, a parameter that ``fn`` did not use is left alone. No hooks run, so
        ``DistributedDataParallel`` does not average the result.
        """
        pieces = self._weighted_sum(w).split(list(self._matrix.sizes))
        with torch.no_grad():
            grads = [
                (parameter, new_grad(parameter, piece))
                for parameter, block, piece in zip(
                    self._matrix.parameters, self._matrix.blocks, pieces, strict=True
                )
                if block is not None
            ]
            for parameter, grad in grads:
                if parameter.grad is None:
                    parameter.grad = grad
                elif parameter.grad.layout == torch.strided:
                    parameter.grad.add_(grad)
                else:
                    parameter.grad = grad.add_(parameter.grad.to_dense())

    def norms(self) -> Tensor:
        """Return each sample's gradient norm, (N,)."""
        with plain_algebra(
            self._matrix.device
        ):  # wide, because the squares can leave float32's range
            return (
                self._matrix.squared_norms(widest(self._matrix.device))
                .sqrt()
                .to(self._matrix.dtype)
            )

    def diag(self) -> Tensor:
        """Return the diagonal of ``H.T @ H``, (P,)."""
        with plain_algebra(self._matrix.device):
            return self._matrix.diag(self._matrix.working()).to(self._matrix.dtype)

    def dense(self) -> Tensor:
        """Return H itself, (N, P)."""
        with plain_algebra(self._matrix.device):
            return self._matrix.dense(self._matrix.working()).to(self._matrix.dtype)

    def __repr__(self) -> str:
        counted: set[int] = set()
        rows, total = [("parameter", "elements", "held", "form")], 0
        for name, size, block in zip(
            self._matrix.names, self._matrix.sizes, self._matrix.blocks, strict=True
        ):
            held = 0
            for storage in (
                tensor.untyped_storage() for tensor in (block.tensors() if block else [])
            ):
                held += 0 if storage.data_ptr() in counted else storage.nbytes()
                counted.add(storage.data_ptr())
            total += held
            rows.append(
                (name, f"{size:,}", _memory.format_bytes(held), block.form if block else "unused")
            )
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        samples, size = self.shape
        whole = _memory.format_bytes(samples * size * self._matrix.dtype.itemsize)
        title = (
            f"Jacobian, {samples:,} x {size:,}, {self._matrix.dtype} on {self._matrix.device}: "
            f"holds {total:,} bytes (dense: {whole})"
        )
        return "\n  ".join(
            [
                title,
                *("{:<{w[0]}}  {:>{w[1]}}  {:>{w[2]}}  {}".format(*row, w=widths) for row in rows),
            ]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_matrix" not in state:  # format 1 held the matrix's fields itself
            old = {key.lstrip("_"): value for key, value in state.items()}
            output, layers = old.pop("output"), old.pop("linear_layers")
            matrix = Matrix(len(output), len(output), layers=layers, **old)
            state = {"output": output, "_matrix": matrix}
        vars(self).update(state)

    def _weighted_sum(self, w: Tensor) -> Tensor:
        check_vector("w", w, self.shape[0], "sample")
        with plain_algebra(self._matrix.device):
            dtype = self._matrix.working()
            if w.dtype != torch.float64 or dtype == widest(self._matrix.device):
                return self._matrix.rmatvec(w.to(self._matrix.device, dtype))
            w = w.to(self._matrix.device)
            if _precision.may_look(w):
                total = self._matrix.rmatvec(w.to(dtype))
                if self._matrix.known_squared_norms is None:
                    self._matrix.known_squared_norms = self._matrix.squared_norms(dtype).double()
                terms = float(w.square() @ self._matrix.known_squared_norms) ** 0.5
                result = float(torch.linalg.vector_norm(total))
                if terms <= _MAX_CANCELLATION * result and 1e-15 < result < 1e15:
                    return total
            return self._matrix.rmatvec(w)


def matrix_of(jac: Jacobian) -> Matrix:
    """The interface through which the rest of fastclip uses a Jacobian."""
    return jac._matrix


def from_dense(gradients: Tensor | Mapping[str, Tensor]) -> Matrix:
    """View an (N, P) tensor, or the dict that ``vmap(grad(...))`` returns, as a ``Matrix``."""
    if isinstance(gradients, Tensor):
        if gradients.dim() != 2:
            raise ValueError(f"jac must have shape (N, P), but has shape {tuple(gradients.shape)}")
        gradients = {"jac": gradients}
    if not isinstance(gradients, Mapping) or not all(
        isinstance(value, Tensor) for value in gradients.values()
    ):
        raise TypeError(
            "jac must come from per_sample.jacobian, or be a real (N, P) tensor or a dict of "
            f"per-sample gradients, not this {type(gradients).__name__}"
        )
    tensors = list(gradients.values())
    if any(tensor.is_complex() for tensor in tensors):
        raise TypeError(
            "jac is complex, and solve is for real parameters; stack the real and imaginary parts "
            "as rows, torch.cat([h.real, h.imag]), and do the same with the advantages"
        )
    counts = {len(tensor) if tensor.dim() else 0 for tensor in tensors}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            "jac must hold the same number of samples, at least one, along dimension 0 of each "
            f"tensor, but has shapes {[tuple(tensor.shape) for tensor in tensors]}"
        )
    samples, device = counts.pop(), tensors[0].device
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    flat = [
        t.detach().to_dense().reshape(samples, t.numel() // samples).to(device) for t in tensors
    ]
    blocks = [Stored(values, "stored") for values in flat]
    sizes = [values.shape[1] for values in flat]
    return Matrix(samples, samples, list(gradients), sizes, blocks, dtype, device)
