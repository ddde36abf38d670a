"""Whether Triton's Gram kernel serves a device. It must first give the CPU's result there."""

import importlib
import warnings
from collections.abc import Callable

import torch

from fastclip._backends import choice, self_check, triton
from fastclip._backends.gpu import is_capturing

Kernel = Callable[..., None]

# Several tiles, and several steps along a factor, each with a ragged end.
_ROWS, _WIDTHS = 70, ((19, 33), (3, 0))

_checked: dict[tuple[torch.device, torch.dtype, torch.dtype], Kernel | None] = {}


def _check(kernel: Kernel, device: torch.device, source: torch.dtype, dtype: torch.dtype) -> None:
    def pattern(width: int) -> torch.Tensor:
        """Positive, so that nothing cancels, and with more digits than TF32 keeps."""
        index = torch.arange(_ROWS * width, dtype=torch.float64, device="cpu")
        return (index.sin() + 2).view(_ROWS, width).to(source).double()

    terms = [(pattern(left), pattern(right), 1.0) for left, right in _WIDTHS]
    start, scale = pattern(_ROWS), pattern(1)
    total = start + sum((g @ g.T) * (a @ a.T + constant) for g, a, constant in terms)
    expected = scale * total * scale.T + (scale[:, 0] * 0 + 1e4).diag()
    gram, diagonal = start.to(device, dtype, copy=True), scale[:, 0].to(device, copy=True)
    there = [(g.to(device, source), a.to(device, source), constant) for g, a, constant in terms]
    kernel(gram, there, (scale.to(device), 1e4, diagonal), overwrite=False)
    for name, got, want in (
        ("Gram matrix", gram.tril(), expected.tril()),
        ("diagonal", diagonal, total.diagonal()),
    ):
        if not torch.allclose(got.cpu().double(), want, 32 * torch.finfo(dtype).eps, 0):
            raise AssertionError(f"wrong {name}")


def gram_kernel(device: torch.device, source: torch.dtype, dtype: torch.dtype) -> Kernel | None:
    """The kernel that sums factors of ``source`` in ``dtype``, or None for torch's operations."""
    forced, key = choice.forced.get(), (device, source, dtype)
    if not choice.kernels_allowed() or not (device.type == "cuda" or forced == "triton"):
        return None
    if key not in _checked:
        if triton.problem() is not None or is_capturing(device):  # The check waits for the GPU.
            return None
        module = importlib.import_module("fastclip.triton_kernels.gram")
        if device.type != ("cpu" if module.launch.INTERPRETED else "cuda"):
            return None
        failure = self_check.failure_of(device, lambda: _check(module.add_terms, *key))
        _checked[key] = None if failure else module.add_terms
        if failure:
            message = f"fastclip's Gram kernel {failure}; torch's slower operations take its place"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _checked[key]
