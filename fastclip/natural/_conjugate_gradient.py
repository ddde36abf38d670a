"""The exact Fisher matrix of one batch, inverted through products with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastclip._arguments import as_count
from fastclip.natural._preconditioner import Preconditioner
from fastclip.per_sample._jacobian import Jacobian


class ConjugateGradient(Preconditioner):
    """Fisher-vector products and a fixed number of conjugate-gradient steps, as in TRPO.

    It never waits for the device: once converged, the remaining iterations change nothing.

    Args:
        model: The module whose trainable parameters are preconditioned.
        damping: Added to the diagonal of F.
        iterations: How many products one :meth:`solve` takes.

    Example:
        >>> fisher = ConjugateGradient(model)
        >>> logits = model(inputs)
        >>> fixed = Categorical(logits=logits.detach())
        >>> fisher.update(kl_divergence(fixed, Categorical(logits=logits)).mean())
        >>> step = fisher.solve(gradient)
    """

    _product: Callable[[Tensor], Tensor]

    def __init__(self, model: nn.Module, *, damping: float = 0.1, iterations: int = 10) -> None:
        super().__init__(model, damping)
        self._iterations = as_count(iterations, "iterations")

    def update(self, curvature: Jacobian | Tensor, /) -> None:
        """Replace F by that of a new batch.

        Args:
            curvature: The mean KL divergence from a *detached* copy of the model's distribution
                to the distribution itself, whose Hessian is F. Its graph is kept, and serves until
                the parameters change or a backward pass frees it. Or a Jacobian H, for
                ``F = H.T @ H / N``.
        """
        if isinstance(curvature, Tensor):
            slopes = self._differentiate(curvature)
            self._product = functools.partial(_hessian_product, slopes, self._parameters)
        else:
            self._matrix_of(curvature)
            self._product = lambda v: curvature.rmatvec(curvature.matvec(v) / curvature.shape[0])
        self._updated = True

    def _differentiate(self, kl: Tensor) -> Sequence[Tensor | None]:
        if kl.numel() != 1:
            raise ValueError(
                f"the KL divergence must be one element, not of shape {tuple(kl.shape)}; "
                "take its mean over the batch"
            )
        slopes: Sequence[Tensor | None] = ()
        if kl.requires_grad:
            slopes = torch.autograd.grad(kl, self._parameters, create_graph=True, allow_unused=True)
        if not any(slope is not None and slope.requires_grad for slope in slopes):
            raise ValueError(
                "the KL divergence has no second derivative in the model's parameters; compute it "
                "outside no_grad(), and detach only its first distribution"
            )
        return slopes

    def _matvec(self, vector: Tensor) -> Tensor:
        return self._product(vector)

    def _solve(self, gradient: Tensor) -> Tensor:
        # At unit scale no square below leaves the dtype's range.
        limits = torch.finfo(gradient.dtype)
        scale = gradient.abs().max().clamp_min(limits.tiny)
        residual = gradient / scale
        solution, direction = torch.zeros_like(residual), residual.clone()
        error = residual @ residual
        converged = error * limits.eps**2
        for _ in range(self._iterations):
            image = self._product(direction).add_(direction, alpha=self.damping)
            curvature = direction @ image
            idle = (error <= converged) | (curvature <= 0)  # false for NaN, which must spread
            length = torch.where(idle, 0, error / curvature)
            solution.addcmul_(direction, length)
            residual.addcmul_(image, length, value=-1)
            error, last = residual @ residual, error
            direction = torch.addcmul(residual, direction, torch.where(idle, 0, error / last))
        return solution.mul_(scale)


def _hessian_product(
    slopes: Sequence[Tensor | None], parameters: Sequence[Tensor], vector: Tensor
) -> Tensor:
    pieces = vector.split([parameter.numel() for parameter in parameters])
    curved = [
        (slope, piece.view(slope.shape).to(slope.device, slope.dtype))
        for slope, piece in zip(slopes, pieces, strict=True)
        if slope is not None and slope.requires_grad
    ]
    outputs, directions = zip(*curved, strict=True)
    rows = torch.autograd.grad(
        outputs, parameters, directions, retain_graph=True, materialize_grads=True
    )
    return torch.cat([row.to_dense().reshape(-1).to(vector) for row in rows])
