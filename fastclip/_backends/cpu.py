"""The `cpu` back end: SIMD kernels on torch's threads."""

import os

import torch
from torch import Tensor

from fastclip._backends.batch import Findings, Grid, KernelBatch, Request, Scalar, Update
from fastclip._backends.runs import SparseRows
from fastclip._native import C

ISAS = ("generic", "avx2", "avx512")


def cap_isa(name: str) -> str:
    """Uses the best instruction set that this CPU has up to ``name``, and returns it."""
    if name not in ISAS:
        raise ValueError(f"FASTCLIP_ISA must be one of {', '.join(ISAS)}, not {name!r}")
    return ISAS[C.cap_isa(ISAS.index(name))]


def active_isa() -> str:
    return ISAS[C.active_isa()]


cap_isa(os.environ.get("FASTCLIP_ISA") or ISAS[-1])


class CpuBatch(KernelBatch):
    device = torch.device("cpu")

    def reduce(self, request: Request) -> Tensor:
        return C.cpu_reduce(self.tensors, request)

    def stats(self) -> Tensor:
        return C.cpu_stats(self.tensors)

    def transform(self, request: Request) -> None:
        C.cpu_transform(self.tensors, request)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Findings:
        return C.cpu_decide(request, norms, dtype == torch.float64)

    def run(self, request: Request, update: Update | None = None) -> Findings:
        return C.cpu_run(self.tensors, request) if update is None else super().run(request, update)

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        return C.cpu_clip(self.tensors, order, max_norm)

    def join_ranks(self, grid: Grid, asserts: bool) -> tuple[Tensor, Tensor]:
        return C.cpu_join_ranks(self.tensors, grid)

    def transform_rows(self, request: Request, rows: SparseRows) -> None:
        C.cpu_transform_rows(self.tensors, request, rows)
