"""The public classes."""

import inspect
from typing import Any, TypeVar

import torch

from fastclip import _torch
from fastclip.optim._base import OPTIONS, ClippingOptimizer, signature_with_options

_Kind = TypeVar("_Kind", bound=type[ClippingOptimizer])

_DOC = """:class:`torch.optim.{name}`, which also clips.

    It takes torch's arguments, and these by keyword. Any of ``max_norm``, ``clip_value``,
    ``skip_above`` and ``max_skips`` makes it measure each step, and skip one that is not finite.

    Args:
        max_norm: the limit on the norm of the gradients: a number, a one-element tensor that is
            read at each step, a :class:`fastclip.Percentile` or a :class:`fastclip.ZScore`. A group
            with its own ``"max_norm"`` is clipped by its own norm instead, or if None not at all.
        norm_type: the order of the norm.
        clip_value: the largest magnitude of an element, applied before the norm.
        skip_above: a limit of the same kinds as ``max_norm``. A step above it is skipped.
        max_skips: more skipped steps in a row than this raise ``RuntimeError``. Without it, the
            50th in a row warns.
        process_group: ranks that hold disjoint parameters. Pass none under DDP or FSDP2.
        master_weights: keep float32 state and a float32 copy for each 16-bit parameter. Without
            it, such a parameter has a remainder byte and bfloat16 moments.
        state_bits: 8 keeps the moments of tensors with 4,096 elements or more in 8 bits.

    Example:
        >>> optimizer = fastclip.optim.{name}(model.parameters(), lr=1e-3, max_norm=1.0)
        >>> loss.backward()
        >>> optimizer.step()
        >>> optimizer.last_clip.total_norm
    """


def _described(kind: _Kind) -> _Kind:
    """Config systems filter by signature, so it shows the running torch's arguments, and ours."""

    def __init__(self: ClippingOptimizer, *args: Any, **kwargs: Any) -> None:
        super(kind, self).__init__(*args, **kwargs)  # type: ignore[arg-type]

    theirs = inspect.signature(kind.__bases__[1].__init__)  # type: ignore[misc]
    vars(__init__)["__signature__"] = signature_with_options(theirs)
    kind.__init__, kind.__doc__ = __init__, _DOC.format(name=kind.__name__)  # type: ignore[method-assign]
    return kind


@_described
class Adam(ClippingOptimizer, torch.optim.Adam):
    pass


@_described
class AdamW(ClippingOptimizer, torch.optim.AdamW):
    pass


@_described
class SGD(ClippingOptimizer, torch.optim.SGD):
    pass


@_described
class RMSprop(ClippingOptimizer, torch.optim.RMSprop):
    pass


@_described
class Adagrad(ClippingOptimizer, torch.optim.Adagrad):
    pass


def make_ours(optimizer: Any, **storage: Any) -> None:
    """Turns exactly one of torch's classes into ours in place, for whoever holds it already."""
    kind = next(
        each for each in (Adam, AdamW, SGD, RMSprop, Adagrad) if type(optimizer) in each.__bases__
    )
    model = kind([torch.zeros(())], **storage)
    _torch.change_class(optimizer, kind)
    optimizer._adopt(model._policy, model._method.storage)
    optimizer.defaults.update({key: model.defaults[key] for key in OPTIONS})
