"""Operations that vmap runs without complaint, and gets wrong.

They were found by comparing every differentiable operator of torch's ``op_db`` with a loop, which
``tests/per_sample/test_operators.py`` repeats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip.per_sample._rewrites.attention import call_in_sight


def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """vmap's rule counts the gradient once for each element along ``dim``."""
    if src.shape != input.select(dim, index).shape:
        raise RuntimeError("select_scatter needs src to have the shape of the slice")
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


def _linear_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    """The chunked form asks vmap's tensors whether they require grad, and they all say no."""
    return call_in_sight(_LINEAR_CROSS_ENTROPY, *args, **kwargs | {"options": None})


_LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)  # torch 2.11 has none
REWRITES: dict[Any, Callable[..., Tensor]] = {
    torch.select_scatter: _select_scatter,
    Tensor.select_scatter: _select_scatter,
    _LINEAR_CROSS_ENTROPY: _linear_cross_entropy,
}
SUSPECTS = frozenset({
    "_pack_padded_sequence", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter",
    "index_fill", "index_fill_", "roll",
})  # fmt: skip


def refuse(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise for an operation that has no other spelling, so that the loop takes over."""
    if name not in SUSPECTS:
        return
    if name == "_pack_padded_sequence":  # it would be tried one sample at a time, with a warning
        raise NotImplementedError("it has no rule for a PackedSequence")
    value = args[3] if len(args) > 3 else kwargs.get("value")
    is_scalar = (args[0] if args else kwargs["input"]).dim() == 0
    if name.startswith("as_strided") or is_scalar or isinstance(value, Tensor):
        raise NotImplementedError(f"its rule for {name} mixes the samples")
