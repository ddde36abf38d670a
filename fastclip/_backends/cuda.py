"""The `cuda` back end: the kernels of csrc/cuda, two launches a clip."""

import torch
from torch import Tensor

from fastclip._backends.batch import Findings, Grid, KernelBatch, Packed, Request, Scalar, Update
from fastclip._backends.runs import Runs, SparseRows
from fastclip._native import C

opened: dict[int, C.cuda.Kernels] = {}
"""The kernels of each GPU used so far, by its index."""


def archs() -> list[str]:
    return C.cuda.archs.split(";") if C.cuda.archs else []


def toolkit() -> str | None:
    return C.cuda.toolkit or None


def problem() -> str | None:
    """Why the kernels cannot run here, as far as that shows without using a GPU."""
    if C.cuda.problem:
        return C.cuda.problem
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no GPU"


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
