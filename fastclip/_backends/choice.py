"""Which back end runs: the user's choice, and when only torch's operations will do."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fastclip import _torch
from fastclip._backends import gpu
from fastclip._backends.batch import Batch
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.reference import TorchBatch
from fastclip._native import C

NAMES = ("cpu", "cuda", "triton", "torch")


def _checked(name: str, source: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}, not {name!r}")
    return name


_default = os.environ.get("FASTCLIP_BACKEND")
forced: ContextVar[str | None] = ContextVar(
    "fastclip_backend", default=_checked(_default, "FASTCLIP_BACKEND") if _default else None
)


def problem(name: str) -> str | None:
    """Why a back end cannot run here, or None if it can."""
    return gpu.problem(name) if name in ("cuda", "triton") else None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a back end inside a ``with`` block, for the current thread.

    Tensors that no kernel takes (subclasses, odd strides) and rare norm orders still go to
    ``"torch"``. Dense tensors on a device that the back end does not serve raise ``RuntimeError``.

    Args:
        name: ``"cpu"``, ``"cuda"``, ``"triton"`` or ``"torch"``.

    Raises:
        RuntimeError: if the back end cannot run on this machine.

    Example:
        >>> with fastclip.use_backend("torch"):
        ...     fastclip.clip_grad_norm_(model.parameters(), 1.0)
    """
    reason = problem(_checked(name, "the back end"))
    if reason is not None:
        raise RuntimeError(f"the {name} back end cannot run: {reason}")
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


C.connect(backend=forced, increment_version=_torch.increment_version, version=_torch.version)
if _torch.watchers is not None:
    C.watch(**_torch.watchers)

kernels_allowed = C.kernels_allowed
"""False if the user chose torch, or if a tracer, a mode or a transform is watching torch."""
cpu_kernels_allowed = C.cpu_kernels_allowed
"""The same, and false too if a GPU back end is forced."""


def kernels_for(tensors: C.TensorList) -> Callable[[C.TensorList], Batch] | None:
    """None stands for the `torch` back end."""
    name = forced.get()
    if name is None or name == "cpu":
        if tensors.gpu < 0:
            return CpuBatch
        if name == "cpu":
            device = tensors.sources[0].device
            raise RuntimeError(f"the cpu back end was forced, but a tensor is on {device}")
    return gpu.choose(tensors, name)


def batch_for(tensors: C.TensorList, widens: bool = False) -> Batch:
    kernels = kernels_for(tensors)
    if kernels is not None:
        return kernels(tensors)
    copies = tensors.destinations is not tensors.sources
    return TorchBatch(tensors.sources, tensors.destinations if copies else None, widens)
