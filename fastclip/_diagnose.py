"""`python -m fastclip`: what is installed, whether it is right, and how fast it is."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

import fastclip
from fastclip._backends import cuda
from fastclip._backends.batch import DTYPES


def _device_for(backend: str) -> str:
    # Without a GPU, Triton is available only in its interpreter.
    return "cuda" if backend in ("cuda", "triton") and torch.cuda.is_available() else "cpu"


def _parameters(grads: list[Tensor]) -> list[Tensor]:
    parameters: list[Tensor] = [Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


def _check(device: str) -> None:
    for dtype in DTYPES:
        for order in (1.0, 2.0, float("inf")):
            grads = [torch.randn(size, device=device).to(dtype) for size in (1, 37, 20_001)]
            exact = torch.cat(grads).double()
            norm = torch.linalg.vector_norm(exact, order)
            measured = fastclip.get_total_norm(grads, order, dtype=torch.float64)
            torch.testing.assert_close(measured, norm, rtol=1e-6, atol=0)
            fastclip.clip_grad_norm_(_parameters(grads), norm.item() / 2, order)
            torch.testing.assert_close(
                torch.cat(grads), (exact * (norm / 2 / (norm + 1e-6))).to(dtype)
            )


def _microseconds(device: str) -> list[float]:
    """The median times of torch and fastclip on a small MLP, called in turn."""
    shapes = [(64, 17), (64,), (64, 64), (64,), (6, 64), (6,)] * 2
    grads = [torch.empty(shape, device=device) for shape in shapes]
    parameters = _parameters(grads)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def once(clip: Callable[[list[Tensor], float], Tensor]) -> float:
        for grad in grads:
            grad.fill_(1.0)
        wait()
        start = time.perf_counter()
        clip(parameters, 1.0)
        wait()
        return (time.perf_counter() - start) * 1e6

    clips = torch.nn.utils.clip_grad_norm_, fastclip.clip_grad_norm_
    times = [[once(clip) for clip in clips] for _ in range(200)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _remedy() -> str:
    """How a user whose NVIDIA GPU works with torch gets the `cuda` back end."""
    # What NVIDIA's packages build, with CUDA 13, runs on neither an older driver nor a Volta GPU.
    is_volta = torch.cuda.get_device_capability() < (7, 5)
    if is_volta or cuda.driver_cuda() < (13, 0):
        start = "install" if is_volta else "update the NVIDIA driver to 580 or later, or install"
        return (
            f"To get the faster cuda back end, {start} a CUDA 12 toolkit. Then run this in a clone "
            "of fastclip:\n  CUDA_HOME=/usr/local/cuda-12 pip install ."
        )
    return (
        "To get the faster cuda back end, run this in a clone of fastclip. It needs no CUDA "
        "toolkit:\n  FASTCLIP_CUDA=1 pip install ."
    )


def diagnose() -> int:
    """Prints the report and returns the exit status."""
    info = fastclip.info()
    for key, value in info.items():
        if key != "backends":
            print(f"{key}: {value}")
    print("backends:")
    forced = info["forced_backend"]
    failed = forced is not None and info["backends"][forced] != "available"
    for name, status in info["backends"].items():
        if status == "available":
            try:
                with fastclip.use_backend(name):
                    _check(_device_for(name))
                status += ", agrees with float64"
            except Exception as error:
                status, failed = f"FAILED its check against float64: {error}", True
        print(f"  {name}: {status}")
    # The checks above may have ruled the kernels out, for example as built for another GPU.
    if cuda.has_gpu() and fastclip.info()["backends"]["cuda"] != "available":
        print(_remedy())
    if not failed:
        for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            if forced in (None, "torch") or _device_for(forced) == device:
                theirs, ours = _microseconds(device)
                print(
                    f"clip_grad_norm_ on a small MLP ({device}): torch {theirs:.1f} us, "
                    f"fastclip {ours:.1f} us ({theirs / ours:.1f}x)"
                )
    return int(failed)
