"""Which back end serves each GPU: the first of cuda, triton and torch that works on it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastclip._backends import cuda, self_check, triton
from fastclip._backends.batch import DTYPES, Batch
from fastclip._native import C

Kernels = type[cuda.CudaBatch] | type[triton.TritonBatch]

_MODULES = {"cuda": cuda, "triton": triton}
_KERNELS: dict[str, Kernels] = {"cuda": cuda.CudaBatch, "triton": triton.TritonBatch}


class Choice(NamedTuple):
    name: str
    passed_over: dict[str, str]
    """Why each back end before it is not used."""


_choices: dict[torch.device, Choice] = {}
_failures: dict[tuple[str, torch.device], str | None] = {}
"""The outcome of each self-check so far."""
_settled: dict[tuple[int, str | None], Kernels] = {}
"""The answers of `choose` that nothing can change, by GPU and forced back end."""


def problem(name: str) -> str | None:
    """Why the back end ``cuda`` or ``triton`` cannot run here, or None if it can."""
    failures = [failure for (each, _), failure in _failures.items() if each == name]
    return _MODULES[name].problem() or (failures[0] if failures and all(failures) else None)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _obstacle(name: str, tensors: C.TensorList, checks: bool) -> str | None:
    """Why a back end cannot take ``tensors``. If ``checks``, it has to prove itself, once."""
    module, device = _MODULES[name], tensors.sources[0].device
    if (reason := module.problem()) is not None:
        return reason
    if not module.takes(tensors):
        return f"it does not take tensors on {device}"
    if checks and (name, device) not in _failures:
        # Triton compiles for each set of dtypes, so it gets the set that it is about to need.
        present = {tensor.dtype.to_real() for tensor in tensors.sources}
        dtypes = [dtype for dtype in DTYPES if name == "cuda" or dtype in present]
        _failures[name, device] = self_check.failure(_KERNELS[name], device, dtypes)
    return _failures.get((name, device))


def _select(tensors: C.TensorList, device: torch.device) -> None:
    passed_over = {}
    for name in _KERNELS:
        if (reason := _obstacle(name, tensors, True)) is None:
            break
        passed_over[name] = reason
    else:
        name = "torch"
    _choices[device] = Choice(name, passed_over)
    # A build without nvcc is meant to use Triton. Anything else here is news to the user.
    if name == "torch" or any(_failures.get((each, device)) for each in passed_over):
        reasons = "; ".join(f"{each}: {reason}" for each, reason in passed_over.items())
        warnings.warn(
            f"fastclip falls back to its slower {name} back end on {device} ({reasons})",
            RuntimeWarning,
            stacklevel=2,
        )


def choose(tensors: C.TensorList, forced: str | None) -> Callable[[C.TensorList], Batch] | None:
    """The kernels for tensors on a GPU, or for any when ``forced`` is ``cuda`` or ``triton``.

    None stands for the `torch` back end.
    """
    kernels = _settled.get((tensors.gpu, forced))
    if kernels is not None:
        return kernels

    device = tensors.sources[0].device
    capturing = is_capturing(device)  # The self-check waits for the GPU, which capture forbids.
    if forced is not None:
        reason = _obstacle(forced, tensors, device.type == "cuda" and not capturing)
        if reason is not None:
            raise RuntimeError(f"the {forced} back end was forced, but cannot run: {reason}")
    elif device not in _choices:
        if capturing:
            return None
        _select(tensors, device)

    name = forced or _choices[device].name
    kernels = _KERNELS.get(name)
    if kernels is not None and (name, device) in _failures:
        _settled[tensors.gpu, forced] = kernels
    return kernels


def describe() -> dict[str, object]:
    """The GPU entries of `fastclip.info`. ``gpus`` has only those that were used."""
    return {
        "cuda_archs": cuda.archs(),
        "cuda_toolkit": cuda.toolkit(),
        "gpus": {
            str(device): {"backend": choice.name, "passed_over": dict(choice.passed_over)}
            for device, choice in _choices.items()
        },
    }
