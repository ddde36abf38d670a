"""A torch function mode that taps each use of a parameter while ``fn`` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastclip import _torch
from fastclip.per_sample._capture import batch_norm
from fastclip.per_sample._capture.visibility import Witness, note_refusal
from fastclip.per_sample._rewrites import attention, derivatives, misbatched, recurrent
from fastclip.per_sample._rewrites.branches import Branches
from fastclip.per_sample._taps import embedding, linear, norms
from fastclip.per_sample._taps.convolution import convolution
from fastclip.per_sample._taps.tracker import Tracker, unwrapped

_Function = Callable[..., Any]
_Arguments = tuple[Any, ...]

# These read no values that a gradient could flow through.
_METADATA = frozenset({
    "__bool__", "__float__", "__format__", "__int__", "__len__", "__repr__", "__set__", "data_ptr",
    "detach", "dim", "element_size", "empty_like", "full_like", "get_device", "is_complex",
    "is_contiguous", "is_floating_point", "item", "ndimension", "new_empty", "new_full", "new_ones",
    "new_tensor", "new_zeros", "numel", "ones_like", "rand_like", "randn_like", "register_hook",
    "size", "stride", "tolist", "zeros_like",
})  # fmt: skip
# These return their first argument when it already is what they ask for.
_CONVERSIONS = frozenset({
    "bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as",
})  # fmt: skip
_TRANSPOSES = frozenset({"H", "T", "mH", "mT", "t"})
# vmap's tensors answer these as if there were no autograd, and code may branch on them.
_AUTOGRAD_FLAGS = {getattr(Tensor, name).__get__ for name in ("is_leaf", "requires_grad")}
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_GET_DATA, _SET_DATA = (getattr(Tensor.data, name) for name in ("__get__", "__set__"))

_Handlers = dict[Any, Callable[..., Any]]
# Each handler returns None for a call that it does not cover.
_LAYER_TAPS: _Handlers = {
    F.linear: linear.linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), linear.matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), linear.matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm), linear.addmm),
    **{f: functools.partial(convolution, f) for f in (F.conv1d, F.conv2d, F.conv3d)},
    F.layer_norm: norms.layer_norm,
    F.group_norm: norms.group_norm,
}
_TABLE_TAPS: _Handlers = {
    F.embedding_bag: embedding.embedding_bag,
    Tensor.__getitem__: embedding.getitem,
    **dict.fromkeys((torch.index_select, Tensor.index_select), embedding.index_select),
}
# A computed table needs care too, so these are tapped with or without a parameter.
_LOOKUPS: _Handlers = {F.embedding: embedding.embedding, torch.embedding: embedding.raw_embedding}
# vmap lacks a good rule for these. They are spelled with other operations, which are recorded.
_REWRITES: _Handlers = {
    **recurrent.REWRITES,
    **misbatched.REWRITES,
    F.multi_head_attention_forward: attention.multi_head_attention,
    _torch.weight_norm: norms.weight_norm,
}
# These run beneath vmap, on all the samples at once.
_LOWERED: _Handlers = {
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    torch.autograd.grad: derivatives.grad,
    Tensor.requires_grad_: derivatives.requires_grad,
    Tensor.requires_grad.__set__: derivatives.requires_grad,  # type: ignore[attr-defined]
}


_HOOKS = (Tensor.register_hook, Tensor.retain_grad)
_BATCH_NORMS = (F.batch_norm, torch.batch_norm)
# What needs a look even if no parameter is among its arguments.
_SPECIAL = {*_LOOKUPS, *_REWRITES, *_LOWERED, *_AUTOGRAD_FLAGS, *_BATCH_NORMS}
_SPECIAL |= {_GRAD_FN, _GET_DATA, _SET_DATA, _torch.is_all_true, *_HOOKS}


def _is_attribute(func: _Function) -> bool:
    return getattr(func, "__name__", None) == "__get__"


@functools.lru_cache(maxsize=1024)
def _describe(func: _Function) -> tuple[str, bool]:
    """Its name, and whether it is special."""
    named = getattr(func, "__self__", None) if _is_attribute(func) else func
    name = getattr(named, "__name__", type(func).__name__)
    return name, func in _SPECIAL or name in misbatched.SUSPECTS or Branches.follows(name)


def _is_transpose(name: str, args: _Arguments) -> bool:
    if name == "transpose":
        return len(args) == 3 and {*args[1:]} in ({0, 1}, {-1, -2}, {0, -1}, {1, -2})
    return name in _TRANSPOSES


class Recorder(Witness):
    """Taps the operations in the tables above. Under ``vmap``, any other gets a parameter a sample.

    A use that is passed through untouched is never lost: ``Tape.survey`` finds it in the graph.
    """

    def __init__(self, model: nn.Module | None, tracker: Tracker) -> None:
        super().__init__()
        self.used_without_grad: set[int] = set()
        self.touched_data = False  # a write through .data raises no version counter
        self.branches = Branches(tracker)
        self._model, self._tracker = model, tracker

    def _call(
        self, func: _Function, types: Sequence[type], args: _Arguments, kwargs: dict[str, Any]
    ) -> Any:
        name, special = _describe(func)
        positions = self._tracker.positions((*args, *kwargs.values()) if kwargs else args)
        if special or positions:
            result = self._run(func, name, types, args, kwargs, positions)
        else:
            result = func(*args, **kwargs)
        if special or self.branches.drawn:
            self.branches.note(name, args, result)
        return result

    def _run(
        self,
        func: _Function,
        name: str,
        types: Sequence[type],
        args: _Arguments,
        kwargs: dict[str, Any],
        positions: list[int],
    ) -> Any:
        tracker = self._tracker
        nested = tracker.inside_another_transform()
        if func in _AUTOGRAD_FLAGS and not nested:
            return func(unwrapped(args[0]))
        if func is _torch.is_all_true:  # one answer for all of vmap's samples
            if not (result := func(*args)):
                note_refusal("a sample failed a check of its arguments")
            return result
        if func == _GRAD_FN:
            tracker.expose(args[0])
        elif func in (_GET_DATA, _SET_DATA):
            self.touched_data = True
            if func == _SET_DATA and tracker.vmapped:  # the views that vmap holds would not follow
                raise NotImplementedError("it assigns to .data")
        elif func in _HOOKS and _torch.is_batched(args[0]):
            raise NotImplementedError(f"it calls {name}, and a gradient hook must see one sample")
        elif func in _BATCH_NORMS:
            batch_norm.check_call(self._model, args, kwargs)
        if not torch.is_grad_enabled():
            self.used_without_grad.update(positions)
        if _torch.missing_for_jacobian or (nested and not tracker.vmapped):
            return func(*args, **kwargs)
        if _describe(func)[1]:
            result = self._respell(func, name, types, args, kwargs, nested=nested)
            if result is not None:
                return result
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        tap = _LOOKUPS.get(func)
        if positions and not nested:
            tap = tap or _TABLE_TAPS.get(func)
            if tracker.tap_layers and func in _LAYER_TAPS:
                tap, tracker.tapped_a_layer = _LAYER_TAPS[func], True
        if tap is not None and (result := tap(tracker, *args, **kwargs)) is not None:
            return result
        return self._other_use(func, name, args, kwargs) if positions else func(*args, **kwargs)

    def _respell(
        self,
        func: _Function,
        name: str,
        types: Sequence[type],
        args: _Arguments,
        kwargs: dict[str, Any],
        *,
        nested: bool,
    ) -> Any:
        """The result of an operation that vmap cannot take as it is, or None for any other."""
        tracker, rewrite = self._tracker, _REWRITES.get(func)
        if (
            rewrite
            and all(kind in (Tensor, nn.Parameter) for kind in types)
            and (tracker.vmapped or func is F.multi_head_attention_forward)
        ):
            with self:
                return rewrite(*args, **kwargs)
        if not tracker.vmapped:
            return None
        misbatched.refuse(name, args, kwargs)
        if nested:
            return None
        if func in _LOWERED:
            return _LOWERED[func](tracker, *args, **kwargs)
        return self.branches.answer(name, args)

    def _other_use(
        self, func: _Function, name: str, args: _Arguments, kwargs: dict[str, Any]
    ) -> Any:
        tracker = self._tracker
        first = args[0] if args else None
        if _is_transpose(name, args):
            matrix = tracker.find_matrix(first)
            if matrix is not None and not tracker.inside_another_transform():
                return tracker.add_transpose(func(*args, **kwargs), matrix)
        elif name in _METADATA or (_is_attribute(func) and name not in ("real", "imag")):
            return func(*args, **kwargs)
        if tracker.vmapped and name in _CONVERSIONS:  # later tensors only lend a dtype and device
            result = func(*args, **kwargs)
            if tracker.find(first) is None or result is first or not isinstance(result, Tensor):
                return result
        swapped = {key: tracker.swap(value, name) for key, value in kwargs.items()}
        return func(*tracker.swap(args, name), **swapped)
