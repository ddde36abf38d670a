"""The exact Fisher matrix of one batch, inverted through products with it."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from fastclip._arguments import as_count
from fastclip._backends.batch import widest
from fastclip._backends.memory import densified
from fastclip.natural._preconditioner import Preconditioner
from fastclip.per_sample._jacobian import Jacobian
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.precision import may_wait, without_autocast

# Curvature below minus this share of the damping is too negative to be put down to rounding.
_NEGATIVE = 1e-3
# True products were linear to 0.03 even in bfloat16, and rounding errors to 0.2 at best.
_NOT_LINEAR = 0.08
_COPIES = ("Alias", "Clone", "Expand", "ToCopy", "View")


class ConjugateGradient(Preconditioner):
    """Fisher-vector products and a fixed number of conjugate-gradient steps, as in TRPO.

    ``solve`` never waits for the device: once converged, the remaining iterations change nothing.

    A KL divergence from any other distribution than the model's present one can curve downwards.
    If it is seen to, ``limit``, ``cap_kl`` and ``normalize`` warn, and take ``|step| |F step|``
    for ``step @ F @ step``.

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
    # Whether negative curvature was met since the last update; None if F cannot have any.
    _indefinite: Tensor | None = None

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

        Raises:
            ValueError: If the copy was not detached, or only in part. Finding that out takes two
                products, and a wait for the device.
        """
        if isinstance(curvature, Tensor):
            slopes = self._differentiate(curvature)
            product = functools.partial(_hessian_product, slopes, self._parameters)
            if may_wait(curvature):
                index = torch.arange(
                    sum(self._sizes), dtype=widest(self._device), device=self._device
                )
                probe = index.square_().cos_().to(self._dtype)
                self._refuse_if_flat(product, probe)
                self._refuse_if_half_detached(curvature, probe)
            self._product = product
            self._indefinite = torch.zeros((), dtype=torch.bool, device=self._device)
        else:
            self._product = functools.partial(_sampled_product, self._matrix_of(curvature))
            self._indefinite = None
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
        # Such a Function cuts the graph with a node that raises, but that `grad` never runs.
        if any(node.name() == "torch::autograd::Error" for node in _nodes(slopes)):
            raise ValueError(
                "the KL divergence goes through an autograd.Function that is once_differentiable, "
                "whose curvature autograd would leave out; pass a Jacobian to update instead"
            )
        return _Slopes(slopes)

    def _refuse_if_flat(self, product: Callable[[Tensor], Tensor], probe: Tensor) -> None:
        """Terms that cancel leave rounding errors, which unlike a true product are not linear."""
        first, second = (self._run(product, probe * scale) / scale for scale in (1, 0.7))
        if (first - second).abs().max() >= _NOT_LINEAR * first.abs().max() < math.inf:
            raise ValueError(
                "the Hessian of the KL divergence is zero, or lost in rounding; take the "
                "divergence from a detached copy of the distribution to the distribution itself"
            )

    def _refuse_if_half_detached(self, kl: Tensor, probe: Tensor) -> None:
        """Look for a difference or a ratio of two quantities that the parameters move alike.

        Zero curvature alone proves nothing: a trunk has none under a head that starts at zero.
        """
        pairs: list[tuple[Tensor, ...]] = []

        def stand_in(grads: Sequence[Tensor], _: object) -> tuple[Tensor, ...]:
            pairs.append(tuple(grad.clone().requires_grad_() for grad in grads))
            return pairs[-1]

        twins = [node for node in _nodes([kl]) if _compares_twins(node)]
        if not twins:
            return
        with contextlib.ExitStack() as hooks, without_autocast(self._device):
            for node in twins:
                hooks.enter_context(node.register_hook(stand_in))
            slopes = self._differentiate(kl)
            if not pairs:
                return
            # The derivative by a quantity's gradient is how far the probe moves that quantity.
            outputs, directions = _along(slopes, self._parameters, probe)
            sides = [side for pair in pairs for side in pair]
            moves = torch.autograd.grad(
                outputs, sides, directions, retain_graph=True, materialize_grads=True
            )
        if any(torch.equal(a, b) and a.any() for a, b in zip(moves[::2], moves[1::2], strict=True)):
            raise ValueError(
                "the KL divergence compares a part of the distribution with itself, which leaves "
                "that part no curvature; make the detached copy from all of its arguments, such as "
                "both the mean and the standard deviation"
            )

    def _watch(self, direction: Tensor, product: Tensor) -> None:
        """Record whether F curves downwards along ``direction``, given ``F @ direction``."""
        if self._indefinite is not None:
            floor = direction.square().sum() * (-_NEGATIVE * self.damping)
            self._indefinite = self._indefinite | ((direction * product).sum() < floor)

    def _curvature(self, step: Tensor, product: Tensor) -> Tensor:
        curvature = super()._curvature(step, product)
        if self._indefinite is None:
            return curvature
        self._watch(step, product)
        if may_wait(step) and bool(self._indefinite):
            warnings.warn(
                "the KL divergence has negative curvature, so its Hessian is no Fisher matrix, and "
                "the step is scaled by a cautious bound; take the divergence from a detached copy "
                "of the model's present distribution, not from an earlier policy's",
                RuntimeWarning,
                stacklevel=4,
            )
        # Upward and downward curvature cancel in step @ F @ step, but not in this bound on it.
        bound = torch.linalg.vector_norm(step) * torch.linalg.vector_norm(product)
        return torch.where(self._indefinite | (curvature < 0), bound, curvature)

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
            image = self._product(direction)
            self._watch(direction, image)
            image.add_(direction, alpha=self.damping)
            curvature = direction @ image
            idle = (error <= converged) | (curvature <= 0)  # false for NaN, which must spread
            length = torch.where(idle, 0, error / curvature)
            solution.addcmul_(direction, length)
            residual.addcmul_(image, length, value=-1)
            error, last = residual @ residual, error
            direction = torch.addcmul(residual, direction, torch.where(idle, 0, error / last))
        return solution.mul_(scale)


class _Slopes(list[Tensor | None]):
    """First derivatives, with their graph. No pickle or deep copy can hold a graph."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([None] * len(self),)


def _nodes(tensors: Iterable[Tensor | None]) -> set[Node]:
    pending, seen = [tensor.grad_fn for tensor in tensors if tensor is not None], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def _compares_twins(node: Node) -> bool:
    """Whether it subtracts or divides two results of the same kind of operation."""

    def origin(side: Node | None) -> str | None:
        while side is not None and side.name().startswith(_COPIES):
            side = side.next_functions[0][0]
        return None if side is None else side.name()

    if node.name() not in ("SubBackward0", "DivBackward0"):
        return False
    first, second = (origin(side) for side, _ in node.next_functions)
    return first is not None and first == second


def _sampled_product(matrix: Matrix, vector: Tensor) -> Tensor:
    if matrix.rows == 0:
        return torch.zeros_like(vector)
    dtype = matrix.working()
    weights = matrix.matvec(vector.to(matrix.device, dtype)) / matrix.samples
    return matrix.rmatvec(weights).to(vector)


def _along(
    slopes: Sequence[Tensor | None], parameters: Sequence[Tensor], vector: Tensor
) -> list[tuple[Tensor, ...]]:
    """The slopes that have a graph, and their pieces of ``vector``."""
    pieces = vector.split([parameter.numel() for parameter in parameters])
    curved = [
        (slope, piece.view(slope.shape).to(slope.device, slope.dtype))
        for slope, piece in zip(slopes, pieces, strict=True)
        if slope is not None and slope.grad_fn is not None
    ]
    if not curved:
        raise RuntimeError(
            "the graph of a KL divergence does not survive pickling or copying; call update() again"
        )
    return list(zip(*curved, strict=True))


def _hessian_product(
    slopes: Sequence[Tensor | None], parameters: Sequence[Tensor], vector: Tensor
) -> Tensor:
    outputs, directions = _along(slopes, parameters, vector)
    try:
        rows = torch.autograd.grad(
            outputs, parameters, directions, retain_graph=True, materialize_grads=True
        )
    except RuntimeError as error:
        if "derivative for" not in str(error):
            raise
        advice = (
            "compute it under sdpa_kernel(MATH), that is, inside "
            "`with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`, or pass"
            if "attention" in str(error)
            else "pass"
        )
        raise RuntimeError(
            f"the KL divergence goes through an operation with no second derivative ({error}); "
            f"{advice} a Jacobian to update instead"
        ) from error
    return torch.cat([densified(row).reshape(-1).to(vector) for row in rows])
