"""Gradients as one flat vector, in the column order of the per-sample Jacobian."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor, warn_if_used_up
from fastclip._backends.memory import check_readable, densified


def refuse_dtensor(tensor: Tensor, name: str) -> None:
    """Raise if ``tensor`` is sharded, since its flat layout would differ by rank."""
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor, which has no flat layout on one rank; "
            "use an unsharded copy (DTensor.full_tensor())"
        )


def columns(parameter: Tensor) -> int:
    """How many numbers it has in a flat vector. A complex element is a pair."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def new_grad(parameter: Tensor, values: Tensor) -> Tensor:
    """Copy ``values`` into a tensor laid out as autograd lays out ``parameter.grad``."""
    dtype = parameter.grad_dtype if parameter.is_leaf else None
    grad = torch.empty_like(parameter, dtype=dtype)
    place = grad if values.is_complex() else as_real(grad)
    place.copy_(values.reshape(place.shape))
    return grad


def _trainable(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed:  # Four frames up is past the public function and its no_grad.
        warn_if_used_up(parameters, "parameters", "so there are no gradients to copy", stacklevel=4)
    for position, parameter in enumerate(listed):
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"parameters[{position}] is a {type(parameter).__name__}, not a tensor; "
                "pass model.parameters()"
            )
        if parameter.requires_grad:
            refuse_dtensor(parameter, f"parameters[{position}]")
            if parameter.grad is not None:
                check_readable(parameter.grad)
    return [parameter for parameter in listed if parameter.requires_grad]


@torch.no_grad()
def flat_grads(parameters: Tensor | Iterable[Tensor]) -> Tensor:
    """Copy the gradients of the trainable parameters into one vector.

    Args:
        parameters: A tensor or an iterable of tensors. Frozen ones are skipped.

    Returns:
        A dense 1-d tensor on the first parameter's device, in the gradients' promoted dtype,
        with zeros where ``grad`` is ``None``. A complex element gives its real part and then its
        imaginary part.

    Example:
        >>> gradient = fastclip.flat_grads(model.parameters())
    """
    trainable = _trainable(parameters)
    if not trainable:
        return torch.zeros(0)
    device = trainable[0].device
    pieces = [
        p.new_zeros(()).expand(p.shape) if p.grad is None else densified(p.grad) for p in trainable
    ]
    return torch.cat([as_real(piece).reshape(-1).to(device) for piece in pieces])


@torch.no_grad()
def set_grads_from_flat(parameters: Tensor | Iterable[Tensor], flat: Tensor) -> None:
    """Copy one vector into the gradients of the trainable parameters.

    A dense gradient is overwritten in place; a missing or sparse one is replaced by a dense one.

    Args:
        parameters: A tensor or an iterable of tensors. Frozen ones are skipped.
        flat: A 1-d tensor laid out as :func:`flat_grads` returns it.

    Example:
        >>> fastclip.set_grads_from_flat(model.parameters(), jac.rmatvec(weights))
    """
    trainable = _trainable(parameters)
    if not isinstance(flat, Tensor):
        raise TypeError(f"flat must be a tensor, not {type(flat).__name__}")
    refuse_dtensor(flat, "flat")
    if flat.is_complex():
        raise TypeError("flat must be real, with a pair of numbers for each complex element")
    sizes = [*map(columns, trainable)]
    if flat.shape != (sum(sizes),):
        raise ValueError(
            f"flat must have shape ({sum(sizes)},), one element for each element of the "
            f"trainable parameters and two for a complex one, but has shape {tuple(flat.shape)}"
        )
    # Staged first, so that a failed conversion writes nothing and flat may alias the gradients.
    pieces = densified(flat).split(sizes)
    staged = [new_grad(p, piece) for p, piece in zip(trainable, pieces, strict=True)]
    for parameter, grad in zip(trainable, staged, strict=True):
        if parameter.grad is not None and parameter.grad.layout == torch.strided:
            parameter.grad.copy_(grad)
        else:
            parameter.grad = grad
