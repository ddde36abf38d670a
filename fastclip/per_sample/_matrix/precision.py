"""Which dtype the algebra runs in, and how it is kept from autocast and TF32."""

from __future__ import annotations

import contextlib

import torch

from fastclip import _torch
from fastclip._backends.batch import widest
from fastclip._backends.gpu import is_capturing


def working(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The cheapest dtype whose matrix products are as accurate as ``dtype`` promises.

    The switches that let float32 products run in TF32 or bfloat16 are global, and other threads
    rely on them, so they are stepped around and never flipped.
    """
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return dtype if backend.matmul.fp32_precision in ("none", "ieee") else widest(device)


def may_look(tensor: torch.Tensor) -> bool:
    """Whether ``tensor``'s values can choose a cheaper path. Off the CPU, a look costs a sync."""
    return tensor.is_cpu and not _torch.dispatch_modes()


def may_wait(tensor: torch.Tensor) -> bool:
    """Whether ``tensor``'s values can be read at all. A graph or a trace would keep the answer."""
    return not (tensor.is_meta or _torch.dispatch_modes() or is_capturing(tensor.device))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # Dynamo in torch 2.11 cannot trace the question, so it is spared the usual devices.
    known = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    if known and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
