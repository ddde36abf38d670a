"""Tensors inside dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor


def named_tensors(tree: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it. ``None`` is allowed, and skipped."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_tensors(item, f"{path}[{key!r}]")
    elif tree is not None:
        raise TypeError(
            f"{path} must be a tensor, or a dict, list or tuple of tensors, not "
            f"{type(tree).__name__}"
        )


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """The same containers, around ``function`` of each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(function, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return tree


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """The same containers, around ``tensors`` in the order of ``named_tensors``."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
