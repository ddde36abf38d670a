"""The interface that the preconditioners share, and the rules that rescale a step."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastclip._arguments import as_bound, as_number
from fastclip._backends.batch import widest
from fastclip._clip.flat import refuse_dtensor
from fastclip._migrations import FORMAT_VERSION, check_format
from fastclip.per_sample._jacobian import Jacobian, check_vector, matrix_of
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.precision import without_autocast


class Preconditioner(abc.ABC):
    """An estimate F of a model's Fisher matrix, and the damped inverse of it.

    Vectors are flat, as :func:`fastclip.flat_grads` returns them. Results are float32, or float64
    if a parameter is, and are not differentiable. No method reads or writes a ``.grad``.

    Attributes:
        damping: What is added to the diagonal of F before it is inverted. It may be changed at
            any time.

    Example:
        >>> fisher.update(jac)
        >>> step = fisher.solve(fastclip.flat_grads(model.parameters()))
        >>> fastclip.set_grads_from_flat(model.parameters(), fisher.cap_kl(step, 1e-3, lr=0.05))
    """

    def __init__(self, model: nn.Module, damping: float) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"`model` must be an nn.Module, not {type(model).__name__}; pass the model itself"
            )
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self._named:
            raise ValueError("`model` has no trainable parameters; unfreeze those to precondition")
        for name, parameter in self._named.items():
            refuse_dtensor(parameter, f"parameter '{name}'")
            if parameter.is_complex():
                raise TypeError(f"parameter '{name}' is {parameter.dtype}; it must be real")
        self._parameters: list[Tensor] = list(self._named.values())
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._updated = False
        self.damping = damping

    @property
    def damping(self) -> float:
        return self._damping

    @damping.setter
    def damping(self, value: float) -> None:
        number = as_number(value, "damping")
        if not 0 < number < math.inf:
            raise ValueError(f"`damping` must be positive and finite, such as 0.1, not {number}")
        self._damping = number

    @abc.abstractmethod
    def update(self, curvature: Jacobian, /) -> None:
        """Take in a batch's curvature: the Jacobian of its log-probabilities."""

    def solve(self, gradient: Tensor) -> Tensor:
        """Return the natural gradient ``(F + damping I)^-1 gradient``, (P,)."""
        return self._run(self._solve, self._take(gradient, "gradient")).to(self._dtype)

    def matvec(self, vector: Tensor) -> Tensor:
        """Return ``F @ vector``, (P,), without the damping."""
        return self._run(self._matvec, self._take(vector, "vector")).to(self._dtype)

    def limit(self, step: Tensor, limit: float, norm: Literal["fisher", "l2"] = "fisher") -> Tensor:
        """Return ``step * min(limit / q, 1)``, where q is the step's squared norm.

        This is not a clip: the further q is above the limit, the shorter the result.

        Args:
            step: (P,).
            limit: The largest q that leaves the step as it is.
            norm: ``"fisher"`` for ``q = step @ F @ step``, ``"l2"`` for ``q = step @ step``.
        """
        limit = as_bound(limit, "limit")
        if norm not in ("fisher", "l2"):
            raise ValueError(f"`norm` must be 'fisher' or 'l2', not {norm!r}")
        step, q = self._measure(step, fisher=norm == "fisher")
        return step * torch.where(q <= limit, 1, limit / q).to(step.dtype)

    def cap_kl(self, step: Tensor, max_kl: float, lr: float = 1.0) -> Tensor:
        """Shorten ``step`` until the KL divergence that F predicts for it is at most ``max_kl``.

        Args:
            step: (P,).
            max_kl: The bound on ``lr**2 * step @ F @ step / 2``.
            lr: The learning rate that the step will be multiplied by.
        """
        max_kl, lr = as_bound(max_kl, "max_kl"), as_bound(lr, "lr")
        step, q = self._measure(step)
        kl = q * (lr * lr / 2)
        return step * torch.where(kl <= max_kl, 1, (max_kl / kl).sqrt()).to(step.dtype)

    def normalize(self, step: Tensor) -> Tensor:
        """Scale ``step`` so that ``step @ F @ step`` is 1; one for which it is 0 is left alone."""
        step, q = self._measure(step)
        return step * torch.where(q <= 0, 1, q.rsqrt()).to(step.dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return what past batches have taught; the constructor's arguments are not in it."""
        return {"format_version": FORMAT_VERSION, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a :meth:`state_dict` of the same class and model, or raise and change nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"`state` must come from state_dict(), not be {type(state).__name__}")
        check_format(state, type(self).__name__, "kind")
        for key, own in self._identity().items():
            if state.get(key) != own:
                raise ValueError(
                    f"`state` has {key} {state.get(key)!r}, but this preconditioner has {own!r}; "
                    "load it into the class and the model that it was saved from"
                )

    @abc.abstractmethod
    def _solve(self, gradient: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _matvec(self, vector: Tensor) -> Tensor: ...

    @property
    def _device(self) -> torch.device:
        return self._parameters[0].device

    @property
    def _dtype(self) -> torch.dtype:
        double = any(parameter.dtype == torch.float64 for parameter in self._parameters)
        return torch.float64 if double else torch.float32

    @property
    def _working(self) -> torch.dtype:
        """The dtype of the vectors that ``_solve`` and ``_matvec`` are given."""
        return self._dtype

    def _identity(self) -> dict[str, Any]:
        # Without names, which wrappers such as torch.compile change.
        return {"kind": type(self).__name__, "shapes": [list(p.shape) for p in self._parameters]}

    def _matrix_of(self, jac: object) -> Matrix:
        if not isinstance(jac, Jacobian):
            raise TypeError(
                f"{type(self).__name__}.update takes the result of fastclip.per_sample.jacobian, "
                f"not {type(jac).__name__}"
            )
        matrix = matrix_of(jac)
        if list(map(id, matrix.parameters)) != list(map(id, self._parameters)):
            raise ValueError(
                "the Jacobian is not of this preconditioner's parameters; take it of the same "
                "model, and make a new preconditioner after freezing or unfreezing any"
            )
        return matrix

    def _take(self, vector: Tensor, name: str, *, needs_estimate: bool = True) -> Tensor:
        check_vector(name, vector, sum(self._sizes), "trainable parameter element")
        if needs_estimate and not self._updated:
            raise RuntimeError("there is no estimate of the Fisher matrix yet; call update() first")
        return vector.detach().to(self._device, self._working).contiguous()

    def _run(self, operation: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
        with without_autocast(self._device):
            return operation(vector)

    def _measure(self, step: Tensor, *, fisher: bool = True) -> tuple[Tensor, Tensor]:
        """The step, and its squared norm in a dtype wide enough to hold it."""
        step, wide = self._take(step, "step", needs_estimate=fisher), widest(self._device)
        if not fisher:
            return step.to(self._dtype), step.to(wide).square().sum()
        product = self._run(self._matvec, step)
        return step.to(self._dtype), self._curvature(step.to(wide), product.to(wide))

    def _curvature(self, step: Tensor, product: Tensor) -> Tensor:
        """``step @ F @ step``, given ``F @ step``."""
        return (step * product).sum()
