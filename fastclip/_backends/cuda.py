"""The `cuda` back end: the kernels of csrc/cuda, two launches a clip."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from fastclip._backends.batch import Findings, Grid, KernelBatch, Packed, Request, Scalar, Update
from fastclip._backends.runs import Runs, SparseRows
from fastclip._native import C

opened: dict[int, C.cuda.Kernels] = {}
"""The kernels of each GPU used so far, by its index."""

_DRIVER = "libcuda.so.1"
_FIRST_DRIVERS = {12: "driver 525 or later", 13: "driver 580 or later"}
"""The oldest driver that runs each major version of CUDA, whatever the minor one."""


def archs() -> list[str]:
    return C.cuda.archs.split(";") if C.cuda.archs else []


def toolkit() -> str | None:
    return C.cuda.toolkit or None


def has_gpu() -> bool:
    """Whether torch has an NVIDIA GPU. Under ROCm it calls an AMD one ``cuda`` too."""
    return torch.version.cuda is not None and torch.cuda.is_available()


@cache
def driver_cuda() -> tuple[int, int]:
    """The newest CUDA that the driver supports. torch has loaded the driver already."""
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_problem() -> str | None:
    """How the driver is too old for the kernels, if they were built and torch has an NVIDIA GPU."""
    if C.cuda.problem or not has_gpu():
        return None
    needed, (major, minor) = int(C.cuda.toolkit.split(".")[0]), driver_cuda()
    if major >= needed:
        return None
    driver = _FIRST_DRIVERS.get(needed, "a newer one")
    return (
        f"the NVIDIA driver supports CUDA {major}.{minor}, but the kernels were built with CUDA "
        f"{C.cuda.toolkit} and need {driver}"
    )


def problem() -> str | None:
    """Why the kernels cannot run here, as far as that shows without using a GPU."""
    if C.cuda.problem:
        return C.cuda.problem
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    return driver_problem() if torch.cuda.is_available() else "torch finds no GPU"


def takes(tensors: C.TensorList) -> bool:
    return tensors.gpu >= 0


class CudaBatch(KernelBatch):
    def __init__(self, tensors: C.TensorList) -> None:
        self.tensors = tensors
        try:
            self.kernels = opened[tensors.gpu]
        except KeyError:
            self.kernels = opened[tensors.gpu] = C.cuda.Kernels(self.device)

    def reduce(self, request: Request) -> Tensor:
        return self.kernels.reduce(self.tensors, request)

    def stats(self) -> Tensor:
        return self.kernels.stats(self.tensors)

    def transform(self, request: Request) -> None:
        self.kernels.transform(self.tensors, request)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Findings:
        return Packed(*self.kernels.decide(self.tensors, request, norms, dtype == torch.float64))

    def run(self, request: Request, update: Update | None = None) -> Findings:
        if update is not None:
            return super().run(request, update)
        return Packed(*self.kernels.run(self.tensors, request))

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        return self.kernels.clip(self.tensors, order, max_norm)

    def join_ranks(self, grid: Grid, asserts: bool) -> tuple[Tensor, Tensor]:
        return self.kernels.join_ranks(self.tensors, grid, asserts)

    def sum_runs(self, runs: Runs, distinct: Tensor) -> None:
        self.kernels.sum_runs(self.tensors, runs, distinct)

    def transform_rows(self, request: Request, rows: SparseRows) -> None:
        self.kernels.transform_rows(self.tensors, request, rows)
