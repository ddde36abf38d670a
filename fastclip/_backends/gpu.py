"""Which back end serves each GPU: the first of cuda, triton and torch that works on it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastclip._backends import cuda, self_check, triton
from fastclip._backends.batch import Batch
from fastclip._backends.kinds import Kinds, all_like
from fastclip._native import C

Kernels = type[cuda.CudaBatch] | type[triton.TritonBatch]

_MODULES = {"cuda": cuda, "triton": triton}
_KERNELS: dict[str, Kernels] = {"cuda": cuda.CudaBatch, "triton": triton.TritonBatch}


class Choice(NamedTuple):
    name: str
    passed_over: dict[str, str]
    """Why each back end before it is not used."""


_choices: dict[torch.device, Choice] = {}
_failures: dict[tuple[str, torch.device], dict[Kinds, str | None]] = {}
"""The outcome of each self-check so far. One failure ends a back end's work on that device."""
_settled: dict[tuple[int, str | None, object], Kernels] = {}
"""The answers of `choose` that need no more checks, by GPU, forced back end and kinds."""


def _failure(name: str, device: torch.device) -> str | None:
    return next(filter(None, _failures.get((name, device), {}).values()), None)


def problem(name: str) -> str | None:
    """Why the back end ``cuda`` or ``triton`` cannot run here, or None if it can."""
    failures = [_failure(name, device) for each, device in _failures if each == name]
    return _MODULES[name].problem() or (failures[0] if failures and all(failures) else None)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _scope(name: str, tensors: C.TensorList) -> Kinds:
    """Triton compiles for each mix of dtypes, so it is checked on each. CUDA's kernels take all."""
    return Kinds.of(*tensors.kinds) if name == "triton" else all_like(*tensors.kinds)


def _is_checked(name: str, tensors: C.TensorList, device: torch.device) -> bool:
    return _scope(name, tensors) in _failures.get((name, device), ())


def _obstacle(name: str, tensors: C.TensorList, *, checks: bool) -> str | None:
    """Why a back end cannot take ``tensors``. If ``checks``, it has to prove itself, once."""
    module, device = _MODULES[name], tensors.sources[0].device
    if (reason := module.problem()) is not None:
        return reason
    if not module.takes(tensors):
        return f"it does not take tensors on {device}"
    if checks and not (_failure(name, device) or _is_checked(name, tensors, device)):
        scope = _scope(name, tensors)
        outcome = self_check.failure(_KERNELS[name], device, scope)
        _failures.setdefault((name, device), {})[scope] = outcome
        if outcome is not None:
            _settled.clear()
    return _failure(name, device)


def _select(tensors: C.TensorList, device: torch.device) -> str:
    passed_over = {}
    for name in _KERNELS:
        if (reason := _obstacle(name, tensors, checks=True)) is None:
            break
        passed_over[name] = reason
    else:
        name = "torch"
    is_new = device not in _choices or _choices[device].name != name
    _choices[device] = Choice(name, passed_over)
    # A build without nvcc is meant to use Triton. Anything else here is news to the user.
    failed = any(_failure(each, device) for each in passed_over)
    if is_new and (name == "torch" or failed or cuda.driver_problem()):
        reasons = "; ".join(f"{each}: {reason}" for each, reason in passed_over.items())
        warnings.warn(
            f"fastclip falls back to its slower {name} back end on {device} ({reasons})",
            RuntimeWarning,
            stacklevel=2,
        )
    return name


def choose(tensors: C.TensorList, forced: str | None) -> Callable[[C.TensorList], Batch] | None:
    """The kernels for tensors on a GPU, or for any when ``forced`` is ``cuda`` or ``triton``.

    None stands for the `torch` back end.
    """
    key = tensors.gpu, forced, tensors.kinds
    kernels = _settled.get(key)
    if kernels is not None:
        return kernels

    device = tensors.sources[0].device
    capturing = is_capturing(device)  # The self-check waits for the GPU, which capture forbids.
    name = forced or (_choices[device].name if device in _choices else None)
    if forced is not None:
        reason = _obstacle(forced, tensors, checks=device.type == "cuda" and not capturing)
        if reason is not None:
            raise RuntimeError(f"the {forced} back end was forced, but cannot run: {reason}")
    elif name != "torch" and not capturing:
        name = _select(tensors, device)

    if name is None or name == "torch" or _failure(name, device):
        return None
    if _is_checked(name, tensors, device):
        kernels = _settled[key] = _KERNELS[name]
    return _KERNELS[name] if forced else kernels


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
