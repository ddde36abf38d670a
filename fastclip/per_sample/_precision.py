"""Which dtype the algebra runs in, and how it is kept from autocast and TF32."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fastclip._backends.batch import widest
from fastclip.per_sample._eager import in_compiled_code

_Result = TypeVar("_Result")


def working(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The cheapest dtype whose matrix products are as accurate as ``dtype`` promises.

    The switches that let float32 products run in TF32 or bfloat16 are global, and other threads
    rely on them, so they are stepped around and never flipped.
    """
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return dtype if backend.matmul.fp32_precision in ("none", "ieee") else widest(device)


def may_look(tensor: torch.Tensor) -> bool:
    """Whether ``tensor``'s values can choose a cheaper path. Off the CPU, a look costs a sync."""
    return tensor.is_cpu


def _is_autocast_on(device: torch.device) -> bool:
    # Dynamo in torch 2.11 cannot trace the question, so it is spared the usual devices.
    known = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return known and torch.is_autocast_enabled(device.type)


class _Modes:
    """Switches autograd and autocast off. Leaving twice is harmless, as is never entering."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.grad, self.autocast = torch.is_grad_enabled(), _is_autocast_on(device)

    def __enter__(self) -> None:
        torch.set_grad_enabled(False)
        if self.autocast:
            torch.set_autocast_enabled(self.device.type, False)

    def __exit__(self, *error: object) -> None:
        torch.set_grad_enabled(self.grad)
        if self.autocast:
            torch.set_autocast_enabled(self.device.type, True)


@contextlib.contextmanager
def _traceable_modes(device: torch.device) -> Iterator[None]:
    with torch.no_grad():
        if _is_autocast_on(device):
            with torch.autocast(device.type, enabled=False):
                yield
        else:
            yield


def plain_algebra(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Run without autograd and without autocast."""
    # Dynamo needs the generator, which after an interrupt restores the modes only when collected.
    return _traceable_modes(device) if in_compiled_code() else _Modes(device)


def run_plainly(device: torch.device, work: Callable[[], _Result]) -> _Result:
    """``work()`` under ``plain_algebra``, with the modes restored even after an interrupt.

    Ctrl-C during a long native call is raised at the next Python instruction, which can be the
    first of ``__exit__``. No ``with`` alone is safe from that.
    """
    modes = plain_algebra(device)
    try:
        with modes:
            return work()
    except BaseException:
        if isinstance(modes, _Modes):
            modes.__exit__()
        raise
