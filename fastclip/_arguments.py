"""Checks on the arguments that several public functions share."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from types import GeneratorType
from typing import Any

from torch import Tensor

from fastclip._backends.batch import Scalar

Tensors = Tensor | Iterable[Tensor]


def as_list(items: Any, name: str = "parameters") -> list[Tensor]:
    """Call this straight from a public function, so that its warning names the user's line."""
    if type(items) is list:
        return items
    if isinstance(items, Tensor):
        return [items]
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(
            f"`{name}` must be a tensor or an iterable of tensors, such as model.parameters(), "
            f"not {type(items).__name__}"
        ) from None
    listed = list(iterator)
    if not listed:
        warn_if_used_up(items, name, "no gradient clipping will occur", stacklevel=3)
    return listed


def warn_if_used_up(empty: object, name: str, outcome: str, stacklevel: int) -> None:
    """An empty iterator has most likely been read before. ``stacklevel`` is the caller's."""
    if isinstance(empty, Iterator):
        kind = "generator" if isinstance(empty, GeneratorType) else "iterator"
        warnings.warn(f"`{name}` is an empty {kind}, {outcome}.", stacklevel=stacklevel + 1)


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes half a second, and none can exist until someone else has.
    module = None if type(value) is Tensor else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def check_tensors(items: list[Any], name: str) -> None:
    for i, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(
                f"`{name}` must hold tensors, but item {i} is of type {type(item).__name__}"
            )


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}")
    return int(value)


def as_number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` must be a number, not {value!r} ({error})") from None


def as_bound(value: Any, name: str) -> float:
    """A number that is zero or more."""
    number = value if type(value) is float else as_number(value, name)
    if not number >= 0:
        raise ValueError(f"`{name}` must be zero or more, not {number}")
    return number


def refuse_zero(limit: Scalar, name: str, instead: str = "None or math.inf") -> None:
    """Configurations use 0 to mean "off". A tensor's value is not checked."""
    if not isinstance(limit, Tensor) and limit == 0:
        raise ValueError(f"{name}=0 would stop all training: pass {instead} for no limit")


def as_scalar_tensor(value: Tensor, name: str) -> Tensor:
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"`{name}` must hold one real number, not {value.dtype} of shape {tuple(value.shape)}"
        )
    if is_dtensor(value):
        value = value.full_tensor()  # type: ignore[attr-defined]
    if value.requires_grad:
        value = value.detach()
    return value.reshape(()) if value.dim() else value


def as_limit(value: Any, name: str = "max_norm") -> Scalar:
    """A tensor's value is not checked, since that would wait for its device."""
    if type(value) is not float and isinstance(value, Tensor):
        return as_scalar_tensor(value, name)
    return as_bound(value, name)
