"""A back end's first work on a GPU: small clips whose answers torch gives on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fastclip._backends.batch import DTYPES, Batch, Usage
from fastclip._backends.reference import TorchBatch
from fastclip._native import C

Kernels = Callable[[C.TensorList], Batch]

# Several blocks' work with a ragged end, and more tensors than the smallest CUDA table holds.
_LONG, _MANY = 20_011, 130


def _views(buffers: list[Tensor], many: bool) -> list[Tensor]:
    """Each dtype, off its alignment."""
    views = [buffer[1:_LONG] for buffer in buffers]
    return [*views, *buffers[-1][_LONG:].split(1)] if many else views


def _compare(what: str, got: Tensor, want: Tensor) -> None:
    tolerance = max(2e-6, 2 * torch.finfo(want.dtype).eps)
    torch.testing.assert_close(
        got.cpu().double(),
        want.double(),
        rtol=tolerance,
        atol=0,
        msg=lambda numbers: f"wrong {what}. {' '.join(numbers.split())}",
    )


def _check(kernels: Kernels, device: torch.device, dtypes: Sequence[torch.dtype]) -> None:
    # A fixed pattern leaves the random state alone. It is exact in every dtype.
    pattern = torch.arange(_LONG + _MANY, dtype=torch.float64, device="cpu") % 61 - 20
    for many in (False, True):
        want = [pattern.to(dtype, copy=True) for dtype in dtypes]
        got = [buffer.to(device, copy=True) for buffer in want]
        (tensors,), _ = C.split(_views(got, many), None, Usage())
        batch, reference = kernels(tensors), TorchBatch(_views(want, many))
        if not many:
            _compare("statistics", batch.stats(), reference.stats())
        _compare("norm", batch.clip(2.0, 1000.0), reference.clip(2.0, 1000.0))
        for pair in zip(got, want, strict=True):
            _compare("clipped values", *pair)


@contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """Keeps this one wait for the GPU from a user who is hunting for their own."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def failure(
    kernels: Kernels, device: torch.device, dtypes: Sequence[torch.dtype] = DTYPES
) -> str | None:
    """How ``kernels`` failed on ``device``, or None if they agree with torch."""
    try:
        with _free_to_wait(device):
            _check(kernels, device, dtypes)
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernels, so the next call checks again.
    except Exception as error:  # Triton's compiler raises many kinds.
        return f"failed its self-check on {device}: {type(error).__name__}: {error}"
    return None
